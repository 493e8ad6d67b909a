"""A test's turn, from its start to its last report."""

import warnings
from typing import NamedTuple

import pytest

from pytest_isolate._explain import touch_summary
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Result
from pytest_isolate._model.touched import Record
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._session.forking.child_monitor import ChildMonitor
from pytest_isolate._session.forking.children import Child, Children
from pytest_isolate._session.placement.planning import Plan, Planner
from pytest_isolate._session.reporting import summary
from pytest_isolate._session.reporting.attempt import Attempt
from pytest_isolate._session.reporting.report_log import ReportLog
from pytest_isolate._session.supervision import NoSupervisor


class TurnContext(NamedTuple):
    """What all turns of a session have in common."""

    policy: Policy
    planner: Planner
    supervisor: NoSupervisor
    children: Children
    log: ReportLog


class Turn:
    def __init__(self, run: TurnContext, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> None:
        self._policy, self._planner, self._supervisor, self._children, self._log = run
        self._item, self._nextitem, self._plan = item, nextitem, plan
        self._late_teardowns: list[pytest.TestReport] = []
        self._warnings: list[warnings.WarningMessage] = []
        self._touched_by_others: list[Record] = []
        self._discarded: list[str] = []

    def _next_to_run(self) -> pytest.Item | None:
        session = self._item.session
        return None if session.shouldstop or session.shouldfail else self._nextitem

    def _release(self, child: Child, monitor: ChildMonitor, is_alone: bool = False) -> None:
        """Take what it has sent beside its reports, and close it unless it has more to do."""
        self._late_teardowns += monitor.late_teardowns
        self._warnings += monitor.warnings
        if not self._children.is_kept(child, monitor):
            if child.handle.has_own_sandbox:
                self._touched_by_others += child.handle.touches.of_others()
            self._discarded += self._children.close(child, monitor, is_alone)

    def _tear_down_child(self, child: Child, nextitem: pytest.Item | None) -> None:
        self._release(child, self._children.tear_down(child, self._item, nextitem))

    def _tear_down_elsewhere(self, nextitem: pytest.Item | None) -> None:
        for child in self._children.due_for_teardown(nextitem):
            self._tear_down_child(child, nextitem)

    def _complete(
        self,
        attempt: Attempt,
        result: Result | None,
        sandbox_facts: SandboxFacts | None,
        is_last_round: bool = True,
    ) -> None:
        """Plain pytest finalises all fixtures in one teardown, whichever processes hold them here."""
        self._log.log_up_to_teardown(self._item, attempt)
        if is_last_round:
            self._tear_down_elsewhere(self._next_to_run())
        while self._late_teardowns:
            attempt.merge_teardown(self._late_teardowns.pop(0))
        if result and self._item.config.hook.pytest_isolate_result.get_hookimpls():
            self._item.ihook.pytest_isolate_result(item=self._item, result=result)
        teardown = attempt.phases["teardown"]
        if sandbox_facts:
            vars(teardown).update(self._supervisor.notes(sandbox_facts.achieved, self._discarded))
        touch_summary.attach(teardown, self._touched_by_others)
        summary.attach_reason(teardown, self._plan.reason)
