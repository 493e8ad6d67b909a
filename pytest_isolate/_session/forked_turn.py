"""The turn of a test that runs in a child."""

from typing import Literal

import pytest

from pytest_isolate._explain import touches
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model import display
from pytest_isolate._model.errors import BadValue, Fault, Unavailable
from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.results import Ending, Result, Usage
from pytest_isolate._plugins import rerunfailures, snapshot_guard, syrupy
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session import repeated_imports
from pytest_isolate._session.forking import child_handle, fork_hints
from pytest_isolate._session.forking.child_monitor import ChildMonitor
from pytest_isolate._session.forking.children import Child
from pytest_isolate._session.forking.session_work import SessionWork
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._session.reporting import notices
from pytest_isolate._session.reporting.attempt import Attempt, Subject
from pytest_isolate._session.reporting.finishing import Process, finish_test
from pytest_isolate._session.turn import Turn, TurnContext

_MAX_REQUESTED_FIXTURES = 100


class _BelowRequirement(Exception):
    """The test would get less than the required level, so it is not run."""


class ForkedTurn(Turn):
    def __init__(self, run: TurnContext, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> None:
        super().__init__(run, item, nextitem, plan)
        self._work = SessionWork(self._children, self._supervisor, item, plan)
        self._result: Result | None = None
        self._sandbox_facts: SandboxFacts | None = None
        self._notes: dict[str, object] = {}
        self._notices: list[str] = []
        self._keeps_snapshots = False

    def run(self, falls_short: Achieved | None = None) -> bool:
        """With `falls_short`, it is known already that the test cannot have the required isolation."""
        __tracebackhide__ = True
        item = self._item
        self._log.start(item)
        try:
            if falls_short:
                self._check(falls_short)
            if error := self._plan.error or self._children.broken_fixture_of(item, self._plan):
                raise BadValue(error)
            attempt = self._attempt_until_settled()
        except (BadValue, Unavailable) as error:
            attempt = self._not_run("failed", str(error))
        except _BelowRequirement:
            attempt = self._not_run("skipped", "pytest-isolate cannot isolate this test as required")
            item.session.shouldstop = "cannot isolate as required"
        if attempt.has_died and not self._plan.by_rule:
            self._late_teardowns += self._work.clean_up_after_death()
        self._work.undo_set_up_hooks()
        self._complete(attempt, self._result, self._sandbox_facts)
        teardown = attempt.phases["teardown"]
        vars(teardown).update(self._notes)
        notices.attach(teardown, self._notices)
        if self._keeps_snapshots:
            snapshot_guard.mark_as_unseen(teardown)
        self._log.finish(item, attempt, self._warnings)
        if self._keeps_snapshots:
            syrupy.keep_snapshots_of(item.config, [item])
        pytest_private.forget_request(item)
        return True

    def _tear_down_elsewhere(self, nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        super()._tear_down_elsewhere(nextitem)
        self._late_teardowns += self._work.tear_down(nextitem)
        self._supervisor.on_test_end()

    def _not_run(self, outcome: Literal["failed", "skipped"], why: str) -> Attempt:
        attempt = Attempt(Subject.of(self._item), self._plan.limits, None, time.time())
        attempt.on_not_run(outcome, why)
        attempt.conclude(time.time())
        self._result = self._sandbox_facts = None
        return attempt

    def _check(self, achieved: Achieved) -> None:
        if required := self._supervisor.unmet(self._policy, achieved):
            self._notes = self._supervisor.refuse(
                display.refusal(required, achieved, self._item.nodeid), achieved
            )
            raise _BelowRequirement
        if self._policy.fresh_files and (why := display.why_no_fresh_files(achieved)):
            raise BadValue(f"pytest-isolate: {why}")

    def _attempt_until_settled(self) -> Attempt:
        """A child may ask for a wide fixture during set-up, and pytest-rerunfailures repeats a crash."""
        __tracebackhide__ = True
        item, crashes, requested = self._item, 0, self._work.requested
        while True:
            attempt, conclusion = self._attempt(self._find_child())
            assert attempt.verdict is not None
            if isinstance(conclusion, messages.NeedsFixture) and attempt.verdict.ending is Ending.COMPLETED:
                if len(requested) == _MAX_REQUESTED_FIXTURES:
                    raise Fault(f"{item.nodeid} keeps asking for wide fixtures")
                requested.append((conclusion.name, conclusion.position))
                self._log.discard(item, attempt)
                self._children.take_back_exceptions()
                self._warnings.clear()
                continue
            crashes += attempt.has_died
            if not (attempt.has_died and rerunfailures.repeats_crash(item, attempt.phases["call"], crashes)):
                if rerunfailures.count_reruns(item, attempt.reports, crashes - attempt.has_died):
                    self._children.wide.forget_errors(item)
                return attempt
            attempt.turn_into_rerun()
            self._log.finish(item, attempt, ())
            self._log.start(item)

    def _find_child(self) -> Child:
        __tracebackhide__ = True
        item, plan, children, work = self._item, self._plan, self._children, self._work
        is_served = plan.by_rule or (children.is_served(plan) and not work.requested)
        needs_set_up = not is_served and work.is_needed()
        if shared := children.shared_by(plan):
            if not needs_set_up and shared.teardowns in (None, children.wide.teardowns):
                return shared
            self._tear_down_child(shared, None)
        if is_served:
            return children.fork_from_server(item, plan)
        work.set_up(needs_set_up)
        if not self._planner.has_session and not plan.insists_on_fork:
            for fixture, held in children.resources.held_by_fixtures_of(item):
                raise BadValue(
                    f"pytest-isolate: {fixture} holds {held}, which the fork of a marked test would lose or "
                    "share. Pass --isolate, which runs the test where its fixture lives, or fork anyway with "
                    '@pytest.mark.isolated(scope="test")'
                )
        return children.fork_from_session(item, plan, work.done, work.requested)

    def _attempt(self, child: Child) -> tuple[Attempt, messages.Conclusion | None]:
        __tracebackhide__ = True
        item, plan, handle = self._item, self._plan, child.handle
        self._sandbox_facts = sandbox_facts = child_handle.with_limits(handle.sandbox_facts, plan.limits)
        try:
            self._check(sandbox_facts.achieved)
        except (_BelowRequirement, BadValue):
            if child is not self._children.shared_by(plan):
                handle.close()
            raise
        attempt = Attempt(Subject.of(item), plan.limits, sandbox_facts, time.time())
        if self._work.done:
            attempt.on_session_set_up(self._work.done.seconds, pytest_private.take_sections(item))

        def show() -> None:
            self._log.hold_back_recorders()
            self._log.log_up_to_teardown(item, attempt)

        self._children.pass_files(handle.pid)
        # First, as the test might end the session at once and has to be the one that is blamed.
        self._supervisor.on_test(item, plan)
        owner = touches.start_test(item.nodeid, handle.pid)
        monitor = self._children.run(
            child, item, self._nextitem, attempt, show if self._children.is_live else None
        )
        conclusion = monitor.conclusion
        if isinstance(conclusion, messages.Exited | messages.Interrupted):
            self._release(child, monitor)
            self._log.log_unfinished(item, attempt)
            if isinstance(conclusion, messages.Exited):
                pytest.exit(conclusion.reason, conclusion.status)
            raise KeyboardInterrupt
        if isinstance(conclusion, messages.Done):
            attempt.on_done(item.config.getoption("setuponly", False))

        counters, used = _usage_of(child, monitor)
        attempt.on_counters(counters)
        is_alone = conclusion is not None and handle.is_alone(counters.tasks)
        left = () if is_alone else handle.touches.left_by(owner, handle.pid)
        found = handle.touches.of(owner, left)
        process = Process(handle.pid, plan.scope, sandbox_facts, handle.touches)
        self._result = finish_test(attempt, process, used, found, self._policy.fail_on, item)
        if not isinstance(conclusion, messages.NeedsFixture):
            handle.touches.log.forget(owner)
            self._account_for_the_fork(child, attempt, monitor, found)
        is_well = self._result.ending is Ending.COMPLETED
        self._release(child, monitor, is_alone and is_well)
        if not (is_well or plan.by_rule) and self._children.is_kept(child, monitor):
            self._tear_down_child(child, None)  # what passed a limit would condemn the next test too
        return attempt, conclusion

    def _account_for_the_fork(
        self, child: Child, attempt: Attempt, monitor: ChildMonitor, found: touches.Findings
    ) -> None:
        """Say what the test lacked, if it was forked although it shares something."""
        item, resources, effects = (
            self._item,
            self._children.resources,
            monitor.conclusion and monitor.conclusion.effects,
        )
        self._keeps_snapshots = attempt.has_died
        if effects and effects.import_seconds:
            self._notes[repeated_imports.ATTRIBUTE] = repeated_imports.as_note(effects.import_seconds)
        if attempt.has_died and monitor.fixture.words:
            self._children.note_broken_fixture(item, self._plan, monitor.fixture, attempt.phases["call"])
        if self._plan.by_rule:
            return
        sharing = self._planner.sharing
        plugins = {*(effects.stateful_plugins if effects else ()), *sharing.plugins_used_by(item)}
        self._keeps_snapshots |= bool(plugins)
        self._notices += map(notices.forked_despite, sorted(plugins))
        self._notices += map(notices.lost_hooks, sharing.owners_of_hooks(item))
        if child.lost_threads:
            self._notices += map(notices.lost_threads, resources.with_threads(item, child.lost_threads))
        for report in attempt.own_failures:
            # The session would be refused too. A hang may yet be for want of a thread.
            if attempt.has_died or not child.handle.touches.refusals_behind(item, report, found):
                fork_hints.add(report, child.lost_threads, [*resources.shared_with(item)])


def _usage_of(child: Child, monitor: ChildMonitor) -> tuple[Usage, Usage]:
    """The counters to judge the test by, and what it used."""
    own = child.handle.final_usage
    if child.limits:
        return child.limits.take_usage(own if monitor.conclusion else Usage())
    counters = child.handle.usage()
    peak, seconds = counters[:2]
    return counters, Usage(
        own.peak_memory_bytes if peak is None else peak, own.cpu_seconds if seconds is None else seconds
    )
