"""Tests that run in the session itself, which then counts as their child."""

import dataclasses
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private, rerunfailures, stdlib_repair, syrupy
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux import owner_tags, processes
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Result
from pytest_isolate._protocol import endings
from pytest_isolate._session import hints, network_hints, notices, report_log, touches
from pytest_isolate._session.attempt import Attempt, Subject
from pytest_isolate._session.moves import Move
from pytest_isolate._session.own_limits import OwnLimits
from pytest_isolate._session.planning import Plan
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.supervision import Supervision


@dataclasses.dataclass
class _Running:
    item: pytest.Item
    plan: Plan
    move: Move | None
    started: float
    owner: int
    attempt: Attempt | None = None
    is_overdue: bool = False
    needs_new_deadline: bool = False
    has_raised: bool = False
    reports_of_round: list[pytest.TestReport] = dataclasses.field(default_factory=list)


class InSessionTests:
    def __init__(
        self,
        config: pytest.Config,
        supervisor: Supervision,
        log: ReportLog,
        policy: Policy,
        seen: touches.Touches,
    ) -> None:
        self._config, self._supervisor, self._log = config, supervisor, log
        self._is_session_scope = policy.scope == "session"
        self._fail_on, self._touches = policy.fail_on, seen
        self._surroundings = supervisor.link.surroundings
        self._level = self._surroundings.achieved.level
        self._execute = pytest_private.hook_executor(config)
        self._limits = OwnLimits(supervisor.link)
        self._running: _Running | None = None
        self._last: Attempt | None = None
        self._pid = 0

    def _take_over(self) -> None:
        self._pid, hook = os.getpid(), self._config.hook
        pytest_private.intercept(hook.pytest_runtest_makereport, self._on_outcome)
        pytest_private.intercept(hook.pytest_runtest_logreport, self._on_report)
        if threading.current_thread() is threading.main_thread():
            signal.signal(endings.INTERRUPT_SIGNAL, self._on_deadline)

    def run(
        self,
        item: pytest.Item,
        plan: Plan,
        protocol: Callable[[], object],
        move: Move | None = None,
        is_start_logged: bool = False,
    ) -> Attempt | None:
        """Returns the test's last attempt, unless it logged none."""
        __tracebackhide__ = True
        if not self._pid:
            self._take_over()
        if is_start_logged:
            pytest_private.skip_next_call(self._config.hook.pytest_runtest_logstart)
        self._limits.enter(plan.limits, item.nodeid)
        self._limits.start_test()
        self._supervisor.on_own_test(item, plan)
        owner = touches.start_test(item.nodeid)
        self._running, self._last = _Running(item, plan, move, time.monotonic(), owner), None
        try:
            protocol()
            syrupy.write_snapshots(self._config)
            return self._last
        finally:
            self._running = None
            owner_tags.set_tag(owner_tags.NOBODY)
            self._log.release_recorders()
            self._supervisor.on_own_test_end()
            if not self._is_session_scope:
                self._limits.leave()

    def on_wide_fixture(self, is_starting: bool) -> None:
        """As for a forked test, a moved test's limits are not meant for its wide fixtures."""
        if (running := self._running) and not self._is_session_scope:
            if is_starting:
                self._limits.leave()
            else:
                self._limits.enter(running.plan.limits, running.item.nodeid)

    def _on_deadline(self, number: int, frame: FrameType | None) -> None:
        """If this does not end the test, the supervisor ends the session."""
        __tracebackhide__ = True
        running = self._running
        if running is None or time.monotonic() - running.started < (running.plan.limits.timeout_seconds or 0):
            return  # it was meant for the test before
        running.is_overdue = running.needs_new_deadline = True
        # Anywhere else in pytest, an exception is an internal error.
        if any(pytest_private.catches_outcomes(outer) for outer, _ in traceback.walk_stack(frame)):
            pytest.fail("interrupted at the timeout")

    def _on_outcome(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        running = self._running
        if running is None:
            return self._execute(name, impls, arguments, first)
        if os.getpid() != self._pid and not known_plugins.is_forked_on_purpose(running.item):
            processes.exit_now(0)  # the test forked, and this is the copy
        if running.needs_new_deadline:  # for its teardown
            running.needs_new_deadline = False
            self._supervisor.on_own_test(running.item, running.plan)
        running.has_raised |= arguments["call"].excinfo is not None
        return stdlib_repair.make_report(
            arguments["call"], lambda: self._execute(name, impls, arguments, first)
        )

    def _on_report(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        running, report = self._running, arguments["report"]
        if running is None or report.nodeid != running.item.nodeid:
            return self._execute(name, impls, arguments, first)
        if running.attempt is None:
            running.attempt = Attempt(
                Subject.of(running.item), running.plan.limits, self._surroundings, time.time()
            )
            self._log.hold_back_recorders()
        attempt = running.attempt
        if running.move and running.move.first_failure:
            report.sections.append(("first attempt, in a forked child", running.move.first_failure))
        attempt.on_report(report)
        running.reports_of_round.append(report)
        if report.when == "teardown":
            is_repeated = rerunfailures.is_repeated(self._config, running.reports_of_round)
            # flaky may want several passes. They are judged as one, or it would count one that broke a limit.
            if running.has_raised or not is_repeated:
                # Our own logging of a corrected report has to pass straight through.
                self._running = running.attempt = None
                self._conclude(running, attempt, is_repeated)
                self._running, self._last = running, attempt
            running.has_raised, running.reports_of_round = False, []
        attempt.take_all()
        return self._execute(name, impls, arguments, first)

    def _conclude(self, running: _Running, attempt: Attempt, is_repeated: bool) -> None:
        item, usage, has_failed = running.item, self._limits.take_usage(), attempt.has_failed
        attempt.on_counters(usage)
        if running.is_overdue:
            running.is_overdue = False
            attempt.on_deadline()
            has_failed = True
            if is_repeated:  # with all of its time, as in a new child
                self._supervisor.on_own_test(item, running.plan)
        if has_failed or usage.memory_kills or usage.refused_forks:
            attempt.excuse = pytest_private.expected_failure(item)
        found = self._touches.of(running.owner, self._touches.left_by(running.owner, self._pid))
        attempt.on_touched(found.touched, self._fail_on)
        # As in a child, the last round answers for what all touched. An unknown plugin may yet add one.
        if not is_repeated and self._touches.log.has_events(running.owner):
            self._touches.log.forget(running.owner)
            touches.start_test(item.nodeid)
        ending = (attempt.conclude_repeated() if is_repeated else attempt.conclude(time.time())).ending
        result = Result(self._level, ending, usage.peak_memory_bytes or 0, max(0.0, usage.cpu_seconds or 0.0))
        attempt.stamp(report_log.properties_of(result, "session"))
        for report in attempt.own_failures:
            hints.add(report, self._surroundings, found.refused_changes, self._pid)
            refused = self._touches.refusals_behind(item, report, found)
            dialled = self._touches.dialled_behind(item, report, found)
            network_hints.add(report, refused, dialled, self._surroundings)
        teardown = attempt.phases["teardown"]
        teardown.__dict__.update(self._supervisor.notes(self._surroundings.achieved, []))
        unchecked = notices.unchecked(self._fail_on, self._surroundings.unwatched) if self._fail_on else []
        if (why := running.move.cause.words if running.move else running.plan.moved_for) or unchecked:
            notices.attach(teardown, [*([notices.moved(why)] if why else []), *unchecked])
        self._log.log_up_to_teardown(item, attempt)
        self._log.release_recorders()
        if self._config.hook.pytest_isolate_result.get_hookimpls():
            item.ihook.pytest_isolate_result(item=item, result=result)
