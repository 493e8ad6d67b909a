"""The header line, the summary, and what they are made from: the reports, wherever their tests ran."""

import heapq
import os
from collections import Counter
from collections.abc import Callable, Generator

import pytest

from pytest_isolate._explain.hidden_summary import HiddenSummary
from pytest_isolate._explain.touch_summary import TouchSummary
from pytest_isolate._model import display, levels
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.catalogue import flag
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED
from pytest_isolate._model.levels import Achieved, Level
from pytest_isolate._model.options import OF_RESULT, Policy
from pytest_isolate._model.results import Ending
from pytest_isolate._supervisor import junit

_HEAVIEST_SHOWN = 5
REASON = "isolation_shared_because_of"


def attach_reason(teardown: pytest.TestReport, reason: str) -> None:
    if reason:
        teardown.__dict__[REASON] = reason


class Summary:
    """`achieved` is what is known before any test has run. Reports may lower it."""

    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        achieved: Achieved | None,
        notices: list[str],
        accepted: Accepted | None = None,
    ) -> None:
        self._config, self._policy = config, policy
        self.achieved = achieved
        self.notices = notices
        self.isolated = self.unisolated = 0
        self.refusal = ""
        self.ending = Ending.COMPLETED
        self.ask_discarded: Callable[[], tuple[list[str], int, bool]] = lambda: (
            sorted(self._discarded),
            len(self._discarded),
            # A remote worker is under `run`, which saves nothing.
            policy.mode is None
            and any(path.startswith(f"{os.path.realpath(config.rootpath)}/") for path in self._discarded),
        )
        self._accepted = accepted = accepted or Accepted(policy.accept, os.path.realpath(config.rootpath))
        self.touched = TouchSummary(policy, accepted)
        self.has_own_sandbox = False  # as a worker, into which the controller cannot look
        self.copy_root = ""
        self._discarded: set[str] = set()
        self._alone = 0
        self._reasons: Counter[str] = Counter()
        self._levels = {Level.STRICT.value}
        self._was_skipped: set[str] = set()
        self._usage: list[tuple[int, float, str]] = []
        self._hidden = HiddenSummary(accepted)
        config.pluginmanager.register(self._hidden)

    def lower_to(self, achieved: Achieved) -> None:
        self.achieved = self.achieved.together_with(achieved) if self.achieved else achieved

    def pytest_report_header(self) -> list[str]:
        if self._policy.mode is None:
            return []
        state = display.header(self.achieved) if self.achieved else "on each worker's own host"
        return [
            f"isolation: {state}, scope {self._policy.scope}",
            *(f"  {notice}" for notice in self.notices),
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.outcome == "skipped" and not hasattr(report, "wasxfail"):
            self._was_skipped.add(report.nodeid)
        self.touched.note_outcome(report)
        if report.when != "teardown":
            return
        self._hidden.add_from(report)
        if note := getattr(report, "isolation", None):
            self.lower_to(Achieved.from_plain(note["achieved"]))
            self._discarded.update(self._accepted.unaccepted_changes(note["discarded"]))
            self.refusal = self.refusal or note.get("refusal", "")
        recorded = {name: value for name, value in report.user_properties if name in junit.TEST_PROPERTIES}
        if len(recorded) == len(junit.TEST_PROPERTIES) and (note or self._policy.mode):
            self.isolated += 1
            self._alone += (junit.SCOPE, "test") in map(tuple, report.user_properties)
            if REASON in report.__dict__:
                self._reasons[str(report.__dict__[REASON])] += 1
            self.touched.take(report.__dict__)
            level, _, peak, seconds = (recorded[name] for name in junit.TEST_PROPERTIES)
            self._levels.add(str(level))
            if getattr(self._config.option, "verbose", 0) > 0:
                self._usage.append((int(str(peak)), float(str(seconds)), report.nodeid))
        elif report.nodeid not in self._was_skipped:
            self.unisolated += 1

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if hasattr(self._config, "workeroutput"):
                self.touched.hand_to_controller(self._config.workeroutput, self.has_own_sandbox)
            else:
                self.touched.finish()
            if self.refusal and not hasattr(self._config, "workerinput"):
                session.exitstatus = EXIT_NOT_ISOLATED

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self.touched.take(getattr(node, "workeroutput", {}))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        if hasattr(self._config, "workerinput"):
            return
        is_quiet = self._config.get_verbosity() < 0
        self.touched.write(terminalreporter)
        lines = self._level_lines(is_quiet, is_green=exitstatus == pytest.ExitCode.OK)
        paths, count, are_saved = self.ask_discarded()
        if count:
            shown = len(paths) if self._config.get_verbosity() > 0 else 5
            here = os.getcwd().removeprefix(self.copy_root)
            lines.append(f"isolation: {display.discarded(paths, count, are_saved, here, shown)}")
        for line in (*lines, *self._heaviest()):
            terminalreporter.write_line(line)
        self.touched.write_unneeded(terminalreporter)
        if self.refusal:
            terminalreporter.write_line(f"pytest-isolate: {self.refusal}", red=True)

    def _level_lines(self, is_quiet: bool, is_green: bool) -> list[str]:
        if self.achieved is None and self._policy.mode is None and self.unisolated:
            settings = [one for one in self._policy.settings if one.name not in OF_RESULT]
            typed = [one.origin for one in settings if one.origin == flag(one.name)]
            return [
                f"isolation: none; without --isolate, {name} applies only to marked tests"
                for name in typed[:1]
            ]
        if self.achieved is None or self.refusal:
            return []
        level = levels.lowest(self.achieved.level, *map(Level, self._levels))
        is_by_choice = self._policy.mode == "process"
        if is_quiet and (self.isolated or level is not Level.NONE):
            is_short = level is not Level.STRICT and not is_by_choice
            return [f"isolation: {level} only; run with -v to see why"] if is_short else []
        brief, causes = "", display.shortfalls(self.achieved)
        # A wall that is missing altogether is always explained.
        if is_green and self._config.get_verbosity() == 0 and level in (Level.SANDBOX, Level.STRICT):
            brief, causes = display.shortfalls_in_brief(self.achieved), []
        if not self.isolated:
            return [f"isolation: {level}{brief}", *causes] if brief or causes else []
        line = (
            f"isolation: {display.counted(self.isolated, 'test')} at level {level}; {self._own_processes()}"
        )
        if self._policy.mode is None:
            marked = display.counted(self.isolated, "marked test")
            line = f"isolation: {marked} at {display.header(self.achieved)}"
            line += f"; {self.unisolated} unmarked at none" if self.unisolated else ""
        notices = [f"  {notice}" for notice in self.notices if self._policy.mode is None]
        reasons = self._reasons.most_common() if self._config.get_verbosity() > 0 else []
        shared = [
            display.printable(f"  {display.counted(tests, 'test')} shared a process because of {reason}")
            for reason, tests in reasons
        ]
        return [line + brief, *shared, *notices, *causes]

    def _own_processes(self) -> str:
        if self._alone:
            return f"{self._alone} had {'its' if self._alone == 1 else 'their'} own process"
        for reason, _ in self._reasons.most_common(1):
            mostly = "mostly " * (len(self._reasons) > 1)
            return display.printable(f"none had its own process, {mostly}because of {reason}")
        return f"none had its own process, at scope {self._policy.scope}"

    def _heaviest(self) -> list[str]:
        lines = []
        if self._usage:
            lines.append("isolation: most memory")
            for peak, _, nodeid in heapq.nlargest(_HEAVIEST_SHOWN, self._usage):
                lines.append(f"  {display.size(peak):>10}  {display.printable(nodeid)}")
            lines.append("isolation: most CPU")
            for _, seconds, nodeid in heapq.nlargest(_HEAVIEST_SHOWN, self._usage, key=lambda used: used[1]):
                lines.append(f"  {seconds:>9.3f}s  {display.printable(nodeid)}")
        return lines
