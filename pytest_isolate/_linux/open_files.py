"""What this process has open, and the positions in its files, which a fork shares."""

import contextlib
import fcntl
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._linux import descriptors, host
from pytest_isolate._linux.unpatched import os, socket

_PATH_BYTES = 1024  # macOS's MAXPATHLEN


def targets() -> dict[int, str]:
    """Each descriptor with its path or kind."""
    found = {}
    for descriptor in descriptors.numbers():
        with contextlib.suppress(OSError):
            found[descriptor] = _target(descriptor)
    return found


def _target(descriptor: int) -> str:
    """In the words of Linux's /proc."""
    if host.is_linux():
        return os.readlink(f"/proc/self/fd/{descriptor}")
    status = os.fstat(descriptor)
    kind = {stat.S_IFSOCK: "socket", stat.S_IFIFO: "pipe"}.get(stat.S_IFMT(status.st_mode), "file")
    if kind == "file" and hasattr(fcntl, "F_GETPATH"):
        with contextlib.suppress(OSError):
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_PATH_BYTES)).rstrip(b"\0"))
    return f"{kind}:[{status.st_ino or f'descriptor {descriptor}'}]"


def peer(descriptor: int) -> str:
    """The address that a socket is connected to, unless it is one of a nameless pair."""
    with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
        address = connection.getpeername()
        return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)
    return ""


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    is_blocking = os.get_blocking(descriptor)
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()
        os.set_blocking(descriptor, is_blocking)  # a default timeout has changed it


def cut_off(descriptor: int) -> None:
    """End a connection at once, for every process that holds it."""
    with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def is_written(descriptor: int) -> bool:
    """Whether it is a regular file or a named pipe that is open for writing."""
    with contextlib.suppress(OSError):
        is_file = stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFIFO)
        return is_file and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return False


class FilePosition(NamedTuple):
    descriptor: int
    offset: int
    content: tuple[int, int, int]

    def restore(self) -> "FilePosition":
        """Unless the file was written to, as the next write then belongs after that one."""
        now = position_of(self.descriptor) or self
        if now.content != self.content:
            return now
        if now.offset != self.offset:
            os.lseek(self.descriptor, self.offset, os.SEEK_SET)
        return self

    def unshare(self) -> None:
        """Open the file again for reading, so that no other process moves our position, nor we theirs."""
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{self.descriptor}" if host.is_linux() else _target(self.descriptor)
            own = os.open(path, os.O_RDONLY)
            os.lseek(own, self.offset, os.SEEK_SET)
            os.dup2(own, self.descriptor, inheritable=os.get_inheritable(self.descriptor))
            os.close(own)


def position_of(descriptor: int) -> FilePosition | None:
    """None for all but a regular file."""
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            content = status.st_ino, status.st_size, status.st_mtime_ns
            return FilePosition(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR), content)
    return None
