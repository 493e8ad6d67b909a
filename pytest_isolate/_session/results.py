"""Handing a session's results to the supervisor, in a way that survives the session."""

import contextlib
import stat
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import journal
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._supervisor import junit

_JOURNAL_TEXT_CHARACTERS = 4000


class Results:
    def __init__(self, config: pytest.Config, link: ControlClient) -> None:
        self._config, self._link = config, link
        self._worst: dict[str, tuple[Any, str]] = {}
        self._noted_early: str | None = None
        self._seconds: dict[str, float] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.note_error(report.nodeid, str(report.longrepr))

    def note_error(self, name: str, text: str) -> None:
        self._note(journal.Case(name, "error", text[-_JOURNAL_TEXT_CHARACTERS:]))

    def note_early(self, reports: Iterable[pytest.TestReport]) -> None:
        """The next test starts before these are logged, and might end the session."""
        for report in reports:
            self.pytest_runtest_logreport(report)
            self._noted_early = report.nodeid if report.when == "teardown" else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid = report.nodeid
        if nodeid == self._noted_early:
            self._noted_early = None if report.when == "teardown" else nodeid
            return
        self._seconds[nodeid] = self._seconds.get(nodeid, 0.0) + report.duration
        if report.outcome in ("failed", "skipped") and self._worst.get(nodeid, ("skipped",))[0] == "skipped":
            outcome = "skipped" if report.skipped else "failure" if report.when == "call" else "error"
            text = (
                f"{pytest_private.failure_headline(report)}\n{report.longrepr}"
                if report.failed
                else str(report.longrepr)
            )
            self._worst[nodeid] = outcome, text[:_JOURNAL_TEXT_CHARACTERS]
        if report.when == "teardown":
            outcome, text = self._worst.pop(nodeid, ("", ""))
            ours = tuple(
                (name, str(value)) for name, value in report.user_properties if name in junit.TEST_PROPERTIES
            )
            self._note(
                journal.Case(
                    nodeid[:_JOURNAL_TEXT_CHARACTERS], outcome, text, self._seconds.pop(nodeid), ours
                )
            )

    def _note(self, case: journal.Case) -> None:
        os.write(self._link.journal, journal.line_of(case))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        """Have pytest write its report where nothing that a test did can be in the way."""
        writer = pytest_private.junit_writer(self._config)
        if writer is None:
            return (yield)
        manager = self._config.pluginmanager
        (impl,) = (
            impl for impl in manager.hook.pytest_sessionfinish.get_hookimpls() if impl.plugin is writer
        )
        write_report, destination = impl.function, writer.logfile

        def write_privately() -> None:
            writer.logfile = f"/dev/fd/{self._link.report}"
            try:
                write_report()
            finally:
                writer.logfile = destination
            self._leave_a_copy(destination)

        pytest_private.decorate(impl, lambda _: write_privately)
        return (yield)

    def _leave_a_copy(self, destination: str) -> None:
        """For hooks and scripts inside that read the report. The supervisor writes the real one."""
        with contextlib.suppress(OSError):
            if os.path.realpath(destination) != destination or destination.startswith("/dev/"):
                return
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG(os.lstat(destination).st_mode):
                    os.unlink(destination)
            with open(destination, "xb") as copy:
                copy.write(os.pread(self._link.report, os.fstat(self._link.report).st_size, 0))
