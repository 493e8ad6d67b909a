"""The plugin inside a trial's sandbox. It runs the tests that were asked for, and reports on the target."""

import contextlib
import gc
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_isolate._explain import touch_summary
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._model import node_ids
from pytest_isolate._model.touched import Record
from pytest_isolate._protocol import packets
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.reporting.summary import Summary
from pytest_isolate._why import state
from pytest_isolate._why.messages import Collected, Ended, Found, Message, Outcome, Request, Step

# The run that failed has changed the cache, so these would now put the target first.
_BY_LAST_RUN = ("lf", "failedfirst", "stepwise", "stepwise_skip", "stepwise_reset")
# Each option that, if set, would spoil a command of two tests, with the flag that undoes it.
UNDONE = {
    "randomly_reorganize": "--randomly-dont-reorganize",
    "random_order_bucket": "--random-order-bucket=none",
    "numprocesses": "-n0",
    "maxfail": "--maxfail=0",
    **dict.fromkeys(_BY_LAST_RUN, "--cache-clear"),
}
# A trial is one process, goes on after a failure, waits for nobody and writes no report.
OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("numprocesses", "maxfail"), 0),
    **dict.fromkeys(("distload", "forked", "looponfail", "usepdb", "trace", *_BY_LAST_RUN), False),
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin"), None),
    "tx": [],
    "dist": "no",
    "tbstyle": "native",  # the quickest to make
    "log_file": os.devnull,
    "continue_on_collection_errors": True,
}
_REPEAT_SECONDS = 2


def override(options: object) -> None:
    vars(options).update({name: value for name, value in OVERRIDES.items() if hasattr(options, name)})


class TrialPlugin:
    """`target` is a node id, and `known` is from the first trial. The last step is the target's."""

    def __init__(
        self, config: pytest.Config, target: str, request: Request, known: Collected | None, log: int
    ) -> None:
        self._config, self._target, self._request = config, target, request
        self._known, self._log = known, log
        self._here, self._temp_folder = config.invocation_params.dir, os.path.realpath(tempfile.gettempdir())
        self._summary = next(one for one in config.pluginmanager.get_plugins() if isinstance(one, Summary))
        achieved = self._summary.achieved
        self._has_namespaces = bool(achieved and achieved.mechanisms["filesystem"].name == "overlay")
        self._needed = {self._path(step.file) for step in request.steps or ()}
        self._needed |= {folder for path in self._needed for folder in path.parents}
        self._files: dict[str, None] = {}
        self._given: dict[str, object] = {}
        self._records: list[Record] = []
        self._order: list[int] = []
        self._unneeded: set[str] = set()
        self._session: pytest.Session | None = None
        self._ending = Ended("passed")
        self._outcomes: list[Outcome] = []
        if not self._has_namespaces:  # the project's own cache cannot be written to
            cache, copy = config.rootpath / config.getini("cache_dir"), tempfile.mkdtemp(prefix="pytest-of-")
            with contextlib.suppress(OSError):
                shutil.copytree(cache, copy, dirs_exist_ok=True)
            pytest_private.set_ini(config, "cache_dir", copy)

    def _path(self, file: str) -> Path:
        return Path(os.path.normpath(self._here / file))

    def _step(self, item: pytest.Item) -> Step:
        return Step(os.path.relpath(item.path, self._here), item.nodeid)

    def _send(self, message: Message) -> None:
        os.write(self._log, packets.line_of(message))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        options = vars(config.option)
        self._given = dict(options)
        override(config.option)
        if self._known and self._known.seed is not None:
            options["randomly_seed"] = self._known.seed
        if self._request.steps:
            options |= {"randomly_reorganize": False, "random_order_bucket": "none"}
            named = ((argument, self._path(argument.partition("::")[0])) for argument in config.args)
            config.args = [argument for argument, path in named if path in self._needed or not path.exists()]
            if self._known and not any("::" in argument for argument in config.args):
                unneeded, needed = (
                    {step.nodeid.partition("[")[0] for step in steps}
                    for steps in (self._known.earlier, self._request.steps)
                )
                self._unneeded = unneeded - needed
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if self._needed and collection_path not in self._needed else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str) -> list[pytest.Item] | None:
        return [] if f"{collector.nodeid}::{name}" in self._unneeded else None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._files[os.path.relpath(collector.path, self._here)] = None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """An import can depend on an earlier one too."""
        if not report.passed and not self._outcomes and report.nodeid in node_ids.covering(self._target):
            self._end(_ending_of(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        """Other plugins see no more tests than will run, as they do in a command that names those."""
        steps = self._request.steps
        places = {step.nodeid: place for place, step in enumerate(steps or ())}

        def place_of(item: pytest.Item) -> int:
            return places.get(item.nodeid, -1)

        if steps:
            items[:] = sorted((item for item in items if item.nodeid in places), key=place_of)
        result = yield
        if steps:
            self._order = [*map(place_of, items)]
            items.sort(key=place_of)
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        items = session.items
        matches = [item for item in items if item.nodeid == self._target][:1]
        if self._request.steps is None:
            matches = matches or [item for item in items if self._target in node_ids.covering(item.nodeid)]
            # xdist reports a test with its @group.
            matches = matches or [item for item in items if self._target.startswith(f"{item.nodeid}@")]
            self._send_collected(items, matches)
        if len(matches) != 1:
            raise session.Failed("there is no single test to run")
        self._target = matches[0].nodeid
        if self._request.steps and self._known and self._known.lasting:
            # It stands for the next test, or the target would be blamed for wide fixtures' teardown.
            parent = matches[0].listchain()[: self._known.lasting][-1]
            items.append(pytest.Function.from_parent(parent, name="<next>", callobj=lambda: None))
            items[-1].add_marker("skip")
        result = yield
        deadline = time.monotonic() + _REPEAT_SECONDS
        for _ in range(self._request.repeats):
            if len(set(self._outcomes)) == 1 and time.monotonic() < deadline:
                self._config.hook.pytest_runtest_protocol(item=matches[0], nextitem=None)
        return result

    def _send_collected(self, items: list[pytest.Item], matches: list[pytest.Item]) -> None:
        found = [*map(self._step, matches)]
        earlier = items[: items.index(matches[0])] if matches else items
        pair = [item.listchain()[:-1] for item in items[len(earlier) :][:2]]
        if self._outcomes and not matches:  # its file could not be imported, which no test had a part in
            file = os.path.relpath(self._config.rootpath / self._target.partition("::")[0], self._here)
            found, earlier = [Step(file, self._target)], []
        self._send(
            Collected(
                found,
                [*map(self._step, earlier)],
                [*self._files],
                [*map(str, self._config.option.file_or_dir)],
                [name for name in UNDONE if self._given.get(name)],
                seed
                if isinstance(seed := getattr(self._config.option, "randomly_seed", None), int)
                else None,
                self._has_namespaces,
                sum(node in pair[1] for node in pair[0]) if pair[1:] else 0,
            )
        )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid == self._target and not self._outcomes and self._request.steps:
            records = [*self._summary.touched.ask_others(), *self._records]
            root, tests = str(self._config.rootpath), {*map(str, self._needed)}
            self._send(Found(state.read(records, root, self._temp_folder, tests), self._order))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid != self._target:
            self._records += touch_summary.records_of(report)
            return
        if not report.passed and self._ending.outcome != "failed":
            self._ending = _ending_of(report)
        if report.when == "teardown" or report.outcome not in ("passed", "failed", "skipped"):
            self._end(self._ending)
        # The tests after it stay in the list, so that it is not blamed for a wide fixture's teardown.
        if self._outcomes and self._session and self._request.steps is None:
            self._session.shouldfail = "the target has run"

    def pytest_unconfigure(self) -> None:
        gc.freeze()  # the collections at pytest's end would take a third of a small trial's time

    def _end(self, ending: Ended) -> None:
        self._send(ending)
        self._config.option.no_summary = True
        self._outcomes.append(ending.outcome)
        self._ending = Ended("passed")


def _ending_of(report: Any) -> Ended:
    """A try that a plugin goes on to repeat has failed."""
    if report.skipped:
        return Ended("xfailed" if hasattr(report, "wasxfail") else "skipped")
    lines = pytest_private.failure_headline(report).strip().splitlines() or [""]
    return Ended("failed", lines[-1 if report.when == "collect" else 0][:200])
