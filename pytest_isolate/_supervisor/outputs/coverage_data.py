"""Adding one run's coverage data to a data file that another run has written meanwhile."""

import contextlib
import os
import sys
from collections.abc import Iterator

from pytest_isolate._linux import paths


def merge(ours: str, into: str, untrusted: list[str]) -> bool:
    """False where coverage is not installed, or cannot combine the two."""
    try:
        with _importing_nothing_from(untrusted):
            from coverage import CoverageData

            addition, total = CoverageData(ours), CoverageData(into)
            addition.read()
            total.read()
            total.update(addition)
    except Exception:  # coverage passes on whatever SQLite makes of a file from the sandbox
        return False
    return True


@contextlib.contextmanager
def _importing_nothing_from(folders: list[str]) -> Iterator[None]:
    before = sys.path[:]
    sys.path[:] = [
        entry
        for entry in before
        if entry.endswith("-packages") or not paths.is_within_any(os.path.realpath(entry), folders)
    ]
    try:
        yield
    finally:
        sys.path[:] = before
