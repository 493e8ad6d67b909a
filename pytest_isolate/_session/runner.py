"""Taking each test's turn from pytest, and sending the test to where it runs."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.options import Policy
from pytest_isolate._session.child_attempts import ChildAttempts
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.forked_tests import ForkedTests
from pytest_isolate._session.in_session import InSessionTests
from pytest_isolate._session.notices import Notices
from pytest_isolate._session.planning import Planner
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
        self._planner = planner
        self._execute = pytest_private.hook_executor(config)
        log = ReportLog(config)
        self._children = ChildAttempts(config, policy, planner, spawner, supervisor, log)
        self._forked = ForkedTests(self._children, supervisor, log)
        self._in_session = (
            InSessionTests(config, policy, supervisor, log) if isinstance(supervisor, Supervision) else None
        )
        config.pluginmanager.register(Notices())
        pytest_private.intercept(config.hook.pytest_runtest_protocol, self._on_protocol)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._planner.enrol(session.items if hasattr(session, "items") else [])
        try:
            return (yield)
        finally:
            # Before pytest-cov reports, and before pytest finalises what the children depend on.
            self._children.close()

    def _on_protocol(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        item, nextitem = arguments["item"], arguments["nextitem"]
        if unknown := [test for test in (item, nextitem) if test and not self._planner.knows(test)]:
            self._planner.enrol(unknown)
            self._children.prefork.drop()
        plan = self._planner.plan(item)
        if plan is None or plan.in_session:
            self._children.prefork.make_way()
            if plan is None or self._in_session is None:
                return self._execute(name, impls, arguments, first)
            return self._in_session.run(item, plan, lambda: self._execute(name, impls, arguments, first))
        # Another plugin's wrapper runs once, here, where what it gathers can be reported.
        outer = (
            [impl for impl in impls if known_plugins.is_unknown_wrapper(impl)] if plan.node is item else []
        )
        protocol = [impl for impl in impls if impl not in outer and not known_plugins.forks_by_itself(impl)]

        def run_forked() -> bool:
            __tracebackhide__ = True
            self._forked.run(Turn(item, nextitem, plan, protocol))
            return True

        if not outer:
            return run_forked()
        return self._execute(name, [pytest_private.implementation(run_forked), *outer], arguments, first)
