"""The children that a session has alive: the one at work, and a shared one between its tests."""

import contextlib
import signal
from collections.abc import Sequence
from selectors import EVENT_READ, PollSelector
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_isolate._child import main
from pytest_isolate._child.assignment import Assignment, SessionSetUp, Wanted
from pytest_isolate._child.inheritance import Inheritance
from pytest_isolate._compat import fixture_files, pytest_private
from pytest_isolate._compat.plugin_state.snapshot import Snapshot
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux import processes
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._session import child_handle, repeated_imports
from pytest_isolate._session.child_handle import ChildHandle, Spawner
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.threads import SessionThreads, Thread
from pytest_isolate._session.wide_fixtures import WideFixtures

_INTERRUPT_PATIENCE_SECONDS = 60


class ForkedChild(NamedTuple):
    """A child, and what the session was like at its fork. `teardowns` counts those of wide fixtures."""

    handle: ChildHandle
    item: pytest.Item
    plan: Plan
    teardowns: int
    lost_threads: list[Thread]
    snapshot: Snapshot | None


class ChildPool:
    """With `is_live`, a child waits until each of its reports has been shown."""

    def __init__(
        self,
        config: pytest.Config,
        spawner: Spawner,
        planner: Planner,
        wide: WideFixtures,
        threads: SessionThreads,
        inheritance: Inheritance,
    ) -> None:
        self._config, self._spawner, self._planner, self._wide = config, spawner, planner, wide
        self._threads = threads
        self.inheritance = inheritance
        self.is_live = False
        self.working: ForkedChild | None = None
        self.shared: ForkedChild | None = None

    def fork(
        self,
        item: pytest.Item,
        plan: Plan,
        protocol: Sequence[Impl],
        set_up: SessionSetUp | None,
        requested: Sequence[Wanted],
        snapshot: Snapshot | None,
    ) -> ForkedChild:
        # pytest empties a base temp folder that the user named, so that one is made only once it is used.
        if any(one.argname == "tmp_path_factory" for one in self._wide.built):
            pytest_private.base_temp(self._config)
        pytest_private.flush_terminal(self._config)
        fixture_files.flush(self._wide.built)
        child_main = self._main(item, plan, protocol, set_up, requested, snapshot)
        with self.inheritance.handing_over():
            handle = self._spawner.spawn_patiently(plan, item, child_main)
            # Only now, as a library may stop its threads in a fork handler.
            lost_threads = self._threads.of_the_project()
        return ForkedChild(handle, item, plan, self._wide.teardowns, lost_threads, snapshot)

    def _main(
        self,
        item: pytest.Item,
        plan: Plan,
        protocol: Sequence[Impl],
        set_up: SessionSetUp | None,
        requested: Sequence[Wanted],
        snapshot: Snapshot | None,
    ) -> child_handle.Main:
        def is_the_sessions(test: pytest.Item, fixture: pytest.FixtureDef[object]) -> bool:
            return self._wide.session_owns(plan, test, fixture) is not None

        assignment = Assignment(
            items=self._planner.items,
            session=item.session,
            protocol=protocol,
            memory_bytes=plan.limits.memory_bytes,
            env=plan.env,
            is_live=self.is_live,
            times_imports=repeated_imports.are_timed(self._config),
            set_up=set_up,
            requested=requested,
            wide_fixtures=self._wide.built,
            is_the_sessions=is_the_sessions,
            inheritance=self.inheritance,
            stateful_plugins=self._planner.stateful_plugins,
            snapshot=snapshot,
        )

        def child_main(*given: Any) -> NoReturn:
            self._wide.stop_watching()
            main.serve(assignment, *given)

        return child_main

    def order(
        self, child: ForkedChild, item: pytest.Item, nextitem: pytest.Item | None, is_last: bool
    ) -> None:
        plan, surroundings = self._planner.plan(item), child.handle.surroundings
        assert plan is not None
        cores = plan.limits.cpu_cores or surroundings.ceilings.cpu_cores
        is_rationed = cores and "cpu" in child_handle.by_rlimit(surroundings.achieved)
        order = messages.Run(
            self._planner.position(item),
            self._planner.position(nextitem) if nextitem else None,
            is_last,
            self.inheritance.random_state.users,
            cores * (plan.limits.timeout_seconds or 0) if cores and is_rationed else 0,
        )
        self._send(child, order)

    def order_to_close(self, child: ForkedChild) -> None:
        self._send(child, messages.Close())

    def _send(self, child: ForkedChild, order: messages.Order) -> None:
        self.working = child
        # If it has died, following it will find out why.
        with contextlib.suppress(OSError):
            child.handle.channel.send(order)

    def interrupt_all(self) -> None:
        """The run is ending early. A child gets the interrupt that plain pytest's test would have got."""
        remaining = {id(child.handle): child.handle for child in (self.working, self.shared) if child}
        self.working = self.shared = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._spawner.close)
            for handle in remaining.values():
                stack.callback(handle.close)
            for handle in remaining.values():
                processes.send(-handle.pid, signal.SIGINT)
                _drain_until_it_ends(handle)


def _drain_until_it_ends(handle: ChildHandle) -> None:
    with PollSelector() as selector:
        selector.register(handle.channel.fileno(), EVENT_READ)

        def has_ended() -> bool:
            with contextlib.suppress(ConnectionError):
                if selector.select(0):
                    handle.channel.socket.recv(2**20)
            return handle.has_ended()

        processes.wait_until(has_ended, _INTERRUPT_PATIENCE_SECONDS)
