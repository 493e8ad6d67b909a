"""The project code that the session runs for a forked test: wide fixtures, and the hooks before them."""

from collections.abc import Callable
from typing import TypeVar

import pytest

from pytest_isolate._child.assignment import SessionSetUp
from pytest_isolate._compat import django_flush, known_plugins, phases, pytest_private
from pytest_isolate._session.plugin_bridge import PluginBridge
from pytest_isolate._session.supervision import NoSupervisor
from pytest_isolate._session.turn import Turn
from pytest_isolate._session.wide_fixtures import WideFixtures

_T = TypeVar("_T")


class SessionWork:
    def __init__(
        self,
        wide: WideFixtures,
        plugins: PluginBridge,
        make_way: Callable[[], None],
        supervisor: NoSupervisor,
    ) -> None:
        self._wide, self._plugins, self._make_way, self._supervisor = wide, plugins, make_way, supervisor

    def _run(self, turn: Turn, action: Callable[[], _T]) -> _T:
        """Under the warning filters and timers that the test itself has."""
        __tracebackhide__ = True
        self._make_way()
        self._supervisor.on_session_work(turn.item, turn.plan)
        wrappers = [
            impl
            for impl in turn.protocol
            if pytest_private.is_wrapper(impl) and known_plugins.is_understood(impl)
        ]
        step = pytest_private.implementation(lambda: [action()])
        results: list[_T] = pytest_private.hook_executor(turn.item.config)(
            "pytest_runtest_protocol", [step, *wrappers], {"item": turn.item, "nextitem": None}, True
        )
        return results[0]

    def set_up(self, turn: Turn) -> None:
        __tracebackhide__ = True
        earlier = turn.set_up or SessionSetUp({}, None, 0.0)
        hooks = None if turn.set_up else self._plugins.hooks_for(turn.item)
        call = self._run(turn, lambda: self._wide.set_up(turn.plan, turn.item, turn.requested, hooks))
        turn.set_up = SessionSetUp(
            hooks.replacements() if hooks else earlier.replaced_hooks,
            call.excinfo.value if call.excinfo else None,
            earlier.seconds + call.duration,
        )

    def set_up_for_later_tests(self, turn: Turn) -> None:
        if self._wide.needs_set_up_ahead(turn.plan, turn.item):
            self._run(turn, lambda: self._wide.set_up_ahead(turn.plan, turn.item))

    def undo_set_up_hooks(self, turn: Turn) -> None:
        if due := self._plugins.take_due(turn.item, turn.nextitem):
            self._run(turn, lambda: self._plugins.undo(due, turn.item, turn.nextitem))

    def drop_busy_connections(self, turn: Turn) -> None:
        self._run(turn, lambda: self._wide.drop_busy_connections(turn.item))

    def flush_django(self, turn: Turn) -> None:
        """For a child that died."""
        if django_flush.is_owed_by(item := turn.item, [*self._wide.built]):
            report = self._run(turn, lambda: phases.tear_down(item, lambda: django_flush.run(item)))
            if report.failed:
                turn.late_teardowns.append(report)

    def tear_down(self, turn: Turn, nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        if self._wide.needs_tear_down(turn.item, nextitem):
            turn.late_teardowns.append(self._run(turn, lambda: self._wide.tear_down(turn.item, nextitem)))
