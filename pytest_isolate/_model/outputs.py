"""A file or folder that outlives the sandbox."""

import os
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    JUNIT = auto()
    FILE = auto()
    LOG = auto()  # a file that the run may append to, as others may meanwhile
    STATE = auto()  # a file that the run reads as well, and may remove
    REPORT = auto()  # a file or a folder, only ever added to
    CACHE = auto()  # a folder that the run reads as well
    BASETEMP = auto()  # a folder that pytest empties first
    COVERAGE = auto()  # a data file, and those that add a suffix to its name


class Output(NamedTuple):
    """`path` has no symlinks. `given` is the same place before they were resolved, and `typed` its text.

    `guessed_from` is the flag, if only its name suggests that this is an output.
    One that `is_dropped` is thrown away after all, and only does not count as a changed file.
    """

    path: str
    kind: Kind
    given: str = ""
    typed: str = ""
    guessed_from: str = ""
    is_dropped: bool = False

    def covers(self, path: str) -> bool:
        separators = "/." if self.kind is Kind.COVERAGE else "/"
        return path == self.path or any(path.startswith(self.path + separator) for separator in separators)

    def is_folder(self) -> bool:
        return self.kind in (Kind.CACHE, Kind.BASETEMP) or (
            self.kind is Kind.REPORT and names_folder(self.path)
        )


def names_folder(path: str) -> bool:
    """For a path that may not exist yet, the name has to tell."""
    return os.path.isdir(path) or (not os.path.exists(path) and not os.path.splitext(path)[1])
