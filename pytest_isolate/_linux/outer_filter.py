"""A system call filter around this process that kills, as systemd's SystemCallFilter= does by default."""

import contextlib
import errno
import functools
import resource

from pytest_isolate._linux import host, libc, processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import Unavailable

NAMESPACE_CALLS = (
    "unshare",
    "setns",
    "mount",
    "umount2",
    "open_tree",
    "move_mount",
    "mount_setattr",
    "capset",
)
LANDLOCK_CALLS = ("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self")


def require(*calls: str) -> None:
    """Raises Unavailable if one of `calls` would kill us. The remedy allows all that we need, at once."""
    if fatal := [call for call in calls if call in _fatal_calls()]:
        raise Unavailable(
            f"a filter such as systemd's SystemCallFilter= forbids {fatal[0]}",
            f"add to the unit: SystemCallFilter={' '.join(_fatal_calls())}",
        )


def prevents_dropping_capabilities() -> bool:
    """Whether it kills for the call or only fails it. The kernel itself objects to the address."""
    is_refused = "capset" in _fatal_calls() or libc.call_without_effect("capset") == errno.EPERM
    return is_refused and libc.has_capabilities()


@functools.cache
def _fatal_calls() -> list[str]:
    has_filter = "\nSeccomp:\t2" in host.read_or("/proc/self/status", "")
    fatal, untried = [], [*NAMESPACE_CALLS, "seccomp", *LANDLOCK_CALLS] * has_filter
    while untried := untried[_count_survived(untried) :]:
        fatal.append(untried.pop(0))
    libc.FORBIDDEN.update(fatal)
    return fatal


def _count_survived(calls: list[str]) -> int:
    """A filter cannot be read, so a fork tries them in turn."""
    if not calls:
        return 0
    ours, theirs = os.pipe()
    if (child := processes.fork()) == 0:
        try:
            with contextlib.suppress(OSError, ValueError):  # no core file, and nothing for a crash reporter
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                libc.forbid_inspection()
            for call in calls:
                libc.call_without_effect(call)
                os.write(theirs, b".")
        finally:
            processes.exit_now(0)
    os.close(theirs)
    processes.reap(child)
    try:
        return len(os.read(ours, len(calls)))
    finally:
        os.close(ours)
