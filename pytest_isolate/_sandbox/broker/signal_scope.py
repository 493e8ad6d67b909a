"""Keeping signals inside the sandbox, where Landlock is too old to do it."""

import contextlib
import errno
import struct

from pytest_isolate._linux import host
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import INT_MASK, WatchedCall, bits
from pytest_isolate._linux.unpatched import os

_F_SETOWN, _F_SETOWN_EX, _F_OWNER_GROUP = 8, 15, 2
_FIOSETOWN, _SIOCSPGRP = 0x8901, 0x8902
_BY_PID = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")


class SignalScope:
    """A handler. The sandbox's processes are the broker's descendants, since it adopts every orphan."""

    watches = (
        *map(WatchedCall, (*_BY_PID, "pidfd_send_signal")),
        # The owner of a descriptor is sent a signal whenever it becomes ready.
        *(
            WatchedCall(name, bits(1, INT_MASK, command))
            for name in ("fcntl", "fcntl64")
            for command in (_F_SETOWN, _F_SETOWN_EX)
        ),
        *(WatchedCall("ioctl", bits(1, INT_MASK, request)) for request in (_FIOSETOWN, _SIOCSPGRP)),
    )

    def answer(self, call: Call) -> None:
        target = _target(call)
        # 0 is the caller's own group, and -1 is everyone.
        if target == 0:
            return
        if target == -1 or not (_is_inside(target) if target > 0 else _is_group_inside(-target)):
            raise OSError(errno.EPERM, "the process is outside the sandbox")


def _target(call: Call) -> int:
    """As kill takes it."""
    if call.name in _BY_PID:
        return call.integer(0)
    if call.name == "pidfd_send_signal":
        return _pid_behind(call.pid, call.integer(0))
    command = call.integer(1)
    if call.name == "ioctl":
        is_owner = command in (_FIOSETOWN, _SIOCSPGRP)
        return int(struct.unpack("i", call.read(call.arguments[2], 4))[0]) if is_owner else 0
    if command == _F_SETOWN_EX:
        kind, owner = struct.unpack("ii", call.read(call.arguments[2], 8))
        return int(-owner if kind == _F_OWNER_GROUP else owner)
    return call.integer(2) if command == _F_SETOWN else 0


def _pid_behind(caller: int, descriptor: int) -> int:
    """The descriptor is a pidfd, or a folder of /proc."""
    try:
        details = host.read(f"/proc/{caller}/fdinfo/{descriptor}")
        number = details.partition("\nPid:")[2] or os.readlink(f"/proc/{caller}/fd/{descriptor}")
        pid = int(number.split()[0].rpartition("/")[2])
    except (OSError, ValueError):
        raise OSError(errno.EBADF, "not a process") from None
    if pid < 0:
        raise OSError(errno.ESRCH, "the process has ended")
    return pid or -1


def _parent_and_group(pid: int) -> tuple[int, int]:
    try:
        _, parent, group = host.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:3]
    except (OSError, ValueError):
        raise OSError(errno.ESRCH, "no such process") from None
    return int(parent), int(group)


def _is_inside(pid: int) -> bool:
    broker, ancestor = os.getpid(), pid
    while ancestor > 1:
        try:
            ancestor = _parent_and_group(ancestor)[0]
        except ProcessLookupError:
            if ancestor == pid:
                raise
            # That ancestor has just ended, or /proc hides it as another user's.
            with contextlib.suppress(ProcessLookupError):
                os.getpgid(ancestor)
                return False
            ancestor = pid
        if ancestor == broker:
            return True
    return False


def _is_group_inside(group: int) -> bool:
    """The sandbox began with setsid, so no group has members on both sides."""
    with contextlib.suppress(ProcessLookupError):
        return _is_inside(group)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if _parent_and_group(pid)[1] == group:
                return _is_inside(pid)
    raise OSError(errno.ESRCH, "no such group")
