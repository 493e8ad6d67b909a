"""The limits and counters of tests that run in the session itself."""

import contextlib

from pytest_isolate._linux import rlimits
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol.control_client import ControlClient, Counters
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._session import child_handle

_NO_LIMITS = Limits()


class OwnLimits:
    """The session has its own group, so that a kill at a limit spares the restarter and other workers."""

    def __init__(self, link: ControlClient) -> None:
        self._link = link
        self._limits: Limits | None = None
        self._group: Counters | None = None
        self._rlimits = contextlib.ExitStack()
        self._before = Usage()
        self._events = ""
        self._cpu_seconds = 0.0

    def enter(self, limits: Limits, nodeid: str) -> None:
        """Unless it is under these already. Memory is counted from here."""
        limits = Limits(limits.memory_bytes, limits.pids, limits.cpu_cores) if has_any(limits) else _NO_LIMITS
        if limits == self._limits:
            return
        self._limits, (achieved, ceilings, *_) = limits, self._link.surroundings
        if self._link.has_cgroups:
            self._group = self._link.regroup(OWN_TICKET, limits, nodeid)
            self._before, self._events = Usage(), self._group.events()
        self._rlimits.close()
        self._rlimits.enter_context(rlimits.restoring())
        # Not firm, as a later test or a marked test's child may be given more.
        rlimits.apply(child_handle.explicit(limits, ceilings), child_handle.by_rlimit(achieved), firm=False)

    def leave(self) -> None:
        self.enter(_NO_LIMITS, "session")

    def start_test(self) -> None:
        self._cpu_seconds = rlimits.own_usage().cpu_seconds or 0.0

    def take_usage(self) -> Usage:
        """What has been counted since the last call. The peak is the session's so far."""
        own, group = rlimits.own_usage(), self._group
        spent, self._cpu_seconds = (own.cpu_seconds or 0.0) - self._cpu_seconds, own.cpu_seconds or 0.0
        # Reading every counter would cost a trivial test a fifth of its time.
        if group is None or (self._limits is _NO_LIMITS and self._events and group.events() == self._events):
            return Usage(own.peak_memory_bytes, spent)
        before, now, self._events = self._before, group.usage(), group.events()
        self._before = now
        return now._replace(
            peak_memory_bytes=now.peak_memory_bytes or own.peak_memory_bytes,
            cpu_seconds=spent
            if now.cpu_seconds is None or self._limits is _NO_LIMITS
            else now.cpu_seconds - (before.cpu_seconds or 0.0),
            memory_kills=now.memory_kills - before.memory_kills,
            refused_forks=now.refused_forks - before.refused_forks,
        )


def has_any(limits: Limits) -> bool:
    return bool(limits.memory_bytes or limits.pids or limits.cpu_cores)
