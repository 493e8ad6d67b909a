"""The summary's lines on hidden variables and files that the project asked for."""

import shlex
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_isolate._model import display, hidden_requests
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.hidden_requests import Request

IS_EXPLAINED = "isolation_explained"  # on a report that only we have failed, and that needs no hint
_ATTRIBUTE = "isolation_hidden"
_MAX_LINES = 10
_MAX_KEPT = 1000
_left_over = pytest.StashKey[list[Request]]()


def words_for(request: Request) -> str:
    """A request without a place is for a path that the host may or may not have."""
    kind, name, place = request
    value = shlex.quote(name)
    if kind == hidden_requests.VARIABLE:
        return f"{place} asked for the hidden variable {name}; allow it with --isolate-env={value}"
    if kind == hidden_requests.SERVICE:
        return f"{place} was refused {name}; open it with --isolate-allow={value}"
    flag = f"--isolate-{'write' if kind == hidden_requests.MISSING_FOLDER else 'read'}={value}"
    if not place:
        return f"tests get an empty home and temp folder; if the host has {name}, pass {flag}"
    if kind == hidden_requests.MISSING_FOLDER:
        return f"{place} missed a file in the hidden folder {name}; if it writes there, pass {flag}"
    return f"{place} asked for {name}, which is hidden; show it with {flag}"


def attach(report: pytest.TestReport | pytest.CollectReport, requests: list[Request]) -> None:
    if requests:
        report.__dict__[_ATTRIBUTE] = [*map(list, requests)]


def hand_over(config: pytest.Config, requests: list[Request]) -> None:
    """At the end of a session, for those that no report has carried."""
    config.stash[_left_over] = requests
    getattr(config, "workeroutput", {})[_ATTRIBUTE] = [*map(list, requests)]


def was_shown(config: pytest.Config) -> bool:
    return _left_over in config.stash or hasattr(config, "workerinput")


class HiddenSummary:
    def __init__(self, accepted: Accepted) -> None:
        self._accepted = accepted
        self._requests: dict[tuple[str, str], Request] = {}

    def _add(self, rows: object, nodeid: str = "") -> None:
        for row in rows if isinstance(rows, list) else ():
            if isinstance(row, list | tuple) and len(row) == 3 and len(self._requests) < _MAX_KEPT:
                request = Request(*map(str, row))
                if not request.is_accepted(self._accepted, nodeid):
                    self._requests.setdefault((request.kind, request.name), request)

    def add_from(self, report: pytest.TestReport) -> None:
        if _ATTRIBUTE in report.__dict__:
            self._add(report.__dict__[_ATTRIBUTE], report.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._add(report.__dict__.get(_ATTRIBUTE), report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._add(getattr(node, "workeroutput", {}).get(_ATTRIBUTE))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        config = terminalreporter.config
        self._add(config.stash.get(_left_over, None))
        requests = _variables_first(self._requests.values())
        shown = requests if config.get_verbosity() > 0 else requests[:_MAX_LINES]
        for request in shown:
            terminalreporter.write_line(display.printable(f"isolation: {words_for(request)}"))
        if more := len(requests) - len(shown):
            at_least = "at least " * (len(requests) == _MAX_KEPT)
            terminalreporter.write_line(
                f"isolation: -v shows {at_least}{more} more hidden variables and files"
            )


def _variables_first(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=lambda one: (one.kind != hidden_requests.VARIABLE, one.name))
