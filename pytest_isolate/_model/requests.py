"""The writes that the user's own command line and config file ask for."""

from typing import Literal, NamedTuple

# Who vouches for a file: a plugin under its update flag, inline-snapshot, pytest-django under --reuse-db,
# a hook at the end that writes or appends to a named file, or an option that was set inside the walls.
Reason = Literal["update", "inline", "database", "report", "log", "junit", "html"]
SOURCE_SUFFIXES = (".py", ".pyi", ".pyx", ".pth", ".so")


class Requests(NamedTuple):
    """Fixed before any project code runs. A process inside can name a file only for one of the `reasons`.

    `writers` are the modules or functions through which updating plugins write. `named` are the real paths
    that the value of an option or an ini key may stand for, and `variables` name files that are kept.
    """

    reasons: tuple[Reason, ...] = ()
    writers: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
