"""Children of a session that is inside the walls already: plain forks, each given a cgroup."""

import contextlib
import functools
import itertools
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

import pytest

from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux import descriptors, processes, rlimits, seccomp
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import ChildBroke, Order, Ready
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.forking.child_handle import ChildHandle, Main, Spawner
from pytest_isolate._session.forking.fork_server import BecomeChild, ForkServer
from pytest_isolate._session.placement.planning import Plan, Planner
from pytest_isolate._session.shared_limits import SharedLimits

_RETIRED_AT_ONCE = 8  # as each message wakes the supervisor


def _limits_from_the_start(plan: Plan, item: pytest.Item) -> Limits:
    """A child that the rule shares holds each test's limits in turn."""
    return Limits() if plan.by_rule and plan.node is not item else plan.limits


class _Forked(ChildHandle):
    """Made before its fork. It has a `request` for a cgroup, or else a `tag` that marks its tree."""

    def __init__(
        self, spawner: "ForkSpawner", plan: Plan, item: pytest.Item, server: ForkServer | None
    ) -> None:
        link, self.ticket, limits = spawner.link, next(spawner.tickets), _limits_from_the_start(plan, item)
        self._spawner, self._server, self._by_rule = spawner, server, plan.by_rule
        self.request = link.request_admission(self.ticket, limits, item.nodeid) if link.has_cgroups else b""
        self.tag = 0 if self.request else processes.new_tag()
        self.channel, self.theirs = channel.pair()
        self.trace, self.sandbox_facts, self.touches = link.trace, link.sandbox_facts, spawner.touches
        self.pid, self._is_reaped = 0, False

    def on_forked(self, pid: int) -> None:
        self.pid = pid

    def on_ready(self, grant: str | None) -> None:
        super().on_ready(grant)
        if grant is not None:
            self.cgroup = self._spawner.link.group_granted(grant)

    def shared_limits(self) -> SharedLimits:
        regroup = functools.partial(self._spawner.link.regroup, self.ticket)
        return SharedLimits(self.cgroup, regroup if self._by_rule and self.cgroup else None, self.pid)

    def _poll(self) -> tuple[int | None, Usage] | None:
        if self._server:
            return self._server.poll(self.pid)
        ended = processes.poll(self.pid)
        return ended and (ended[0], rlimits.usage_of(ended[1]) if ended[1] else self.final_usage)

    def is_alone(self, tasks: int | None) -> bool:
        # Ask the kernel, which reaps by itself if the project ignores SIGCHLD.
        return tasks == 1 and processes.exists(self.pid)

    def has_ended(self) -> bool:
        if not self._is_reaped and (ended := self._poll()):
            self._is_reaped, (self.status, self.final_usage) = True, ended
        return self._is_reaped

    def kill(self) -> None:
        if not self.has_ended():
            processes.send(self.pid, signal.SIGKILL)
            processes.wait_until(self.has_ended)

    def close(self, is_alone: bool = False) -> list[str]:
        spawner, link = self._spawner, self._spawner.link
        spawner.open.remove(self)
        self.channel.close()
        if is_alone:
            if not self._is_reaped:
                processes.send(self.pid, signal.SIGKILL)
            if self._server is None:
                spawner.exiting.append(self)
                return []
            if not self._is_reaped:
                self._server.forget(self.pid)
            spawner.retire(self.ticket)
            return []
        if link.has_cgroups:
            # Until it is dead, it might still be asking for the cgroup that we are about to give up.
            if self.cgroup is None:
                self.kill()
            link.dismiss(self.ticket, wait=True)
        else:
            processes.kill_until_gone(lambda: processes.tagged_tree(self.pid, self.tag))
        self.kill()
        return []


class ForkSpawner(Spawner):
    """`foreign` descriptors are not the children's to use."""

    touches: Touches

    def __init__(self, link: ControlClient, foreign: set[int], touches: Touches) -> None:
        super().__init__(touches)
        self.link, self.inside, self._foreign = link, link.sandbox_facts, foreign
        self.tickets = itertools.count(OWN_TICKET + 1)
        self.open: list[_Forked] = []
        self.exiting: list[_Forked] = []
        self._retiring: list[int] = []
        self._server: ForkServer | None = None
        self._spare: tuple[pytest.Item, _Forked] | None = None
        self._fallbacks = child_handle.by_rlimit(link.sandbox_facts.achieved)
        # An rlimit on tasks is counted from the fork.
        self._has_room = (
            child_handle.room_for_spares(link.sandbox_facts.ceilings) and "pids" not in self._fallbacks
        )

    def spawn(self, plan: Plan, item: pytest.Item, main: Main) -> ChildHandle:
        self._retire_the_ended()
        self._prepare_for(plan)
        child = _Forked(self, plan, item, None)
        try:
            if not (pid := processes.fork()):
                for other in (child, *self.open):
                    other.channel.close()
                self._become_child(main, plan, item, child.theirs, child.request, child.tag)
        except BaseException:
            child.channel.close()
            raise
        finally:
            child.theirs.close()
        child.on_forked(pid)
        self.open.append(child)
        return child

    def _prepare_for(self, plan: Plan) -> None:
        if plan.network is False and self.link.sandbox_facts.achieved.mechanisms["network"].name == "none":
            seccomp.prepare()

    def start_server(self, planner: Planner, prepare_main: Callable[[], Main]) -> None:
        """`prepare_main` runs in the server, and what it returns in each child."""

        def prepare() -> BecomeChild:
            descriptors.disconnect(self._foreign)
            self._foreign, main = set(), prepare_main()

            def become_child(descriptor: int, payload: tuple[int, bytes, int]) -> NoReturn:
                position, request, tag = payload
                os.set_inheritable(descriptor, False)
                item = planner.items[position]
                plan = planner.plans[item]
                assert plan is not None
                self._become_child(main, plan, item, channel.childs_end(descriptor), request, tag)

            return become_child

        for plan in filter(None, planner.plans.values()):
            self._prepare_for(plan)
        self._server, self._positions = ForkServer(prepare), planner.positions

    def fork_ahead(self, plan: Plan, item: pytest.Item) -> None:
        """The server runs no test, so its child is the same whenever it is forked."""
        if self._has_room:
            self._request(plan, item)

    def _request(self, plan: Plan, item: pytest.Item) -> None:
        assert self._server is not None
        self.drop_spare()
        child = _Forked(self, plan, item, self._server)
        self._server.fork(
            child.theirs.fileno(), (self._positions[item], child.request, child.tag), child.on_forked
        )
        child.theirs.close()
        self._spare = item, child
        self.open.append(child)

    def _take_spare(self) -> _Forked:
        assert self._server is not None and self._spare is not None
        child, self._spare = self._spare[1], None
        try:
            self._server.settle()
        finally:
            if child.pid <= 0:
                self.open.remove(child)
                child.channel.close()
        if child.pid < 0:
            raise OSError(-child.pid, os.strerror(-child.pid))
        return child

    def spawn_from_server(self, plan: Plan, item: pytest.Item) -> ChildHandle:
        if self._spare is None or self._spare[0] is not item:
            self._request(plan, item)
        return self._take_spare()

    def drop_spare(self) -> None:
        if self._spare:
            with contextlib.suppress(OSError):
                self._take_spare().close()

    def _become_child(
        self, main: Main, plan: Plan, item: pytest.Item, connection: Channel[Order], request: bytes, tag: int
    ) -> NoReturn:
        link, (achieved, ceilings, *_) = self.link, self.link.sandbox_facts
        try:
            # Its own group, so that a test which signals its group does not end the session.
            os.setpgid(0, 0)
            grant = link.admit(request) if request else None
            if tag:
                processes.set_tag(tag)
            link.leave_to_session()
            if self._foreign:
                descriptors.disconnect(self._foreign)
            reserve = None
            if self._fallbacks:
                reserve = child_handle.reserve(achieved)
                rlimits.apply(
                    child_handle.explicit(_limits_from_the_start(plan, item), ceilings), self._fallbacks
                )
            if plan.network is False:
                _close_network(achieved.mechanisms["network"])
            connection.send(Ready(grant))
            main(connection, reserve)
        except Exception:
            connection.send(ChildBroke(traceback.format_exc()))
        finally:
            processes.exit_now(EXIT_FAULT)

    def retire(self, ticket: int) -> None:
        """Not at once, as removing a cgroup that still has a process costs the supervisor far more."""
        if len(self._retiring) == _RETIRED_AT_ONCE:
            self._retire_all()
        self._retiring.append(ticket)

    def _retire_all(self) -> None:
        while self._retiring:
            self.link.dismiss(self._retiring.pop(), wait=False)

    def _retire_the_ended(self) -> None:
        for child in [child for child in self.exiting if child.has_ended()]:
            self.exiting.remove(child)
            self.retire(child.ticket)

    def settle(self) -> None:
        for child in self.exiting:
            child.kill()
        self._retire_the_ended()

    def close(self) -> None:
        self.drop_spare()
        for child in self.open[:]:
            child.close()
        self.settle()
        self._retire_all()
        if self._server:
            self._server.close()


def _close_network(network: Mechanism) -> None:
    if network.name == "none":
        rules = seccomp.Filter()
        rules.deny_network()
        rules.enforce()
    elif network.allowed:
        from pytest_isolate._sandbox.network.service_handlers import close_services

        close_services(network.allowed)
