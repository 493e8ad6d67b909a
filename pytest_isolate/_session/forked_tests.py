"""The session's side of a test that runs in a child: wide fixtures, the child, then the reports."""

from typing import Literal

from pytest_isolate._compat import (
    pytest_private,
    rerunfailures,
    snapshot_guard,
    syrupy,
)
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model.errors import BadValue, Fault, Unavailable
from pytest_isolate._model.results import Ending
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._session import notices, touch_summary
from pytest_isolate._session.attempt import Attempt, Subject
from pytest_isolate._session.child_attempts import BelowRequirement, ChildAttempts, NeedsSession
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.supervision import NoSupervisor
from pytest_isolate._session.turn import Turn

_MAX_REQUESTED_FIXTURES = 100


class ForkedTests:
    def __init__(self, children: ChildAttempts, supervisor: NoSupervisor, log: ReportLog) -> None:
        self._children, self._supervisor, self._log = children, supervisor, log
        self._is_prepared = False

    def run(self, turn: Turn) -> None:
        """If that sets `turn.move`, the test is started but not reported, and is to run in the session."""
        __tracebackhide__ = True
        item = turn.item
        if not self._is_prepared:
            self._is_prepared = True
            self._children.prepare()
        self._log.start(item)
        try:
            if turn.plan.error:
                raise BadValue(turn.plan.error)
            attempt = self._attempt_until_settled(turn)
        except (BadValue, Unavailable) as error:
            attempt = _not_run(turn, "failed", str(error))
        except NeedsSession:
            self._children.work.undo_set_up_hooks(turn)
            return
        except BelowRequirement:
            attempt = _not_run(turn, "skipped", "pytest-isolate cannot isolate this test as required")
            item.session.shouldstop = "cannot isolate as required"
        if attempt.has_died and self._children.resources.busy_connections():
            self._children.work.drop_busy_connections(turn)
        if attempt.has_died:
            self._children.work.flush_django(turn)
        if turn.move:
            self._discard(turn, attempt)
            self._children.work.undo_set_up_hooks(turn)
        else:
            self._finish(turn, attempt)

    def _attempt_until_settled(self, turn: Turn) -> Attempt:
        """A child may ask for a wide fixture and start over, and pytest-rerunfailures repeats a crash."""
        __tracebackhide__ = True
        item, crashes = turn.item, 0
        while True:
            attempt, conclusion = self._children.attempt(turn)
            assert attempt.verdict is not None
            if turn.move:
                return attempt
            if isinstance(conclusion, messages.NeedsFixture) and attempt.verdict.ending is Ending.COMPLETED:
                if len(turn.requested) == _MAX_REQUESTED_FIXTURES:
                    raise Fault(f"{item.nodeid} keeps asking for wide fixtures")
                turn.requested.append((conclusion.name, conclusion.position))
                self._discard(turn, attempt)
                continue
            crashes += attempt.has_died
            if not (attempt.has_died and rerunfailures.repeats_crash(item, attempt.phases["call"], crashes)):
                if rerunfailures.count_reruns(item, attempt.reports, crashes - attempt.has_died):
                    self._children.wide.forget_errors(item)
                return attempt
            attempt.turn_into_rerun()
            self._log.finish(item, attempt, ())
            self._log.start(item)

    def _discard(self, turn: Turn, attempt: Attempt) -> None:
        self._log.discard(turn.item, attempt)
        self._children.pool.inheritance.take_back()
        turn.caught_warnings.clear()
        turn.state_changes.clear()

    def _finish(self, turn: Turn, attempt: Attempt) -> None:
        __tracebackhide__ = True
        item = turn.item
        self._children.work.undo_set_up_hooks(turn)
        turn.apply_state_changes()
        self._log.log_up_to_teardown(item, attempt)
        self._tear_down(turn)
        turn.apply_state_changes()  # of a shared child that has just closed
        for report in turn.late_teardowns:
            attempt.merge_teardown(report)
        if turn.result:
            item.ihook.pytest_isolate_result(item=item, result=turn.result)
        attempt.phases["teardown"].__dict__.update(turn.notes)
        touch_summary.attach(attempt.phases["teardown"], turn.touched_by_others)
        notices.attach(attempt.phases["teardown"], turn.notices)
        if turn.keeps_snapshots:
            snapshot_guard.mark_as_unseen(attempt.phases["teardown"])
        self._log.finish(item, attempt, turn.caught_warnings)
        if turn.keeps_snapshots:
            syrupy.keep_snapshots_of(item.config, [item])
        pytest_private.forget_request(item)

    def _tear_down(self, turn: Turn) -> None:
        __tracebackhide__ = True
        item, shared = turn.item, self._children.pool.shared
        nextitem = None if item.session.shouldstop or item.session.shouldfail else turn.nextitem
        if shared and (nextitem is None or shared.plan.node not in nextitem.listchain()):
            self._children.close_shared(turn)
        self._children.work.tear_down(turn, nextitem)
        self._supervisor.on_test_end()


def _not_run(turn: Turn, outcome: Literal["failed", "skipped"], why: str) -> Attempt:
    attempt = Attempt(Subject.of(turn.item), turn.plan.limits, None, time.time())
    attempt.on_not_run(outcome, why)
    attempt.conclude(time.time())
    turn.result = None
    return attempt
