"""What a job has used in processes that nobody waits for. Without a cgroup, those leave no account."""

from pytest_isolate._linux import process_usage
from pytest_isolate._model.results import Usage
from pytest_isolate._model.run_result import RunUsage
from pytest_isolate._supervisor.sandbox import Sandbox
from pytest_isolate._supervisor.watched_group import WatchedGroup


def so_far(sandbox: Sandbox) -> Usage:
    """Call this before the sandbox is stopped."""
    peak_bytes = sandbox.cgroup.peak_of_sandbox() if isinstance(sandbox.cgroup, WatchedGroup) else None
    return Usage(peak_bytes, sum(map(process_usage.cpu_seconds, sandbox.all_pids())))


def at_least(counted: RunUsage, seen: Usage) -> RunUsage:
    return counted._replace(
        cpu_seconds=round(max(counted.cpu_seconds or 0, seen.cpu_seconds or 0), 3) or None,
        peak_memory_bytes=max(counted.peak_memory_bytes or 0, seen.peak_memory_bytes or 0) or None,
    )
