"""System call filters, for what namespaces would otherwise take away."""

import errno
import functools
import struct
import termios
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from pytest_isolate._linux import host, libc, outer_filter
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.errors import Unavailable

SOCKET_TYPE_MASK, INT_MASK = 0xF, 0xFFFFFFFF
_TIOCLINUX = 0x541C
_PR_SET_DUMPABLE = 4
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_MAX_PROGRAM_BYTES = 4096 * 8
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
# libseccomp may be older than these calls. Architectures share their numbers.
_NEWER_CALLS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
_UNKNOWN_CALL = -1


class Condition(NamedTuple):
    """On one argument. Without a mask, it holds if the argument differs from `value`."""

    position: int
    mask: int | None
    value: int


def bits(position: int, mask: int, value: int) -> Condition:
    return Condition(position, mask, value)


def differs(position: int, value: int) -> Condition:
    return Condition(position, None, value)


class WatchedCall(NamedTuple):
    """A system call to be notified of. One that the architecture lacks is left out."""

    name: str
    condition: Condition | None = None


@functools.cache
def _binding() -> Any:
    if not host.is_linux():
        raise Unavailable("only Linux has seccomp", "run on Linux")
    outer_filter.require("seccomp")
    try:
        with libc.finding_libraries({"seccomp": "libseccomp.so.2"}):
            import pyseccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(
            f"libseccomp cannot be loaded: {error}",
            "sudo apt-get install libseccomp2 (on Alpine: apk add libseccomp)",
        ) from None
    if not libc.takes_filters():
        raise Unavailable("this kernel or emulator has no seccomp filters", "use a kernel that has them")
    return pyseccomp


def prepare() -> None:
    """Load the library now, as its file may be out of sight from inside the walls."""
    _binding()


@functools.cache
def call_name(architecture: int, number: int) -> str:
    newer = [name for name, known in _NEWER_CALLS.items() if known == number]
    return newer[0] if newer else str(_binding().resolve_syscall(architecture, number).decode())


class Filter:
    """Allows everything that is not denied by one of the methods."""

    def __init__(self) -> None:
        self._library = library = _binding()
        self._rules = library.SyscallFilter(library.ALLOW)
        # libseccomp kills a program of any architecture that the filter does not name.
        narrower = {library.Arch.X86_64: library.Arch.X86, library.Arch.AARCH64: library.Arch.ARM}
        if architecture := narrower.get(library.system_arch()):
            self._rules.add_arch(architecture)

    def _add(self, action: int, call: str, conditions: Iterable[Condition]) -> None:
        library = self._library
        arguments = [
            library.Arg(position, library.NE, value)
            if mask is None
            else library.Arg(position, library.MASKED_EQ, mask, value)
            for position, mask, value in conditions
        ]
        if library.resolve_syscall(library.Arch.NATIVE, call) != _UNKNOWN_CALL:
            self._rules.add_rule(action, call, *arguments)

    def deny(self, call: str, *conditions: Condition, code: int = errno.EPERM) -> None:
        self._add(self._library.ERRNO(code), call, conditions)

    def deny_network(self, unix_types: tuple[int, ...] = ()) -> None:
        """A filter cannot see addresses, so sockets are refused by family and type."""
        other_family, unix = differs(0, socket.AF_UNIX), bits(0, INT_MASK, socket.AF_UNIX)
        self.deny("socket", other_family)
        self.deny("socketpair", other_family)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_RAW, socket.SOCK_SEQPACKET):
            if kind in unix_types:
                continue
            self.deny("socket", unix, bits(1, SOCKET_TYPE_MASK, kind))
            # One end of a datagram pair can still send to any address.
            if kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
                self.deny("socketpair", unix, bits(1, SOCKET_TYPE_MASK, kind))
        self.deny_io_uring()

    def deny_io_uring(self) -> None:
        """It opens files and sockets without a system call."""
        self.deny("io_uring_setup", code=errno.ENOSYS)

    def deny_typing(self) -> None:
        for request in (termios.TIOCSTI, _TIOCLINUX):
            self.deny("ioctl", bits(1, INT_MASK, request))

    def deny_cgroup_escape(self) -> None:
        # clone3 can start a process in another cgroup. On ENOSYS, libc uses clone instead.
        self.deny("clone3", code=errno.ENOSYS)

    def deny_truncation_by_name(self) -> None:
        for call in ("truncate", "truncate64"):
            self.deny(call, code=errno.EACCES)

    def keep_memory_readable(self) -> None:
        """ssh-agent and its kind close their memory, and then none of their calls could be answered."""
        self.deny("prctl", bits(0, INT_MASK, _PR_SET_DUMPABLE), bits(1, INT_MASK, 0), code=0)

    def enforce(self) -> None:
        try:
            self._rules.load()
        except OSError as error:
            raise Unavailable(f"the kernel refused a seccomp filter: {error.strerror}") from None

    def compile_watches(self, watches: Iterable[WatchedCall]) -> bytes:
        library, program = self._library, b""
        for name, condition in dict.fromkeys(watches):
            if name in _NEWER_CALLS:
                steps = (_LOAD_NUMBER, 0, 0, 0, _JUMP_IF_EQUAL, 0, 1, _NEWER_CALLS[name])
                program += struct.pack("HBBI" * 3, *steps, _RETURN, 0, 0, library.NOTIFY)
            else:
                self._add(library.NOTIFY, name, [condition] if condition else [])
        return program + self._export()

    def _export(self) -> bytes:
        file = libc.memory_file("filter")
        try:
            self._rules.export_bpf(SimpleNamespace(fileno=lambda: file))
            return os.pread(file, _MAX_PROGRAM_BYTES, 0)
        finally:
            os.close(file)


@functools.cache
def compiled(watches: tuple[WatchedCall, ...]) -> tuple[int, bytes]:
    """The number of the call that loads a filter, and the filter. Forks inherit the cached result."""
    library = _binding()
    return library.resolve_syscall(library.Arch.NATIVE, "seccomp"), Filter().compile_watches(watches)


def listen(watches: tuple[WatchedCall, ...]) -> int:
    """Enforce a filter. Returns the descriptor on which the watched calls wait for an answer."""
    number, program = compiled(watches)
    # libseccomp has no word for the flag that keeps a signal from interrupting a call that we hold.
    try:
        return libc.load_filter(number, _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return libc.load_filter(number, _SET_MODE_FILTER, _NEW_LISTENER, program)  # before Linux 5.19
