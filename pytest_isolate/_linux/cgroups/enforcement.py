"""Whether a host holds the limits that it accepts. gVisor has the files of cgroups, but not their effect."""

import contextlib
import mmap
from collections.abc import Callable

from pytest_isolate._linux import processes
from pytest_isolate._linux.cgroups import base
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.results import Limits, Usage

_PROBE_BYTES = 8 * 2**20


def check(root: base.Cgroup) -> None:
    """A probe costs time, and a line about its kill in the kernel's log. So Linux itself is trusted."""
    if _looks_like_linux(root):
        return
    remedy = "run on a Linux kernel, not on an emulation of one such as gVisor"
    if "memory" in root.folders and not _counted(root, Limits(_PROBE_BYTES), _use_memory).memory_kills:
        raise Unavailable("this host accepts a cgroup's memory limit but does not enforce it", remedy)
    if "pids" in root.folders and not _counted(root, Limits(pids=1), _use_tasks).refused_forks:
        raise Unavailable("this host accepts a cgroup's limit of tasks but does not enforce it", remedy)


def _looks_like_linux(root: base.Cgroup) -> bool:
    return root.counts_overruns() and os.path.exists("/proc/self/smaps_rollup")


def _counted(root: base.Cgroup, limits: Limits, overrun: Callable[[], None]) -> Usage:
    with contextlib.ExitStack() as cleanup:
        probe = root.make_child("probe", limits)
        cleanup.callback(probe.destroy)
        if (pid := processes.fork()) == 0:
            try:
                base.enter(probe.admit(os.getpid()))
                overrun()
            finally:
                processes.exit_now(0)
        processes.reap(pid)
        return probe.usage()


def _use_memory() -> None:
    area = mmap.mmap(-1, 4 * _PROBE_BYTES, mmap.MAP_PRIVATE)
    for offset in range(0, len(area), mmap.PAGESIZE):
        area[offset] = 1


def _use_tasks() -> None:
    if pid := processes.fork():
        processes.reap(pid)
