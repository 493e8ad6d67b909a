"""A session's hold on one child: under a supervisor a plain fork, and without one a sandbox of its own."""

import contextlib
import faulthandler
import itertools
import mmap
import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_isolate._policy.errors import EXIT_FAULT, Fault
from pytest_isolate._policy.levels import CGROUPS, RESOURCES, Achieved
from pytest_isolate._policy.options import Policy
from pytest_isolate._policy.results import Limits, Usage, within
from pytest_isolate._running import configuration, internals, neighbours
from pytest_isolate._running.channel import Channel
from pytest_isolate._running.plans import Plan
from pytest_isolate._sandbox import descriptors, pages, processes, rlimits, seccomp
from pytest_isolate._sandbox.cgroups import base as cgroups
from pytest_isolate._sandbox.layout import Needs
from pytest_isolate._sandbox.resources import Resources
from pytest_isolate._sandbox.unpatched import os
from pytest_isolate._supervising import endings, members
from pytest_isolate._supervising.launch import Blueprint, Sandbox
from pytest_isolate._supervising.link import Link, Surroundings, cgroup_granted
from pytest_isolate._supervising.outputs import Kind

Main = Callable[[Channel, mmap.mmap | None], NoReturn]
_MOST_AHEAD = 8
_RESERVE_BYTES = 48 * 2**20


def trace_into(descriptor: int) -> None:
    faulthandler.enable(descriptor)
    faulthandler.register(endings.TRACE_SIGNAL, descriptor, chain=True)


def stop_tracing() -> None:
    faulthandler.disable()
    faulthandler.unregister(endings.TRACE_SIGNAL)


def by_rlimit(achieved: Achieved) -> list[str]:
    return [guarantee for guarantee, held in achieved.mechanisms.items() if held.name == "rlimit"]


def _reserve(achieved: Achieved) -> mmap.mmap | None:
    """Never touched, so it costs nothing but counts toward RLIMIT_DATA until it is released."""
    return mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE) if "memory" in by_rlimit(achieved) else None


class Process(ABC):
    """`status` is its wait status, where that is known."""

    channel: Channel
    surroundings: Surroundings
    pid: int
    trace: int
    cgroup: cgroups.Cgroup | None = None
    status: int | None = None
    is_ready = False
    final_usage = Usage()
    cpu_seconds_reported = 0.0

    def on_ready(self, plain: Any) -> None:
        """Take the first message, which the child sends before any test code has run."""
        self.is_ready = True
        if plain is not None:
            self.cgroup = cgroup_granted(plain)

    def usage(self) -> Usage:
        return self.cgroup.usage() if self.cgroup else Usage()

    def take_trace(self) -> str:
        text = endings.read_trace(self.trace)
        os.ftruncate(self.trace, 0)
        os.lseek(self.trace, 0, os.SEEK_SET)
        return text

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def kill(self) -> None:
        """End the child itself and learn its status, but leave its counters to be read."""

    @abstractmethod
    def close(self, is_alone: bool = False) -> list[str]:
        """End its whole tree. Returns the files that were discarded with it."""


class Spawner(ABC):
    def __init__(self) -> None:
        self.pattern = pages.Pattern()

    @abstractmethod
    def spawn(self, plan: Plan, item: pytest.Item, main: Main, count: int = 1) -> list[Process]:
        """At least one child, and at most `count`."""

    def most_ahead(self, plan: Plan) -> int:
        """How many children with this plan may wait for their turn."""
        return 0

    def spawn_patiently(self, plan: Plan, item: pytest.Item, main: Main) -> Process:
        """Another worker's test may be holding all the tasks that the session is allowed."""
        spawned: list[Process] = []

        def attempt() -> bool:
            with contextlib.suppress(BlockingIOError):
                spawned.extend(self.spawn(plan, item, main))
            return bool(spawned)

        if not processes.wait_until(attempt):
            raise Fault(
                "cannot fork a child, as the session has run out of tasks; raise --isolate-session-pids"
            )
        return spawned[0]

    @abstractmethod
    def settle(self) -> None:
        """Wait until no earlier child holds a copy of any of our descriptors."""

    @abstractmethod
    def close(self) -> None: ...


class _Seat(NamedTuple):
    """Made before a fork. A child has a `request` for a cgroup, or else a `tag` that marks its tree."""

    ticket: int
    request: bytes
    tag: int
    ours: Channel
    theirs: Channel


class _Forked(Process):
    def __init__(self, spawner: "Forker", pid: int, seat: _Seat, surroundings: Surroundings) -> None:
        self.channel, self.trace, self.surroundings = seat.ours, spawner.link.trace, surroundings
        self._spawner, self.pid, self._ticket, self._tag = spawner, pid, seat.ticket, seat.tag
        self._is_reaped = False

    def _wait(self, flags: int) -> bool:
        if not self._is_reaped:
            try:
                pid, status, account = os.wait4(self.pid, flags)
            except ChildProcessError:
                self._is_reaped = True  # the project ignores SIGCHLD, or has waited for it
            else:
                if pid:
                    self._is_reaped, self.status, self.final_usage = True, status, rlimits.usage_of(account)
        return self._is_reaped

    def has_ended(self) -> bool:
        return self._wait(os.WNOHANG)

    def kill(self) -> None:
        if not self.has_ended():
            processes.send(self.pid, signal.SIGKILL)
            processes.wait_until(self.has_ended)

    def close(self, is_alone: bool = False) -> list[str]:
        link = self._spawner.link
        self._spawner.open.remove(self)
        self.channel.close()
        if is_alone:
            link.dismiss(self._ticket, wait=False)
            self._spawner.exiting.append(self)
        elif link.has_cgroups:
            # Until it is dead, it might still be asking for the cgroup that we are about to give up.
            if self.cgroup is None:
                self.kill()
            link.dismiss(self._ticket, wait=True)
            self.kill()
        else:
            processes.kill_until_gone(lambda: processes.family(self.pid, self._tag))
            self.kill()
        return []


class Forker(Spawner):
    """Children of a session that is inside the walls already. `foreign` descriptors are not theirs to use."""

    def __init__(self, link: Link, foreign: set[int]) -> None:
        super().__init__()
        self.link = link
        self._foreign = foreign
        self._tickets = itertools.count(members.OWN_TICKET + 1)
        achieved, ceilings, *_ = link.surroundings
        self._weak = [name for name in RESOURCES if achieved.mechanisms[name].name not in CGROUPS]
        # Spares count toward the ceilings, and must not be what makes a test pass a tight one.
        room = min((ceilings.pids or 0) // 256, (ceilings.memory_bytes or 0) // (256 * 2**20))
        self._most_ahead = max(1, min(room, _MOST_AHEAD // (2 if foreign else 1)))
        self.open: list[_Forked] = []
        self.exiting: list[_Forked] = []
        self._limited = link.surroundings._replace(
            achieved=link.surroundings.achieved._replace(cpu_limited=True)
        )

    def most_ahead(self, plan: Plan) -> int:
        # These limits are counted from the fork, or recorded under the test's own name.
        is_personal = (plan.limits.cpu_cores and "cpu" in self._weak) or (
            plan.limits.pids and "pids" in self._weak
        )
        return 0 if is_personal else self._most_ahead

    def spawn(self, plan: Plan, item: pytest.Item, main: Main, count: int = 1) -> list[Process]:
        link = self.link
        self.exiting = [process for process in self.exiting if not process.has_ended()]
        if plan.network is False and link.surroundings.achieved.mechanisms["network"].name == "none":
            seccomp.prepare()
        seats = []
        for ticket in itertools.islice(self._tickets, count):
            request = link.request_admission(ticket, plan.limits, item.nodeid) if link.has_cgroups else b""
            seats.append(_Seat(ticket, request, 0 if request else processes.new_tag(), *Channel.pair()))
        channels = [end for seat in seats for end in (seat.ours, seat.theirs)]
        channels += [process.channel for process in self.open]
        pids: list[int] = []
        try:
            pids = processes.fork_several(count)
            if not pids[-1]:
                self._become_child(plan, main, seats[len(pids) - 1], channels)
        finally:
            for position, seat in enumerate(seats):
                seat.theirs.close()
                if position >= len(pids):
                    seat.ours.close()
        surroundings = self._limited if plan.limits.cpu_cores else link.surroundings
        forked = [_Forked(self, pid, seat, surroundings) for pid, seat in zip(pids, seats, strict=False)]
        self.open += forked
        return [*forked]

    def _become_child(self, plan: Plan, main: Main, seat: _Seat, channels: list[Channel]) -> NoReturn:
        own = seat.theirs
        try:
            if len(channels) > 2:  # another child is at work, so this one has time
                self.pattern.copy_ahead()
            for other in channels:
                if other is not own:
                    other.close()
            main(own, self._confine(plan, seat))
        except Exception:
            own.send("fault", traceback.format_exc())
        finally:
            processes.exit_now(EXIT_FAULT)

    def _confine(self, plan: Plan, seat: _Seat) -> mmap.mmap | None:
        link, (achieved, ceilings, *_) = self.link, self.link.surroundings
        # Its own group, so that a test which signals its group does not end the session.
        os.setpgid(0, 0)
        grant = link.admit(seat.request) if seat.request else None
        if seat.tag:
            processes.wear(seat.tag)
        link.leave_to_session()
        if self._foreign:
            descriptors.disconnect(self._foreign)
        reserve = _reserve(achieved)
        if fallbacks := by_rlimit(achieved):
            rlimits.apply(explicit(plan.limits, ceilings), fallbacks)
        if plan.network is False and achieved.mechanisms["network"].name == "none":
            rules = seccomp.Filter()
            rules.deny_network()
            rules.enforce()
        seat.theirs.send("ready", grant)
        return reserve

    def settle(self) -> None:
        while self.exiting:
            self.exiting.pop().kill()

    def close(self) -> None:
        for process in self.open[:]:
            process.close()
        self.settle()


def explicit(limits: Limits, ceilings: Limits) -> Limits:
    """A child's own memory and task limits, clamped. As rlimits, the ceilings are inherited anyway."""
    granted = within(limits, ceilings)
    return Limits(granted.memory_bytes, limits.pids and granted.pids)


class _Sandboxed(Process):
    def __init__(self, sandbox: Sandbox, connection: Channel, trace: int, cpu_limited: bool) -> None:
        self._sandbox, self.channel, self.trace = sandbox, connection, trace
        self.pid, self.cgroup = sandbox.pid, sandbox.cgroup
        self.surroundings = members.surroundings(sandbox, cpu_limited)

    def has_ended(self) -> bool:
        self.status, self.final_usage = self._sandbox.poll(), self._sandbox.usage
        return self.status is not None

    def kill(self) -> None:
        if not self.has_ended():
            processes.send(self.pid, signal.SIGKILL)
            processes.wait_until(self.has_ended)

    def close(self, is_alone: bool = False) -> list[str]:
        try:
            self._sandbox.stop()
            self._sandbox.files.keep_outputs()
            return self._sandbox.files.discarded()
        finally:
            self.channel.close()
            os.close(self.trace)
            self._sandbox.close(resources_too=False)


class SandboxMaker(Spawner):
    """Children of a pytest that runs on the host. It is the supervisor of each one."""

    def __init__(self, config: pytest.Config, policy: Policy, inherited: Mapping[str, str]) -> None:
        super().__init__()
        self._config, self._policy, self._inherited = config, policy, inherited
        self._resources: Resources | None = None

    def spawn(self, plan: Plan, item: pytest.Item, main: Main, count: int = 1) -> list[Process]:
        config = self._config
        self._resources = self._resources or Resources(self._policy)
        network = {True: "host", False: "private", None: self._policy.network}[plan.network]
        shared = tuple(map(str, filter(None, [internals.base_temp(config, create=False)])))
        policy = self._policy._replace(
            env=self._policy.env + plan.env, network=network, write=self._policy.write + shared
        )
        arguments = [str(argument) for argument in config.invocation_params.args]
        needs = Needs(
            str(config.rootpath),
            (*configuration.named_paths(config, arguments), str(item.path)),
            tuple(map(str, filter(None, [config.inipath]))),
        )
        outputs = configuration.kept_outputs(config, arguments)
        kept = tuple(one for one in outputs if one.kind not in (Kind.JUNIT, Kind.BASETEMP))
        spared = neighbours.own_sockets(config)

        def keeps(descriptor: int) -> bool:
            """Fixtures' files and pipes stay usable. Folders and sockets would lead out."""
            if descriptor <= 2 or descriptor in spared:
                return True
            return not descriptors.is_folder(descriptor) and (
                network == "host" or not descriptors.is_network_socket(descriptor)
            )

        sandbox = Sandbox(
            Blueprint(policy, needs, kept, self._inherited, keeps, plan.limits), self._resources
        )
        ours, theirs = Channel.pair()
        trace = sandbox.scratch.nameless_file()
        try:
            is_inside = sandbox.start()
        except BaseException:
            for connection in (ours, theirs):
                connection.close()
            os.close(trace)
            sandbox.close(resources_too=False)
            raise
        if is_inside:
            try:
                ours.close()
                trace_into(trace)
                achieved = Achieved(self._resources.mechanisms)
                reserve = _reserve(achieved)
                rlimits.apply(explicit(plan.limits, self._resources.ceilings), by_rlimit(achieved))
                theirs.send("ready", None)
                main(theirs, reserve)
            finally:
                processes.exit_now(EXIT_FAULT)
        theirs.close()
        sandbox.release()
        return [_Sandboxed(sandbox, ours, trace, bool(plan.limits.cpu_cores or policy.ceilings.cpu_cores))]

    def settle(self) -> None:
        """Each child is waited for when it is closed."""

    def close(self) -> None:
        if self._resources:
            self._resources.close()
            self._resources = None
