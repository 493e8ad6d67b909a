"""The children that a session has alive: the one at work, and a shared one between its tests."""

import contextlib
import signal
import threading
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import select
from pytest_isolate._session import child_handle
from pytest_isolate._session.child import Assignment, Child
from pytest_isolate._session.child_handle import ChildHandle, Spawner
from pytest_isolate._session.inheritance import Inheritance, RandomState
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.wide_fixtures import SessionSetUp, Wanted, WideFixtures

_INTERRUPT_PATIENCE_SECONDS = 60


class ForkedChild(NamedTuple):
    """A child, and the state of the session that it was forked from."""

    process: ChildHandle
    assignment: Assignment
    teardowns: int


class ChildPool:
    def __init__(self, spawner: Spawner, planner: Planner, wide: WideFixtures) -> None:
        self._spawner, self._planner, self._wide = spawner, planner, wide
        self.dice, self.pattern = RandomState(), spawner.pattern
        self.bystanders = {threading.current_thread()}
        self.working: ForkedChild | None = None
        self.shared: ForkedChild | None = None

    def hire(
        self,
        item: pytest.Item,
        plan: Plan,
        protocol: Sequence[Impl],
        live: bool,
        head: SessionSetUp | None,
        requested: Sequence[Wanted],
    ) -> ForkedChild:
        # pytest empties a base temp folder that the user named, so that one is made only once it is used.
        if any(one.argname == "tmp_path_factory" for one in self._wide.built):
            pytest_private.base_temp(item.config)
        self.dice.refresh()
        if writer := pytest_private.terminal_writer(item.config):
            writer.flush()
        assignment = Assignment(
            item, plan, protocol, live, head, requested, Inheritance(self.dice, self.bystanders)
        )
        return ForkedChild(
            self._spawner.spawn_patiently(plan, item, self._main(assignment)),
            assignment,
            self._wide.teardowns,
        )

    def hire_ahead(
        self, item: pytest.Item, plan: Plan, protocol: Sequence[Impl], count: int
    ) -> list[ForkedChild]:
        assignment = Assignment(
            item, plan, protocol, False, None, (), Inheritance(self.dice, self.bystanders), is_spare=True
        )
        forked = self._spawner.spawn(plan, item, self._main(assignment), count)
        return [ForkedChild(process, assignment, self._wide.teardowns) for process in forked]

    def _main(self, assignment: Assignment) -> child_handle.Main:
        return lambda *given: Child(assignment, self._planner, self._wide, *given).serve()

    def order(
        self, hired: ForkedChild, item: pytest.Item, nextitem: pytest.Item | None, is_last: bool
    ) -> None:
        plan, surroundings = self._planner.plan(item), hired.process.surroundings
        assert plan is not None
        cores = plan.limits.cpu_cores or surroundings.ceilings.cpu_cores
        is_rationed = cores and "cpu" in child_handle.by_rlimit(surroundings.achieved)
        cpu_seconds = cores * (plan.limits.timeout_seconds or 0) if cores and is_rationed else 0
        positions = self._planner.position(item), nextitem and self._planner.position(nextitem)
        surveys = hired.assignment.is_spare and self.pattern.wants_survey()
        self.working = hired
        # If it has died, attending to it will find out why.
        with contextlib.suppress(OSError):
            hired.process.channel.send("run", *positions, is_last, self.dice.users, cpu_seconds, surveys)

    def dismiss_all(self) -> None:
        """The run is ending early. A child gets the interrupt that plain pytest's test would have got."""
        remaining = {id(hired): hired.process for hired in (self.working, self.shared) if hired}
        self.working = self.shared = None
        try:
            for process in remaining.values():
                processes.send(-process.pid, signal.SIGINT)
                processes.wait_until(lambda: _has_drained(process), _INTERRUPT_PATIENCE_SECONDS)  # noqa: B023
        finally:
            for process in remaining.values():
                process.close()
            self._spawner.close()


def _has_drained(process: ChildHandle) -> bool:
    poller = select.poll()
    poller.register(process.channel.socket.fileno(), select.POLLIN)
    with contextlib.suppress(ConnectionError):
        if poller.poll(0):
            process.channel.socket.recv(2**20)
    return process.has_ended()
