"""Seccomp's user notification: another process's system calls, held until we answer them."""

import contextlib
import errno
import functools
import re
import struct
from fcntl import ioctl

from pytest_isolate._linux import host, libc, processes, seccomp
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import Unavailable

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_IS_WAITING = 0x80082102  # the first of its two numbers, which every kernel knows
_CONTINUE = _REPLACE = _WAKE_ON_THIS_CORE = 1
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_ADDITION, _ID = struct.Struct("=QIIII"), struct.Struct("=Q")
_IS_64_BIT = 0x80000000
_PATH_MAX, _USUAL_PATH_BYTES = 4096, 512
_FIRST_KERNEL = (5, 9)  # to add a descriptor to the caller
# On 32-bit x86 one call stands for all of these. Each has its number of arguments.
_SOCKETCALLS = {
    1: ("socket", 3),
    2: ("bind", 3),
    3: ("connect", 3),
    4: ("listen", 2),
    8: ("socketpair", 4),
    11: ("sendto", 6),
    16: ("sendmsg", 3),
    20: ("sendmmsg", 4),
}


class Call:
    """A system call that waits for its answer. `pid` is that of the calling thread."""

    __slots__ = ("_id", "_listener", "_paths", "arguments", "name", "pid", "word_size")

    def __init__(self, listener: int, notification: bytearray) -> None:
        fields = _NOTIFICATION.unpack(notification)
        self._listener = listener
        self._paths: dict[int, str] = {}
        self._id: int = fields[0]
        self.pid: int = fields[1]
        self.name = seccomp.call_name(fields[4], fields[3])
        self.word_size = 8 if fields[4] & _IS_64_BIT else 4
        self.arguments: tuple[int, ...] = fields[6:]

    def unwrap_socketcall(self) -> None:
        self.name, count = _SOCKETCALLS.get(self.integer(0), (self.name, 0))
        self.arguments = struct.unpack(f"={count}I", self.read(self.arguments[1], 4 * count))

    def status_field(self, name: str) -> str:
        """Of the calling thread, from /proc. Raises OSError if it has gone."""
        return host.read(f"/proc/{self.pid}/status").partition(f"\n{name}:")[2].split()[0]

    def integer(self, position: int) -> int:
        """An argument that C declares as `int`."""
        return ((self.arguments[position] & seccomp.INT_MASK) ^ 0x80000000) - 0x80000000

    def read(self, address: int, size: int) -> bytes:
        data = self._read_up_to(address, size) if size else b""
        if len(data) < size:
            raise OSError(errno.EFAULT, "bad address")
        return data

    def read_path(self, address: int) -> str:
        """Each handler gets the same, even after the caller has gone on."""
        if address not in self._paths:
            self._paths[address] = self._read_path(address)
        return self._paths[address]

    def _read_path(self, address: int) -> str:
        for size in (_USUAL_PATH_BYTES, _PATH_MAX):
            data = self._read_up_to(address, size)
            if (end := data.find(0)) >= 0:
                return os.fsdecode(data[:end])
        raise OSError(errno.ENAMETOOLONG if len(data) == _PATH_MAX else errno.EFAULT, "bad path")

    def _read_up_to(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            data = os.pread(memory, size, address)
        except (OSError, OverflowError):
            data = b""
        finally:
            os.close(memory)
        return data if self.is_waiting() else b""

    def is_waiting(self) -> bool:
        """If not, `pid` may be another process's by now."""
        try:
            ioctl(self._listener, _IS_WAITING, _ID.pack(self._id))
        except OSError:
            return False
        return True

    def proceed(self) -> None:
        self._respond(0, 0, _CONTINUE)

    def fail(self, code: int) -> None:
        self._respond(0, -code, 0)

    def finish(self, value: int) -> bool:
        """False if the caller waits no longer."""
        return self._respond(value, 0, 0)

    def add_descriptor(self, ours: int, close_on_exec: bool) -> int | None:
        """Returns its number in the caller, or None if that waits no longer."""
        request = _ADDITION.pack(self._id, 0, ours, 0, os.O_CLOEXEC * close_on_exec)
        while True:
            try:
                return int(ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))
            except InterruptedError:
                continue
            except (FileNotFoundError, ProcessLookupError):
                return None

    def replace_descriptor(self, theirs: int, ours: int, close_on_exec: bool) -> None:
        request = _ADDITION.pack(self._id, _REPLACE, ours, theirs, os.O_CLOEXEC * close_on_exec)
        ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))

    def _respond(self, value: int, error: int, flags: int) -> bool:
        try:
            ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, value, error, flags))
        except FileNotFoundError:
            return False  # the caller was killed or interrupted
        return True


def receive(listener: int) -> Call | None:
    """None if the caller was interrupted since the listener became readable."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):
        return None
    return Call(listener, notification)


def switch_directly(listener: int) -> None:
    """From Linux 6.6, the caller and we can hand one core back and forth."""
    with contextlib.suppress(OSError):
        ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)


@functools.cache
def obstacle() -> Unavailable | None:
    """Why a process here could not answer its children's calls. A filter is for good, so a fork tries."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _FIRST_KERNEL:
        return Unavailable("seccomp notification needs Linux 5.9", "use a newer kernel")
    if int(scope := host.read_or("/proc/sys/kernel/yama/ptrace_scope", "0")) > 1:
        return Unavailable(
            f"seccomp notification is of no use, as kernel.yama.ptrace_scope is {scope}",
            "sudo sysctl -w kernel.yama.ptrace_scope=1",
        )
    code = _try_in_a_fork()
    if code == errno.EBUSY:
        return Unavailable(
            "seccomp notification is taken by a sandbox around this one",
            "run outside that sandbox, or in WSL2 without networkingMode=mirrored",
        )
    if code:
        return Unavailable(
            f"seccomp notification is unavailable ({os.strerror(code)})", "use libseccomp 2.5 or newer"
        )
    return None


def _try_in_a_fork() -> int:
    """Returns an error number, or 0."""
    ours, theirs = os.pipe()
    if (child := processes.fork()) == 0:
        code = errno.ENOTSUP
        try:
            libc.drop_privileges()
            os.close(os.open("/proc/self/mem", os.O_RDONLY))
            seccomp.listen((seccomp.WatchedCall("acct"),))
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os.write(theirs, bytes([code]))
            processes.exit_now(0)
    os.close(theirs)
    answer = os.read(ours, 1)
    os.close(ours)
    processes.reap(child)
    return answer[0] if answer else errno.ENOTSUP
