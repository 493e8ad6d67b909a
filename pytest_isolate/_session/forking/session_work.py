"""The project code that the session runs for one forked test: wide fixtures, and the hooks before them."""

from collections.abc import Callable
from typing import TypeVar

import pytest

from pytest_isolate._child.assignment import SessionSetUp, Wanted
from pytest_isolate._plugins import django_flush
from pytest_isolate._pytest_api import phases
from pytest_isolate._session.fixtures.setup_hooks import SetUpHooks
from pytest_isolate._session.forking.children import Children
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._session.supervision import NoSupervisor

_T = TypeVar("_T")


class SessionWork:
    """`requested` are the wide fixtures that a child has found it needs only as it set the test up."""

    def __init__(self, children: Children, supervisor: NoSupervisor, item: pytest.Item, plan: Plan) -> None:
        self._children, self._wide, self._supervisor = children, children.wide, supervisor
        self._item, self._plan = item, plan
        self._hooks: SetUpHooks | None = None
        self.requested: list[Wanted] = []
        self.done: SessionSetUp | None = None

    def _run(self, action: Callable[[], _T]) -> _T:
        __tracebackhide__ = True
        self._children.make_way()
        self._supervisor.on_session_work(self._item, self._plan)
        return phases.within_protocol(self._item, action)

    def is_needed(self) -> bool:
        return bool(self.requested) or self._wide.needs_set_up(self._plan, self._item)

    def set_up(self, is_needed: bool) -> None:
        """For this test, and for the later ones in its child."""
        __tracebackhide__ = True
        item, plan, wide = self._item, self._plan, self._wide
        if is_needed:
            new_hooks = None if self._hooks else SetUpHooks(item)
            self._hooks = hooks = self._hooks or new_hooks
            assert hooks is not None
            call = self._run(lambda: wide.set_up(plan, item, self.requested, new_hooks))
            seconds = call.duration + (self.done.seconds if self.done else 0.0)
            self.done = SessionSetUp(
                hooks.replacements(), call.excinfo.value if call.excinfo else None, seconds
            )
        if wide.needs_set_up_ahead(plan, item):
            self._run(lambda: wide.set_up_ahead(plan, item))

    def undo_set_up_hooks(self) -> None:
        if self._hooks and self._hooks.needs_undoing():
            self._run(self._hooks.undo)

    def clean_up_after_death(self) -> list[pytest.TestReport]:
        """The child may have been in mid-query. Returns the reports of what failed."""
        item, reports = self._item, []
        if self._children.resources.busy_connections():
            self._run(lambda: self._wide.drop_busy_connections(item))
        if django_flush.is_owed_by(item, [*self._wide.built]):
            reports.append(self._run(lambda: phases.tear_down(item, lambda: django_flush.run(item))))
        return [report for report in reports if report.failed]

    def tear_down(self, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        __tracebackhide__ = True
        if not self._wide.needs_tear_down(self._item, nextitem):
            return []
        return [self._run(lambda: phases.tear_down_to(self._item, nextitem))]
