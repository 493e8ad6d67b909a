"""Taking each test's turn from pytest, and sending the test to where it runs."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_isolate._model.options import Policy
from pytest_isolate._plugins import known_plugins, snapshot_guard
from pytest_isolate._plugins.coverage import SessionCoverage
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.pytest_private import Impl
from pytest_isolate._session.forked_turn import ForkedTurn
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.forking.child_handle import Spawner
from pytest_isolate._session.forking.children import Children
from pytest_isolate._session.in_session import InSession, SessionTurn
from pytest_isolate._session.placement.planning import Plan, Planner
from pytest_isolate._session.reporting.notices import Notices
from pytest_isolate._session.reporting.report_log import ReportLog
from pytest_isolate._session.restart.resumption import Resumption
from pytest_isolate._session.supervision import NoSupervisor, Supervision
from pytest_isolate._session.turn import TurnContext


class Runner:
    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        planner: Planner,
        spawner: Spawner,
        supervisor: NoSupervisor,
    ) -> None:
        self._planner, self._spawner, self._supervisor = planner, spawner, supervisor
        self._execute = pytest_private.hook_executor(config)
        self._coverage = SessionCoverage()
        self._children = Children(config, planner, spawner, supervisor, self._coverage)
        self._children.wide.tell = lambda event: supervisor.on_fixture(event.words)
        self._run = TurnContext(policy, planner, supervisor, self._children, ReportLog(config))
        self._in_session: InSession | None = None
        self.resumption: Resumption | None = None
        config.pluginmanager.register(Notices())
        if snapshot_guard.is_needed():
            config.pluginmanager.register(snapshot_guard.SnapshotGuard(config))
        pytest_private.intercept(config.hook.pytest_runtest_protocol, self._on_protocol)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            if self.resumption or (
                getattr(session, "items", None) and not session.config.getoption("collectonly")
            ):
                self._plan_all(session)
            result = yield
            self._supervisor.after_tests()
            return result
        finally:
            # Before pytest-cov reports, and before pytest finalises what the children depend on.
            self._children.interrupt_all()
            self._coverage.hand_to_coverage()
            if self._in_session:
                self._in_session.limits.lift()

    def _plan_all(self, session: pytest.Session) -> None:
        left = self._planner.has_session and self._children.resources.left_by_imports()
        self._planner.enrol(session.items, f"{left}, which an import left" if left else "")
        has_own_tests = any(plan and plan.in_session for plan in self._planner.plans.values())
        if has_own_tests:
            self._supervisor.before_own_tests()
        if self.resumption:
            self.resumption.resume(session, may_stand_by=has_own_tests and not left)
            self._supervisor.on_test_end()
        self._children.prepare(session)

    def _on_protocol(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        item, nextitem, plans = arguments["item"], arguments["nextitem"], self._planner.plans
        if item not in plans or (nextitem and nextitem not in plans):
            self._planner.enrol(filter(None, (item, nextitem)), "a plugin that added it after collection")
        plan = plans[item]
        if plan is None:
            self._children.make_way(is_for_a_test=True)
            return self._execute(name, impls, arguments, first)
        if plan.in_session:
            self._run_in_session(item, nextitem, plan, impls)
        else:
            self._run_forked(item, nextitem, plan, impls)
        self._supervisor.save_coverage(self._coverage)
        return True

    def _call(self, impls: Sequence[Impl], item: pytest.Item, nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        self._execute("pytest_runtest_protocol", impls, {"item": item, "nextitem": nextitem}, True)

    def _run_forked(
        self, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan, impls: Sequence[Impl]
    ) -> None:
        __tracebackhide__ = True
        if self._in_session:
            self._in_session.limits.lift()
        turn = ForkedTurn(self._run, item, nextitem, plan)
        # Another plugin's wrapper runs once, here, where what it gathers can be reported.
        if (
            not plan.by_rule
            and plan.node is item
            and (outer := [*filter(known_plugins.is_unknown_wrapper, impls)])
        ):
            self._call([pytest_private.implementation(turn.run), *outer], item, nextitem)
        else:
            turn.run()

    def _run_in_session(
        self, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan, impls: Sequence[Impl]
    ) -> None:
        __tracebackhide__ = True
        supervisor, touches = self._supervisor, self._spawner.touches
        assert isinstance(supervisor, Supervision) and touches is not None
        achieved = child_handle.with_limits(self._spawner.inside, plan.limits).achieved
        if supervisor.unmet(self._run.policy, achieved):
            ForkedTurn(self._run, item, nextitem, plan).run(falls_short=achieved)
            return
        if self._in_session is None:
            supervisor.before_own_tests()
            self._in_session = InSession(item.config, supervisor, touches)
        self._children.make_way(is_for_a_test=True)
        self._coverage.include_own()
        SessionTurn(self._run, item, nextitem, plan, self._in_session).run(
            lambda: self._call(impls, item, nextitem)
        )
