"""Tests that run in the session itself, which then counts as their child."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private, stdlib_repair
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux import processes, rlimits
from pytest_isolate._linux.cgroups.base import Cgroup
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Result, Usage
from pytest_isolate._protocol.control_client import cgroup_granted
from pytest_isolate._session import child_handle, hints, report_log
from pytest_isolate._session.attempt import Attempt, Subject
from pytest_isolate._session.planning import Plan
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.supervision import Supervision
from pytest_isolate._supervisor.control_server import OWN_TICKET


class InSessionTests:
    def __init__(
        self, config: pytest.Config, policy: Policy, supervisor: Supervision, log: ReportLog
    ) -> None:
        self._config, self._supervisor, self._log = config, supervisor, log
        link = supervisor.link
        self._surroundings, self._pid = link.surroundings, link.pid
        self._level = link.surroundings.achieved.level
        self._execute = pytest_private.hook_executor(config)
        self._running: tuple[pytest.Item, Plan] | None = None
        self._attempt: Attempt | None = None
        self._is_intercepting = False
        self._cgroup: Cgroup | None = None
        self._before = Usage()
        limits = policy.limits
        if policy.scope == "session" and (limits.memory_bytes or limits.pids or limits.cpu_cores):
            achieved, ceilings, *_ = link.surroundings
            if link.has_cgroups:
                self._cgroup = cgroup_granted(
                    link.admit(link.request_admission(OWN_TICKET, limits, "session"))
                )
            # A marked test's child may still be given more.
            rlimits.apply(
                child_handle.explicit(limits, ceilings), child_handle.by_rlimit(achieved), firm=False
            )

    def run(self, item: pytest.Item, plan: Plan, protocol: Callable[[], object]) -> object:
        __tracebackhide__ = True
        if not self._is_intercepting:
            self._is_intercepting = True
            pytest_private.intercept(self._config.hook.pytest_runtest_makereport, self._on_outcome)
            pytest_private.intercept(self._config.hook.pytest_runtest_logreport, self._on_report)
        self._supervisor.on_test(item, plan)
        self._running, self._before = (item, plan), self._usage()
        try:
            return protocol()
        finally:
            self._running = self._attempt = None
            self._log.release_recorders()
            self._supervisor.on_test_end()

    def _usage(self) -> Usage:
        return self._cgroup.usage() if self._cgroup else rlimits.own_usage()

    def _on_outcome(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        if self._running is None:
            return self._execute(name, impls, arguments, first)
        if os.getpid() != self._pid and not known_plugins.is_forked_on_purpose(self._running[0]):
            processes.exit_now(0)  # the test forked, and this is the copy
        return stdlib_repair.make_report(
            arguments["call"], lambda: self._execute(name, impls, arguments, first)
        )

    def _on_report(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        running, report = self._running, arguments["report"]
        if running is None or report.nodeid != running[0].nodeid:
            return self._execute(name, impls, arguments, first)
        item, plan = running
        if self._attempt is None:
            self._attempt = Attempt(Subject.of(item), plan.limits, self._surroundings, time.time())
            self._log.hold_back_recorders()
        attempt = self._attempt
        attempt.on_report(report)
        if report.when == "teardown":
            # Our own logging of a corrected report has to pass straight through.
            self._running = self._attempt = None
            self._conclude(item, attempt)
            self._running = running
        attempt.take_all()
        return self._execute(name, impls, arguments, first)

    def _conclude(self, item: pytest.Item, attempt: Attempt) -> None:
        before, usage = self._before, self._usage()
        self._before = usage
        counters = usage._replace(
            memory_kills=usage.memory_kills - before.memory_kills,
            refused_forks=usage.refused_forks - before.refused_forks,
        )
        attempt.on_counters(counters)
        has_failed = attempt.has_failed
        if has_failed or counters.memory_kills or counters.refused_forks:
            attempt.excuse = pytest_private.expected_failure(item)
        ending = attempt.conclude(time.time()).ending
        spent = max(0.0, (usage.cpu_seconds or 0.0) - (before.cpu_seconds or 0.0))
        result = Result(self._level, ending, usage.peak_memory_bytes or 0, spent)
        attempt.stamp(report_log.properties_of(result))
        for report in attempt.reports if has_failed else ():
            if report.failed:
                hints.add(report, self._surroundings, [])
        attempt.phases["teardown"].__dict__.update(self._supervisor.notes(self._surroundings.achieved, []))
        self._log.log_up_to_teardown(item, attempt)
        self._log.release_recorders()
        if self._config.hook.pytest_isolate_result.get_hookimpls():
            item.ihook.pytest_isolate_result(item=item, result=result)
