"""One attempt at a test in a child: finding the child, giving it the order, following it and closing it."""

import functools
from collections.abc import Callable

import pytest

from pytest_isolate._child.inheritance import Inheritance
from pytest_isolate._compat import (
    coverage,
    known_plugins,
    large_output,
    pytest_private,
    stateful_plugins,
)
from pytest_isolate._linux import owner_tags
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model import display
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Ending
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._session import (
    fork_hints,
    hints,
    network_hints,
    notices,
    repeated_imports,
    report_log,
    touches,
)
from pytest_isolate._session.attempt import Attempt, Subject
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.child_monitor import ChildMonitor
from pytest_isolate._session.child_pool import ChildPool, ForkedChild
from pytest_isolate._session.fixture_resources import FixtureResources
from pytest_isolate._session.moves import Cause, Move, Moves
from pytest_isolate._session.planning import Planner
from pytest_isolate._session.plugin_bridge import PluginBridge
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.session_work import SessionWork
from pytest_isolate._session.supervision import NoSupervisor
from pytest_isolate._session.threads import SessionThreads
from pytest_isolate._session.turn import Turn
from pytest_isolate._session.wide_fixtures import WideFixtures


class BelowRequirement(Exception):
    """A child came out below the required level, so its test is not run."""


class NeedsSession(Exception):
    """The test's wide fixtures have turned out to hold what no child can use. `turn.move` says what."""


class ChildAttempts:
    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        planner: Planner,
        spawner: Spawner,
        supervisor: NoSupervisor,
        log: ReportLog,
        measured: coverage.SessionCoverage,
    ) -> None:
        self._config, self._policy, self._planner, self._spawner = config, policy, planner, spawner
        self._supervisor, self._log = supervisor, log
        inheritance = Inheritance(config)
        self.resources = FixtureResources(config, inheritance.databases)
        self.moves = Moves(self.resources)
        self.wide = WideFixtures(planner, self.resources, supervisor.on_fixture, lambda: spawner.touches)
        threads = SessionThreads(pytest_private.is_xdist_worker() or hasattr(config, "workerinput"))
        self.pool = ChildPool(config, spawner, planner, self.wide, threads, inheritance)
        self._plugins = PluginBridge()
        self.work = SessionWork(self.wide, self._plugins, self.make_way, supervisor)
        self._coverage = measured
        self._owner = owner_tags.NOBODY  # of the test that was ordered last
        self._has_run_a_test = False
        config.pluginmanager.register(self.wide)

    def prepare(self) -> None:
        config, option = self._config, self._config.getoption
        if not config.option.basetemp:
            pytest_private.base_temp(config)  # children have to agree on it
        large_output.truncate_floods(config)
        prints_as_it_goes = option("capture", "no") != "fd" or pytest_private.logs_live(config)
        is_followed = any(option(name, False) for name in ("usepdb", "trace", "setupshow"))
        self.pool.is_live = prints_as_it_goes or is_followed or known_plugins.has_unknown_observers(config)
        self._plugins.discover(config)

    def close(self) -> None:
        self.pool.interrupt_all()

    def make_way(self) -> None:
        """Before the session runs project code."""
        self._spawner.settle()
        self.pool.inheritance.note_session_work()

    def make_way_for_a_test(self) -> None:
        """The session is about to run one itself."""
        self.make_way()
        self._has_run_a_test = True

    def attempt(self, turn: Turn) -> tuple[Attempt, messages.Conclusion | None]:
        __tracebackhide__ = True
        item, pool = turn.item, self.pool
        self._order(self._find_child(turn), item, turn.nextitem, turn)
        child = pool.working
        if child is None or (child.item is not item and child.plan.node is child.item):
            raise Fault(f"a plugin ran {item.nodeid} out of turn")
        attempt = Attempt(Subject.of(item), turn.plan.limits, child.handle.surroundings, time.time())
        attempt.on_session_set_up(
            turn.set_up.seconds if turn.set_up else 0.0, pytest_private.take_sections(item)
        )
        show = functools.partial(self._show, turn, child, attempt) if pool.is_live else None
        monitor = self._follow(child, item, attempt, show, turn.plan.may_move and bool(child.lost_threads))
        conclusion = monitor.conclusion
        if isinstance(conclusion, messages.Exited | messages.Interrupted):
            self._release(child, monitor, turn, is_well=False)
            self._log.log_unfinished(item, attempt)
            if isinstance(conclusion, messages.Exited):
                pytest.exit(conclusion.reason, conclusion.status)
            raise KeyboardInterrupt
        if isinstance(conclusion, messages.Done):
            attempt.on_done(self._config.getoption("setuponly", False))
        found = self._look_at_touches(child, monitor)
        attempt.on_touched(found.touched, self._policy.fail_on)
        ending = attempt.conclude(time.time()).ending
        turn.result = child.handle.result(ending, monitor.counters)
        turn.caught_warnings += monitor.warnings
        discarded = self._release(child, monitor, turn, is_well=ending is Ending.COMPLETED)
        turn.notes = self._supervisor.notes(child.handle.surroundings.achieved, discarded)
        if conclusion and conclusion.effects.import_seconds:
            turn.notes[repeated_imports.ATTRIBUTE] = repeated_imports.as_note(
                conclusion.effects.import_seconds
            )
        attempt.stamp(report_log.properties_of(turn.result, turn.plan.scope))
        if not isinstance(conclusion, messages.NeedsFixture):
            self._account_for_the_fork(turn, child, attempt, monitor, found)
            if not turn.move:  # otherwise its changes are still there when it starts over
                child.handle.touches.log.forget(self._owner)
        return attempt, conclusion

    def _look_at_touches(self, child: ForkedChild, monitor: ChildMonitor) -> touches.Findings:
        """A child of our own counts as a task until we have waited for it."""
        handle = child.handle
        is_alone = (
            monitor.counters.tasks == 1 and monitor.conclusion is not None and not handle.has_own_sandbox
        )
        return handle.touches.of(
            self._owner, () if is_alone else handle.touches.left_by(self._owner, handle.pid)
        )

    def _account_for_the_fork(
        self, turn: Turn, child: ForkedChild, attempt: Attempt, monitor: ChildMonitor, found: touches.Findings
    ) -> None:
        """Move the test if its child lacked something, or else say what that was."""
        item, lost = turn.item, child.lost_threads
        plugins = monitor.conclusion.effects.stateful_plugins if monitor.conclusion else ()
        failures = attempt.own_failures
        refusals = [child.handle.touches.refusals_behind(item, one, found) for one in failures]
        # The session would be refused too. A hang may yet be for want of a thread.
        is_refused = any(refusals) and not attempt.has_died
        if turn.plan.may_move:
            if plugins:
                turn.move = Move(Cause(stateful_plugins.reason(plugins)))
            elif monitor.is_stalled:
                turn.move = self.moves.after_stall(item, lost, attempt.trace)
            elif (
                failures
                and not is_refused
                and not (turn.set_up and turn.set_up.error)
                and not monitor.was_debugged
            ):
                turn.move = self.moves.after_failure(item, lost, attempt)
        if turn.move:
            return
        if used := sorted({*plugins, *self._planner.stateful_plugins.used_by(item)}):
            turn.notices += map(notices.forked_despite, used)
        turn.keeps_snapshots = bool(used) or attempt.has_died
        if lost:
            turn.notices += map(notices.lost_threads, self.moves.lost_by(item, lost))
        if self._policy.fail_on:
            turn.notices += notices.unchecked(self._policy.fail_on, child.handle.surroundings.unwatched)
        for report, refused in zip(failures, refusals, strict=True):
            hints.add(report, child.handle.surroundings, found.refused_changes, child.handle.pid)
            dialled = child.handle.touches.dialled_behind(item, report, found)
            network_hints.add(report, refused, dialled, child.handle.surroundings)
            if not is_refused:
                fork_hints.add(report, lost, [*self.resources.shared_with(item)])

    def _show(self, turn: Turn, child: ForkedChild, attempt: Attempt, monitor: ChildMonitor) -> None:
        if (
            attempt.has_failed
            and turn.plan.may_move
            and self.moves.could_follow(turn.item, child.lost_threads)
        ):
            return  # it may yet pass in the session
        _take_state_changes(turn, child, monitor)
        turn.apply_state_changes()
        self._log.hold_back_recorders()
        self._log.log_up_to_teardown(turn.item, attempt)

    def _find_child(self, turn: Turn) -> ForkedChild:
        __tracebackhide__ = True
        item, plan, pool, wide = turn.item, turn.plan, self.pool, self.wide
        needs_set_up = bool(turn.requested) or wide.needs_set_up(plan, item)
        if (shared := pool.shared) and plan.node is not item:
            is_its_test = plan.can_share_with(shared.plan)
            if is_its_test and not needs_set_up and shared.teardowns == wide.teardowns:
                return shared
            # One test with limits of its own can run beside it, but there is only one shared child at a time.
            if is_its_test or self._planner.sharing_after(plan, item, most=1):
                self.close_shared(turn)
        if needs_set_up:
            self.work.set_up(turn)
            if plan.may_move and (move := self.moves.foreseen(item)):
                turn.move = move
                raise NeedsSession
        self.work.set_up_for_later_tests(turn)
        if self._has_run_a_test:
            self._has_run_a_test = False
            self.resources.refresh()
        snapshot = self._plugins.snapshot([item, *self._planner.sharing_after(plan, item)])
        return pool.fork(item, plan, turn.protocol, turn.set_up, turn.requested, snapshot)

    def _order(self, child: ForkedChild, item: pytest.Item, nextitem: pytest.Item | None, turn: Turn) -> None:
        achieved, plan = child.handle.surroundings.achieved, self._planner.plan(item)
        assert plan is not None
        if required := self._supervisor.unmet(self._policy, achieved):
            child.handle.close()
            turn.notes = self._supervisor.refuse(display.refusal(required, achieved, item.nodeid), achieved)
            raise BelowRequirement
        is_last = nextitem is None or plan.node is item or plan.node not in nextitem.listchain()
        is_last = is_last or not self._planner.sharing_after(plan, item, most=1)
        if child is self.pool.shared or not is_last:
            self.pool.shared = None if is_last else child
        # First, as the test might end the session at once and has to be the one that is blamed.
        self._supervisor.on_test(item, plan)
        self._owner = touches.start_test(item.nodeid, child.handle.pid)
        self.pool.order(child, item, nextitem, is_last)

    def _follow(
        self,
        child: ForkedChild,
        item: pytest.Item,
        attempt: Attempt,
        show: Callable[[ChildMonitor], None] | None,
        watches_for_stall: bool = False,
    ) -> ChildMonitor:
        monitor = ChildMonitor(
            child.handle, item, attempt, self._supervisor, show, self._supervisor.on_debugger
        )
        monitor.watches_for_stall = watches_for_stall
        monitor.follow()
        self.pool.working = None
        if monitor.conclusion is not None:
            self._take_effects(item.session, monitor.conclusion.effects)
        return monitor

    def _release(self, child: ForkedChild, monitor: ChildMonitor, turn: Turn, is_well: bool) -> list[str]:
        """Close a child that has no more to do. Returns the files that were discarded with it."""
        turn.late_teardowns += monitor.late_teardowns
        _take_state_changes(turn, child, monitor)
        if child is self.pool.shared:
            if isinstance(monitor.conclusion, messages.Done):
                # The counters of one that passed a limit would condemn the next test too.
                return [] if is_well else self.close_shared(turn)
            self.pool.shared = None
        is_alone = is_well and monitor.conclusion is not None and monitor.counters.tasks == 1
        if child.handle.has_own_sandbox:
            turn.touched_by_others |= child.handle.touches.of_others()
        if is_alone and monitor.conclusion and monitor.conclusion.effects.has_new_mappings:
            child.handle.kill()  # a mapping holds its memory, and its file's lock, until the exit is over
        discarded = child.handle.close(is_alone)
        if not child.lost_threads:  # which may be using the files
            self.pool.inheritance.rewind_files()
        return discarded

    def _take_effects(self, session: pytest.Session, effects: messages.Effects) -> None:
        self.pool.inheritance.random_state.count_users(effects.used_generators)
        if effects.stop_reason:
            session.shouldstop = effects.stop_reason
        if effects.fail_reason:
            session.shouldfail = effects.fail_reason
        if effects.coverage:
            self._coverage.add_plain(effects.coverage)
        if effects.uncompiled_sources:
            self._supervisor.on_sources(effects.uncompiled_sources)

    def close_shared(self, turn: Turn) -> list[str]:
        """Have the shared child finalise its fixtures, as a part of this test's teardown."""
        child, self.pool.shared = self.pool.shared, None
        assert child is not None
        self.pool.order_to_close(child)
        limits = child.plan.limits
        closing = Attempt(Subject.of(turn.item), limits, child.handle.surroundings, time.time())
        self._supervisor.on_test(turn.item, child.plan)
        monitor = self._follow(child, turn.item, closing, None)
        if closing.has_died:
            closing.conclude(time.time())
            turn.late_teardowns.append(closing.phases["call"])
        return self._release(child, monitor, turn, is_well=False)


def _take_state_changes(turn: Turn, child: ForkedChild, monitor: ChildMonitor) -> None:
    if child.snapshot:
        turn.state_changes += ((child.snapshot, changes) for changes in monitor.state_changes)
    monitor.state_changes.clear()
