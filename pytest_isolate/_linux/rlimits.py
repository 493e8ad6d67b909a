"""Limits for hosts without cgroups. Each holds one process at a time, not a tree."""

import contextlib
import math
import re
import resource
import sys
from collections.abc import Iterator

from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.results import MAX_NUMBER, Limits, Usage

_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_USUAL_STACK_BYTES = 8 * 2**20
_SPARE_TASKS = 4096


def _lower(kind: int, value: int, firm: bool) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value if firm else hard))


def holds_memory() -> bool:
    """Elsewhere RLIMIT_DATA leaves out mapped memory, which is where Python's objects live."""
    return host.is_linux()


def holds_pids() -> bool:
    """RLIMIT_NPROC spares root, even a root that a container shows under another id. So try it."""
    before = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (min(1, before[1]) if before[1] >= 0 else 1, before[1]))
    try:
        os.posix_spawn(os.devnull, [os.devnull], {})
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        resource.setrlimit(resource.RLIMIT_NPROC, before)
    return False


def apply(limits: Limits, guarantees: list[str], firm: bool = True) -> None:
    """Limit what this process may add to what it has now. A `firm` limit cannot be raised again."""
    if limits.memory_bytes and "memory" in guarantees:
        # RLIMIT_AS would break runtimes that reserve far more than they touch.
        data_kib = host.read("/proc/self/status").partition("VmData:")[2].split(maxsplit=1)[0]
        _lower(resource.RLIMIT_DATA, int(data_kib) * 1024 + limits.memory_bytes, firm)
    if limits.pids and "pids" in guarantees:
        _lower(resource.RLIMIT_NPROC, _tasks_of_this_user() - 1 + limits.pids, firm)


def set_backstop(ceilings: Limits) -> None:
    """Limits for when the watchdog falls behind. No process that keeps to the ceilings comes near them."""
    tasks = max(ceilings.pids or 0, _SPARE_TASKS)
    if ceilings.memory_bytes:
        # RLIMIT_DATA counts the whole of each thread's stack, touched or not.
        stacks = tasks * max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK_BYTES)
        apply(Limits(min(2 * ceilings.memory_bytes + stacks, MAX_NUMBER)), ["memory"])
    # RLIMIT_NPROC counts the user's tasks in other containers too, so start from all that the host has.
    on_host = re.search(r"/(\d+)", host.read_or("/proc/loadavg", ""))
    if ceilings.pids and on_host:
        _lower(resource.RLIMIT_NPROC, min(int(on_host[1]) + ceilings.pids + tasks, MAX_NUMBER), firm=True)


@contextlib.contextmanager
def holding(limits: Limits, guarantees: list[str], cpu_seconds: float) -> Iterator[None]:
    """Only soft limits move, so that each test in a shared process gets its own allowance."""
    kinds = (resource.RLIMIT_DATA, resource.RLIMIT_NPROC, resource.RLIMIT_CPU)
    before = {kind: resource.getrlimit(kind) for kind in kinds}
    apply(limits, guarantees, firm=False)
    if cpu_seconds:
        used = resource.getrusage(resource.RUSAGE_SELF)
        _lower(resource.RLIMIT_CPU, math.ceil(used.ru_utime + used.ru_stime + cpu_seconds), firm=False)
    try:
        yield
    finally:
        for kind, earlier in before.items():
            with contextlib.suppress(ValueError):  # a test has lowered the hard limit
                resource.setrlimit(kind, earlier)


def _tasks_of_this_user() -> int:
    import psutil

    total = 0
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid():
                total += process.num_threads() if host.is_linux() else 1
    return total


def usage_of(account: resource.struct_rusage) -> Usage:
    """The peak is that of the largest single process, with what it inherited."""
    return Usage(account.ru_maxrss * _RSS_UNIT_BYTES, account.ru_utime + account.ru_stime)


def own_usage() -> Usage:
    own, reaped = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return Usage(max(own.ru_maxrss, reaped.ru_maxrss) * _RSS_UNIT_BYTES, sum(own[:2]) + sum(reaped[:2]))
