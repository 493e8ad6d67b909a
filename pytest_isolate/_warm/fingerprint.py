"""Noticing that the files which this interpreter has read are no longer the same."""

import glob
import os
import sys
from collections.abc import Iterable

from pytest_isolate._linux import paths
from pytest_isolate._warm import imports

_Version = tuple[int, int, int] | None


class Fingerprint:
    def __init__(self, tree: imports.Tree, program: str | None) -> None:
        # The standard library changes only together with the interpreter.
        modules = [name for name in sys.modules if name.partition(".")[0] not in sys.stdlib_module_names]
        folders = [folder for folder in sys.path if not tree.holds(folder)]
        files = {
            sys.executable,
            f"{sys.prefix}/pyvenv.cfg",
            *filter(None, [program, *map(imports.file_of, modules)]),
            *folders,
            *(file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/*.pth")),
        }
        self._versions = {file: _version(file) for file in files}
        self._in_tree = [file for file in files if paths.is_within(os.path.realpath(file), tree.top)]

    def holds(self) -> bool:
        return self._holds_for(self._versions)

    def holds_in_tree(self) -> bool:
        """For a job, whose candidate may have changed a virtual environment that the tree holds."""
        return self._holds_for(self._in_tree)

    def _holds_for(self, files: Iterable[str]) -> bool:
        return all(_version(file) == self._versions[file] for file in files)


def _version(path: str) -> _Version:
    """Nobody can set the time of the last change back, as they can the time of modification."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
