"""One test's reports on their way to pytest: held back where an ending may yet change them."""

import warnings
from typing import Literal

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model.results import Ending, Result
from pytest_isolate._protocol.endings import Verdict
from pytest_isolate._supervisor import junit

Phase = Literal["setup", "call", "teardown"]
Event = pytest.TestReport | Literal["start", "finish"]
_TITLES = {
    Ending.TIMEOUT: "Timeout",
    Ending.MEMORY: "Out of memory",
    Ending.PIDS: "Too many processes",
    Ending.SIGNAL: "Crash",
    Ending.EXIT: "No result",
}


def properties_of(result: Result) -> list[tuple[str, object]]:
    values = (result.level.value, result.ending.value, result.peak_memory_bytes, round(result.cpu_seconds, 6))
    return list(zip(junit.TEST_PROPERTIES, values, strict=True))


def stamp(report: pytest.TestReport, properties: list[tuple[str, object]]) -> None:
    own = [pair for pair in report.user_properties if not str(pair[0]).startswith(junit.PREFIX)]
    report.user_properties = own + properties


def turn_into_failure(
    item: pytest.Item, report: pytest.TestReport, verdict: Verdict, trace: str, excuse: str | None
) -> None:
    """`excuse` is the reason of an xfail that covers it."""
    explanation = f"{_TITLES[verdict.ending]}: the test {verdict.explanation}"
    original = str(report.longrepr) if report.failed else ""
    text = "\n\n".join(filter(None, (original, explanation, trace)))
    report.longrepr = pytest_private.failure_text(item, explanation.partition("\n")[0], text)
    report.outcome = "failed" if excuse is None else "skipped"
    report.__dict__.pop("wasxfail", None)
    if excuse is not None:
        report.wasxfail = excuse


class Attempt:
    """With `live`, each report is logged as it comes, all but the last teardown."""

    def __init__(self, item: pytest.Item, live: bool) -> None:
        self.item = item
        self._hooks = item.ihook
        self._live = live
        self._held: list[Event] = []
        self._warnings: list[warnings.WarningMessage] = []
        self._leftovers: list[pytest.TestReport] = []
        self._is_open = False
        self.phases: dict[str, pytest.TestReport] = {}
        self.has_failed = self.was_rerun = False
        self.excuse: str | None = None
        self.set_up_seconds = 0.0
        self.started = time.time()

    def add(self, event: Event) -> None:
        if isinstance(event, str):
            if event == "start":
                self.phases = {}
        else:
            self.has_failed |= event.outcome not in ("passed", "skipped")
            self.was_rerun |= str(event.outcome) == "rerun"
            if type(event) is pytest.TestReport:
                self.phases[event.when] = event
                event.sections = _joined(event.sections)
                if event.when == "setup":
                    event.duration += self.set_up_seconds
                    self.set_up_seconds = 0.0
        self._held.append(event)
        if self._live:
            self.log_up_to_teardown()

    def add_warning(self, warning: warnings.WarningMessage) -> None:
        self._warnings.append(warning)

    def is_held(self, report: pytest.TestReport) -> bool:
        return any(event is report for event in self._held)

    def is_complete(self) -> bool:
        """A test that was set up has a result only if it was also called."""
        setup = self.phases.get("setup")
        if setup is None or "teardown" not in self.phases:
            return False
        return "call" in self.phases or not setup.passed or self.item.config.getoption("setuponly", False)

    def blank_report(self, when: Phase) -> pytest.TestReport:
        item, latest = self.item, next(reversed(self.phases.values()), None)
        start = latest.stop if latest else self.started
        stop = time.time() if when == "call" else start
        return pytest.TestReport(
            item.nodeid,
            item.location,
            dict.fromkeys(item.keywords, 1),
            "passed",
            None,
            when,
            sections=latest.sections if latest else pytest_private.take_sections(item),
            duration=max(0.0, stop - start),
            start=start,
            stop=stop,
            user_properties=latest.user_properties if latest else item.user_properties,
        )

    def _insert(self, report: pytest.TestReport) -> None:
        self._held.insert(self._teardown_position(), report)
        self.phases[report.when] = report

    def fail(self, verdict: Verdict, trace: str, output: list[tuple[str, str]], is_excusable: bool) -> None:
        """Record an ending in any phase as a failure of the call, unless that is logged already."""
        excuse = self.excuse if "setup" in self.phases else pytest_private.expected_failure(self.item)
        when = next((phase for phase in ("setup", "call") if phase not in self.phases), "teardown")
        if "setup" not in self.phases:
            self._insert(self.blank_report("setup"))
        setup = self.phases["setup"]
        if "call" not in self.phases and (setup.passed or self.is_held(setup)):
            call = self.blank_report("call")
            if setup.failed:
                call.outcome, call.longrepr = setup.outcome, setup.longrepr
            setup.outcome, setup.longrepr = "passed", None
            self._insert(call)
        elif "teardown" not in self.phases:
            trace = f"This happened during teardown.\n{trace}".strip()
        teardown = self._final_teardown()
        target = (
            self.phases["call"] if "call" in self.phases and self.is_held(self.phases["call"]) else teardown
        )
        turn_into_failure(self.item, target, verdict, trace, excuse if is_excusable else None)
        for report in {id(report): report for report in (target, teardown)}.values():
            report.sections = _joined(
                [*report.sections, *((f"Captured {name} {when}", text) for name, text in output)]
            )
        self.has_failed = True

    def replace_with(self, outcome: Literal["failed", "skipped"], text: str) -> None:
        """For a test that is not run: its set-up says why."""
        report = self.blank_report("setup")
        path, line, _ = self.item.location
        report.outcome = outcome
        report.longrepr = (
            (path, (line or 0) + 1, text)
            if outcome == "skipped"
            else pytest_private.failure_text(self.item, text, text)
        )
        self.add(report)

    def discard_attempt(self) -> None:
        """The child is starting over, and has reported nothing but the teardown of what it had begun."""
        self._held, self._warnings, self._leftovers, self.phases = [], [], [], {}

    def absorb(self, farewell: "Attempt") -> None:
        """Take what a shared child did as it ended, failures included, into this test's teardown."""
        for report in (
            *farewell._leftovers,
            *(report for report in farewell.phases.values() if report.failed),
        ):
            self.add_to_teardown(report)

    def turn_into_rerun(self) -> None:
        """As pytest-rerunfailures logs an attempt that it repeats."""
        for report in self.phases.values():
            if report.failed and self.is_held(report):
                report.outcome = "rerun"  # type: ignore[assignment]
        self._final_teardown()
        self._held = [event for event in self._held if event != "finish"] + ["finish"]
        self.add("start")

    def _teardown_position(self) -> int:
        position, teardown = len(self._held), self.phases.get("teardown")
        while position and (self._held[position - 1] is teardown or self._held[position - 1] == "finish"):
            position -= 1
        return position

    def _final_teardown(self) -> pytest.TestReport:
        if "teardown" not in self.phases:
            self._insert(self.blank_report("teardown"))
        return self.phases["teardown"]

    def add_to_teardown(self, further: pytest.TestReport) -> None:
        """Plain pytest finalises fixtures of every scope in one teardown, and so has one report."""
        self._leftovers.append(further)
        self.has_failed |= further.failed

    def _merge_teardown(self, further: pytest.TestReport) -> None:
        report = self._final_teardown()
        report.sections = _joined([*report.sections, *further.sections])
        report.duration += further.duration
        report.stop = max(report.stop, further.stop)
        if further.passed:
            return
        if not report.failed and (further.failed or report.passed):
            report.outcome, report.longrepr = further.outcome, further.longrepr
            report.__dict__.pop("wasxfail", None)
            if hasattr(further, "wasxfail"):
                report.wasxfail = further.wasxfail
        elif further.failed:
            pytest_private.append_to_failure(report, str(further.longrepr), "another error during teardown")

    def stamp(self, result: Result) -> None:
        """JUnit takes properties from the teardown, or from the call if both have failed."""
        properties = properties_of(result)
        self._final_teardown()
        for event in (*self._held, *self.phases.values()):
            if not isinstance(event, str):
                stamp(event, properties)

    def log_up_to_teardown(self) -> None:
        self._log(self._teardown_position())

    def log_so_far(self) -> None:
        self._log(len(self._held))

    def log_the_rest(self, **attributes: object) -> None:
        self._final_teardown().__dict__.update(attributes)
        for leftover in self._leftovers:
            self._merge_teardown(leftover)
        self.log_so_far()
        if self._is_open:
            self._hooks.pytest_runtest_logfinish(nodeid=self.item.nodeid, location=self.item.location)
        for warning in self._warnings:
            arguments = {
                "warning_message": warning,
                "nodeid": self.item.nodeid,
                "when": "runtest",
                "location": None,
            }
            self._hooks.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _log(self, count: int) -> None:
        due, self._held = self._held[:count], self._held[count:]
        for event in due:
            if isinstance(event, str):
                self._is_open = event == "start"
                hook = (
                    self._hooks.pytest_runtest_logstart
                    if self._is_open
                    else self._hooks.pytest_runtest_logfinish
                )
                hook(nodeid=self.item.nodeid, location=self.item.location)
            else:
                self._hooks.pytest_runtest_logreport(report=event)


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
