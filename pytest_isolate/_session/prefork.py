"""Children forked ahead of their turn. Any of them can run any test that has the same limits.

After a fork, each page that the session touches costs it a fault. Forking several at once pays that once.
"""

import contextlib
from collections import deque

import pytest

from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.child_pool import ChildPool, ForkedChild
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.wide_fixtures import WideFixtures


class Prefork:
    def __init__(self, children: ChildPool, spawner: Spawner, planner: Planner, wide: WideFixtures) -> None:
        self._children, self._spawner, self._planner, self._wide = children, spawner, planner, wide
        self._waiting: deque[ForkedChild] = deque()
        self._batch = 1

    def _plan_for_a_spare(self, item: pytest.Item) -> Plan | None:
        """None unless the session has nothing to build for this test."""
        plan = self._planner.plan(item)
        if plan is None or plan.node is not item or plan.error or not self._spawner.most_ahead(plan):
            return None
        return None if self._wide.needs_set_up(plan, item) else plan

    def take(self, item: pytest.Item, after: pytest.Item | None = None) -> ForkedChild | None:
        """`after` is the previous test, if the session has yet to finalise it."""
        if not self._waiting or (after and self._wide.needs_tear_down(after, item)):
            return None
        plan, spare = self._plan_for_a_spare(item), self._waiting[0]
        if plan is None or not plan.has_terms_of(spare.assignment.plan) or spare.process.has_ended():
            return None
        self._waiting.popleft()
        return spare._replace(assignment=spare.assignment._replace(item=item, plan=plan))

    def top_up(self, item: pytest.Item, nextitem: pytest.Item | None, protocol: list[Impl]) -> None:
        """Fork for the tests that follow `item`, as far as the session has nothing to do between them."""
        if self._waiting or nextitem is None or self._children.shared:
            return
        first = self._plan_for_a_spare(nextitem)
        if first is None:
            return
        count, most = 0, min(self._batch, self._spawner.most_ahead(first))
        later: pytest.Item | None = nextitem
        while later and count < most and not self._wide.needs_tear_down(item, later):
            if not first.has_terms_of(self._plan_for_a_spare(later)):
                break
            count, later = count + 1, self._planner.after(later)
        if count:
            # The batch grows while none is wasted.
            self._batch = 2 * most
            with contextlib.suppress(OSError, Unavailable):
                self._waiting += self._children.hire_ahead(nextitem, first, protocol, count)

    def drop(self) -> None:
        if self._waiting:
            self._batch = 1
        while self._waiting:
            self._waiting.pop().process.close()

    def make_way(self) -> None:
        """Before the session runs project code: spares would be stale, and hold copies of its pipes."""
        self.drop()
        self._spawner.settle()
