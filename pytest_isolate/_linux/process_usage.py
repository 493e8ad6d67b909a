"""What one process holds, as /proc shows it.

psutil does not tell shared memory from mapped files, which the kernel can drop and so are not counted here.
"""

import contextlib
import re
from typing import NamedTuple

from pytest_isolate._linux import host, processes
from pytest_isolate._linux.unpatched import os

_STATUS_FIELDS = re.compile(r"\n(State|Threads|VmRSS|RssAnon|RssShmem|VmSwap):\s+(\w+)")
_ROLLUP_FIELDS = re.compile(r"\n(Private_Dirty|Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")
# Between vfork and exec a process takes a handful of faults, and any program takes more than this to start.
_FAULTS_BEFORE_EXEC = 50


class Footprint(NamedTuple):
    """Cheap to read. Pages that several processes map count in full for each. Swap is included."""

    tasks: int
    anonymous_bytes: int
    total_bytes: int
    is_alive: bool


class Share(NamedTuple):
    """Exact, but the kernel walks every page for it."""

    private_bytes: int
    proportional_bytes: int


def mapped_size() -> str:
    """Changes when this process maps anything. It is empty where that cannot be told."""
    return host.read_or("/proc/self/statm", "").partition(" ")[0]


def _status(pid: int) -> dict[str, str]:
    return dict(_STATUS_FIELDS.findall(host.read_or(f"/proc/{pid}/status", "")))


def footprint(pid: int) -> Footprint | None:
    fields = _status(pid)
    if not fields:
        return None
    tasks, is_zombie = int(fields.get("Threads", 1)), fields["State"] in "ZX"
    if is_zombie and tasks > 1:
        # Only its first thread has ended. The others still show the memory.
        with contextlib.suppress(OSError):
            fields = _status(int(os.listdir(f"/proc/{pid}/task")[-1]))
    # gVisor gives only the sum.
    anonymous = int(fields.get("RssAnon", fields.get("VmRSS", "0"))) + int(fields.get("VmSwap", 0))
    total = anonymous + int(fields.get("RssShmem", 0))
    return Footprint(tasks, anonymous * 1024, total * 1024, not is_zombie or tasks > 1)


def share(pid: int) -> Share | None:
    """None where the kernel will not say, or where the pages may be those of a parent that called vfork."""
    stat = host.read_or(f"/proc/{pid}/stat", "").rpartition(")")[2].split()
    if not stat or int(stat[7]) < _FAULTS_BEFORE_EXEC:
        return None
    rollup = host.read_or(f"/proc/{pid}/smaps_rollup", "")
    sizes = {name: int(kib) * 1024 for name, kib in _ROLLUP_FIELDS.findall(rollup)}
    if "Pss_Anon" not in sizes:
        return None
    resident = sizes["Pss_Anon"] + sizes["Pss_Shmem"]
    return Share(min(sizes["Private_Dirty"], resident), resident + sizes["SwapPss"])


def family(ancestor: int) -> list[int]:
    """Its descendants, parents first, without a look at any other process of the host.

    It may miss one while others are ending (see proc_tid_children(5)), so it serves only for measuring.
    """
    if not (processes.has_own_proc() and os.path.exists("/proc/thread-self/children")):
        return processes.descendants(ancestor)
    found = [ancestor]
    for pid in found:
        with contextlib.suppress(OSError):
            for task in os.listdir(f"/proc/{pid}/task"):
                found += map(int, host.read_or(f"/proc/{pid}/task/{task}/children", "").split())
    return found[1:]


def cpu_seconds(pid: int) -> float:
    """With that of the children that it has reaped."""
    ticks = host.read_or(f"/proc/{pid}/stat", "").rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
