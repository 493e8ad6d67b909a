"""Copying a folder's entries from one sandbox into another's view. No symlink of either is followed."""

import contextlib
import os
import stat
from typing import BinaryIO, cast

from pytest_isolate._supervisor import export

PASSAGE = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def status(folder: int, name: str) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


def opened(folder: int, name: str, mode: str) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    return cast(BinaryIO, open(name, mode, opener=opener))


def enter(parent: int, name: str, mode: int) -> int:
    if status(parent, name) is None:
        os.mkdir(name, mode & 0o1777 | 0o700, dir_fd=parent)
    return os.open(name, PASSAGE, dir_fd=parent)


def open_parent(root: int, path: str, create: bool = False) -> int:
    folder = os.dup(root)
    for name in filter(None, os.path.dirname(path).split("/")):
        with export.closing(folder):
            folder = enter(folder, name, 0o777) if create else os.open(name, PASSAGE, dir_fd=folder)
    return folder


def copy(source: int, destination: int, name: str, stored: os.stat_result) -> None:
    """Of a regular file or a symlink."""
    if stat.S_ISLNK(stored.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=destination)
        copy_times(stored, destination, name)
        return
    with opened(source, name, "rb") as original, opened(destination, name, "xb") as new:
        export.copy_data(original.fileno(), new.fileno())
        os.fchmod(new.fileno(), stored.st_mode & 0o777)


def copy_times(stored: os.stat_result, destination: int, name: str) -> None:
    os.utime(name, ns=(stored.st_atime_ns, stored.st_mtime_ns), dir_fd=destination, follow_symlinks=False)


class HardLinks:
    """Gives the copy of a file all the names that the file has. Paths start at `root`."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._first_copies: dict[tuple[int, ...], str] = {}

    def note(self, stored: os.stat_result, path: str) -> None:
        if stored.st_nlink > 1:
            self._first_copies.setdefault(_identity(stored), path)

    def has_copy(self, stored: os.stat_result) -> bool:
        return _identity(stored) in self._first_copies

    def link(self, stored: os.stat_result, destination: int, name: str) -> bool:
        """False if there is no copy yet, or none that can be linked to."""
        if first := self._first_copies.get(_identity(stored)):
            with contextlib.suppress(OSError), export.closing(open_parent(self._root, first)) as folder:
                first = os.path.basename(first)
                os.link(first, name, src_dir_fd=folder, dst_dir_fd=destination, follow_symlinks=False)
                return True
        return False


def _identity(stored: os.stat_result) -> tuple[int, ...]:
    """With the time, as a sandbox that runs on may use an inode's number again."""
    return stored.st_dev, stored.st_ino, stored.st_mtime_ns
