"""Children forked ahead of their turn. Any of them can run any test that has the same limits.

After a fork, each page that the session touches costs it a fault. Forking several at once pays that once.
They are used only if the session has run no project code since, so they are what a fresh fork would be.
"""

import contextlib
from collections import deque

import pytest

from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.child_pool import ChildPool, ForkedChild
from pytest_isolate._session.moves import Moves
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.wide_fixtures import WideFixtures


class Prefork:
    def __init__(
        self, pool: ChildPool, spawner: Spawner, planner: Planner, wide: WideFixtures, moves: Moves
    ) -> None:
        self._pool, self._spawner, self._planner, self._wide = pool, spawner, planner, wide
        self._waiting: deque[ForkedChild] = deque()
        self._moves = moves
        self._batch = 1

    def _plan_if_suited(self, item: pytest.Item) -> Plan | None:
        """None unless the test gets a child of its own, and the session has nothing to build for it."""
        plan = self._planner.plan(item)
        if plan is None or plan.node is not item or plan.error or not self._spawner.most_ahead(plan):
            return None
        is_moved = plan.may_move and self._moves.foreseen(item)
        return None if is_moved or self._wide.needs_set_up(plan, item) else plan

    def take(self, item: pytest.Item, after: pytest.Item | None = None) -> ForkedChild | None:
        """`after` is the previous test, if the session has yet to finalise it."""
        if not self._waiting or (after and self._wide.needs_tear_down(after, item)):
            return None
        plan, child = self._plan_if_suited(item), self._waiting[0]
        if plan is None or not plan.has_terms_of(child.plan) or child.handle.has_ended():
            return None
        return self._waiting.popleft()._replace(item=item, plan=plan)

    def top_up(self, item: pytest.Item, nextitem: pytest.Item | None, protocol: list[Impl]) -> None:
        """Fork for the tests that follow `item`, as far as the session has nothing to do between them."""
        if self._waiting or nextitem is None or self._pool.shared:
            return
        first = self._plan_if_suited(nextitem)
        if first is None:
            return
        count, most = 0, min(self._batch, self._spawner.most_ahead(first))
        later: pytest.Item | None = nextitem
        while later and count < most and not self._wide.needs_tear_down(item, later):
            if not first.has_terms_of(self._plan_if_suited(later)):
                break
            if type(later) is pytest.Function:
                _ = later.location  # cached, so its child need not work it out too
            count, later = count + 1, self._planner.after(later)
        if count:
            # The batch grows while none is wasted.
            self._batch = 2 * most
            with contextlib.suppress(OSError, Unavailable):
                self._waiting += self._pool.fork_ahead(nextitem, first, protocol, count)

    def drop(self) -> None:
        if self._waiting:
            self._batch = 1
        while self._waiting:
            self._waiting.pop().handle.close()

    def make_way(self) -> None:
        """Before the session runs project code: waiting children would be stale, and hold its pipes."""
        self.drop()
        self._spawner.settle()
        self._pool.inheritance.note_session_work()
