"""Reading a test's ending from how its process died, or from the errors that an rlimit caused."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model.results import COMPLETED, Limits, Usage, Verdict
from pytest_isolate._protocol.control_messages import Surroundings
from pytest_isolate._protocol.endings import STDERR_TAIL_CHARACTERS
from pytest_isolate._supervisor.verdicts import by_error_text, judge_death


class Death(NamedTuple):
    """A process ended before its test had. `output` is what it had printed, by the stream's name.

    `verdict` is the supervisor's, if that has judged it.
    """

    wait_status: int | None
    trace: str = ""
    output: Sequence[tuple[str, str]] = ()
    verdict: Verdict | None = None


def by_failures(failed: list[pytest.TestReport], limits: Limits, surroundings: Surroundings) -> Verdict:
    for report in failed:
        text = pytest_private.failure_headline(report) + report.capstderr[-STDERR_TAIL_CHARACTERS:]
        if (verdict := by_error_text(text, limits, surroundings)) is not COMPLETED:
            return verdict
    return COMPLETED


def by_death(death: Death, limits: Limits, surroundings: Surroundings) -> Verdict:
    stderr = dict(death.output).get("stderr", "")
    return death.verdict or judge_death(limits, surroundings, Usage(), False, death.wait_status, stderr)
