"""Which of the host's folders are the system's. Under `run`, the others are out of sight."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from pytest_isolate._linux import paths

# Of these, only the entries that match are the system's.
_MIXED = {
    "/": r"s?bin|lib(32|x32|64|exec)?|etc|usr|proc|sys|dev|nix|gnu|snap",
    "/usr": r"s?bin|lib.*|etc|include|share|local|games|.*-linux-.*|pgsql-.*|java",
    "/usr/local": r"(?!src$).*",
}
# What programs of the system look up beneath /var.
DATA = (
    *("/var/cache/fontconfig", "/var/lib/ca-certificates", "/var/lib/dpkg", "/var/lib/rpm"),
    *("/var/lib/locales", "/var/lib/texmf", "/var/lib/aspell", "/var/lib/dictionaries-common"),
)
_PARTS_OF_PREFIX = r"s?bin|lib(32|x32|64|exec)?|include|share|etc|ssl|conda-meta|pyvenv\.cfg"


def others() -> Iterator[str]:
    """The files and folders that lie beside the system's."""
    for folder, pattern in _MIXED.items():
        with contextlib.suppress(OSError), os.scandir(os.path.realpath(folder)) as listing:
            yield from (
                one.path for one in listing if not (one.is_symlink() or re.fullmatch(pattern, one.name))
            )


def is_needed(folder: str, prefixes: Iterable[str]) -> bool:
    """Whether programs would break without it, even if it is where the caller happens to work."""
    return (
        folder in _MIXED
        or paths.is_within_any(folder, ("/proc", "/sys", "/dev", "/nix", "/gnu", "/snap"))
        or any(
            paths.is_within_any(folder, parts_of(prefix))
            for prefix in (*_MIXED, *prefixes)
            if paths.is_within(folder, prefix)
        )
    )


def parts_of(prefix: str) -> list[str]:
    """Those of an installation, which may share its folder with much else."""
    with contextlib.suppress(OSError):
        return [
            os.path.join(prefix, name) for name in os.listdir(prefix) if re.fullmatch(_PARTS_OF_PREFIX, name)
        ]
    return []
