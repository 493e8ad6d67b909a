"""One attempt at a test: a state machine from events to reports. It does no I/O.

Every isolated test is judged here, whether it ran in its own child, in a shared one or in the session.
While the attempt is running it takes reports and observations. `conclude` then decides the ending and
completes the reports. Reports can be taken for logging at any time, and that never changes the result.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import pytest

from pytest_isolate._explain.hidden_summary import IS_EXPLAINED
from pytest_isolate._model.results import COMPLETED, Ending, Limits, Usage, Verdict
from pytest_isolate._model.touched import NOTHING, Touched
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._protocol.traces import STDERR_TAIL_CHARACTERS
from pytest_isolate._pytest_api import pytest_private, serialisation
from pytest_isolate._standalone.link import ADVICE
from pytest_isolate._supervisor import verdicts

Phase = Literal["setup", "call", "teardown"]
_PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")
_PREFIX = "isolation."
_TITLES = {
    Ending.COMPLETED: "Side effect",
    Ending.TIMEOUT: "Timeout",
    Ending.MEMORY: "Out of memory",
    Ending.PIDS: "Too many processes",
    Ending.SIGNAL: "Crash",
    Ending.EXIT: "No result",
}


class Round(enum.Enum):
    """pytest's logstart and logfinish. A plugin that repeats a test has several rounds."""

    START = enum.auto()
    FINISH = enum.auto()


Entry = pytest.TestReport | Round


class Subject(NamedTuple):
    """What a report has to say of its test, for the reports that we make ourselves."""

    nodeid: str
    location: tuple[str, int | None, str]
    keywords: Iterable[str] = ()
    properties: Sequence[tuple[str, object]] = ()

    @classmethod
    def of(cls, item: pytest.Item) -> "Subject":
        return cls(item.nodeid, item.location, item.keywords, item.user_properties)


class Death(NamedTuple):
    """A process ended before its test had. `output` is what it had printed, by the stream's name.

    `verdict` is the supervisor's, if that has judged it.
    """

    wait_status: int | None
    trace: str = ""
    output: Sequence[tuple[str, str]] = ()
    verdict: Verdict | None = None


class Attempt:
    """`xfail_reason` is set if an xfail covers an ending. `verdict` is None until `conclude`."""

    def __init__(
        self, subject: Subject, limits: Limits, sandbox_facts: SandboxFacts | None, now: float
    ) -> None:
        self._subject, self._limits, self._sandbox_facts, self._started = subject, limits, sandbox_facts, now
        self.nodeid = subject.nodeid
        self._entries: list[Entry] = []
        self._taken = 0
        self._corrected: list[tuple[pytest.TestReport, str]] = []
        self._observed = COMPLETED
        self._counters = Usage()
        self._death: Death | None = None
        self._may_xfail = True
        self._touched = NOTHING
        self._offence = self._objection = ""
        self.own_failures: Sequence[pytest.TestReport] = ()  # apart from what --isolate-fail-on adds
        self.trace = ""
        self._session_seconds = 0.0
        self._session_sections: list[tuple[str, str]] = []
        self.phases: dict[str, pytest.TestReport] = {}
        self.xfail_reason: str | None = None
        self.verdict: Verdict | None = None

    @property
    def reports(self) -> list[pytest.TestReport]:
        return [entry for entry in self._entries if not isinstance(entry, Round)]

    @property
    def has_failed(self) -> bool:
        """A round that was repeated counts too."""
        return any(report.outcome not in ("passed", "skipped") for report in self.reports)

    @property
    def has_died(self) -> bool:
        return self._death is not None

    # Events

    def on_session_set_up(self, seconds: float, sections: list[tuple[str, str]]) -> None:
        """The part of the set-up that came before the fork."""
        self._session_seconds, self._session_sections = seconds, sections

    def on_round(self, boundary: Round) -> None:
        self._entries.append(boundary)
        if boundary is Round.START:
            self.phases = {}

    def on_report(self, report: pytest.TestReport) -> None:
        self._entries.append(report)
        if pytest_private.is_subtest(report):
            return
        if report.when == "setup":
            self.phases = {}
            report.duration += self._session_seconds
            self._session_seconds = 0.0
        self.phases[report.when] = report
        report.sections = _joined(report.sections)

    def on_counters(self, usage: Usage) -> None:
        self._counters = usage

    def on_touched(self, touched: Touched, offence: str) -> None:
        self._touched, self._offence = touched, offence

    def on_refused_change(self, objection: str, is_own: bool) -> None:
        """A skip may have come of the test's own refusal too."""
        has_passed = "call" in self.phases and self.phases["call"].passed
        skips = [one for one in self.phases.values() if one.skipped and not hasattr(one, "wasxfail")]
        self._objection = objection if has_passed or (skips and is_own) else ""

    def on_deadline(self, elapsed_seconds: float = math.inf) -> None:
        """Before its timeout, only its CPU time can have run out."""
        timeout, cpu_time = self._limits.timeout_seconds, self._sandbox_facts and self._sandbox_facts.cpu_time
        if cpu_time and (not timeout or elapsed_seconds < timeout):
            self._observed = verdicts.out_of_cpu_time(cpu_time)
        else:
            self._observed = verdicts.out_of_time(timeout or 0)

    def on_out_of_memory(self) -> None:
        assert self._sandbox_facts is not None
        self._observed = verdicts.out_of_memory(self._limits, self._sandbox_facts.ceilings, Usage())

    def on_protocol_error(self, cause: str) -> None:
        self._observed = Verdict(
            Ending.EXIT, f"wrote garbage to its report channel ({cause}) and was killed."
        )
        self._may_xfail = False

    def on_death(self, death: Death) -> None:
        self._death, self.trace = death, death.trace

    def on_done(self, is_setup_only: bool) -> None:
        """The child says that it has reported everything. A test that was set up needs a call too."""
        setup = self.phases.get("setup")
        has_result = setup is not None and ("call" in self.phases or not setup.passed or is_setup_only)
        if not (has_result and "teardown" in self.phases):
            self._observed = Verdict(Ending.EXIT, "ended without reporting a result.")
            self._may_xfail = False

    def on_not_run(self, outcome: Literal["failed", "skipped"], why: str) -> None:
        report = self._blank_report("setup", self._started)
        path, line, _ = location = self._subject.location
        report.outcome = outcome
        is_skip = outcome == "skipped"
        report.longrepr = (
            (path, (line or 0) + 1, why) if is_skip else pytest_private.failure_text(location, why, why)
        )
        self.on_report(report)

    # The conclusion

    def conclude(self, now: float) -> Verdict:
        self.verdict = self._judge()
        if self.verdict is not COMPLETED:
            self._fail(self.verdict, now)
        self.own_failures = self._entries_that_failed()
        if self._objection and not self.own_failures:
            self._may_xfail = False
            self._fail(Verdict(Ending.COMPLETED, self._objection), now)
            self.phases["call"].__dict__[IS_EXPLAINED] = True
        if self._offence:
            self._fail_for_touching(now)
        if "teardown" not in self.phases:
            self._insert(self._blank_report("teardown", now))
        return self.verdict

    def conclude_repeated(self) -> Verdict:
        """A plugin is about to try the test again, so this round's ending is only noted."""
        self.verdict = verdict = self._judge()
        if verdict is not COMPLETED:
            for report in self.phases.values():
                if str(report.outcome) == "rerun":
                    pytest_private.append_to_failure(report, _explained(verdict))
        return verdict

    def _judge(self) -> Verdict:
        limits, sandbox_facts = self._limits, self._sandbox_facts
        if sandbox_facts is None:
            return COMPLETED
        verdict = verdicts.by_counters(limits, sandbox_facts.ceilings, self._counters)
        if verdict is COMPLETED:
            verdict = self._observed
        for report in self._entries_that_failed():
            if verdict is COMPLETED:
                text = pytest_private.failure_headline(report) + report.capstderr[-STDERR_TAIL_CHARACTERS:]
                verdict = verdicts.by_error_text(text, limits, sandbox_facts)
        if verdict is COMPLETED and (death := self._death):
            stderr = dict(death.output).get("stderr", "")
            verdict = death.verdict or verdicts.judge_death(
                limits, sandbox_facts, Usage(), False, death.wait_status, stderr
            )
        return verdict

    def _fail_for_touching(self, now: float) -> None:
        """No xfail or skip excuses it. A test that has failed already keeps its own failure."""
        failures = [one for one in self.phases.values() if one.outcome not in ("passed", "skipped")]
        if failures:
            pytest_private.append_to_failure(failures[0], f"pytest-isolate: the test {self._offence}")
        else:
            self._may_xfail = False
            self._fail(Verdict(Ending.COMPLETED, self._offence), now)
            self.phases["call"].__dict__[IS_EXPLAINED] = True

    def _entries_that_failed(self) -> list[pytest.TestReport]:
        return [
            entry for entry in self._entries if not isinstance(entry, Round) and entry.outcome == "failed"
        ]

    def _fail(self, verdict: Verdict, now: float) -> None:
        """An ending in any phase is recorded as a failure of the call."""
        setup_report = self.phases.get("setup")
        is_past_call = "call" in self.phases or (setup_report is not None and not setup_report.passed)
        when = "teardown" if is_past_call else "call"
        if "setup" not in self.phases:
            self._insert(self._blank_report("setup", now))
        setup = self.phases["setup"]
        if "call" not in self.phases:
            self._insert(self._blank_report("call", now))
        call = self.phases["call"]
        original = next((str(report.longrepr) for report in (setup, call) if report.failed), "")
        explanation = _explained(verdict)
        phase_note = "This happened during teardown." if self._death and when == "teardown" else ""
        text = "\n\n".join(filter(None, (original, explanation, phase_note, self.trace)))
        failure = pytest_private.failure_text(self._subject.location, explanation.partition("\n")[0], text)
        xfail_reason = self.xfail_reason if self._may_xfail else None
        self._rewrite(setup, "passed", None, None)
        self._rewrite(call, "failed" if xfail_reason is None else "skipped", failure, xfail_reason)
        vars(call)[ADVICE] = explanation.splitlines()[1:]
        output = self._death.output if self._death else ()
        call.sections = _joined(
            [*call.sections, *((f"Captured {name} {when}", text) for name, text in output)]
        )

    def _rewrite(
        self,
        report: pytest.TestReport,
        outcome: Literal["passed", "failed", "skipped"],
        longrepr: object,
        xfail_reason: str | None,
    ) -> None:
        was_taken = any(entry is report for entry in self._entries[: self._taken])
        if was_taken and (report.outcome, getattr(report, "wasxfail", None)) != (outcome, xfail_reason):
            self._corrected.append((report, report.outcome))
        _set_outcome(report, outcome, longrepr, xfail_reason)

    def _blank_report(self, when: Phase, now: float) -> pytest.TestReport:
        subject = self._subject
        latest = next((self.phases[phase] for phase in reversed(_PHASES) if phase in self.phases), None)
        start = latest.stop if latest else self._started
        stop = max(start, now) if when == "call" else start
        return pytest.TestReport(
            subject.nodeid,
            subject.location,
            dict.fromkeys(subject.keywords, 1),
            "passed",
            None,
            when,
            sections=latest.sections if latest else self._session_sections,
            duration=stop - start,
            start=start,
            stop=stop,
            user_properties=latest.user_properties if latest else subject.properties,
        )

    def _insert(self, report: pytest.TestReport) -> None:
        self._entries.insert(self._last_teardown_position(), report)
        self.phases[report.when] = report

    def _last_teardown_position(self) -> int:
        position, teardown = len(self._entries), self.phases.get("teardown")
        while position > self._taken and self._entries[position - 1] in (teardown, Round.FINISH):
            position -= 1
        return position

    # After the conclusion

    def merge_teardown(self, further: pytest.TestReport) -> None:
        """Plain pytest finalises fixtures of every scope in one teardown, and so has one report."""
        report = self.phases["teardown"]
        report.sections = _joined([*report.sections, *further.sections])
        report.duration += further.duration
        report.stop = max(report.stop, further.stop)
        if further.failed and report.failed:
            pytest_private.append_to_failure(report, str(further.longrepr), "another error during teardown")
        elif further.failed or (report.passed and not further.passed):
            _set_outcome(report, further.outcome, further.longrepr, getattr(further, "wasxfail", None))

    def stamp(self, properties: list[tuple[str, object]]) -> None:
        """On every report, as JUnit takes properties from the teardown, or from the call if both failed."""
        if self._touched is not NOTHING:
            properties = properties + self._touched.properties()
        for report in self.reports:
            own = report.user_properties and [
                pair
                for pair in report.user_properties
                if serialisation.is_pair(pair) and not str(pair[0]).startswith(_PREFIX)
            ]
            report.user_properties = own + properties

    def turn_into_rerun(self) -> None:
        """As pytest-rerunfailures logs a round that it repeats."""
        for report in self.phases.values():
            if report.failed:
                self._rewrite(report, "rerun", report.longrepr, None)  # type: ignore[arg-type]

    # Logging

    def take_corrected(self) -> list[tuple[pytest.TestReport, str]]:
        """Reports that were taken and now have another outcome, each with the one that it had."""
        corrected, self._corrected = dict(reversed(self._corrected)), []
        return [*reversed(corrected.items())]

    def take_up_to_teardown(self) -> list[Entry]:
        return self._take(self._last_teardown_position())

    def take_all(self) -> list[Entry]:
        return self._take(len(self._entries))

    def taken_reports(self) -> list[pytest.TestReport]:
        return [entry for entry in self._entries[: self._taken] if not isinstance(entry, Round)]

    def _take(self, end: int) -> list[Entry]:
        due, self._taken = self._entries[self._taken : end], end
        return due


def _explained(verdict: Verdict) -> str:
    return f"{_TITLES[verdict.ending]}: the test {verdict.explanation}"


def _set_outcome(
    report: pytest.TestReport,
    outcome: Literal["passed", "failed", "skipped"],
    longrepr: object,
    xfail_reason: str | None,
) -> None:
    report.__dict__.pop("wasxfail", None)
    report.__dict__.update(outcome=outcome, longrepr=longrepr)
    if xfail_reason is not None:
        report.wasxfail = xfail_reason


def _joined(sections: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A phase that ran in two processes has its output in two pieces."""
    if len(sections) < 2:
        return sections
    joined: list[tuple[str, str]] = []
    positions: dict[str, int] = {}
    for title, content in sections:
        if title.startswith("Captured ") and not title.endswith(" call") and title in positions:
            separator = "\n" if title.startswith("Captured log") else ""
            joined[positions[title]] = title, joined[positions[title]][1] + separator + content
        else:
            positions[title] = len(joined)
            joined.append((title, content))
    return joined
