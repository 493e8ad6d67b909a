"""Judging a run, with no I/O. The reports, the closing lines and the exit status all come from here."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pytest_isolate._model import display, errors, levels, node_ids, run_result, touched
from pytest_isolate._model.results import Ending
from pytest_isolate._model.run_result import ReportedTest, RunResult, RunUsage, Status
from pytest_isolate._model.touched import Touched
from pytest_isolate._protocol import journal
from pytest_isolate._protocol.journal import Case
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.result import complaints, expectations, offences

_RUNAWAYS = (Ending.TIMEOUT, Ending.MEMORY, Ending.PIDS, Ending.DISK, Ending.OUTPUT)
_NO_TESTS_COLLECTED = 5  # pytest's exit status
_NAMES_SHOWN = 3
_PASSING_IF_EXPECTED = ("passed", "xfailed", "xpassed")


class RunError(NamedTuple):
    """How a run ended if it did not complete. `name` is the test or file that the error is put down to."""

    ending: Ending
    name: str
    text: str
    advice: str = ""  # the part of the text that is for the operator


class Refusal(NamedTuple):
    """Why a run did not go ahead."""

    status: Status
    text: str
    exit_status: int


class Facts(NamedTuple):
    """What is known of a run once it is over.

    `code` is the exit code, minus a signal's number, or None if the process never ran or we killed it.
    `signal_number` is of the first signal that told us to stop, and `fault` says why a report is missing.
    """

    stamp: junit.Stamp
    code: int | None = None
    is_command: bool = False
    ran_pytest: bool = True
    was_ended_by_us: bool = False
    signal_number: int = 0
    run_error: RunError | None = None
    refusal: Refusal | None = None
    fault: str = ""
    entries: Sequence[journal.Entry] = ()
    expected: Sequence[str] = ()
    judges_expected: bool = False
    edits: Sequence[str] = ()
    ignored_edits: Sequence[str] = ()
    usage: RunUsage = RunUsage()
    changed_files: Sequence[str] = ()
    refused_connections: Sequence[str] = ()
    leaked_processes: Sequence[str] = ()
    enforced: offences.Enforced | None = None
    output: str = ""
    roots: Sequence[str] = ()  # the paths at which the tree appeared


class Conclusion(NamedTuple):
    """`errors` are the entries that a JUnit report gets on top of pytest's own."""

    result: RunResult
    stamp: junit.Stamp
    errors: tuple[Case, ...]
    lines: tuple[str, ...]
    exit_status: int


def conclude(facts: Facts) -> Conclusion:
    run_error = facts.run_error or _error_of_a_living_session(facts)
    stamp = facts.stamp._replace(ending=run_error.ending if run_error else facts.stamp.ending)
    own_errors = _errors(facts, run_error)
    tests = _tests(facts, own_errors)
    outcomes = _outcomes(facts, tests)
    passing = _PASSING_IF_EXPECTED if facts.judges_expected else ("passed",)
    unmet = expectations.unmet(facts.expected, outcomes, passing, _names(facts))
    falls_short = bool(unmet.ids) and not facts.refusal
    shortfall = f"expected tests did not pass: {_listed(unmet.phrases)}" if falls_short else ""
    status, reason = _status(facts, stamp.ending, run_error, _deciding(facts, tests))
    others = [entry for entry in facts.entries if isinstance(entry, journal.OutsideTests)]
    seen = Touched(*map(tuple, (facts.changed_files, facts.refused_connections, facts.leaked_processes)))
    offending = offences.errors(others, tests, seen, None if run_error or facts.refusal else facts.enforced)
    forbidden = [case.details for case in offending]
    if status == "passed" and (
        reason := _failure(facts, tests, outcomes, shortfall) or "".join(forbidden[:1])
    ):
        status = "failed"
    refused = (
        one for test in tests for one in touched.without_count(test.properties.get("refused_connections", ()))
    )
    result = RunResult(
        status=status,
        reason=_sentence(reason) if reason else None,
        exit_code=None if facts.code is None or facts.code < 0 else facts.code,
        ending=stamp.ending,
        level=levels.lowest(
            stamp.achieved.level, *(test.level for test in tests if "level" in test.properties)
        ),
        guarantees=run_result.guarantees_of(stamp.achieved),
        collection=stamp.collection,
        allowed_services=stamp.achieved.mechanisms["network"].allowed,
        usage=facts.usage,
        tests=tests,
        unmet=unmet.ids,
        ignored_edits=tuple(facts.ignored_edits),
        changed_files=tuple(facts.changed_files),
        refused_connections=tuple(sorted({*facts.refused_connections, *refused})),
        leaked_processes=seen.processes,
        outside_tests=tuple(map(offences.as_json, others)),
        output=facts.output,
    )
    lines = filter(None, [run_error.text if run_error else "", facts.fault, shortfall, *forbidden])
    exit_status = 0 if status == "passed" else _exit_status(facts, stamp.ending, falls_short)
    exit_status = exit_status or errors.EXIT_TESTS_FAILED * bool(offending)
    return Conclusion(result, stamp, (*own_errors, *offending), tuple(lines), exit_status)


def without_a_run(status: Status, reason: str) -> Conclusion:
    """For a run that ended before it had a sandbox."""
    nothing = levels.Achieved(levels.nothing("no sandbox was built"))
    none = levels.Level.NONE
    stamp = junit.Stamp(nothing, levels.Requirement(), "test", "host", True, none, none)
    run_error = RunError(Ending.SIGNAL if status == "cancelled" else Ending.EXIT, "session", reason)
    return conclude(Facts(stamp, run_error=run_error, refusal=Refusal(status, reason, errors.EXIT_FAULT)))


def _error_of_a_living_session(facts: Facts) -> RunError | None:
    unfinished = [entry.nodeid for entry in facts.entries if isinstance(entry, journal.Unfinished)]
    name, place = (unfinished[0], f", while running {unfinished[0]}") if unfinished else ("session", "")
    broke = next((entry for entry in facts.entries if isinstance(entry, journal.Broke)), None)
    if facts.signal_number or (broke and broke.was_interrupted):
        subject = "session" if facts.ran_pytest else "command"
        return RunError(Ending.SIGNAL, name, f"the {subject} was interrupted{place}.")
    return RunError(Ending.EXIT, name, f"the session broke{place}: {broke.why}") if broke else None


def _errors(facts: Facts, run_error: RunError | None) -> tuple[Case, ...]:
    found = {
        entry.nodeid: Case(entry.nodeid, "error", "the session ended before this test had finished")
        for entry in facts.entries
        if isinstance(entry, journal.Unfinished)
    }
    if run_error:
        headline, ending = (
            run_error.text.partition("\n")[0],
            ((f"{junit.PREFIX}ending", run_error.ending.value),),
        )
        found[run_error.name] = Case(run_error.name, "error", headline, run_error.text, properties=ending)
    return tuple(found.values())


def _tests(facts: Facts, own_errors: tuple[Case, ...]) -> tuple[ReportedTest, ...]:
    blamed = {case.nodeid: case for case in own_errors if case.nodeid not in ("session", "command")}
    cases = [entry for entry in facts.entries if isinstance(entry, Case) and entry.nodeid not in blamed]
    advice = facts.run_error.advice if facts.run_error else ""
    cases += (one._replace(details=one.details.replace(advice, "")) for one in blamed.values())
    return tuple(_reported(facts, case) for case in cases)


def _reported(facts: Facts, case: Case) -> ReportedTest:
    message, details = _relative(facts, case.message), _relative(facts, case.details)
    if case.outcome == "error":
        message = complaints.syntax_error(details) or message
    properties = _properties(facts.stamp, case)
    return ReportedTest(case.nodeid, case.outcome, message or None, case.seconds, properties, details or None)


def _relative(facts: Facts, text: str) -> str:
    for root in facts.roots:
        text = re.sub(rf"(?<![\w./-]){re.escape(root)}/", "", text) if root in text else text
    return text


def _properties(stamp: junit.Stamp, case: Case) -> dict[str, Any]:
    claimed = [(name, text) for name, text in case.properties if name.startswith(junit.PREFIX)]
    recorded = dict(_typed(claimed))
    if claimed or case.outcome != "skipped":
        recorded["level"] = stamp.level_of(junit.address(case.nodeid), claimed)
    return recorded


def _typed(claimed: list[tuple[str, str]]) -> Iterator[tuple[str, object]]:
    """JUnit holds only text. What a test has garbled is left out."""
    for prefixed, text in claimed:
        name = prefixed.removeprefix(junit.PREFIX)
        with contextlib.suppress(ValueError, RecursionError):
            if name == "ending":
                yield name, Ending(text)
            elif name.endswith("_bytes"):
                yield name, int(text)
            elif name.endswith("_seconds"):
                yield from [(name, float(text))] if math.isfinite(float(text)) else ()
            elif text.startswith("[") or name in touched.KINDS.values():
                entries = json.loads(text)
                yield from [(name, [*map(str, entries)])] if isinstance(entries, list) else ()
            else:
                yield name, text


def _outcomes(facts: Facts, tests: tuple[ReportedTest, ...]) -> dict[str, str]:
    """A word for each test that was collected. One that ran twice has passed only if it did both times."""
    collections = [entry for entry in facts.entries if isinstance(entry, journal.Collected)]
    outcomes = {nodeid: "deselected" for one in collections for nodeid in one.deselected}
    outcomes |= {nodeid: "not run" for one in collections for nodeid in one.selected}
    outcomes |= {test.id: test.outcome for test in tests}
    outcomes |= {test.id: test.outcome for test in tests if test.outcome != "passed"}
    for test in tests:
        # Wrong code could otherwise pass any test by calling pytest.xfail().
        caller = test.properties.get("xfailed_by")
        if caller and any(f"/{path}".endswith(f"/{caller}") for path in (*facts.edits, *facts.changed_files)):
            outcomes[test.id] = f"xfailed by {caller}"
    return outcomes | {test.id: test.outcome for test in tests if test.outcome not in _PASSING_IF_EXPECTED}


def _names(facts: Facts) -> dict[str, str]:
    named = (entry.names for entry in facts.entries if isinstance(entry, journal.Named))
    return {nodeid: name for names in named for nodeid, name in names.items()}


def _deciding(facts: Facts, tests: tuple[ReportedTest, ...]) -> tuple[ReportedTest, ...]:
    if not facts.judges_expected:
        return tests
    expected, names = set(facts.expected), _names(facts)
    above = {parent for one in expected for parent in node_ids.covering(one)}  # may fail to be collected
    return tuple(
        test
        for test in tests
        if test.id in above or not expected.isdisjoint(node_ids.covering(test.id, names.get(test.id)))
    )


def _status(
    facts: Facts, ending: Ending, run_error: RunError | None, tests: tuple[ReportedTest, ...]
) -> tuple[Status, str]:
    """Whatever outweighs the tests' outcomes."""
    if facts.refusal:
        return facts.refusal.status, facts.refusal.text
    text = run_error.text if run_error else f"the run had the ending {ending}"
    if ending in _RUNAWAYS:
        return "ran_away", text
    if facts.signal_number:
        return "cancelled", text
    for test in tests:
        if test.properties.get("ending") in _RUNAWAYS:
            return "ran_away", f"the test {test.id} was stopped by its {test.ending} limit"
    if run_error or facts.fault:
        return "failed", text if run_error else facts.fault
    return "passed", ""


def _failure(facts: Facts, tests: tuple[ReportedTest, ...], outcomes: dict[str, str], shortfall: str) -> str:
    if facts.judges_expected and not shortfall:
        return ""
    if failed := [test for test in _deciding(facts, tests) if test.outcome in ("failed", "error")]:
        counted = f"{display.counted(len(failed), 'test')} failed: {_listed([test.id for test in failed])}"
        return "; ".join(filter(None, [complaints.syntax_error(failed[0].details or ""), counted]))
    if facts.code and not tests and (cause := complaints.syntax_error(_relative(facts, facts.output))):
        return cause
    if facts.judges_expected and tests:
        return shortfall
    if facts.code == _NO_TESTS_COLLECTED and facts.ran_pytest:
        return "no tests were selected"
    if facts.code != 0:
        text = f"{'the command' if facts.is_command else 'pytest'} exited with status {facts.code}"
        complaint = None if tests else complaints.find(facts.output, facts.code)
        return f"{text}: {_relative(facts, complaint.text)}" if complaint else text
    if left := [nodeid for nodeid, outcome in outcomes.items() if outcome == "not run"]:
        return f"{display.counted(len(left), 'selected test')} did not run: {_listed(left)}"
    if facts.ran_pytest and not facts.entries:
        return "pytest reported no tests: it collected none, or our plugin was kept from loading"
    if facts.ran_pytest and not any(test.outcome == "passed" for test in tests):
        return "no test passed"
    return shortfall


def _exit_status(facts: Facts, ending: Ending, misses_expected: bool) -> int:
    code = facts.code or 0
    if facts.refusal:
        return facts.refusal.exit_status
    if facts.is_command and facts.was_ended_by_us and ending in (Ending.SIGNAL, Ending.TIMEOUT):
        return errors.EXIT_DEADLINE if ending is Ending.TIMEOUT else 128 + facts.signal_number
    if misses_expected and code == _NO_TESTS_COLLECTED and facts.ran_pytest and ending is Ending.COMPLETED:
        return errors.EXIT_TESTS_FAILED
    if facts.is_command and code and ending not in (Ending.DISK, Ending.OUTPUT):
        return code if code > 0 else 128 - code
    if facts.run_error or ending is Ending.SIGNAL:
        return errors.EXIT_SESSION_ENDED
    if facts.fault or ending is Ending.EXIT:
        return errors.EXIT_FAULT
    return code or errors.EXIT_TESTS_FAILED * misses_expected


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(name[:200] for name in names[:_NAMES_SHOWN]) + more


def _sentence(text: str) -> str:
    return display.printable(text.partition("\n")[0]).removesuffix(".") + "."
