"""Handing a session's results to the supervisor, in a way that survives the session."""

import functools
from typing import Any

import pytest

from pytest_isolate._linux.unpatched import os
from pytest_isolate._plugins import rerunfailures
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._standalone.plugin import Journal, ReportHandover


class Results(Journal):
    def __init__(self, config: pytest.Config, link: ControlClient, is_resumed: bool) -> None:
        super().__init__(
            config, functools.partial(os.write, link.journal), link.lists_tests and not is_resumed
        )
        self._is_resumed, self.judges_expected = is_resumed, link.sandbox_facts.judges_expected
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
