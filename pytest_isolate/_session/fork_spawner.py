"""Children of a session that is inside the walls already: plain forks, each given a cgroup."""

import itertools
import mmap
import signal
import traceback
from typing import NamedTuple, NoReturn

import pytest

from pytest_isolate._linux import descriptors, processes, rlimits, seccomp
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import Broke, ChildEvent, Order, Ready
from pytest_isolate._protocol.control_client import ControlClient, Surroundings
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._session import child_handle
from pytest_isolate._session.child_handle import ChildHandle, Main, Spawner
from pytest_isolate._session.planning import Plan
from pytest_isolate._session.touches import Touches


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
        self.open: list[_Forked] = []
        self.exiting: list[_Forked] = []
        self._limited = link.surroundings._replace(
            achieved=link.surroundings.achieved._replace(cpu_limited=True)
        )

    def spawn(self, plan: Plan, item: pytest.Item, main: Main) -> ChildHandle:
        link = self.link
        self._retire_the_ended()
        if plan.network is False and link.surroundings.achieved.mechanisms["network"].name == "none":
            seccomp.prepare()
        ticket = next(self._tickets)
        request = link.request_admission(ticket, plan.limits, item.nodeid) if link.has_cgroups else b""
        slot = _Slot(ticket, request, 0 if request else processes.new_tag(), *channel.pair())
        try:
            if not (pid := processes.fork()):
                self._become_child(plan, main, slot)
        except BaseException:
            slot.ours.close()
            raise
        finally:
            slot.theirs.close()
        self.open.append(
            _Forked(self, pid, slot, self._limited if plan.limits.cpu_cores else link.surroundings)
        )
        return self.open[-1]

    def _become_child(self, plan: Plan, main: Main, slot: _Slot) -> NoReturn:
        try:
            for other in (slot.ours, *(process.channel for process in self.open)):
                other.close()
            main(slot.theirs, self._confine(plan, slot))
        except Exception:
            slot.theirs.send(Broke(traceback.format_exc()))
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
