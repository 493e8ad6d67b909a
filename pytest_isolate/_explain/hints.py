"""One more line on a failure that isolation is seen to have had a part in."""

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import pytest

from pytest_isolate._explain import file_hints, hidden_summary, refused_changes, touches
from pytest_isolate._explain.lookups.hidden import FileError, Hidden
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import display
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.hidden_requests import HIDDEN_PATH, MISSING_FOLDER, MISSING_PATH, Request
from pytest_isolate._protocol.control_client import SandboxFacts
from pytest_isolate._protocol.layer_link import LAYER
from pytest_isolate._protocol.touch_log import RefusedChange
from pytest_isolate._pytest_api import pytest_private

_MAX_LINES = 3
_SEEN, _REFUSED = "isolation_lookups", "isolation_file_errors"


def add(
    report: pytest.TestReport, sandbox_facts: SandboxFacts, logged: Sequence[RefusedChange], runner: int
) -> None:
    """The hints that depend on the walls which this test had. `runner` is the process that ran it."""
    errors = [FileError(*one) for one in _rows(report.__dict__.pop(_REFUSED, None), int, str)]
    own = file_hints.find(errors, sandbox_facts, logged)
    # What was refused to the test itself shows in its exception, unless it coped.
    others = [one for one in logged if one.pid != runner]
    swallowed = (refused_changes.not_their_own(one) for one in logged if one.is_needed)
    _append(report, [own or file_hints.of_subprocess(others, sandbox_facts) or next(swallowed, None)])


def _append(report: Any, lines: Iterable[str | None]) -> None:
    for line in filter(None, lines):
        pytest_private.append_to_failure(report, display.printable(f"pytest-isolate: {line}"))


def _masks(opened: list[tuple[str, str]]) -> list[Request]:
    return [Request(HIDDEN_PATH, *one) for one in opened]


def _rows(value: Any, *kinds: type) -> list[Any]:
    """A child's report may hold anything."""
    rows = value if type(value) is list else []
    return [row for row in rows if type(row) is list and tuple(map(type, row)) == kinds]


class Hints:
    """Carries requests from the process that made them to the failure, and to the summary.

    `is_on_host` says whether the host has a path, or None if we may not know.
    """

    def __init__(
        self, config: pytest.Config, is_on_host: Callable[[str], bool | None], accepted: Accepted
    ) -> None:
        self._config, self._is_on_host = config, functools.lru_cache(4096)(is_on_host)
        self._hidden: Hidden | None = None
        self._accepted = accepted
        self._pid = 0
        self._sandbox_facts: SandboxFacts | None = None
        self._of_test: list[Request] = []
        # What imports and wide fixtures asked for, with the test file that it concerns alone, if any.
        self._earlier: dict[Request, str] = {}
        self._unsent: list[Request] = []

    def watch_session(self, sandbox_facts: SandboxFacts) -> Hidden:
        self._sandbox_facts = sandbox_facts
        self._config.add_cleanup(self._on_exit)
        if sandbox_facts.achieved.mechanisms["filesystem"].name == "none":  # the files were left alone
            sandbox_facts = sandbox_facts._replace(hidden_paths=[], homes=[])
        return self.watch(sandbox_facts.hidden_variables, sandbox_facts.hidden_paths, sandbox_facts.homes)

    def watch(self, variables: list[str], paths: list[str], homes: list[str]) -> Hidden:
        """Call this inside the walls. Without home folders, the files were left alone."""
        self._hidden = Hidden(str(self._config.rootpath), variables, paths, homes)
        self._hidden.watch()
        self._pid = processes.identity()
        # For one test, a walk of the layer costs less than a queue.
        if paths or self._sandbox_facts:
            LAYER.listen()
        return self._hidden

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if watcher := self._hidden:
            if call.excinfo and report.failed and (refused := watcher.on_failure(call.excinfo.value)):
                report.__dict__[_REFUSED] = [*map(list, refused)]
            requests = watcher.take()
            if self._sandbox_facts is None:
                requests += self._look_in_own_sandbox(report)
            if requests:
                report.__dict__[_SEEN] = [*map(list, requests)]
            if call.when == "teardown":
                watcher.end_test()
        return report

    def _look_in_own_sandbox(self, report: pytest.TestReport) -> list[Request]:
        """The session of a marked test is outside the walls, from where it cannot ask init."""
        touches.claim_turn()
        if report.when != "teardown" and not report.failed:
            return []
        touches.look_now()
        own, others = touches.take_opened_masks(report.nodeid)
        return _masks(own + others)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _SEEN in report.__dict__:
            rows = _rows(report.__dict__.pop(_SEEN), str, str, str)
            self._of_test += self._confirmed(Request(*row) for row in rows)
        # An xdist worker has seen to its own.
        if report.failed and not hasattr(report, "node") and hidden_summary.IS_EXPLAINED not in vars(report):
            if self._sandbox_facts:
                touches.look_now(report.nodeid)
            self._take_own(test=report.nodeid)
            _append(report, self._lines(self._of_test, report.nodeid))
        if report.when == "teardown":
            self._take_own(test=report.nodeid)
            if self._of_test or self._unsent:
                self._send(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        self._take_own()
        report = yield
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        file_hint = self._explain(raised.value) if raised and report.failed else None
        self._look_now()
        own = self._take_own(concerns=report.nodeid if report.nodeid.endswith(".py") else "")
        if report.failed:
            _append(report, [file_hint, *self._lines(own, report.nodeid)])
        # xdist forwards only these.
        if not report.passed or not hasattr(self._config, "workerinput"):
            self._send(report)
        return report

    def _explain(self, error: BaseException) -> str | None:
        if self._hidden is None or self._sandbox_facts is None:
            return None
        return file_hints.find(
            self._hidden.on_failure(error), self._sandbox_facts, touches.all_refused_changes()
        )

    def _look_now(self) -> None:
        if self._sandbox_facts:
            touches.look_now()

    def _take_own(self, concerns: str = "", test: str = "") -> list[Request]:
        """What no test asked for. The masks that `test` opened are set aside for it."""
        if self._hidden is None:
            return []
        requests = self._hidden.take()
        if self._sandbox_facts and self._pid == processes.identity():
            own, others = touches.take_opened_masks(test)
            self._of_test += _masks(own)
            requests += _masks(others)
        requests = self._confirmed(requests)
        for one in requests:
            is_its_own = one.place.startswith(f"{concerns}:") or one.place == f"importing {concerns}"
            self._earlier[one] = concerns if is_its_own else ""
        self._unsent += requests
        return requests

    def _confirmed(self, requests: Iterable[Request]) -> list[Request]:
        confirmed = []
        for one in requests:
            if one.kind not in (MISSING_PATH, MISSING_FOLDER):
                confirmed.append(one)
            elif (exists := self._host_has(one.name)) is not False:
                confirmed.append(Request(MISSING_PATH, one.name, one.place if exists else ""))
            elif one.kind == MISSING_FOLDER and self._host_has(folder := os.path.dirname(one.name)):
                confirmed.append(one._replace(name=folder))
        return confirmed

    def _host_has(self, path: str) -> bool | None:
        with contextlib.suppress(OSError, Fault):  # the supervisor has gone
            return self._is_on_host(path)
        return None

    def _lines(self, own: list[Request], nodeid: str) -> list[str]:
        file = nodeid.partition("::")[0]
        earlier = [one for one, concerns in self._earlier.items() if concerns in ("", file) and one.place]
        distinct = {one[:2]: one for one in own or earlier if not one.is_accepted(self._accepted, nodeid)}
        return [hidden_summary.words_for(one) for one in distinct.values()][-_MAX_LINES:]

    def _send(self, report: Any) -> None:
        hidden_summary.attach(report, [one for one in (*self._unsent, *self._of_test) if one.place])
        self._unsent, self._of_test = [], []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._look_now()
        self._take_own()
        hidden_summary.hand_over(self._config, [one for one in self._unsent if one.place])
        self._unsent = []

    def _on_exit(self) -> None:
        """pytest prints no summary after a conftest has failed to load, or to configure."""
        raised = sys.exc_info()[1]
        with contextlib.suppress(OSError):  # the log may be closed by now
            self._look_now()
        cause = getattr(raised, "cause", None)
        if isinstance(cause, BaseException):
            lines = [self._explain(cause), *self._lines(self._take_own(), "")]
            for line in filter(None, lines):
                cause.add_note(display.printable(f"pytest-isolate: {line}"))
        elif not hidden_summary.was_shown(self._config):
            for line in self._lines(self._take_own(), ""):
                display.say(display.printable(line))
