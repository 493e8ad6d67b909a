"""Finding what another process's path leads to. The result is a descriptor, which no rename can redirect."""

import errno
from typing import Self

from pytest_isolate._linux import libc
from pytest_isolate._linux.libc import FileStatus
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.unpatched import os

WORKING_FOLDER = -100  # AT_FDCWD
_MAX_SYMLINKS = 40  # as the kernel
# These mean another thing in each process. Each has its place beneath /proc/PID.
_PER_PROCESS = {
    "/proc/self/": "",
    "/proc/thread-self/": "",
    "/dev/fd/": "fd/",
    "/dev/stdin": "fd/0",
    "/dev/stdout": "fd/1",
    "/dev/stderr": "fd/2",
}
_PER_PROCESS_PREFIXES = tuple(_PER_PROCESS)


def as_seen_by(call: Call, folder: int, path: str) -> str:
    """A path that leads, for us, where `path` from the descriptor `folder` leads for the caller."""
    if path.startswith(_PER_PROCESS_PREFIXES):
        prefix = next(filter(path.startswith, _PER_PROCESS))
        return f"/proc/{call.pid}/{_PER_PROCESS[prefix]}{path.removeprefix(prefix)}"
    if path.startswith("/"):
        return path
    start = f"/proc/{call.pid}/cwd" if folder == WORKING_FOLDER else f"/proc/{call.pid}/fd/{folder}"
    return f"{start}/{path}" if path else start


def path_argument(call: Call, folder_position: int | None, position: int) -> str:
    path = call.read_path(call.arguments[position])
    if not path:
        raise OSError(errno.ENOENT, "the path is empty")
    return as_seen_by(
        call, WORKING_FOLDER if folder_position is None else call.integer(folder_position), path
    )


class File:
    """Something that exists. `path` has no symlinks, and `handle` names this very file."""

    __slots__ = ("descriptor", "handle", "path")

    def __init__(self, path: str, follow: bool = True) -> None:
        self.descriptor = os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)
        self.handle = f"/proc/self/fd/{self.descriptor}"
        try:
            self.path = os.readlink(self.handle)
        except OSError:
            os.close(self.descriptor)
            raise

    def status(self) -> FileStatus:
        return libc.file_status("", self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


class FolderEntry:
    """A name in a folder that exists. `name` keeps a closing slash, which means something to the kernel."""

    def __init__(self, path: str) -> None:
        folder, _, self._bare_name = path.rstrip("/").rpartition("/")
        if self._bare_name in ("", ".", ".."):
            raise OSError(errno.EINVAL, "not a name")
        self.name = self._bare_name + "/" * path.endswith("/")
        self.folder = File(f"{folder}/")
        self.path = f"{self.folder.path.rstrip('/')}/{self._bare_name}"
        self.handle = f"{self.folder.handle}/{self.name}"

    def status(self) -> FileStatus | None:
        try:
            return libc.file_status(self._bare_name, self.folder.descriptor)
        except FileNotFoundError:
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder.descriptor)


def end_of_symlinks(call: Call, path: str) -> str:
    """Where a file is made if `path` is a symlink that leads nowhere yet."""
    for _ in range(_MAX_SYMLINKS):
        try:
            target = os.readlink(path)
        except OSError:
            return path
        is_absolute = target.startswith("/")
        path = (
            as_seen_by(call, WORKING_FOLDER, target) if is_absolute else f"{path.rpartition('/')[0]}/{target}"
        )
    raise OSError(errno.ELOOP, "too many symlinks")
