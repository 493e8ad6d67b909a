"""Reading a test's ending from how its process died, or from the errors that an rlimit caused."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.results import Ending, Limits, Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.control_messages import Surroundings
from pytest_isolate._protocol.endings import COMPLETED, Verdict

_SEARCHED_CHARACTERS = 2000
_OUT_OF_MEMORY = r"MemoryError|Cannot allocate memory|bad_alloc|memory allocation of \d+ bytes"
_OUT_OF_TASKS = r"\[Errno 11\] Resource temporarily unavailable|can't start new thread"


class Death(NamedTuple):
    """A process ended before its test had. `output` is what it had printed, by the stream's name."""

    wait_status: int | None
    trace: str = ""
    output: Sequence[tuple[str, str]] = ()


def out_of_time(limits: Limits) -> Verdict:
    options = "@pytest.mark.isolated(timeout=...) or --isolate-timeout"
    return endings.out_of_time(limits.timeout_seconds or 0, options)


def by_failures(failed: list[pytest.TestReport], limits: Limits, surroundings: Surroundings) -> Verdict:
    for report in failed:
        text = pytest_private.failure_headline(report) + report.capstderr[-_SEARCHED_CHARACTERS:]
        if (verdict := _by_symptom(text, limits, surroundings)) is not COMPLETED:
            return verdict
    return COMPLETED


def by_death(death: Death, limits: Limits, surroundings: Surroundings) -> Verdict:
    status = death.wait_status
    had_cpu_rlimit = limits.cpu_cores and _is_by_rlimit("cpu", surroundings)
    if had_cpu_rlimit and status is not None and os.waitstatus_to_exitcode(status) == -signal.SIGXCPU:
        return Verdict(
            Ending.TIMEOUT,
            f"used up the CPU time of {limits.cpu_cores:g} cores over its timeout; an rlimit can "
            "cap only that.\nRaise it with @pytest.mark.isolated(cpu=...) or --isolate-cpu.",
        )
    verdict = _by_symptom(dict(death.output).get("stderr", "")[-_SEARCHED_CHARACTERS:], limits, surroundings)
    return endings.by_status(status) if verdict is COMPLETED else verdict


def _is_by_rlimit(guarantee: str, surroundings: Surroundings) -> bool:
    return surroundings.achieved.mechanisms[guarantee].name == "rlimit"


def _by_symptom(text: str, limits: Limits, surroundings: Surroundings) -> Verdict:
    """An rlimit keeps no count of what it refused. All that shows is an error in the test."""
    if _is_by_rlimit("memory", surroundings) and re.search(_OUT_OF_MEMORY, text):
        return endings.out_of_memory(limits, surroundings.ceilings, Usage())
    if _is_by_rlimit("pids", surroundings) and re.search(_OUT_OF_TASKS, text):
        return endings.out_of_pids(limits, surroundings.ceilings, refusals=0)
    return COMPLETED
