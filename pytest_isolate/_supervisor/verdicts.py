"""Deciding how a test or a run ended, and saying so in words. Nothing here does I/O or needs pytest."""

import os
import re
import signal

from pytest_isolate._model import display
from pytest_isolate._model.results import COMPLETED, Ending, Limits, Usage, Verdict, within
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._protocol.traces import STDERR_TAIL_CHARACTERS

_OUT_OF_MEMORY = r"MemoryError|Cannot allocate memory|bad_alloc|memory allocation of \d+ bytes"
_OUT_OF_TASKS = r"\[Errno 11\] Resource temporarily unavailable|can't start new thread"


def judge_death(
    limits: Limits,
    sandbox_facts: SandboxFacts,
    usage: Usage,
    is_overdue: bool,
    wait_status: int | None,
    stderr: str,
) -> Verdict:
    """`usage` is what was counted during the test, and only the end of `stderr` is read."""
    if (verdict := by_limits(limits, sandbox_facts.ceilings, usage, is_overdue)) is not COMPLETED:
        return verdict
    had_sigxcpu = wait_status is not None and os.waitstatus_to_exitcode(wait_status) == -signal.SIGXCPU
    if had_sigxcpu and limits.cpu_cores and _is_by_rlimit("cpu", sandbox_facts):
        return Verdict(
            Ending.TIMEOUT,
            f"used up the CPU time of {limits.cpu_cores:g} cores over its timeout; an rlimit can "
            "cap only that.\nRaise it with @pytest.mark.isolated(cpu=...) or --isolate-cpu.",
        )
    verdict = by_error_text(stderr[-STDERR_TAIL_CHARACTERS:], limits, sandbox_facts)
    return by_status(wait_status) if verdict is COMPLETED else verdict


def by_limits(limits: Limits, ceilings: Limits, usage: Usage, is_overdue: bool) -> Verdict:
    """These hold whether or not the process has survived."""
    verdict = by_counters(limits, ceilings, usage)
    return out_of_time(limits.timeout_seconds or 0) if is_overdue and verdict is COMPLETED else verdict


def by_error_text(text: str, limits: Limits, sandbox_facts: SandboxFacts) -> Verdict:
    """An rlimit keeps no count of what it refused. All that shows is an error in the test."""
    if _is_by_rlimit("memory", sandbox_facts) and re.search(_OUT_OF_MEMORY, text):
        return out_of_memory(limits, sandbox_facts.ceilings, Usage())
    if _is_by_rlimit("pids", sandbox_facts) and re.search(_OUT_OF_TASKS, text):
        return out_of_pids(limits, sandbox_facts.ceilings, refusals=0)
    return COMPLETED


def _used(usage: Usage) -> str:
    return f"; it had reached {display.size(usage.peak_memory_bytes)}" if usage.peak_memory_bytes else ""


def out_of_memory(limits: Limits, ceilings: Limits, usage: Usage) -> Verdict:
    own, ceiling = limits.memory_bytes, ceilings.memory_bytes or 0
    # Well short of its own limit, it was the sum of everything that ran out.
    if own and own < ceiling and (usage.peak_memory_bytes or own) > 0.9 * own:
        return Verdict(
            Ending.MEMORY,
            f"passed its memory limit of {display.size(own)}{_used(usage)}.\n"
            "Raise it with @pytest.mark.isolated(mem=...) or --isolate-mem.",
        )
    return Verdict(
        Ending.MEMORY,
        f"ran out of memory under the session's ceiling of {display.size(ceiling)}{_used(usage)}.\n"
        "Raise it with --isolate-session-mem.",
    )


def out_of_pids(limits: Limits, ceilings: Limits, refusals: int, killed_at_tasks: int = 0) -> Verdict:
    granted = within(limits, ceilings).pids
    refused = f"; {display.counted(refusals, 'attempt')} to start one more failed" if refusals else ""
    if killed_at_tasks:
        refused = f"; it was killed when it had {killed_at_tasks}"
    if limits.pids and limits.pids == granted:
        return Verdict(
            Ending.PIDS,
            f"reached its limit of {granted} processes and threads{refused}.\n"
            "Raise it with @pytest.mark.isolated(pids=...) or --isolate-pids.",
        )
    return Verdict(
        Ending.PIDS,
        f"ran out of processes and threads under the session's ceiling of {ceilings.pids}{refused}.\n"
        "Raise it with --isolate-session-pids.",
    )


def out_of_time(
    seconds: float, option: str = "@pytest.mark.isolated(timeout=...) or --isolate-timeout"
) -> Verdict:
    return Verdict(
        Ending.TIMEOUT,
        f"was still running at its timeout of {display.seconds(seconds)}.\nRaise it with {option}.",
    )


def out_of_cpu_time(seconds: float) -> Verdict:
    return Verdict(
        Ending.TIMEOUT,
        f"used more than its {display.seconds(seconds)} of CPU time.\nRaise it with --isolate-cpu-time.",
    )


def by_counters(limits: Limits, ceilings: Limits, usage: Usage) -> Verdict:
    """A helper may be killed, or a fork refused, while the test itself passes."""
    if usage.memory_kills:
        return out_of_memory(limits, ceilings, usage)
    if usage.refused_forks:
        return out_of_pids(limits, ceilings, usage.refused_forks, usage.killed_at_tasks)
    return COMPLETED


def by_status(status: int | None) -> Verdict:
    """For a process that ended before it had reported."""
    if status is not None and os.WIFSIGNALED(status):
        return Verdict(Ending.SIGNAL, f"was killed by {display.signal_name(os.WTERMSIG(status))}.")
    code = "" if status is None else f" with status {os.WEXITSTATUS(status)}"
    return Verdict(Ending.EXIT, f"exited{code} before it had reported a result.")


def _is_by_rlimit(guarantee: str, sandbox_facts: SandboxFacts) -> bool:
    return sandbox_facts.achieved.mechanisms[guarantee].name == "rlimit"
