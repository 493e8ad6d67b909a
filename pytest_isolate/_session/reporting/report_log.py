"""Handing an attempt's reports to pytest.

Where output has to stay in step with a test, its reports are shown as they come, and a crash in teardown
may then overturn one. So the plugins that write a record get each report only once it is final, and the
terminal's tally is corrected.
"""

import functools
import warnings
from collections.abc import Callable, Iterable

import pytest

from pytest_isolate._model.results import Result
from pytest_isolate._plugins import known_plugins
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.reporting.attempt import Attempt, Entry, Round
from pytest_isolate._supervisor import junit


def properties_of(result: Result, scope: str) -> list[tuple[str, object]]:
    values = (result.level.value, result.ending.value, result.peak_memory_bytes, round(result.cpu_seconds, 6))
    return [*zip(junit.TEST_PROPERTIES, values, strict=False), (junit.SCOPE, scope)]


class ReportLog:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_round_open = self._is_holding = self._has_wrapped_recorders = False
        self._held: dict[tuple[int, ...], tuple[Callable[..., object], tuple[object, ...]]] = {}

    def start(self, item: pytest.Item) -> None:
        self._log(item, [Round.START])

    def hold_back_recorders(self) -> None:
        if not self._has_wrapped_recorders:
            self._has_wrapped_recorders = True
            for impl in self._config.hook.pytest_runtest_logreport.get_hookimpls():
                if known_plugins.is_recorder(impl):
                    pytest_private.decorate(impl, lambda record: functools.partial(self._record, record))
        self._is_holding = True

    def _record(self, record: Callable[..., object], *arguments: object) -> None:
        if self._is_holding:
            # A corrected report is the same object, which keeps its first place.
            self._held.setdefault((id(record), *map(id, arguments)), (record, arguments))
        else:
            record(*arguments)

    def release_recorders(self) -> None:
        held, self._held, self._is_holding = self._held, {}, False
        for record, arguments in held.values():
            record(*arguments)

    def log_up_to_teardown(self, item: pytest.Item, attempt: Attempt) -> None:
        for report, earlier_outcome in attempt.take_corrected():
            pytest_private.withdraw_report(item.session, report, earlier_outcome)
            self._log(item, [report])
        self._log(item, attempt.take_up_to_teardown())

    def log_unfinished(self, item: pytest.Item, attempt: Attempt) -> None:
        """The run is ending in the middle of this test."""
        self._log(item, attempt.take_all())
        self.release_recorders()

    def finish(self, item: pytest.Item, attempt: Attempt, caught: Iterable[warnings.WarningMessage]) -> None:
        self.log_up_to_teardown(item, attempt)
        self.release_recorders()
        self._log(item, attempt.take_all())
        if self._is_round_open:
            self._log(item, [Round.FINISH])
        self.log_warnings(item, caught)

    def log_warnings(self, item: pytest.Item, caught: Iterable[warnings.WarningMessage]) -> None:
        for warning in caught:
            arguments = {
                "warning_message": warning,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def discard(self, item: pytest.Item, attempt: Attempt) -> None:
        """The test starts over, and this attempt is not to be counted."""
        self._held.clear()
        for report in attempt.taken_reports():
            pytest_private.withdraw_report(item.session, report, report.outcome)

    def _log(self, item: pytest.Item, entries: list[Entry]) -> None:
        if not entries:
            return
        hooks = item.ihook
        for entry in entries:
            if isinstance(entry, Round):
                self._is_round_open = entry is Round.START
                hook = (
                    hooks.pytest_runtest_logstart if self._is_round_open else hooks.pytest_runtest_logfinish
                )
                hook(nodeid=item.nodeid, location=item.location)
            else:
                hooks.pytest_runtest_logreport(report=entry)
