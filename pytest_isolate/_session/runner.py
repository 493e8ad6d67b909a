"""Taking each test's turn from pytest, and sending the test to where it runs."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private, snapshot_guard
from pytest_isolate._compat.coverage import SessionCoverage
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.options import Policy
from pytest_isolate._session import repeated_imports
from pytest_isolate._session.child_attempts import ChildAttempts
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.forked_tests import ForkedTests
from pytest_isolate._session.in_session import InSessionTests
from pytest_isolate._session.moves import Move
from pytest_isolate._session.notices import Notices
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.report_log import ReportLog
from pytest_isolate._session.supervision import NoSupervisor, Supervision
from pytest_isolate._session.turn import Turn


class Runner:
    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        planner: Planner,
        spawner: Spawner,
        supervisor: NoSupervisor,
    ) -> None:
        self._planner, self._supervisor = planner, supervisor
        self._execute = pytest_private.hook_executor(config)
        log = ReportLog(config)
        self._coverage = SessionCoverage()
        self._children = ChildAttempts(config, policy, planner, spawner, supervisor, log, self._coverage)
        self._forked = ForkedTests(self._children, supervisor, log)
        self._in_session: InSessionTests | None = None
        if isinstance(supervisor, Supervision) and spawner.touches:
            self._in_session = InSessionTests(config, supervisor, log, policy, spawner.touches)
            self._children.wide.watchers.append(self._in_session.on_wide_fixture)
        config.pluginmanager.register(Notices())
        config.pluginmanager.register(repeated_imports.RepeatedImports())
        if snapshot_guard.is_needed():
            config.pluginmanager.register(snapshot_guard.SnapshotGuard(config))
        pytest_private.intercept(config.hook.pytest_runtest_protocol, self._on_protocol)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._planner.enrol(session.items if hasattr(session, "items") else [])
        self._children.resources.note_imports()
        try:
            return (yield)
        finally:
            # Before pytest-cov reports, and before pytest finalises what the children depend on.
            self._children.close()
            self._coverage.hand_to_coverage()

    def _on_protocol(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        item, nextitem = arguments["item"], arguments["nextitem"]
        if unknown := [test for test in (item, nextitem) if test and not self._planner.knows(test)]:
            self._planner.enrol(unknown)
        plan = self._planner.plan(item)
        if plan is None:
            self._children.make_way()
            return self._execute(name, impls, arguments, first)
        move = self._children.moves.foreseen(item) if plan.may_move else None
        if plan.in_session or move:
            self._run_in_session(item, nextitem, plan, impls, move)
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
        # Another plugin's wrapper runs once, here, where what it gathers can be reported.
        outer = (
            [impl for impl in impls if known_plugins.is_unknown_wrapper(impl)] if plan.node is item else []
        )
        protocol = [impl for impl in impls if impl not in outer and not known_plugins.forks_by_itself(impl)]

        def run() -> bool:
            __tracebackhide__ = True
            turn = Turn(item, nextitem, plan, protocol)
            self._forked.run(turn)
            if turn.move:
                self._run_in_session(item, nextitem, plan, protocol, turn.move, is_start_logged=True)
            return True

        if outer:
            self._call([pytest_private.implementation(run), *outer], item, nextitem)
        else:
            run()

    def _run_in_session(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        impls: Sequence[Impl],
        move: Move | None,
        is_start_logged: bool = False,
    ) -> None:
        __tracebackhide__ = True
        assert self._in_session is not None
        self._children.make_way_for_a_test()
        self._coverage.include_own()
        attempt = self._in_session.run(
            item, plan, lambda: self._call(impls, item, nextitem), move, is_start_logged
        )
        if move and attempt and attempt.verdict:
            self._children.moves.learn(move, bool(attempt.own_failures), attempt.verdict.ending)
