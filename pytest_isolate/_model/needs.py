"""What a run needs of the host's files."""

from typing import NamedTuple


class Needs(NamedTuple):
    """What a run must be able to see, apart from what its policy says."""

    project: str
    readable: tuple[str, ...] = ()
    config_files: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    is_unread: bool = False
