"""The session's side of a test that runs in a child: wide fixtures, the child, then the reports."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Literal, TypeVar

import pytest

from pytest_isolate._child.assignment import SessionSetUp, Wanted
from pytest_isolate._compat import (
    coverage,
    known_plugins,
    large_output,
    pytest_private,
    rerunfailures,
)
from pytest_isolate._compat.plugin_state.snapshot import Snapshot
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model import display
from pytest_isolate._model.errors import BadValue, Fault, Unavailable
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Ending, Result
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._session import hints, notices, report_log
from pytest_isolate._session.attempt import Attempt, Subject
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.child_monitor import ChildMonitor
from pytest_isolate._session.child_pool import ChildPool, ForkedChild
from pytest_isolate._session.deadline import Deadline
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.plugin_bridge import PluginBridge
from pytest_isolate._session.prefork import Prefork
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.supervision import NoSupervisor
from pytest_isolate._session.threads import SessionThreads
from pytest_isolate._session.wide_fixtures import WideFixtures

_MAX_REQUESTED_FIXTURES = 100
_T = TypeVar("_T")


@dataclasses.dataclass
class Turn:
    """One test's turn. `protocol` is what its child runs of pytest_runtest_protocol."""

    item: pytest.Item
    nextitem: pytest.Item | None
    plan: Plan
    protocol: list[Impl]
    set_up: SessionSetUp | None = None
    requested: list[Wanted] = dataclasses.field(default_factory=list)
    late_teardowns: list[pytest.TestReport] = dataclasses.field(default_factory=list)
    caught_warnings: list[warnings.WarningMessage] = dataclasses.field(default_factory=list)
    state_changes: list[tuple[Snapshot, messages.StateChanges]] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    result: Result | None = None
    notes: dict[str, object] = dataclasses.field(default_factory=dict)


class _BelowRequirement(Exception):
    """A child came out below the required level, so its test is not run."""


class ForkedTests:
    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        planner: Planner,
        spawner: Spawner,
        supervisor: NoSupervisor,
        log: ReportLog,
    ) -> None:
        self._config, self._policy, self._planner, self._spawner = config, policy, planner, spawner
        self._supervisor, self._log = supervisor, log
        self._wide = WideFixtures(planner, supervisor.on_fixture)
        threads = SessionThreads(pytest_private.is_xdist_worker() or hasattr(config, "workerinput"))
        self._pool = ChildPool(config, spawner, planner, self._wide, threads)
        self.prefork = Prefork(self._pool, spawner, planner, self._wide)
        self._plugins = PluginBridge()
        self._coverage = coverage.Measurements()
        self._is_prepared = self._preforks = False
        config.pluginmanager.register(self._wide)

    def _prepare(self) -> None:
        config, option = self._config, self._config.getoption
        self._is_prepared = True
        if not config.option.basetemp:
            pytest_private.base_temp(config)  # children have to agree on it
        large_output.truncate_floods(config)
        prints_as_it_goes = option("capture", "no") != "fd" or pytest_private.logs_live(config)
        is_followed = any(option(name, False) for name in ("usepdb", "trace", "setupshow"))
        self._pool.is_live = prints_as_it_goes or is_followed or known_plugins.has_unknown_observers(config)
        # What a plugin gathers or wraps for one test, the next test's child has to see.
        has_stateful_plugins = self._plugins.discover(config) or known_plugins.has_unknown_protocol_wrappers(
            config
        )
        self._preforks = not self._pool.is_live and not has_stateful_plugins

    def close(self) -> None:
        self.prefork.drop()
        self._pool.interrupt_all()
        self._coverage.hand_to_coverage()

    def run(self, turn: Turn) -> None:
        __tracebackhide__ = True
        item = turn.item
        if not self._is_prepared:
            self._prepare()
        self._log.start(item)
        try:
            if turn.plan.error:
                raise BadValue(turn.plan.error)
            attempt = self._attempt_until_settled(turn)
        except (BadValue, Unavailable) as error:
            attempt = _not_run(turn, "failed", str(error))
        except _BelowRequirement:
            attempt = _not_run(turn, "skipped", "pytest-isolate cannot isolate this test as required")
            item.session.shouldstop = "cannot isolate as required"
        self._finish(turn, attempt)

    def _attempt_until_settled(self, turn: Turn) -> Attempt:
        """A child may ask for a wide fixture and start over, and pytest-rerunfailures repeats a crash."""
        __tracebackhide__ = True
        item, crashes = turn.item, 0
        while True:
            attempt, conclusion = self._attempt(turn)
            assert attempt.verdict is not None
            if isinstance(conclusion, messages.NeedsFixture) and attempt.verdict.ending is Ending.COMPLETED:
                if len(turn.requested) == _MAX_REQUESTED_FIXTURES:
                    raise Fault(f"{item.nodeid} keeps asking for wide fixtures")
                turn.requested.append((conclusion.name, conclusion.position))
                self._discard(turn, attempt)
                continue
            crashes += attempt.has_died
            if not (attempt.has_died and rerunfailures.repeats_crash(item, attempt.phases["call"], crashes)):
                if rerunfailures.count_reruns(item, attempt.reports, crashes - attempt.has_died):
                    self._wide.forget_errors(item)
                return attempt
            attempt.turn_into_rerun()
            self._log.finish(item, attempt, ())
            self._log.start(item)

    def _discard(self, turn: Turn, attempt: Attempt) -> None:
        self._log.discard(turn.item, attempt)
        self._pool.inheritance.take_back()
        turn.caught_warnings.clear()
        turn.state_changes.clear()

    def _attempt(self, turn: Turn) -> tuple[Attempt, messages.Conclusion | None]:
        __tracebackhide__ = True
        item, pool = turn.item, self._pool
        if pool.working is None:
            self._order(self._find_child(turn), item, turn.nextitem, turn)
        child = pool.working
        if child is None or (child.item is not item and child.plan.node is child.item):
            raise Fault(f"a plugin ran {item.nodeid} out of turn")
        attempt = Attempt(Subject.of(item), turn.plan.limits, child.handle.surroundings, time.time())
        attempt.on_session_set_up(
            turn.set_up.seconds if turn.set_up else 0.0, pytest_private.take_sections(item)
        )
        if self._preforks and not child.lost_threads:
            self.prefork.top_up(item, turn.nextitem, turn.protocol)
        show = functools.partial(self._show, turn, child, attempt) if pool.is_live else None
        monitor = self._follow(child, item, attempt, Deadline(turn.plan.limits.timeout_seconds), show)
        conclusion = monitor.conclusion
        if isinstance(conclusion, messages.Exited | messages.Interrupted):
            self._release(child, monitor, turn, is_well=False)
            self._log.log_unfinished(item, attempt)
            if isinstance(conclusion, messages.Exited):
                pytest.exit(conclusion.reason, conclusion.status)
            raise KeyboardInterrupt
        if isinstance(conclusion, messages.Done):
            attempt.on_done(self._config.getoption("setuponly", False))
        ending = attempt.conclude(time.time()).ending
        turn.result = child.handle.result(ending, monitor.counters)
        turn.caught_warnings += monitor.warnings
        discarded = self._release(child, monitor, turn, is_well=ending is Ending.COMPLETED)
        turn.notes = self._supervisor.notes(child.handle.surroundings.achieved, discarded)
        attempt.stamp(report_log.properties_of(turn.result))
        for report in attempt.reports:
            if report.failed:
                hints.add(report, child.handle.surroundings, [thread.name for thread in child.lost_threads])
        return attempt, conclusion

    def _show(self, turn: Turn, child: ForkedChild, attempt: Attempt, monitor: ChildMonitor) -> None:
        _take_state_changes(turn, child, monitor)
        _apply_state_changes(turn)
        self._log.hold_back_recorders()
        self._log.log_up_to_teardown(turn.item, attempt)

    def _find_child(self, turn: Turn) -> ForkedChild:
        __tracebackhide__ = True
        item, plan, pool, wide = turn.item, turn.plan, self._pool, self._wide
        if not turn.requested and (waiting := self.prefork.take(item)):
            return waiting
        self.prefork.drop()
        needs_set_up = bool(turn.requested) or wide.needs_set_up(plan, item)
        if (shared := pool.shared) and plan.node is not item:
            is_its_test = plan.can_share_with(shared.plan)
            if is_its_test and not needs_set_up and shared.teardowns == wide.teardowns:
                return shared
            # One test with limits of its own can run beside it, but there is only one shared child at a time.
            if is_its_test or self._planner.sharing_after(plan, item, most=1):
                self._close_shared(turn)
        if needs_set_up:
            self._set_up(turn)
        if wide.needs_set_up_ahead(plan, item):
            self._in_session(turn, lambda: wide.set_up_ahead(plan, item))
        snapshot = self._plugins.snapshot([item, *self._planner.sharing_after(plan, item)])
        return pool.fork(item, plan, turn.protocol, turn.set_up, turn.requested, snapshot)

    def _set_up(self, turn: Turn) -> None:
        __tracebackhide__ = True
        earlier = turn.set_up or SessionSetUp({}, None, 0.0)
        hooks = None if turn.set_up else self._plugins.hooks_for(turn.item)
        call = self._in_session(turn, lambda: self._wide.set_up(turn.plan, turn.item, turn.requested, hooks))
        turn.set_up = SessionSetUp(
            hooks.replacements() if hooks else earlier.replaced_hooks,
            call.excinfo.value if call.excinfo else None,
            earlier.seconds + call.duration,
        )

    def _in_session(self, turn: Turn, action: Callable[[], _T]) -> _T:
        """Run project code here, under the warning filters and timers that the test itself has."""
        __tracebackhide__ = True
        self.prefork.make_way()
        self._supervisor.on_session_work(turn.item, turn.plan)
        wrappers = [
            impl
            for impl in turn.protocol
            if pytest_private.is_wrapper(impl) and known_plugins.is_understood(impl)
        ]
        step = pytest_private.implementation(lambda: [action()])
        results: list[_T] = pytest_private.hook_executor(self._config)(
            "pytest_runtest_protocol", [step, *wrappers], {"item": turn.item, "nextitem": None}, True
        )
        return results[0]

    def _order(self, child: ForkedChild, item: pytest.Item, nextitem: pytest.Item | None, turn: Turn) -> None:
        achieved, plan = child.handle.surroundings.achieved, self._planner.plan(item)
        assert plan is not None
        if required := self._supervisor.unmet(self._policy, achieved):
            child.handle.close()
            turn.notes = self._supervisor.refuse(display.refusal(required, achieved, item.nodeid), achieved)
            raise _BelowRequirement
        is_last = nextitem is None or plan.node is item or plan.node not in nextitem.listchain()
        is_last = is_last or not self._planner.sharing_after(plan, item, most=1)
        if child is self._pool.shared or not is_last:
            self._pool.shared = None if is_last else child
        # First, as the test might end the session at once and has to be the one that is blamed.
        self._supervisor.on_test(item, plan)
        self._pool.order(child, item, nextitem, is_last)

    def _follow(
        self,
        child: ForkedChild,
        item: pytest.Item,
        attempt: Attempt,
        deadline: Deadline,
        show: Callable[[ChildMonitor], None] | None,
    ) -> ChildMonitor:
        monitor = ChildMonitor(child.handle, item, attempt, deadline, show, self._supervisor.on_debugger)
        monitor.follow()
        self._pool.working = None
        if monitor.conclusion is not None:
            self._take_effects(item.session, monitor.conclusion.effects)
        return monitor

    def _release(self, child: ForkedChild, monitor: ChildMonitor, turn: Turn, is_well: bool) -> list[str]:
        """Close a child that has no more to do. Returns the files that were discarded with it."""
        turn.late_teardowns += monitor.late_teardowns
        _take_state_changes(turn, child, monitor)
        if child is self._pool.shared:
            if isinstance(monitor.conclusion, messages.Done):
                # The counters of one that passed a limit would condemn the next test too.
                return [] if is_well else self._close_shared(turn)
            self._pool.shared = None
        is_alone = is_well and monitor.conclusion is not None and monitor.counters.tasks == 1
        return child.handle.close(is_alone)

    def _take_effects(self, session: pytest.Session, effects: messages.Effects) -> None:
        self._pool.inheritance.random_state.count_users(effects.used_generators)
        if effects.stop_reason:
            session.shouldstop = effects.stop_reason
        if effects.fail_reason:
            session.shouldfail = effects.fail_reason
        if effects.coverage:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                self._coverage.add_plain(effects.coverage)
        if effects.pages is not None:
            self._spawner.pattern.learn(effects.pages)
        if effects.uncompiled_sources:
            self._supervisor.on_sources(effects.uncompiled_sources)

    def _close_shared(self, turn: Turn) -> list[str]:
        """Have the shared child finalise its fixtures, as a part of this test's teardown."""
        child, self._pool.shared = self._pool.shared, None
        assert child is not None
        self._pool.order_to_close(child)
        limits = child.plan.limits
        closing = Attempt(Subject.of(turn.item), limits, child.handle.surroundings, time.time())
        monitor = self._follow(child, turn.item, closing, Deadline(limits.timeout_seconds), None)
        if closing.has_died:
            closing.conclude(time.time())
            turn.late_teardowns.append(closing.phases["call"])
        return self._release(child, monitor, turn, is_well=False)

    def _finish(self, turn: Turn, attempt: Attempt) -> None:
        __tracebackhide__ = True
        item = turn.item
        self._undo_set_up_hooks(turn)
        _apply_state_changes(turn)
        if attempt.has_failed or any(report.failed for report in turn.late_teardowns):
            self.prefork.drop()  # they were forked from a session that had not seen this failure
        elif self._preforks and turn.result:
            self._start_next_early(turn, attempt)
        self._log.log_up_to_teardown(item, attempt)
        if self._pool.working is None:
            self._tear_down(turn)
        _apply_state_changes(turn)  # of a shared child that has just closed
        for report in turn.late_teardowns:
            attempt.merge_teardown(report)
        if turn.result:
            item.ihook.pytest_isolate_result(item=item, result=turn.result)
        attempt.phases["teardown"].__dict__.update(turn.notes)
        notices.attach(attempt.phases["teardown"], turn.notices)
        self._log.finish(item, attempt, turn.caught_warnings)
        pytest_private.forget_request(item)

    def _undo_set_up_hooks(self, turn: Turn) -> None:
        if due := self._plugins.take_due(turn.item, turn.nextitem):
            self._in_session(turn, lambda: self._plugins.undo(due, turn.item, turn.nextitem))

    def _start_next_early(self, turn: Turn, attempt: Attempt) -> None:
        """This test has passed and its child is gone, so the next can run while its reports are logged."""
        item, nextitem, session = turn.item, turn.nextitem, turn.item.session
        if (
            nextitem is None
            or session.shouldstop
            or session.shouldfail
            or self._planner.after(item) is not nextitem
        ):
            return
        if child := self.prefork.take(nextitem, after=item):
            self._supervisor.before_logging(attempt.phases.values())
            self._order(child, nextitem, self._planner.after(nextitem), turn)

    def _tear_down(self, turn: Turn) -> None:
        __tracebackhide__ = True
        item, shared = turn.item, self._pool.shared
        nextitem = None if item.session.shouldstop or item.session.shouldfail else turn.nextitem
        if shared and (nextitem is None or shared.plan.node not in nextitem.listchain()):
            self._close_shared(turn)
        if self._wide.needs_tear_down(item, nextitem):
            turn.late_teardowns.append(self._in_session(turn, lambda: self._wide.tear_down(item, nextitem)))
        self._supervisor.on_test_end()


def _not_run(turn: Turn, outcome: Literal["failed", "skipped"], why: str) -> Attempt:
    attempt = Attempt(Subject.of(turn.item), turn.plan.limits, None, time.time())
    attempt.on_not_run(outcome, why)
    attempt.conclude(time.time())
    turn.result = None
    return attempt


def _take_state_changes(turn: Turn, child: ForkedChild, monitor: ChildMonitor) -> None:
    if child.snapshot:
        turn.state_changes += ((child.snapshot, changes) for changes in monitor.state_changes)
    monitor.state_changes.clear()


def _apply_state_changes(turn: Turn) -> None:
    for snapshot, changes in turn.state_changes:
        snapshot.apply(changes)
        turn.notices += map(notices.lost_state, changes.lost)
    turn.state_changes.clear()
