"""Moving files from the sandbox to the host. Neither side's symlinks are followed."""

import contextlib
import os
import stat
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from pytest_isolate._linux import locked_folders, paths, trees
from pytest_isolate._linux.trees import MAX_DEPTH, PASSAGE, CopiedEntry, closing
from pytest_isolate._sandbox.files.preparation import version


def open_stored_folder(storage: int, relative: str) -> int:
    folder = os.dup(storage)
    for name in filter(None, relative.split("/")):
        with closing(folder):
            folder = locked_folders.open_folder(name, folder)
    return folder


def is_bytecode(name: str) -> bool:
    return name == "__pycache__" or name.endswith((".pyc", ".pyo"))


def is_pid_file(name: str) -> bool:
    """Outside, the number in it is another process's."""
    return name.lower().endswith(".pid")


def is_deletion(status: os.stat_result) -> bool:
    """How overlayfs records that a file of the lower layer is gone."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


class Start(NamedTuple):
    """When the run began, and the version of each file that it was given a copy of."""

    time_ns: int
    originals: Mapping[str, tuple[int, int]]


class Exporter(trees.TreeCopier):
    """`writable` folders were open to the sandbox, so it may have left anything in them.

    With `start`, the destination is shared with other runs, and what they have written since is left.
    """

    unlocks_source = True

    def __init__(self, protected: Sequence[str], writable: Sequence[str], start: Start | None = None) -> None:
        super().__init__()
        self._protected = protected
        self._writable = writable
        self._start = start
        self._deletes = False
        self.left_out: Container[str] = ()

    def write(self, path: str, content: bytes) -> None:
        """Put a file at `path`, whatever a test has left there."""

        def fill(descriptor: int) -> None:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(content)

        with closing(self._open_host_folder(os.path.dirname(path))) as folder:
            if os.path.isdir(path) and not os.path.islink(path):
                self._delete(folder, path)
            trees.replace(folder, os.path.basename(path), 0o666, fill)

    def export(self, source: int, name: str, path: str, deletions: bool, afresh: bool = False) -> None:
        """Copy `name` in the folder `source` to `path`. With `deletions`, what the run removed goes too."""
        self._deletes = deletions
        if self.wants(path, status := os.lstat(name, dir_fd=source)):
            with closing(self._open_host_folder(os.path.dirname(path))) as folder:
                if afresh and stat.S_ISDIR(status.st_mode) and os.path.lexists(path):
                    self._delete(folder, path)
                self.copy(source, name, folder, path)

    def remove(self, path: str) -> None:
        if not paths.is_within_any(path, self._protected):
            with closing(trees.open_parent(None, path)) as folder:
                self._delete(folder, path)

    def wants(self, path: str, status: os.stat_result) -> bool:
        if is_bytecode(os.path.basename(path)) or paths.is_within_any(path, self._protected):
            return False
        if is_deletion(status):
            return self._deletes and os.path.lexists(path)
        if stat.S_ISREG(status.st_mode):
            is_cache = self._start and self._deletes
            is_left_out = path in self.left_out or (is_cache and is_pid_file(path))
            return not is_left_out and not self._is_outdated(status, path)
        return stat.S_ISDIR(status.st_mode)

    def open_copy(self, folder: CopiedEntry, original: int) -> int:
        if self._deletes and replaces_lower(original) and os.path.lexists(folder.path):
            self._delete(folder.destination, folder.path)
        return self._step_into(folder.destination, folder.path, folder.status.st_mode & 0o777 | 0o700)

    def copy_file(self, entry: CopiedEntry) -> None:
        if is_deletion(entry.status):
            self._delete(entry.destination, entry.path)
        else:
            super().copy_file(entry)

    def _is_outdated(self, stored: os.stat_result, path: str) -> bool:
        if self._start is None:
            return False
        if self._start.originals.get(path) == version(stored):
            return True
        with contextlib.suppress(OSError):
            on_host = os.lstat(path)
            return on_host.st_ctime_ns > self._start.time_ns and on_host.st_mtime_ns > stored.st_mtime_ns
        return False

    def _delete(self, folder: int, path: str) -> None:
        if any(paths.is_within(protected, path) for protected in self._protected):
            return
        name = os.path.basename(path)
        if self._start:
            _delete_older(folder, name, self._start.time_ns, MAX_DEPTH)
        else:
            trees.remove(folder, name)

    def _open_host_folder(self, path: str) -> int:
        folder, reached = os.open("/", PASSAGE), ""
        for name in filter(None, path.split("/")):
            reached += f"/{name}"
            with closing(folder):
                folder = self._step_into(folder, reached, 0o777)
        return folder

    def _step_into(self, parent: int, path: str, mode: int) -> int:
        name = os.path.basename(path)
        exposed = paths.is_within_any(path, self._writable)
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if exposed and not stat.S_ISDIR(status.st_mode) and path not in self._protected:
                os.unlink(name, dir_fd=parent)
                raise FileNotFoundError
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=parent)
        return locked_folders.open_folder(name, parent) if exposed else os.open(name, PASSAGE, dir_fd=parent)


def _delete_older(parent: int, name: str, time_ns: int, depth_left: int) -> None:
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if not stat.S_ISDIR(status.st_mode):
        if status.st_ctime_ns <= time_ns:
            os.unlink(name, dir_fd=parent)
    elif depth_left:
        with closing(locked_folders.open_folder(name, parent)) as folder:
            for inner in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    _delete_older(folder, inner, time_ns, depth_left - 1)
            if not os.listdir(folder):
                os.rmdir(name, dir_fd=parent)


def replaces_lower(folder: int) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False
