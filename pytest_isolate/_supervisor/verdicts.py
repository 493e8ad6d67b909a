"""Judging a process that died in a test. Nothing here does I/O or needs pytest."""

import os
import re
import signal

from pytest_isolate._model.results import Ending, Limits, Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.control_messages import Surroundings
from pytest_isolate._protocol.endings import COMPLETED, Verdict

_OUT_OF_MEMORY = r"MemoryError|Cannot allocate memory|bad_alloc|memory allocation of \d+ bytes"
_OUT_OF_TASKS = r"\[Errno 11\] Resource temporarily unavailable|can't start new thread"


def judge_death(
    limits: Limits,
    surroundings: Surroundings,
    usage: Usage,
    is_overdue: bool,
    wait_status: int | None,
    stderr: str,
) -> Verdict:
    """`usage` is what was counted during the test, and only the end of `stderr` is read."""
    if (verdict := by_limits(limits, surroundings.ceilings, usage, is_overdue)) is not COMPLETED:
        return verdict
    had_sigxcpu = wait_status is not None and os.waitstatus_to_exitcode(wait_status) == -signal.SIGXCPU
    if had_sigxcpu and limits.cpu_cores and _is_by_rlimit("cpu", surroundings):
        return Verdict(
            Ending.TIMEOUT,
            f"used up the CPU time of {limits.cpu_cores:g} cores over its timeout; an rlimit can "
            "cap only that.\nRaise it with @pytest.mark.isolated(cpu=...) or --isolate-cpu.",
        )
    verdict = by_error_text(stderr[-endings.STDERR_TAIL_CHARACTERS :], limits, surroundings)
    return endings.by_status(wait_status) if verdict is COMPLETED else verdict


def by_limits(limits: Limits, ceilings: Limits, usage: Usage, is_overdue: bool) -> Verdict:
    """These hold whether or not the process has survived."""
    verdict = endings.by_counters(limits, ceilings, usage)
    return out_of_time(limits) if is_overdue and verdict is COMPLETED else verdict


def out_of_time(limits: Limits) -> Verdict:
    options = "@pytest.mark.isolated(timeout=...) or --isolate-timeout"
    return endings.out_of_time(limits.timeout_seconds or 0, options)


def by_error_text(text: str, limits: Limits, surroundings: Surroundings) -> Verdict:
    """An rlimit keeps no count of what it refused. All that shows is an error in the test."""
    if _is_by_rlimit("memory", surroundings) and re.search(_OUT_OF_MEMORY, text):
        return endings.out_of_memory(limits, surroundings.ceilings, Usage())
    if _is_by_rlimit("pids", surroundings) and re.search(_OUT_OF_TASKS, text):
        return endings.out_of_pids(limits, surroundings.ceilings, refusals=0)
    return COMPLETED


def _is_by_rlimit(guarantee: str, surroundings: Surroundings) -> bool:
    return surroundings.achieved.mechanisms[guarantee].name == "rlimit"
