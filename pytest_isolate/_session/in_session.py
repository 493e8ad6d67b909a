"""Tests that run in the session itself, which then counts as their child."""

import contextlib
import functools
import math
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import pytest

from pytest_isolate._explain import touches
from pytest_isolate._linux import owner_tags, processes
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._linux.usage_meter import UsageMeter
from pytest_isolate._plugins import known_plugins, rerunfailures, syrupy
from pytest_isolate._protocol import traces
from pytest_isolate._protocol.child_messages import InFixture
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._pytest_api import pytest_private, stdlib_repair
from pytest_isolate._pytest_api.pytest_private import Impl
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._session.reporting.attempt import Attempt, Subject
from pytest_isolate._session.reporting.finishing import Process, finish_test
from pytest_isolate._session.shared_limits import SharedLimits
from pytest_isolate._session.supervision import Supervision
from pytest_isolate._session.turn import Turn, TurnContext

_CORES = os.cpu_count() or 1


class InSession:
    """Passes pytest's reports, and the supervisor's signal, to the turn of the test that is running.

    The session gets a group of its own, so that a kill at a limit spares the restarter and other workers.
    """

    def __init__(self, config: pytest.Config, supervisor: Supervision, seen: touches.Touches) -> None:
        link, hook = supervisor.link, config.hook
        self.supervisor, self.meter = supervisor, UsageMeter()
        self.process = Process(os.getpid(), "session", link.sandbox_facts, seen)
        regroup = functools.partial(link.regroup, OWN_TICKET) if link.has_cgroups else None
        self.limits = SharedLimits(None, regroup, os.getpid())
        self.turn: SessionTurn | None = None
        self._execute = pytest_private.hook_executor(config)
        pytest_private.intercept(hook.pytest_runtest_makereport, self._on_outcome)
        pytest_private.intercept(hook.pytest_runtest_logreport, self._on_report)
        if threading.current_thread() is threading.main_thread():
            signal.signal(traces.INTERRUPT_SIGNAL, self._on_deadline)

    def _on_deadline(self, number: int, frame: FrameType | None) -> None:
        """If this does not end the test, the supervisor ends the session."""
        __tracebackhide__ = True
        # Anywhere else in pytest, an exception is an internal error.
        is_caught = any(pytest_private.catches_outcomes(outer) for outer, _ in traceback.walk_stack(frame))
        if self.turn and self.turn.on_deadline() and is_caught:
            pytest.fail("interrupted at the timeout")

    def _on_outcome(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        if self.turn is None:
            return self._execute(name, impls, arguments, first)
        if os.getpid() != self.process.pid and not known_plugins.is_forked_on_purpose(arguments["item"]):
            processes.exit_now(0)  # the test forked, and this is the copy
        self.turn.on_outcome(arguments["call"])
        return stdlib_repair.make_report(
            arguments["call"], lambda: self._execute(name, impls, arguments, first)
        )

    def _on_report(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        # Our own logging of a corrected report has to pass straight through.
        turn, self.turn = self.turn, None
        try:
            if turn:
                turn.on_report(arguments["report"])
        finally:
            self.turn = turn
        return self._execute(name, impls, arguments, first)


class SessionTurn(Turn):
    def __init__(
        self,
        run: TurnContext,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        session: InSession,
    ) -> None:
        super().__init__(run, item, nextitem, plan)
        self._session, self._process = session, session.process
        if plan.limits.cpu_cores:
            limited = child_handle.with_limits(self._process.sandbox_facts, plan.limits)
            self._process = self._process._replace(sandbox_facts=limited)
        # With that scope named, the run's limits are the session's, as they would be a shared child's.
        policy = self._policy
        self._is_cumulative = (
            policy.names_scope and policy.scope == "session" and plan.has_limits(policy.limits)
        )
        self._rlimits = contextlib.ExitStack()
        self._attempt: Attempt | None = None
        self._reports_of_round: list[pytest.TestReport] = []
        self._started, self._owner = time.monotonic(), owner_tags.NOBODY
        self._overdue_after = 0.0  # seconds, if it is
        self._needs_new_deadline = self._has_raised = False

    def run(self, protocol: Callable[[], object]) -> None:
        __tracebackhide__ = True
        session, item, wide = self._session, self._item, self._children.wide
        self._hold_limits()
        session.supervisor.on_own_test(item, self._plan)
        self._owner = touches.start_test(item.nodeid)
        session.meter.start()
        session.turn, usual, wide.tell = self, wide.tell, self._on_fixture
        try:
            protocol()
            syrupy.write_snapshots(item.config)
            self._log.log_warnings(item, self._warnings)
        finally:
            session.turn, wide.tell = None, usual
            self._rlimits.close()
            owner_tags.set_tag(owner_tags.NOBODY)
            self._log.release_recorders()
            session.supervisor.on_test_end()

    def _hold_limits(self) -> None:
        limits = self._plan.limits
        self._session.limits.hold(limits, self._item.nodeid, self._is_cumulative)
        self._rlimits.enter_context(child_handle.soft_rlimits(limits, self._process.sandbox_facts))

    def _on_fixture(self, event: InFixture) -> None:
        """A test's limits are not meant for its wide fixtures, and nor is what they use its own."""
        self._supervisor.on_fixture(event.words)
        self._session.meter.count(is_counted=not event.words)
        if not self._is_cumulative:
            self._rlimits.close()
            if event.words:
                self._session.limits.lift()
            else:
                self._hold_limits()

    def on_deadline(self) -> bool:
        """Returns False if the signal was meant for the test before."""
        elapsed, cpu_time = time.monotonic() - self._started, self._process.sandbox_facts.cpu_time
        if elapsed < min(self._plan.limits.timeout_seconds or math.inf, (cpu_time or math.inf) / _CORES):
            return False
        self._overdue_after, self._needs_new_deadline = self._overdue_after or elapsed, True
        return True

    def on_outcome(self, call: pytest.CallInfo[None]) -> None:
        if self._needs_new_deadline:  # for its teardown
            self._needs_new_deadline = False
            self._session.supervisor.on_own_test(self._item, self._plan)
        self._has_raised |= call.excinfo is not None

    def on_report(self, report: pytest.TestReport) -> None:
        item = self._item
        if report.nodeid != item.nodeid:
            return
        if self._attempt is None:
            self._attempt = Attempt(
                Subject.of(item), self._plan.limits, self._process.sandbox_facts, time.time()
            )
            self._log.hold_back_recorders()
        attempt = self._attempt
        attempt.on_report(report)
        self._reports_of_round.append(report)
        if report.when == "teardown":
            is_repeated = rerunfailures.is_repeated(item.config, self._reports_of_round)
            # flaky may want several passes. They are judged as one, or it would count one that broke a limit.
            if self._has_raised or not is_repeated:
                self._attempt = None
                self._conclude(attempt, is_repeated)
            self._has_raised, self._reports_of_round = False, []
        attempt.take_all()

    def _conclude(self, attempt: Attempt, is_repeated: bool) -> None:
        item, session, process, seen = self._item, self._session, self._process, self._process.touches
        counters, used = session.limits.take_usage(session.meter.read())
        attempt.on_counters(counters)
        if self._overdue_after:
            attempt.on_deadline(self._overdue_after)
        if self._overdue_after or attempt.has_failed or counters.memory_kills or counters.refused_forks:
            attempt.xfail_reason = pytest_private.expected_failure(item)
        found = seen.of(self._owner, seen.left_by(self._owner, process.pid))
        result = finish_test(attempt, process, used, found, self._policy.fail_on, item, is_repeated)
        if is_repeated:  # with all of its time and memory, as in a new child
            session.supervisor.on_own_test(item, self._plan)
            session.limits.hold(self._plan.limits, item.nodeid, self._is_cumulative)
            session.meter.start()
        elif seen.log.has_events(self._owner):
            # As in a child, the last round answers for what all touched. An unknown plugin may yet add one.
            seen.log.forget(self._owner)
            touches.start_test(item.nodeid)
        self._overdue_after = 0.0
        self._complete(attempt, result, process.sandbox_facts, is_last_round=not is_repeated)
        self._log.release_recorders()
