"""The limits and counters of each test in a process that runs several: the session, or a shared child."""

from collections.abc import Callable

from pytest_isolate._linux import process_usage
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol.control_client import Counters

_NO_LIMITS = Limits()
# Moving a process stalls for 15 ms, so a group that has used less of its limit than this serves again.
_NEGLIGIBLE_SHARE = 1 / 64
_NOTHING = Usage(0, 0.0)


class SharedLimits:
    """`regroup` moves the process `pid` into a new group, where the host has any."""

    def __init__(
        self, group: Counters | None, regroup: Callable[[Limits, str], Counters] | None = None, pid: int = 0
    ) -> None:
        self._group, self._regroup, self._pid = group, regroup, pid
        self._limits = _NO_LIMITS if group else None
        self._tasks = self._added_bytes = 0
        self._last, self._total = Usage(), _NOTHING
        self._events = ""
        self._is_counted = True

    def hold(self, limits: Limits, nodeid: str, is_cumulative: bool = False) -> None:
        """They cover what the process adds from here on, or with `is_cumulative` since it first had them."""
        limits = (
            Limits(limits.memory_bytes, limits.pids, limits.cpu_cores) if _has_any(limits) else _NO_LIMITS
        )
        if self._regroup and (limits != self._limits or not (is_cumulative or self._is_as_new(limits))):
            self._read()
            own = process_usage.footprint(self._pid) if limits.pids else None
            self._limits, self._tasks, self._added_bytes = limits, own.tasks if own else 1, 0
            if limits.pids:  # the threads that it has already are not the test's
                limits = Limits(limits.memory_bytes, limits.pids + self._tasks - 1, limits.cpu_cores)
            self._group, self._last, self._events = self._regroup(limits, nodeid), Usage(), ""
        # Without limits, the test's own account is enough, and is far quicker to read.
        self._is_counted = limits is not _NO_LIMITS or not self._regroup

    def lift(self) -> None:
        self.hold(_NO_LIMITS, "session")

    def _is_as_new(self, limits: Limits) -> bool:
        # The watchdog may have missed a peak.
        peak, tasks = max(self._last.peak_memory_bytes or 0, self._added_bytes), self._last.tasks
        return (not limits.memory_bytes or peak <= _NEGLIGIBLE_SHARE * limits.memory_bytes) and (
            not limits.pids or tasks in (None, self._tasks)
        )

    def _read(self) -> None:
        if self._group is None:
            return
        if not self._is_counted:
            events, self._events = self._events, self._group.events()
            if events and events == self._events:
                return
        last, now, total = self._last, self._group.usage(), self._total
        risen = (now.peak_memory_bytes or 0) - (last.peak_memory_bytes or 0)
        spent = (now.cpu_seconds or 0.0) - (last.cpu_seconds or 0.0)
        self._last, self._total = (
            now,
            Usage(
                max(total.peak_memory_bytes or 0, risen * self._is_counted),
                (total.cpu_seconds or 0.0) + spent * self._is_counted,
                None,
                total.memory_kills + now.memory_kills - last.memory_kills,
                total.refused_forks + now.refused_forks - last.refused_forks,
                total.killed_at_tasks or now.killed_at_tasks,
            ),
        )

    def take_usage(self, own: Usage) -> tuple[Usage, Usage]:
        """The counters to judge the test by, and what it used. `own` is its process's account of that."""
        self._read()
        total, self._total = self._total, _NOTHING
        self._added_bytes += own.peak_memory_bytes or 0
        if total is _NOTHING:
            return total, own
        if total.memory_kills or total.refused_forks:
            self._limits = None  # in this group, a later crash would be put down to the limit
        peak = max(total.peak_memory_bytes or 0, own.peak_memory_bytes or 0)
        used = Usage(peak, total.cpu_seconds or own.cpu_seconds)
        return total._replace(peak_memory_bytes=max(peak, self._last.peak_memory_bytes or 0)), used


def _has_any(limits: Limits) -> bool:
    return bool(limits.memory_bytes or limits.pids or limits.cpu_cores)
