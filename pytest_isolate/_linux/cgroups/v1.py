"""cgroup v1: one hierarchy per controller, and any cgroup may hold both processes and children."""

from __future__ import annotations

import contextlib
import errno
import os

from pytest_isolate._linux import host, locked_folders
from pytest_isolate._linux.cgroups.base import CPU_PERIOD_MICROSECONDS, RUN_PREFIX, Cgroup, Tree
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.levels import RESOURCES
from pytest_isolate._model.results import Limits, Usage

CONTROLLERS = (*RESOURCES, "cpuacct")
_REMEDY = "run as root with a writable /sys/fs/cgroup, or boot with systemd.unified_cgroup_hierarchy=1"


class CgroupV1(Cgroup):
    mechanism = "cgroup1"
    event_files = (("memory", "memory.oom_control"), ("pids", "pids.events"))
    _memory_events = "memory.oom_control"
    _has_quota = False
    _parents_cpu_folder: str | None = None

    def make_child(self, name: str, limits: Limits) -> Cgroup:
        # A scheduler group is the costliest to make, and is of no use without a quota.
        unneeded = None if limits.cpu_cores or self._has_quota else "cpu"
        wanted = [controller for controller in self.folders if controller != unneeded]
        child = CgroupV1({controller: f"{self.folders[controller]}/{name}" for controller in wanted})
        child._parents_cpu_folder = self.folders.get(unneeded or "")
        try:
            for folder in child._distinct_folders():
                os.mkdir(folder)
            child.set_limits(limits)
        except OSError:
            child.remove_if_empty()
            raise
        return child

    def set_limits(self, limits: Limits) -> None:
        if limits.memory_bytes and "memory" in self.folders:
            host.write(f"{self.folders['memory']}/memory.limit_in_bytes", limits.memory_bytes)
            self._write_if_possible("memory", "memory.memsw.limit_in_bytes", limits.memory_bytes)
        if limits.pids and "pids" in self.folders:
            host.write(f"{self.folders['pids']}/pids.max", limits.pids)
        if limits.cpu_cores and "cpu" in self.folders:
            self._has_quota = True
            quota = round(limits.cpu_cores * CPU_PERIOD_MICROSECONDS)
            try:
                host.write(f"{self.folders['cpu']}/cpu.cfs_quota_us", quota)
            except OSError as error:
                # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
                if error.errno != errno.EINVAL:
                    raise

    def admit(self, pid: int) -> list[int]:
        # Moving a process takes a global lock that can stall for 15 ms. A thread that moves itself does not.
        return [os.open(f"{folder}/tasks", os.O_WRONLY) for folder in self._distinct_folders()]

    def admit_running(self, pid: int) -> None:
        # Without a cpu folder of its own, it still has to leave the quota of the group that it was in.
        for folder in filter(None, [self._parents_cpu_folder, *self._distinct_folders()]):
            host.write(f"{folder}/cgroup.procs", pid)

    def usage(self) -> Usage:
        nanoseconds = self._counter("cpuacct", "cpuacct.usage")
        return Usage(
            peak_memory_bytes=self._counter("memory", "memory.max_usage_in_bytes"),
            cpu_seconds=None if nanoseconds is None else nanoseconds / 1e9,
            tasks=self._counter("pids", "pids.current"),
            memory_kills=self._counter("memory", self._memory_events, "oom_kill") or 0,
            refused_forks=self._counter("pids", "pids.events", "max") or 0,
        )

    def _halt(self) -> None:
        self._write_if_possible("pids", "pids.max", 0)
        # A throttled process would die as slowly as it ran.
        self._write_if_possible("cpu", "cpu.cfs_quota_us", -1)


def open_tree(parents: dict[str, str]) -> Tree:
    """`parents` maps controllers to folders. Each one that fails is left out alone."""
    folders: dict[str, str] = {}
    missing: dict[str, Unavailable] = {}
    locks: list[int] = []
    made: dict[str, str] = {}
    for controller in CONTROLLERS:
        parent = parents.get(controller)
        if parent is None:
            missing[controller] = Unavailable(f"no cgroup hierarchy has the {controller} controller")
            continue
        if parent not in made:
            locked_folders.clear_abandoned(
                parent, RUN_PREFIX, lambda path: CgroupV1({"pids": path}).destroy()
            )
            try:
                made[parent], lock = locked_folders.claim(parent, RUN_PREFIX, 0o755)
            except OSError as error:
                missing[controller] = Unavailable(
                    f"cannot create a cgroup v1 group: {error.strerror}", _REMEDY
                )
                continue
            locks.append(lock)
        folders[controller] = made[parent]
    if not folders:
        raise missing["memory"]
    if "cpu" in folders and not os.path.exists(f"{folders['cpu']}/cpu.cfs_quota_us"):
        missing["cpu"] = Unavailable("this kernel was built without CPU quotas (CONFIG_CFS_BANDWIDTH)")
        folders["quotaless"] = folders.pop("cpu")
    if "memory" in folders:
        # Children inherit these. With no swappiness a hog is killed even where swap is not accounted.
        for file, value in (("use_hierarchy", 1), ("swappiness", 0), ("oom_control", 0)):
            with contextlib.suppress(OSError):
                host.write(f"{folders['memory']}/memory.{file}", value)
    return Tree(CgroupV1(folders), missing, locks)
