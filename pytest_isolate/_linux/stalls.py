"""Telling whether a process waits for something that only another of its own threads could give it."""

import contextlib
import struct

from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os

_GENERIC_CALLS = {63: "read", 98: "futex", 73: "ppoll", 22: "epoll_wait", 441: "epoll_pwait2"}
_CALLS = {
    "x86_64": {
        0: "read",
        202: "futex",
        7: "poll",
        271: "ppoll",
        232: "epoll_wait",
        281: "epoll_wait",
        441: "epoll_pwait2",
    },
    **dict.fromkeys(("aarch64", "riscv64", "loongarch64"), _GENERIC_CALLS),
}.get(os.uname().machine, {})
_FUTEX_PRIVATE = 128
_FOREVER = 0xFFFFFFFF  # -1 as an int
_POLL_ENTRY = struct.Struct("ihh")
_MAX_POLLED = 1024


def is_stalled(pid: int) -> bool:
    """Every thread sleeps, with no timeout, on a lock or on descriptors that lead nowhere else."""
    if not host.is_linux():
        return False
    with contextlib.suppress(OSError, ValueError, struct.error):
        return all(_waits_on_itself(pid, thread) for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def _waits_on_itself(pid: int, thread: str) -> bool:
    number, *rest = host.read(f"/proc/{pid}/task/{thread}/syscall").split()
    arguments = [int(word, 16) for word in rest]
    match _CALLS.get(int(number)) if number.isdigit() else None:
        case "futex":
            return bool(arguments[1] & _FUTEX_PRIVATE) and not arguments[3]
        case "read":
            return _are_internal(pid, [arguments[0]])
        case "poll" if arguments[2] & _FOREVER == _FOREVER:
            return _are_internal(pid, _polled(pid, *arguments[:2]))
        case "ppoll" if not arguments[2]:
            return _are_internal(pid, _polled(pid, *arguments[:2]))
        case "epoll_wait" if arguments[3] & _FOREVER == _FOREVER:
            return _are_internal(pid, _watched_by(pid, arguments[0]))
        case "epoll_pwait2" if not arguments[3]:
            return _are_internal(pid, _watched_by(pid, arguments[0]))
    return False


def _polled(pid: int, address: int, count: int) -> list[int]:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        entries = os.pread(memory, min(count, _MAX_POLLED) * _POLL_ENTRY.size, address)
    finally:
        os.close(memory)
    return [descriptor for descriptor, _, _ in _POLL_ENTRY.iter_unpack(entries) if descriptor >= 0]


def _watched_by(pid: int, epoll: int) -> list[int]:
    lines = host.read(f"/proc/{pid}/fdinfo/{epoll}").splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("tfd:")]


def _are_internal(pid: int, descriptors: list[int]) -> bool:
    """Eventfds, and at most one socket pair of which it holds both ends, as an event loop does."""
    targets = [os.readlink(f"/proc/{pid}/fd/{descriptor}") for descriptor in descriptors]
    others = [target for target in targets if target != "anon_inode:[eventfd]"]
    if len(others) != 1:
        return bool(targets) and not others
    rows = (line.split() for line in host.read(f"/proc/{pid}/net/unix").splitlines())
    inodes = [int(row[6]) for row in rows if len(row) == 7 and row[6].isdigit()]  # those with no name
    held = {os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")}
    # The two ends of a pair are made together, so their numbers are next to each other.
    return any(
        f"socket:[{inode}]" == others[0] and held & {f"socket:[{inode - 1}]", f"socket:[{inode + 1}]"}
        for inode in inodes
    )
