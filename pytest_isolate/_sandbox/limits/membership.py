"""Which group each process of the host belongs to, if any."""

import contextlib
import signal

import psutil

from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os

_OUTSIDE = 0


class Membership:
    """Made before init is forked, when every process is still a stranger. Groups go by their tags."""

    def __init__(self) -> None:
        self._keeper = os.getpid()
        self._tag_of = dict.fromkeys(psutil.pids(), _OUTSIDE)
        self.groups: dict[int, set[int]] = {}

    def admit(self, pid: int, tag: int) -> None:
        self.groups.setdefault(tag, set())
        processes.set_tag(tag, pid)
        self._drop(pid)
        self._add(pid, tag)

    def forget(self, tag: int) -> None:
        for pid in self.groups.pop(tag):
            del self._tag_of[pid]

    def _add(self, pid: int, tag: int) -> None:
        self._tag_of[pid] = tag
        if tag != _OUTSIDE:
            self.groups[tag].add(pid)

    def _drop(self, pid: int) -> None:
        if tag := self._tag_of.pop(pid, _OUTSIDE):
            self.groups[tag].remove(pid)

    def refresh(self) -> None:
        listed = set(psutil.pids())
        for pid in self._tag_of.keys() - listed:
            self._drop(pid)
        for pid in sorted(listed - self._tag_of.keys()):
            if (tag := self._find_group(pid)) is not None:
                self._add(pid, tag)

    def _find_group(self, pid: int) -> int | None:
        """None if the process has gone, or if its parent is not placed yet."""
        if (tag := processes.tag_of(pid)) in self.groups:
            return tag
        try:
            parent, leader = psutil.Process(pid).ppid(), os.getpgid(pid)
        except psutil.AccessDenied:
            return _OUTSIDE
        except (psutil.Error, OSError):
            return None
        inits_group = next(iter(self.groups), _OUTSIDE)
        tag = inits_group if parent == self._keeper else self._tag_of.get(parent) if parent else _OUTSIDE
        # An orphan has init for its parent, but may still be in the process group of its test.
        return self._tag_of.get(leader) or tag if tag and tag == inits_group else tag

    def is_inside(self, pid: int) -> bool:
        """Look again, as a neighbour may have been given the pid of a process of ours that just ended."""
        return bool(self._find_group(pid))

    def process_groups(self, tag: int) -> list[int]:
        """Those that hold no process of any other group."""
        own: dict[int, int] = {}
        shared = {os.getpgid(0)}
        for other, pids in self.groups.items():
            for pid in pids:
                with contextlib.suppress(OSError):
                    if other == tag:
                        own.setdefault(os.getpgid(pid), pid)
                    else:
                        shared.add(os.getpgid(pid))
        return [leader for leader, pid in own.items() if leader not in shared and self.is_inside(pid)]

    def kill(self, tag: int) -> None:
        # No fork can outrun a signal to its whole process group.
        for leader in self.process_groups(tag):
            processes.send(-leader, signal.SIGKILL)
        for pid in filter(self.is_inside, self.groups[tag]):
            processes.send(pid, signal.SIGKILL)
