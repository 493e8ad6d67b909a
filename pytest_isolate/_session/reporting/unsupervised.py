"""The result and the refusal for a pytest with no supervisor: markers alone, remote workers, or no fork."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Generator

import pytest

from pytest_isolate._model import display, levels
from pytest_isolate._model.catalogue import flag
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED, BadValue
from pytest_isolate._model.levels import Achieved, Level
from pytest_isolate._model.options import OF_SUPERVISOR, Policy
from pytest_isolate._model.run_result import RunUsage, Status
from pytest_isolate._protocol import journal
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.reporting.summary import Summary
from pytest_isolate._standalone.plugin import Journal
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.result import run_status
from pytest_isolate._supervisor.result.result_file import ResultFile

UNMARKED = Achieved(levels.nothing("unmarked tests run in pytest's own process", "pass --isolate"))


class Recorder:
    """`can_isolate` is False on a platform where every test runs in pytest's own process."""

    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        summary: Summary,
        result_file: ResultFile,
        can_isolate: bool = True,
    ) -> None:
        self._config, self._policy, self._summary, self._can_isolate = config, policy, summary, can_isolate
        self._result_file, self._started = result_file, time.monotonic()
        self._entries: list[journal.Entry] = []
        self._conclusion: run_status.Conclusion | None = None
        notes = Journal(config, self._note, lists_tests=True)
        notes.judges_expected = policy.judges_expected
        config.pluginmanager.register(notes)
        config.add_cleanup(self._conclude_without_a_session)

    def _note(self, line: bytes) -> None:
        if (entry := journal.entry_of(line)) is not None:
            self._entries.append(entry)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Run nothing if it is known already that a test would fall short."""
        summary, policy = self._summary, self._policy
        has_unmarked = policy.mode is None and any(
            not item.get_closest_marker("isolated") for item in session.items
        )
        known = summary.achieved if not self._can_isolate else UNMARKED if has_unmarked else None
        if known and policy.required.unmet(known) and not hasattr(self._config, "workerinput"):
            summary.lower_to(known)
            summary.refusal = summary.refusal or display.refusal(policy.required, known)
        return True if summary.refusal else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        if not hasattr(self._config, "workerinput"):
            session.exitstatus = self._conclude(session.exitstatus)
        return result

    def _conclude_without_a_session(self) -> None:
        """As after a conftest that cannot be imported."""
        if self._conclusion is None and self._result_file.is_wanted:
            error = sys.exc_info()[1]
            status: Status = "cancelled" if isinstance(error, KeyboardInterrupt) else "failed"
            self._result_file.write(
                run_status.without_a_run(status, "pytest ended before it ran a session").result
            )

    def _conclude(self, code: int) -> int:
        summary, policy = self._summary, self._policy
        achieved = summary.achieved
        if policy.mode is None and summary.unisolated and (achieved or policy.gives("require")):
            achieved = UNMARKED
        if achieved and policy.required.unmet(achieved):
            summary.refusal = summary.refusal or display.refusal(policy.required, achieved)
        # With no supervisor to get the signal, Ctrl-C shows only as its exception.
        is_interrupted = any(isinstance(one, journal.Broke) and one.was_interrupted for one in self._entries)
        refusal = run_status.Refusal("not_isolated", summary.refusal, EXIT_NOT_ISOLATED)
        facts = run_status.Facts(
            self._stamp(achieved or UNMARKED),
            code=int(code),
            signal_number=signal.SIGINT if is_interrupted else 0,
            refusal=refusal if summary.refusal else None,
            entries=[*self._entries, *summary.touched.outside_tests()],
            expected=policy.expect,
            judges_expected=policy.judges_expected,
            usage=RunUsage(round(time.monotonic() - self._started, 3)),
        )
        concluded = run_status.conclude(facts)
        # A run that isolated nothing keeps its report as pytest wrote it.
        if achieved and (fault := self._complete_report(concluded)):
            concluded = run_status.conclude(facts._replace(fault=fault))
        if fault := self._result_file.write(concluded.result):
            concluded = run_status.conclude(facts._replace(fault=fault))
        self._conclusion = concluded
        return code if concluded.exit_status == code else concluded.exit_status  # keeps an ExitCode

    def _stamp(self, achieved: Achieved) -> junit.Stamp:
        summary, policy = self._summary, self._policy
        return junit.Stamp(
            achieved,
            policy.required,
            policy.scope,
            "host",
            per_test=policy.junit == "full",
            ceiling=Level.STRICT if summary.isolated else achieved.level,
            # Under a mode, a test without a record is one that a worker failed to collect or report.
            unclaimed=Level.NONE if policy.mode is None else achieved.level,
            ending=summary.ending,
        )

    def _complete_report(self, concluded: run_status.Conclusion) -> str:
        writer = pytest_private.junit_writer(self._config)
        if not writer or not os.path.isfile(writer.logfile):
            return ""
        try:
            with contextlib.suppress(BadValue), open(writer.logfile, "r+b") as file:
                root = junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
                file.seek(0)
                file.truncate(file.write(junit.completed(root, concluded.errors, concluded.stamp)))
        except OSError as error:
            return f"cannot write the report {writer.logfile}: {error.strerror}"
        return ""

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for name in self._unapplied_ceilings():
            terminalreporter.write_line(
                f"isolation: {flag(name)} had no effect, as it needs --isolate or `pytest-isolate run`"
            )
        for line in self._conclusion.lines if self._conclusion else ():
            terminalreporter.write_line(display.printable(f"pytest-isolate: {line}"), red=True)

    def _unapplied_ceilings(self) -> list[str]:
        """With markers alone. Those of a config file are worth no line in a run that isolated nothing."""
        settings = () if self._policy.gives("mode") else self._policy.settings
        given = {one.name for one in settings if self._summary.isolated or one.origin == flag(one.name)}
        return [name for name in OF_SUPERVISOR if name in given]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        """A test that ran unisolated may not record a level for itself."""
        if report.when == "teardown" and not hasattr(report, "isolation"):
            report.user_properties = [
                pair for pair in report.user_properties if not str(pair[0]).startswith(junit.PREFIX)
            ]
        return (yield)
