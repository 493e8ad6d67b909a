"""The reports of the tests that are finished, saved as they come for a session that may have to go on."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._plugins import rerunfailures
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.child_messages import Warned
from pytest_isolate._pytest_api import serialisation
from pytest_isolate._session.reporting.summary import REASON

_MAX_TEXT_CHARACTERS = 2**20
_BARE_PHASES = ("setup", "call", "teardown")


class Passed(NamedTuple):
    """A short form for the usual test, which has nothing to show. It holds each phase's duration."""

    nodeid: str
    started: float
    durations: list[float]
    properties: Any

    def reports(self, item: pytest.Item) -> Iterator[pytest.TestReport]:
        start, keywords = self.started, dict.fromkeys(item.keywords, 1)
        properties = [(name, value) for name, value in self.properties]
        for when, duration in zip(_BARE_PHASES, self.durations, strict=True):
            yield pytest.TestReport(
                self.nodeid, item.location, keywords, "passed", None, when,  # type: ignore[arg-type]
                duration=duration, start=start, stop=start + duration, user_properties=properties,
            )  # fmt: skip
            start += duration


class SavedRound(NamedTuple):
    nodeid: str
    serialised_reports: list[Any]
    is_repeated: bool


class CaughtWarning(NamedTuple):
    nodeid: str
    warned: Warned


class Covered(NamedTuple):
    measurements: Any


Entry = Passed | SavedRound | CaughtWarning | Covered
_DECODER: codec.Decoder[Entry] = codec.Decoder(Entry)


def read(descriptor: int, start: int = 0) -> list[Entry]:
    """The last line may have been cut short."""
    lines = os.pread(descriptor, os.fstat(descriptor).st_size - start, start).split(b"\n")
    return [entry for entry in map(_DECODER.decode_or_none, lines) if entry is not None]


class Progress:
    """Only a test that runs in the session can end it, so nothing is written before the first of those."""

    def __init__(self, config: pytest.Config, descriptor: int) -> None:
        self._config, self._descriptor, self._pid = config, descriptor, processes.identity()
        self._reports: list[pytest.TestReport] = []
        self._unwritten: list[Entry | list[pytest.TestReport]] | None = []

    def start_writing(self) -> None:
        unwritten, self._unwritten = self._unwritten, None
        for entry in unwritten or ():
            self.save(entry)

    def save(self, entry: Entry | list[pytest.TestReport]) -> None:
        if self._unwritten is not None and not isinstance(entry, Covered):  # which may be large
            self._unwritten.append(entry)
        elif processes.identity() == self._pid:
            entry = self._entry_for(entry) if isinstance(entry, list) else entry
            os.write(self._descriptor, b"\n" + codec.encode(entry))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        if report.when == "teardown":
            reports, self._reports = self._reports, []
            self.save(reports)

    def _entry_for(self, reports: list[pytest.TestReport]) -> Entry:
        last = reports[-1]
        if (
            len(reports) == len(_BARE_PHASES)
            and all(serialisation.is_bare(one, [REASON]) for one in reports)
            and _are_ours(last)
        ):
            return Passed(
                last.nodeid, reports[0].start, [one.duration for one in reports], last.user_properties
            )
        serialised = [serialisation.pack_report(self._config, one, _MAX_TEXT_CHARACTERS) for one in reports]
        return SavedRound(last.nodeid, serialised, rerunfailures.is_repeated(self._config, reports))

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if when == "runtest":
            self.save(CaughtWarning(nodeid, serialisation.pack_warning(warning_message)))


def _are_ours(teardown: pytest.TestReport) -> bool:
    """The last report has the properties of the earlier ones too."""
    return all(str(pair[0]).startswith("isolation.") for pair in teardown.user_properties)
