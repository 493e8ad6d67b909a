"""System call filters, for what namespaces would otherwise take away."""

import errno
import socket
import termios
from typing import Any

from pytest_isolate._model.errors import Unavailable

_SOCKET_TYPE_MASK, _INT_MASK = 0xF, 0xFFFFFFFF
_TIOCLINUX = 0x541C


def _binding() -> Any:
    try:
        import pyseccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(
            f"libseccomp cannot be loaded: {error}", "sudo apt-get install libseccomp2"
        ) from None
    return pyseccomp


def prepare() -> None:
    """Load the library now: finding it starts a process, which is harder from inside the walls."""
    _binding()


class Filter:
    """Allows everything that is not denied by one of the methods."""

    def __init__(self) -> None:
        self._library = _binding()
        self._rules = self._library.SyscallFilter(self._library.ALLOW)

    def _deny(self, call: str, *conditions: Any, code: int = errno.EPERM) -> None:
        self._rules.add_rule(self._library.ERRNO(code), call, *conditions)

    def _masked(self, position: int, mask: int, value: int) -> Any:
        return self._library.Arg(position, self._library.MASKED_EQ, mask, value)

    def deny_network(self, unix_types: tuple[int, ...] = ()) -> None:
        """A filter cannot see addresses, so sockets are refused by family and type."""
        other_family = self._library.Arg(0, self._library.NE, socket.AF_UNIX)
        unix = self._library.Arg(0, self._library.EQ, socket.AF_UNIX)
        self._deny("socket", other_family)
        self._deny("socketpair", other_family)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_RAW, socket.SOCK_SEQPACKET):
            if kind in unix_types:
                continue
            self._deny("socket", unix, self._masked(1, _SOCKET_TYPE_MASK, kind))
            # One end of a datagram pair can still send to any address.
            if kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
                self._deny("socketpair", unix, self._masked(1, _SOCKET_TYPE_MASK, kind))
        # io_uring opens sockets without a system call.
        self._deny("io_uring_setup", code=errno.ENOSYS)

    def deny_typing(self) -> None:
        for request in (termios.TIOCSTI, _TIOCLINUX):
            self._deny("ioctl", self._masked(1, _INT_MASK, request))

    def deny_cgroup_escape(self) -> None:
        # clone3 can start a process in another cgroup. On ENOSYS, libc uses clone instead.
        self._deny("clone3", code=errno.ENOSYS)

    def deny_truncation_by_name(self) -> None:
        self._deny("truncate", code=errno.EACCES)

    def enforce(self) -> None:
        try:
            self._rules.load()
        except OSError as error:
            raise Unavailable(f"the kernel refused a seccomp filter: {error.strerror}") from None
