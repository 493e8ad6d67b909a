"""A result, a deadline and limits for each test that unittest runs. A test that dies ends the run."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os.path
import re
import sys
import traceback
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from . import link, threads

_OUTCOMES = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "error",
    "addSkip": "skipped",
    "addExpectedFailure": "xfailed",
    "addUnexpectedSuccess": "failed",
    "addSubTest": "failed",
}
_FAILURES = ("failed", "error")
_clock, _getpid, _relative = link.time.perf_counter, link.os.getpid, os.path.relpath


@contextlib.contextmanager
def reporting(path: str, root: str, suite: Any, result: Any) -> Iterator[None]:
    supervisor, earlier_threads = link.Supervisor(path, False, None), threads.running()
    supervisor.trace_fatal_signals()
    faulthandler.enable(supervisor.trace)
    supervisor.enter_own_group()
    recorder = _Recorder(supervisor, root, suite, result)
    try:
        yield
    finally:
        recorder.finish()
        threads.limit_wait_at_exit(earlier_threads, supervisor.announce_exit)


def _tests_in(suite: Any) -> Iterator[Any]:
    for member in suite:
        yield from _tests_in(member) if isinstance(member, unittest.BaseTestSuite) else [member]


def _name_of(test: Any) -> str:
    """unittest's own, with dots. A module that could not be imported stands in the suite as a test."""
    name = str(test.id() if hasattr(test, "id") else test)
    return re.sub(r"^unittest\.loader\.(_FailedTest|ModuleSkipped)\.", "", name)


class _Recorder:
    """Listens to the calls on a result, whatever its class."""

    def __init__(self, supervisor: link.Supervisor, root: str, suite: Any, result: Any) -> None:
        self._supervisor, self._root, self._result, self._pid = supervisor, root, result, _getpid()
        self._nodeids = {name: self._nodeid(name) for name in map(_name_of, filter(None, _tests_in(suite)))}
        self._waiting = dict.fromkeys(self._nodeids)
        self._events: list[tuple[str, str, str]] = []
        self._started = _clock()
        # A suite that runs its tests in other processes, as with Django's --parallel, only waits here.
        is_serial = type(suite).run is unittest.TestSuite.run
        self._fixture_seconds = supervisor.timeout_seconds if is_serial else None
        self._is_finished = False
        supervisor.note("Collected", list(self._nodeids.values()), [])
        supervisor.note("Named", {nodeid: name for name, nodeid in self._nodeids.items()})
        self._listen("startTest", self._on_start)
        self._listen("stopTest", self._on_stop)
        for method in _OUTCOMES:
            self._listen(method, functools.partial(self._on_outcome, method))
        self._announce_fixtures()

    def finish(self) -> None:
        if _getpid() == self._pid:
            self._is_finished = True
            self._supervisor.announce("session", "after its tests", None)
            self._supervisor.send("Finished")

    def _nodeid(self, name: str) -> str:
        """The id that pytest would give, so that one list of expected tests serves both."""
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            file = getattr(sys.modules.get(".".join(parts[:length])), "__file__", None)
            # A package is the test's file only if the class lies in it, and not a module that failed.
            if file and (not file.endswith("/__init__.py") or len(parts) - length == 2):
                return "::".join([_relative(file, self._root), *parts[length:]])
        stem = "/".join(parts)
        return f"{stem}.py" if os.path.exists(f"{self._root}/{stem}.py") else name

    def _listen(self, method: str, listener: Callable[..., None]) -> None:
        if (original := getattr(self._result, method, None)) is None:
            return

        def listening(*arguments: Any, **keywords: Any) -> Any:
            returned = original(*arguments, **keywords)
            if _getpid() == self._pid and not self._is_finished:
                listener(*arguments, *keywords.values())
            return returned

        setattr(self._result, method, listening)

    def _announce_fixtures(self) -> None:
        self._supervisor.announce("session", "in a fixture of a class or module", self._fixture_seconds)

    def _on_start(self, test: Any) -> None:
        nodeid, supervisor = self._id_of(test), self._supervisor
        self._started = _clock()
        supervisor.start_measuring()
        supervisor.announce(nodeid, f"running {nodeid}", supervisor.timeout_seconds, is_test=True)

    def _id_of(self, test: Any) -> str:
        name = _name_of(test)
        return self._nodeids.get(name) or self._nodeid(name)

    def _on_outcome(self, method: str, test: Any, *facts: Any) -> None:
        fact, outcome = facts[-1] if facts else None, _OUTCOMES[method]
        if (method == "addSubTest" and fact is None) or (outcome == "skipped" and hasattr(test, "test_case")):
            event = ("passed", "", "")  # a subtest counts only if it failed
        elif isinstance(fact, tuple):
            failed = facts[0] if method == "addSubTest" else test
            message = "".join(traceback.format_exception_only(*fact[:2])).strip()
            event = (outcome, message, self._traceback_of(failed) or message)
        else:
            event = (outcome, "unexpected success" if outcome == "failed" else str(fact or ""), "")
        if type(test).__name__ == "_ErrorHolder":
            self._on_fixture(test.id(), event)
        else:
            self._events.append(event)

    def _traceback_of(self, test: Any) -> str:
        """As the result has put it: without unittest's frames, and with the output under --buffer."""
        lists = (getattr(self._result, name, ()) for name in ("failures", "errors", "expectedFailures"))
        return next((str(entries[-1][1]) for entries in lists if entries and entries[-1][0] is test), "")

    def _on_fixture(self, description: str, event: tuple[str, str, str]) -> None:
        """As in "setUpClass (module.Class)". After a set-up, the tests beneath it are never started."""
        method, _, scope = description.rstrip(")").partition(" (")
        stopped = [name for name in self._waiting if name.startswith(f"{scope}.")]
        for name in stopped if method.startswith("setUp") and stopped else [scope]:
            self._note(name, event, 0, [])

    def _on_stop(self, test: Any) -> None:
        events, self._events = self._events, []
        ending, explanation, used = self._supervisor.ask_about_phase(is_last=True)
        self._announce_fixtures()
        if explanation:
            headline = explanation.partition("\n")[0]
            events.insert(0, ("failed", headline, headline))
        failures = [event for event in events if event[0] in _FAILURES]
        if failures:
            events = [(*failures[0][:2], "\n".join(details for _, _, details in failures))]
        if events:  # there are none after an interrupt
            self._note(
                _name_of(test),
                events[-1],
                _clock() - self._started,
                self._supervisor.properties(ending, *used),
            )

    def _note(self, name: str, event: tuple[str, str, str], seconds: float, properties: object) -> None:
        outcome, message, details = event
        self._waiting.pop(name, None)
        nodeid = self._nodeids.get(name) or self._nodeid(name)
        texts = link.shortened(message, link.MESSAGE_CHARACTERS), link.shortened(details)
        self._supervisor.note("Case", nodeid, outcome, *texts, seconds, properties)
