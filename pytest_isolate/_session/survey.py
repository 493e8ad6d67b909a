"""The plugin through which `suggest` watches what a suite uses."""

import contextlib
import sys
from collections.abc import Generator, Iterator
from os import environ
from typing import Any

import pytest

from pytest_isolate import _configuration
from pytest_isolate._explain.lookups import files, variables
from pytest_isolate._explain.lookups.callers import Callers, absolute, text_of
from pytest_isolate._linux.unpatched import os, socket, time
from pytest_isolate._model import options
from pytest_isolate._protocol import packets
from pytest_isolate._protocol import survey_log as log
from pytest_isolate._protocol.survey_log import Work
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._sandbox import environment, tool_variables
from pytest_isolate._session import repeated_imports


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    survey = Survey(early_config, environ[log.LOG_VARIABLE])
    early_config.pluginmanager.register(survey)
    survey.watch()


class Survey:
    def __init__(self, config: pytest.Config, log_path: str) -> None:
        self._project, self._log_path = str(config.rootpath), files.Unwatched(log_path)
        self._started_ns = os.stat(log_path.rpartition("/")[0]).st_ctime_ns  # by the clock that stamps files
        policy = options.resolve([*_configuration.from_project(config), *_configuration.from_caller(config)])
        self._scope = policy.scope if policy.gives("scope") else ""
        self._callers = Callers(self._project)
        self._values = {
            name: value
            for name, value in environ.items()
            if not environment.is_allowed(name, tool_variables.names())
        }
        self._replaced: set[str] = set()
        self._logged: set[tuple[object, ...]] = set()
        self._work = Work("start", "")
        self._imports = repeated_imports.RepeatedImports()

    def watch(self) -> None:
        self._append(log.Started(self._project, self._scope))
        self._append(log.Working(os.getpid(), self._work))
        variables.watch(self._values, self._on_variable, are_present=True)
        files.watch(self._on_path)
        sys.addaudithook(self._on_event)

    def _append(self, entry: log.Entry) -> None:
        with contextlib.suppress(OSError):  # a test may have used up its descriptors
            descriptor = os.open(self._log_path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, packets.line_of(entry))
            finally:
                os.close(descriptor)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._logged
        self._logged.add(key)
        return is_new

    def _on_variable(self, name: str) -> None:
        is_needed, is_replaced = variables.use_of(name)
        is_callers = name not in self._replaced and variables.peek(name) == self._values[name]
        if is_needed and is_callers:
            self._note_variable(name, self._callers.of_variable(name))
        if is_replaced:
            self._replaced.add(name)

    def _note_variable(self, name: str, place: str | None) -> None:
        if place and self._is_new(name):
            self._append(log.ReadVariable(self._work, place, name))

    def _on_path(self, given: str, use: files.Use) -> None:
        for name in self._values.keys() & variables.named_in(given) if use == "argument" else ():
            self._note_variable(name, self._callers.of_path(given))
        if given.endswith(".pyc") or "-packages/" in given:
            return
        asker = self._callers.of_path(given)
        place = asker or self._callers.nearest()
        path = absolute(given)
        if (place or use == "mkdir") and self._is_new(path, use, bool(asker)):
            try:
                is_old = os.stat(path).st_ctime_ns < self._started_ns
            except OSError:
                is_old = False
            self._append(log.UsedPath(self._work, place or "", path, use, bool(asker), is_old))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("socket.getaddrinfo", "socket.connect"):
            return
        with contextlib.suppress(Exception):  # the call itself reports bad arguments
            if event == "socket.getaddrinfo":
                self._append(log.LookedUp(text_of(arguments[0]), int(arguments[1])))
            elif arguments[0].type == socket.SOCK_STREAM:
                is_unix = arguments[0].family == socket.AF_UNIX
                host, port = (absolute(text_of(arguments[1])), 0) if is_unix else arguments[1][:2]
                self._append(log.Connected([os.getpid()], host, port))

    @contextlib.contextmanager
    def _doing(self, kind: str, name: str) -> Iterator[None]:
        before, self._work, started = self._work, Work(kind, name), time.monotonic()
        self._append(log.Working(os.getpid(), self._work))
        try:
            yield
        finally:
            self._append(log.Spent(self._work, time.monotonic() - started))
            self._work = before
            self._append(log.Working(os.getpid(), before))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        with self._doing("collection", collector.nodeid):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        is_wide = fixturedef.scope != "function"
        with self._doing("fixture", fixturedef.argname) if is_wide else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        try:
            with self._doing("test", item.nodeid):
                return (yield)
        finally:
            self._replaced.clear()

    def pytest_terminal_summary(self) -> None:
        for one in self._imports.worth_importing():
            self._append(log.Reimported(*one))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._append(log.CollectedTest(item.nodeid, [*pytest_private.fixture_names(item)]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._imports.pytest_runtest_logreport(report)
            recorded = {name: str(value) for name, value in report.user_properties}
            peak = int(recorded.get("isolation.peak_memory_bytes", 0))
            self._append(log.Ran(report.nodeid, peak))
