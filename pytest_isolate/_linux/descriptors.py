"""Open descriptors, which lead through any wall."""

import contextlib
import fcntl
import resource
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_isolate._linux import host, libc
from pytest_isolate._linux.unpatched import os, socket


def numbers() -> set[int]:
    """With the one through which they were listed, which is closed again."""
    return set(map(int, os.listdir("/proc/self/fd" if host.is_linux() else "/dev/fd")))


def listing() -> set[int]:
    return set(filter(_is_open, numbers()))


def _is_open(descriptor: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_GETFD)
    except OSError:
        return False
    return True


def open_standard_streams() -> None:
    """If one is closed, a socket of ours would take its number, and pytest's capture would replace it."""
    while (lowest := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(lowest, True)
    os.close(lowest)


def disconnect(descriptors: Iterable[int]) -> None:
    """Point them at /dev/null. If closed, a number could be reused while an object still holds it."""
    null = os.open(os.devnull, os.O_RDWR)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for descriptor in descriptors:
        if 0 <= limit <= descriptor:
            os.close(descriptor)  # dup2 refuses a number above the limit, and nothing else can take it
        elif descriptor != null:
            os.dup2(null, descriptor, inheritable=descriptor <= 2)
    os.close(null)


def close_all_but(kept: Iterable[int]) -> None:
    for descriptor in listing() - set(kept):
        os.close(descriptor)


def is_folder(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def is_stream(descriptor: int) -> bool:
    return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def is_network_socket(descriptor: int) -> bool:
    """Any socket but one end of a nameless pair, such as an event loop wakes itself with."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    with _borrowed(descriptor) as wrapped, contextlib.suppress(OSError):
        return wrapped.family != socket.AF_UNIX or bool(wrapped.getsockname() or wrapped.getpeername())
    return True


def peer(descriptor: int) -> Any:
    """The address that it is connected to, or None."""
    with contextlib.suppress(OSError), _borrowed(descriptor) as wrapped:
        return wrapped.getpeername()
    return None


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    # Under a default timeout, wrapping the socket would make it non-blocking for its owner too.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        wrapped = socket.socket(fileno=descriptor)
    finally:
        socket.setdefaulttimeout(default_timeout)
    try:
        yield wrapped
    finally:
        wrapped.detach()


def feed_standard_input(data: bytes) -> None:
    """From memory where possible, so that what a job writes to it counts against the job's ceiling."""
    try:
        descriptor = libc.memory_file("input")
    except (AttributeError, OSError):
        import tempfile

        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    with open(descriptor, "wb") as file:
        file.write(data)
        file.seek(0)
        os.dup2(descriptor, 0)
