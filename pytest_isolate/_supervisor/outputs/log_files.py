"""Keeping a log file, to which others may have written while the sandbox had its own copy."""

import os
import shutil
import stat

from pytest_isolate._linux import trees
from pytest_isolate._sandbox.files.preparation import version

_CHUNK_BYTES = 2**20
_PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK


def append(source: int, path: str, original: tuple[int, int] | None) -> bool:
    """Add the lines of the log in the folder `source` to the host's. False if that is to be replaced instead.

    `original` is the version of the host's file when the run began. It is extended in place, since another
    process may have it open.
    """
    if not os.path.lexists(path):
        return False
    folder, name = os.path.split(path)
    with trees.closing(os.open(folder, os.O_PATH | os.O_DIRECTORY)) as destination:
        has_no_symlink = os.readlink(f"/proc/self/fd/{destination}") == folder
        return has_no_symlink and _append(source, destination, name, original)


def _append(source: int, destination: int, name: str, original: tuple[int, int] | None) -> bool:
    stored, present = os.lstat(name, dir_fd=source), os.lstat(name, dir_fd=destination)
    if not (stat.S_ISREG(stored.st_mode) and stat.S_ISREG(present.st_mode)):
        return False
    if version(stored) == original:
        return True
    is_untouched, size = version(present) == original, original[1] if original else 0
    if is_untouched and (present.st_nlink > 1 or not os.access(name, os.W_OK, dir_fd=destination)):
        return False
    with (
        trees.closing(os.open(name, os.O_RDONLY | _PLAIN_FILE, dir_fd=source)) as ours,
        trees.closing(os.open(name, os.O_RDWR | os.O_APPEND | _PLAIN_FILE, dir_fd=destination)) as whole,
    ):
        extends = stored.st_size >= size and _start_alike(ours, whole, size)
        if is_untouched and not extends:
            return False
        os.lseek(ours, size if extends else 0, os.SEEK_SET)
        with open(ours, "rb", closefd=False) as reader, open(whole, "ab", closefd=False) as writer:
            shutil.copyfileobj(reader, writer, _CHUNK_BYTES)
        os.utime(whole)
    return True


def _start_alike(first: int, second: int, length: int) -> bool:
    chunks = ((min(_CHUNK_BYTES, length - start), start) for start in range(0, length, _CHUNK_BYTES))
    return all(os.pread(first, *chunk) == os.pread(second, *chunk) for chunk in chunks)
