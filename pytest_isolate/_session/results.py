"""Handing a session's results to the supervisor, in a way that survives the session."""

import functools
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private, rerunfailures
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._standalone.plugin import Journal, ReportHandover


class Results(Journal):
    def __init__(self, config: pytest.Config, link: ControlClient, is_resumed: bool) -> None:
        super().__init__(
            config, functools.partial(os.write, link.journal), link.lists_tests and not is_resumed
        )
        self._is_resumed = is_resumed
        self._noted_early: str | None = None
        if link.takes_report:
            config.pluginmanager.register(
                ReportHandover(lambda: pytest_private.junit_writer(config), link.report)
            )

    def is_ours_to_note(self, report: Any) -> bool:
        """The first session has noted how the collection went."""
        return super().is_ours_to_note(report) and not (self._is_resumed and report.when == "collect")

    def is_superseded(self, reports: list[Any]) -> bool:
        """An error in the teardown counts even if flaky goes on to repeat the test."""
        return rerunfailures.is_repeated(self._config, reports) and not reports[-1].failed

    def note_early(self, reports: Iterable[pytest.TestReport]) -> None:
        """The next test starts before these are logged, and might end the session."""
        for report in reports:
            self.pytest_runtest_logreport(report)
            self._noted_early = report.nodeid if report.when == "teardown" else None

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid != self._noted_early:
            super().pytest_runtest_logreport(report)
        elif report.when == "teardown":
            self._noted_early = None
