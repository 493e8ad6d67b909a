"""Deciding how a process ended, and saying so in words."""

import signal
from typing import NamedTuple

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import display
from pytest_isolate._model.results import Ending, Limits, Usage, within

MAX_TRACE_BYTES = 64 * 1024
STDERR_TAIL_CHARACTERS = 2000  # searched for the error that an rlimit caused
# Sent at a deadline. The receiver prints every thread's stack and dies.
TRACE_SIGNAL: int = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
# Sent first to a pytest that runs the test itself. The receiver raises an exception in the test.
INTERRUPT_SIGNAL: int = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else signal.SIGPROF
TRACE_PATIENCE_SECONDS = 0.5


class Verdict(NamedTuple):
    ending: Ending
    explanation: str = ""


COMPLETED = Verdict(Ending.COMPLETED)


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


def out_of_time(seconds: float, option: str) -> Verdict:
    return Verdict(
        Ending.TIMEOUT,
        f"was still running at its timeout of {display.seconds(seconds)}.\nRaise it with {option}.",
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


def read_trace(descriptor: int) -> str:
    """The stacks that faulthandler wrote, without the frames of the test runner."""
    text = os.pread(descriptor, MAX_TRACE_BYTES, 0).decode(errors="replace")
    runner = ("/_pytest/", "/pluggy/", "/pytest_isolate/", "/pytest/__main__.py", "/bin/pytest", "<frozen ")
    lines = [
        line
        for line in text.splitlines()
        if not (line.startswith("  File") and any(p in line for p in runner))
    ]
    stacks = "\n".join(lines).partition("\nExtension modules:")[0].partition("\nCurrent thread's C stack")[0]
    return display.printable(stacks.strip(), keep="\n")
