"""cgroup v2: one hierarchy, in which a cgroup holds either processes or children with controllers."""

from __future__ import annotations

import os
import signal

from pytest_isolate._linux import host, processes
from pytest_isolate._linux.cgroups.base import CPU_PERIOD_MICROSECONDS, SESSION_ROLE, Cgroup
from pytest_isolate._model.levels import RESOURCES
from pytest_isolate._model.results import Limits, Usage


class CgroupV2(Cgroup):
    """The folder is listed under "core" too, for the files that need no controller."""

    mechanism = "cgroup2"
    event_files = (("memory", "memory.events"), ("pids", "pids.events"))
    _memory_events = "memory.events"
    _refusals: _CeilingRefusals | None = None

    @classmethod
    def at(cls, folder: str, controllers: list[str] | None = None) -> CgroupV2:
        return cls(dict.fromkeys(["core", *(controllers or [])], folder))

    def make_child(self, name: str, limits: Limits) -> Cgroup:
        child = CgroupV2(dict.fromkeys(self.folders, f"{self.folders['core']}/{name}"))
        if "pids" in self.folders and os.path.exists(f"{self.folders['core']}/pids.events.local"):
            child._refusals = self._refusals = self._refusals or _CeilingRefusals(self)
            self._refusals.assign()  # as none so far can be the new child's
        os.mkdir(child.folders["core"])
        try:
            child.set_limits(limits)
        except OSError:
            child.remove_if_empty()
            raise
        child._write_if_possible("memory", "memory.oom.group", 1)
        return child

    def set_limits(self, limits: Limits) -> None:
        folder = self.folders["core"]
        if limits.memory_bytes and "memory" in self.folders:
            host.write(f"{folder}/memory.max", limits.memory_bytes)
            self._write_if_possible("memory", "memory.swap.max", 0)
        if limits.pids and "pids" in self.folders:
            host.write(f"{folder}/pids.max", limits.pids)
        if limits.cpu_cores and "cpu" in self.folders:
            quota = round(limits.cpu_cores * CPU_PERIOD_MICROSECONDS)
            host.write(f"{folder}/cpu.max", f"{quota} {CPU_PERIOD_MICROSECONDS}")

    def admit(self, pid: int) -> list[int]:
        host.write(f"{self.folders['core']}/cgroup.procs", pid)
        return []

    def has_public_counters(self) -> bool:
        return self._refusals is None

    def usage(self) -> Usage:
        at_ceiling = self._refusals.assign().get(self.folders["core"], 0) if self._refusals else 0
        microseconds = self._counter("core", "cpu.stat", "usage_usec")
        return Usage(
            peak_memory_bytes=self._counter("memory", "memory.peak"),
            cpu_seconds=None if microseconds is None else microseconds / 1e6,
            tasks=self._counter("pids", "pids.current"),
            memory_kills=self._counter("memory", self._memory_events, "oom_kill") or 0,
            refused_forks=(self._counter("pids", "pids.events", "max") or 0) + at_ceiling,
        )

    def swap_gap(self) -> tuple[str, ...]:
        if os.path.exists(f"{self.folders['core']}/memory.swap.max") or not host.has_swap():
            return ()
        return "swap is on but not accounted, so a test can swap past its limit", "boot with swapaccount=1"

    def _halt(self) -> None:
        self._write_if_possible("pids", "pids.max", 0)
        self._write_if_possible("cpu", "cpu.max", "max")
        self._write_if_possible("core", "cgroup.kill", 1)

    def prove(self) -> None:
        """Attach a real process: a folder that was only chowned takes limits, then refuses processes."""
        probe = self.make_child("probe", Limits())
        waiting, holding = os.pipe()
        pid = processes.fork()
        if pid == 0:
            try:
                os.close(holding)
                os.read(waiting, 1)
            finally:
                processes.exit_now(0)
        try:
            probe.admit(pid)
        finally:
            processes.send(pid, signal.SIGKILL)
            processes.reap(pid)
            os.close(waiting)
            os.close(holding)
            probe.destroy()


class _CeilingRefusals:
    """From Linux 6.11, a refused fork counts where the limit was hit, and no longer where it was tried."""

    def __init__(self, parent: CgroupV2) -> None:
        self._parent = parent
        self._by_child: dict[str, int] = {}
        self._assigned = 0

    def assign(self) -> dict[str, int]:
        """Charge new refusals to the child that has had the most tasks, and return all by folder."""
        total = self._parent._counter("pids", "pids.events.local", "max") or 0
        if total > self._assigned:
            with os.scandir(self._parent.folders["core"]) as entries:
                children = [CgroupV2.at(entry.path, ["pids"]) for entry in entries if entry.is_dir()]
            if children:
                folder = max(children, key=_suspicion).folders["core"]
                self._by_child[folder] = self._by_child.get(folder, 0) + total - self._assigned
            self._assigned = total
        return self._by_child


def _suspicion(child: CgroupV2) -> tuple[bool, int]:
    """A test that has tried to fork comes before the session. The peak includes an attempt that failed."""
    peak = child._counter("pids", "pids.peak") or 0
    is_test = not os.path.basename(child.folders["core"]).startswith(SESSION_ROLE)
    return is_test and peak > 1 and bool(child._counter("pids", "pids.current")), peak


def controllers_in(folder: str, file: str) -> list[str]:
    listed = host.read(f"{folder}/{file}").split()
    return [controller for controller in RESOURCES if controller in listed]


def switch(folder: str, sign: str, controllers: list[str]) -> None:
    """In one write: on a cgroup with processes, pids or cpu alone would succeed and make it threaded."""
    if controllers:
        host.write(f"{folder}/cgroup.subtree_control", " ".join(sign + name for name in controllers))
