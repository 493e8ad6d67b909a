"""The attempt's state machine, with no processes."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate import Ending, Limits
from pytest_isolate._model import levels
from pytest_isolate._model.results import Usage
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._session.reporting.attempt import Attempt, Death, Round, Subject

LOCATION = ("f.py", 1, "t")
EMPTY = dict.fromkeys(SandboxFacts._fields, ())
SANDBOX_FACTS = SandboxFacts(
    **EMPTY | {"achieved": levels.Achieved(levels.nothing("")), "ceilings": Limits(2**30, 99)}
)
CAUSES = {
    Ending.MEMORY: lambda attempt: attempt.on_counters(Usage(memory_kills=1)),
    Ending.PIDS: lambda attempt: attempt.on_counters(Usage(refused_forks=1)),
    Ending.TIMEOUT: lambda attempt: attempt.on_deadline(),
    Ending.SIGNAL: lambda attempt: attempt.on_death(Death(signal.SIGSEGV)),
    Ending.EXIT: lambda attempt: attempt.on_death(Death(0)),
    Ending.COMPLETED: lambda attempt: attempt.on_done(is_setup_only=False),
}
outcomes = st.sampled_from(["passed", "failed", "skipped"])


def report(when, outcome="passed"):
    longrepr = {"passed": None, "failed": f"error in {when}", "skipped": ("f.py", 1, "why")}[outcome]
    return pytest.TestReport("f.py::t", LOCATION, {}, outcome, longrepr, when)


def new_attempt():
    return Attempt(Subject("f.py::t", LOCATION), Limits(timeout_seconds=1), SANDBOX_FACTS, now=0.0)


@st.composite
def histories(draw):
    """The phases that were reported, and then what ended the test."""
    setup, ending = draw(outcomes), draw(st.sampled_from(list(CAUSES)))
    phases = [
        ("setup", setup),
        *[("call", draw(outcomes))] * (setup == "passed"),
        ("teardown", draw(outcomes)),
    ]
    return phases if ending is Ending.COMPLETED else phases[: draw(st.integers(0, 3))], ending


def play(phases, ending, xfail_reason, shown_after):
    """Returns the verdict, and what a reader of the log believes at the end."""
    attempt, believed = new_attempt(), {}

    def read(entries):
        believed.update({entry.when: entry.outcome for entry in entries if not isinstance(entry, Round)})

    attempt.xfail_reason = xfail_reason
    for position, phase in enumerate(phases):
        attempt.on_report(report(*phase))
        if position in shown_after:
            read(attempt.take_up_to_teardown())
    CAUSES[ending](attempt)
    verdict = attempt.conclude(now=1.0)
    read(corrected for corrected, _ in attempt.take_corrected())
    read(attempt.take_all())
    return verdict.ending, list(believed.items())


@given(histories(), st.none() | st.just("known"), st.sets(st.integers(0, 2)))
def test_when_reports_are_shown_never_changes_what_they_say(history, xfail_reason, shown_after):
    assert play(*history, xfail_reason, shown_after) == play(*history, xfail_reason, ())


@given(histories(), st.none() | st.just("known"))
def test_an_ending_is_one_failure_of_the_call_and_nothing_else_is_changed(history, xfail_reason):
    phases, ending = history
    expected = phases
    if ending is not Ending.COMPLETED:
        teardown = dict(phases).get("teardown", "passed")
        expected = [
            ("setup", "passed"),
            ("call", "skipped" if xfail_reason else "failed"),
            ("teardown", teardown),
        ]
    assert play(phases, ending, xfail_reason, ()) == (ending, expected)


@pytest.mark.parametrize("phases", [[], ["setup"], ["setup", "call"], ["setup", "teardown"]])
def test_a_child_that_is_done_without_a_result_has_failed_whatever_its_marks(phases):
    reported = [(when, "passed") for when in phases]
    ending, believed = play(reported, Ending.COMPLETED, "known", ())
    assert (ending, dict(believed)["call"]) == (Ending.EXIT, "failed")


def test_a_limit_explains_the_death_that_it_caused_and_keeps_the_tests_own_error():
    attempt = new_attempt()
    attempt.on_report(report("setup", "failed"))
    CAUSES[Ending.SIGNAL](attempt)
    CAUSES[Ending.MEMORY](attempt)
    assert attempt.conclude(now=1.0).ending is Ending.MEMORY
    assert "error in setup" in attempt.phases["call"].longreprtext
    assert "Out of memory" in attempt.phases["call"].longreprtext
