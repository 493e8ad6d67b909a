"""Children of a session that is inside the walls already: plain forks, each given a cgroup."""

import itertools
import mmap
import signal
import traceback
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_isolate._linux import descriptors, processes, rlimits, seccomp
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.levels import CGROUPS, RESOURCES, Mechanism
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import Broke, ChildEvent, Order, Ready
from pytest_isolate._protocol.control_client import ControlClient, Surroundings
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._session import child_handle
from pytest_isolate._session.child_handle import ChildHandle, Main, Spawner
from pytest_isolate._session.planning import Plan
from pytest_isolate._session.touches import Touches

_MOST_AHEAD = 8


class _Slot(NamedTuple):
    """Made before a fork. A child has a `request` for a cgroup, or else a `tag` that marks its tree."""

    ticket: int
    request: bytes
    tag: int
    ours: Channel[ChildEvent]
    theirs: Channel[Order]


class _Forked(ChildHandle):
    def __init__(self, spawner: "ForkSpawner", pid: int, slot: _Slot, surroundings: Surroundings) -> None:
        self.channel, self.trace, self.surroundings = slot.ours, spawner.link.trace, surroundings
        self._spawner, self.pid, self.ticket, self._tag = spawner, pid, slot.ticket, slot.tag
        self.touches, self._is_reaped = spawner.touches, False

    def on_ready(self, grant: str | None) -> None:
        super().on_ready(grant)
        if grant is not None:
            self.cgroup = self._spawner.link.group_granted(grant)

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
            if not self.has_ended():
                processes.send(self.pid, signal.SIGKILL)
            self._spawner.exiting.append(self)
        elif link.has_cgroups:
            # Until it is dead, it might still be asking for the cgroup that we are about to give up.
            if self.cgroup is None:
                self.kill()
            link.dismiss(self.ticket, wait=True)
            self.kill()
        else:
            processes.kill_until_gone(lambda: processes.tagged_tree(self.pid, self._tag))
            self.kill()
        return []


class ForkSpawner(Spawner):
    """`foreign` descriptors are not the children's to use."""

    touches: Touches

    def __init__(self, link: ControlClient, foreign: set[int], touches: Touches) -> None:
        super().__init__(touches)
        self.link = link
        self._foreign = foreign
        self._tickets = itertools.count(OWN_TICKET + 1)
        achieved, ceilings, *_ = link.surroundings
        self._weak = [name for name in RESOURCES if achieved.mechanisms[name].name not in CGROUPS]
        room = child_handle.room_for_spares(ceilings)
        self._most_ahead = max(1, min(room, _MOST_AHEAD // (2 if foreign else 1)))
        self.open: list[_Forked] = []
        self.exiting: list[_Forked] = []
        self._limited = link.surroundings._replace(
            achieved=link.surroundings.achieved._replace(cpu_limited=True)
        )

    def most_ahead(self, plan: Plan) -> int:
        # These limits are counted from the fork, or recorded under the test's own name.
        is_personal = (plan.limits.cpu_cores and "cpu" in self._weak) or (
            plan.limits.pids and "pids" in child_handle.by_rlimit(self.link.surroundings.achieved)
        )
        return 0 if is_personal else self._most_ahead

    def spawn(self, plan: Plan, item: pytest.Item, main: Main, count: int = 1) -> list[ChildHandle]:
        link = self.link
        self._retire_the_ended()
        if plan.network is False and link.surroundings.achieved.mechanisms["network"].name == "none":
            seccomp.prepare()
        slots = []
        for ticket in itertools.islice(self._tickets, count):
            request = link.request_admission(ticket, plan.limits, item.nodeid) if link.has_cgroups else b""
            slots.append(_Slot(ticket, request, 0 if request else processes.new_tag(), *channel.pair()))
        channels: list[Channel[Any]] = [end for slot in slots for end in (slot.ours, slot.theirs)]
        channels += [process.channel for process in self.open]
        pids: list[int] = []
        try:
            pids = processes.fork_several(count)
            if not pids[-1]:
                self._become_child(plan, main, slots[len(pids) - 1], channels)
        finally:
            for position, slot in enumerate(slots):
                slot.theirs.close()
                if position >= len(pids):
                    slot.ours.close()
        surroundings = self._limited if plan.limits.cpu_cores else link.surroundings
        forked = [_Forked(self, pid, slot, surroundings) for pid, slot in zip(pids, slots, strict=False)]
        self.open += forked
        return [*forked]

    def _become_child(self, plan: Plan, main: Main, slot: _Slot, channels: list[Channel[Any]]) -> NoReturn:
        own = slot.theirs
        try:
            if len(channels) > 2:  # another child is at work, so this one has time
                self.pattern.copy_ahead()
            for other in channels:
                if other is not own:
                    other.close()
            main(own, self._confine(plan, slot))
        except Exception:
            own.send(Broke(traceback.format_exc()))
        finally:
            processes.exit_now(EXIT_FAULT)

    def _confine(self, plan: Plan, slot: _Slot) -> mmap.mmap | None:
        link, (achieved, ceilings, *_) = self.link, self.link.surroundings
        # Its own group, so that a test which signals its group does not end the session.
        os.setpgid(0, 0)
        grant = link.admit(slot.request) if slot.request else None
        if slot.tag:
            processes.set_tag(slot.tag)
        link.leave_to_session()
        if self._foreign:
            descriptors.disconnect(self._foreign)
        reserve = child_handle.reserve(achieved)
        if fallbacks := child_handle.by_rlimit(achieved):
            rlimits.apply(child_handle.explicit(plan.limits, ceilings), fallbacks)
        if plan.network is False:
            _close_network(achieved.mechanisms["network"])
        slot.theirs.send(Ready(grant))
        return reserve

    def settle(self) -> None:
        for process in self.exiting:
            process.kill()
        self._retire_the_ended()

    def _retire_the_ended(self) -> None:
        """Not before, as removing a cgroup that still has a process costs the supervisor far more."""
        for process in [process for process in self.exiting if process.has_ended()]:
            self.exiting.remove(process)
            self.link.dismiss(process.ticket, wait=False)

    def close(self) -> None:
        for process in self.open[:]:
            process.close()
        self.settle()


def _close_network(network: Mechanism) -> None:
    if network.name == "none":
        rules = seccomp.Filter()
        rules.deny_network()
        rules.enforce()
    elif network.allowed:
        from pytest_isolate._sandbox.service_handlers import close_services

        close_services(network.allowed)
