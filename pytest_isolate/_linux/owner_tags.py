"""Marking a process with the test, wide fixture or import that it works for: its owner.

The mark is the soft RLIMIT_RSS, which Linux does not enforce. Descendants inherit it, even those that detach
themselves, and other processes can read it. Its lowest bits tell one turn of an owner from the next.
"""

import contextlib
import itertools
import resource
from typing import Any
from zlib import crc32

from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os

NOBODY = 0
_TURNS = 256
_MAX_PIDS_TRIED = 500
_IS_OFFERED = host.is_linux()
_prlimit: Any = getattr(resource, "prlimit", None)  # taken now, as a test may patch it
_SOFT, _HARD = resource.getrlimit(resource.RLIMIT_RSS)
_TOP = _HARD if 0 <= _HARD < 2**62 else 2**62
_OWNERS = max(1, _TOP // (2 * _TURNS))
_turns = itertools.count(os.getpid())  # xdist's workers import the same files, each in a turn of its own
_run, _worker = os.getpid(), ""


def join_run(number: int, worker: str) -> None:
    """Without pid namespaces, another run's processes are in sight, and their owners have the same names."""
    global _run, _worker
    _run, _worker = number, worker


def owner_named(name: str) -> int:
    """The same in every process of a run."""
    data = f"{_run} {name}".encode("utf-8", "surrogatepass")
    return 1 + (crc32(data) << 32 | crc32(data[::-1])) % _OWNERS


def owner_of_test(nodeid: str) -> int:
    """Each worker has its own, as under --dist=each they run the same test at once."""
    return owner_named(f"{_worker} {nodeid}")


def new_tag(owner: int) -> int:
    return owner * _TURNS + next(_turns) % _TURNS


def owner_in(tag: int) -> int:
    return tag // _TURNS


def set_tag(tag: int, pid: int = 0) -> None:
    try:
        if _IS_OFFERED:
            _prlimit(pid, resource.RLIMIT_RSS, (_TOP - tag if tag else _SOFT, _HARD))
    except (OSError, ValueError):
        pass  # it has ended, or the host refuses


def tag_of(pid: int = 0) -> int:
    try:
        soft = _prlimit(pid, resource.RLIMIT_RSS)[0] if _IS_OFFERED else _SOFT
    except OSError:
        return NOBODY
    return _TOP - soft if soft != _SOFT and 0 <= soft < _TOP else NOBODY


class NewProcesses:
    """Finds an owner's processes among those that were started since the last look, without listing all."""

    def __init__(self) -> None:
        self._marked = 0

    def owned_by(self, owner: int) -> list[int]:
        """Threads are among them."""
        before, latest = self._marked, _latest_pid()
        self._marked = latest
        is_short = before and 0 <= latest - before <= _MAX_PIDS_TRIED
        pids = range(before + 1, latest + 1) if is_short else all_pids()
        return [pid for pid in pids if owner_in(tag_of(pid)) == owner]


def all_owners() -> set[int]:
    return {owner_in(tag_of(pid)) for pid in all_pids()} - {NOBODY}


def all_owned_by(owner: int) -> list[int]:
    return [pid for pid in all_pids() if owner_in(tag_of(pid)) == owner]


def all_pids() -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return []


def _latest_pid() -> int:
    """0 where the host does not tell."""
    try:
        file = os.open("/proc/loadavg", os.O_RDONLY)
    except OSError:
        return 0
    try:
        return int(os.read(file, 128).rpartition(b" ")[2])
    finally:
        os.close(file)
