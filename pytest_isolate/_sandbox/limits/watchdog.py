"""The watchdog's rounds, and its answers to the supervisor."""

import math
from collections.abc import Mapping

from pytest_isolate._linux import process_usage
from pytest_isolate._linux.process_usage import Footprint
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import watchdog_messages as messages
from pytest_isolate._sandbox.limits.membership import Membership
from pytest_isolate._sandbox.limits.memory import AddedMemory

# The next round comes before a hog of this speed could reach a limit, within these bounds.
_BYTES_PER_SECOND, _TASKS_PER_SECOND = 8 * 2**30, 10_000
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.05
_SURGE_PROCESSES = 16
_PEAK_PAUSE_SECONDS, _PEAK_MARGIN = 0.25, 1.1
_MOST_PIDS_LISTED = 10_000
_NOTHING = Footprint(0, 0, 0, False)

_Tree = Mapping[int, Footprint]


class _Account:
    """One group's limits and counters, or the whole sandbox's."""

    def __init__(self, leader: int, limits: Limits) -> None:
        inherited = process_usage.footprint(leader) or _NOTHING
        self.memory = AddedMemory(leader, inherited)
        self._most_bytes = limits.memory_bytes or math.inf
        # As in a cgroup, a process may keep the threads that it came with.
        self._most_tasks = max(limits.pids or math.inf, inherited.tasks)
        self._bytes = self.tasks = 0
        self.usage = Usage()
        self.is_doomed = False
        self.peak_bytes, self._next_peak = 0, 0.0

    def count(self, tree: _Tree) -> None:
        self.tasks, self._bytes = _tasks(tree), self.memory.at_most(tree)
        if self._bytes > self._most_bytes and not self.has_too_many_tasks():
            self._bytes = self.memory.at_least(tree, self._most_bytes)

    def look_for_peak(self, tree: _Tree) -> None:
        """After `count`. An exact reading is slow, so it is taken only where it may be a new peak."""
        if self._bytes > _PEAK_MARGIN * self.peak_bytes and time.monotonic() > self._next_peak:
            self.peak_bytes = max(self.peak_bytes, self.memory.at_least(tree))
            self._next_peak = time.monotonic() + _PEAK_PAUSE_SECONDS

    def has_too_many_tasks(self, margin: int = 0) -> bool:
        return self.tasks > self._most_tasks + margin

    def has_too_much_memory(self) -> bool:
        return self._bytes > self._most_bytes

    def seconds_to_a_limit(self) -> float:
        return min(
            (self._most_bytes - self._bytes) / _BYTES_PER_SECOND,
            (self._most_tasks - self.tasks) / _TASKS_PER_SECOND,
        )

    def blame_for_tasks(self) -> None:
        self.is_doomed, self.usage = True, Usage(refused_forks=1, killed_at_tasks=self.tasks)

    def blame_for_memory(self) -> None:
        self.is_doomed, self.usage = True, Usage(peak_memory_bytes=self._bytes, memory_kills=1)


class Watchdog:
    """A group that passes a limit is killed whole. Past a ceiling, the group that holds the most is."""

    def __init__(self, ceilings: Limits) -> None:
        self._ceilings = ceilings
        self._membership = Membership()
        self._accounts: dict[int, _Account] = {}
        self._whole: _Account | None = None
        self._next_round = 0.0
        self._processes = 0

    def answer(self, request: object) -> messages.Reading:
        match request:
            case messages.Watch(tag, pid, limits):
                self._membership.admit(pid, tag)
                self._whole = self._whole or _Account(pid, self._ceilings)
                account = self._accounts.setdefault(tag, _Account(pid, limits))
                self._next_round = min(self._next_round, time.monotonic() + _pause(account))
                return messages.Reading(account.usage, [pid])
            case messages.ReadPeak() if self._whole:
                return messages.Reading(Usage(self._whole.peak_bytes), [])
            case messages.Read(tag) | messages.Kill(tag) | messages.Forget(tag) if tag in self._accounts:
                account = self._accounts[tag]
                account.is_doomed |= isinstance(request, messages.Kill)
                self._membership.refresh()
                tree = self._check(tag)
                living = [pid for pid, one in tree.items() if one.is_alive]
                if isinstance(request, messages.Forget) and not living:
                    del self._accounts[tag]
                    self._membership.forget(tag)
                return messages.Reading(
                    account.usage._replace(tasks=_tasks(tree)), living[:_MOST_PIDS_LISTED]
                )
        return messages.Reading(Usage(), [])

    def patrol(self) -> float:
        """Make a round if one is due. Returns the seconds until the next."""
        if self._whole is None:
            return _LONGEST_PAUSE_SECONDS
        if time.monotonic() >= self._next_round:
            pause = self._make_round(self._whole)
            self._next_round = time.monotonic() + pause
        return max(0, self._next_round - time.monotonic())

    def _make_round(self, whole: _Account) -> float:
        started, before = time.process_time(), self._processes
        self._membership.refresh()
        self._processes = sum(map(len, self._membership.groups.values()))
        if self._processes - before >= _SURGE_PROCESSES:
            self._check_surge(whole)
            return _SHORTEST_PAUSE_SECONDS
        trees = {tag: self._check(tag) for tag in self._accounts}
        self._check_ceilings(whole, {tag: trees[tag] for tag in trees if not self._accounts[tag].is_doomed})
        pause = min(map(_pause, (whole, *self._accounts.values())))
        # Rounds take at most a quarter of a core, however much there is to count.
        return max(pause, 3 * (time.process_time() - started))

    def _check_surge(self, whole: _Account) -> None:
        """A fork bomb leaves us too little of a core to read each process, so go by their number alone.

        The margin allows for those that ended while they were being listed.
        """
        for tag, account in self._accounts.items():
            account.tasks = len(self._membership.groups[tag])
            if not account.is_doomed and account.has_too_many_tasks(_SURGE_PROCESSES):
                account.blame_for_tasks()
        spared = [account for account in self._accounts.values() if not account.is_doomed]
        whole.tasks = sum(account.tasks for account in spared)
        if whole.has_too_many_tasks(_SURGE_PROCESSES):
            max(spared, key=lambda account: account.tasks).blame_for_tasks()
        for tag, account in self._accounts.items():
            if account.is_doomed:
                self._membership.kill(tag)

    def _check(self, tag: int) -> _Tree:
        account = self._accounts[tag]
        if account.is_doomed:
            self._membership.kill(tag)
        tree = {pid: one for pid in self._membership.groups[tag] if (one := process_usage.footprint(pid))}
        if not account.is_doomed:
            account.count(tree)
            if account.has_too_many_tasks():
                account.blame_for_tasks()
            elif account.has_too_much_memory():
                account.blame_for_memory()
            if account.is_doomed:
                self._membership.kill(tag)
        return tree

    def _check_ceilings(self, whole: _Account, trees: Mapping[int, _Tree]) -> None:
        whole.count(everything := {pid: one for tree in trees.values() for pid, one in tree.items()})
        whole.look_for_peak(everything)
        if whole.has_too_many_tasks():
            culprit = max(trees, key=lambda tag: self._accounts[tag].tasks)
            self._accounts[culprit].blame_for_tasks()
        elif whole.has_too_much_memory():
            culprit = max(trees, key=lambda tag: self._accounts[tag].memory.at_least(trees[tag]))
            self._accounts[culprit].blame_for_memory()
        else:
            return
        self._membership.kill(culprit)


def _tasks(tree: _Tree) -> int:
    return sum(one.tasks for one in tree.values())


def _pause(account: _Account) -> float:
    return min(max(account.seconds_to_a_limit(), _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
