"""Tests that run in the session itself, which then counts as their child."""

from collections.abc import Generator

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux import processes, rlimits
from pytest_isolate._linux.cgroups.base import Cgroup
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Result, Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.control_client import ControlClient, cgroup_granted
from pytest_isolate._protocol.endings import COMPLETED
from pytest_isolate._session import attempt, child_handle, child_monitor, hints
from pytest_isolate._supervisor.control_server import OWN_TICKET


class InSessionTests:
    def __init__(self, config: pytest.Config, policy: Policy, link: ControlClient) -> None:
        self._config, self._limits, self._surroundings = config, policy.limits, link.surroundings
        self._pid, self._observers = link.pid, config.hook.pytest_isolate_result
        self._level = link.surroundings.achieved.level
        self._item: pytest.Item | None = None
        self._is_registered = False
        self._cgroup: Cgroup | None = None
        self._before = Usage()
        self._verdict = COMPLETED
        self.notes: dict[str, object] = {}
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

    def begin(self, item: pytest.Item) -> None:
        if not self._is_registered:
            self._is_registered = True
            self._config.pluginmanager.register(self)
        self._item, self._verdict, self._before = item, COMPLETED, self._usage()

    def _usage(self) -> Usage:
        return self._cgroup.usage() if self._cgroup else rlimits.own_usage()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if item is self._item and os.getpid() != self._pid and not _is_forked_on_purpose(item):
            processes.exit_now(0)  # the test forked, and this is the copy
        report = yield
        if item is not self._item:
            return report
        if report.failed or (self._cgroup and report.when != "setup"):
            self._judge(item, report)
        if report.when == "teardown" or report.failed:
            usage = self._usage()
            spent = (usage.cpu_seconds or 0.0) - (self._before.cpu_seconds or 0.0)
            result = Result(self._level, self._verdict.ending, usage.peak_memory_bytes or 0, max(0.0, spent))
            attempt.stamp(report, attempt.properties_of(result))
            if report.when == "teardown":
                report.__dict__.update(self.notes)
                if self._observers.get_hookimpls():
                    item.ihook.pytest_isolate_result(item=item, result=result)
        return report

    def _judge(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if self._verdict is COMPLETED:
            usage = self._usage()
            since = usage._replace(
                memory_kills=usage.memory_kills - self._before.memory_kills,
                refused_forks=usage.refused_forks - self._before.refused_forks,
            )
            self._verdict = endings.by_counters(self._limits, self._surroundings.ceilings, since)
            if self._verdict is COMPLETED and report.failed:
                self._verdict = child_monitor.by_symptom(
                    pytest_private.failure_headline(report), self._limits, self._surroundings
                )
            if self._verdict is not COMPLETED:
                attempt.turn_into_failure(
                    item, report, self._verdict, "", pytest_private.expected_failure(item)
                )
        if report.failed:
            hints.add(report, self._surroundings, lost_threads=[])


def _is_forked_on_purpose(item: pytest.Item) -> bool:
    return item.config.pluginmanager.has_plugin("pytest_forked") and bool(
        item.config.getoption("forked", False) or item.get_closest_marker("forked")
    )
