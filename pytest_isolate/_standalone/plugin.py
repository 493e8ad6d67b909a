"""Results, deadlines and limits for a pytest that does not have pytest-isolate.

Before any conftest is loaded, pytest forks. The child is the real session, and the parent is its restarter.
When a test dies, the restarter forks again. The new session replays the earlier reports and runs the rest.
The supervisor keeps the deadlines and judges the tests.
"""

from __future__ import annotations

import contextlib
import faulthandler
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from . import threads
from .link import ADVICE, MESSAGE_CHARACTERS, Supervisor, decode, line_of, os, shortened, time
from .startup import SUPERVISOR_VARIABLE

_EXIT_PATIENCE_SECONDS = 5
_REPLAYED_OUTPUT_CHARACTERS = 100_000


def _headline(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2])
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr or "")


def _without_advice(report: Any, text: str) -> str:
    """What we tell the operator is of no use to whoever has to mend the code."""
    for advice in filter(None, getattr(report, ADVICE, ())):
        text = re.sub(rf"\n?(-+ isolation -+\n)?{re.escape(str(advice))}", "", text)
    return text


def _details(reports: list[Any]) -> str:
    """Each traceback, and then the captured output, which the last report has for all phases."""
    failures = (_without_advice(one, str(one.longrepr)) for one in reports if one.failed)
    sections = dict.fromkeys(tuple(section) for one in reports[-2:] for section in one.sections)
    output = (f"--- {title} ---\n{shortened(text, MESSAGE_CHARACTERS)}" for title, text in sections)
    return "\n".join(filter(None, [shortened("\n".join(failures)), shortened("\n".join(output))]))


def _outcome_of(reports: list[Any]) -> tuple[str, str]:
    """A test's outcome and message. A subtest, which has a context, counts only if it failed."""
    for report in reports:
        if report.failed:
            outcome = "error" if report.when in ("setup", "teardown") else "failed"
            return outcome, _without_advice(report, _headline(report))
    for report in (report for report in reports if not hasattr(report, "context")):
        if hasattr(report, "wasxfail"):
            return "xfailed" if report.skipped else "xpassed", str(report.wasxfail)
        if report.skipped or report.when == "call":
            return report.outcome, _headline(report)
    return "skipped", "only its fixtures were run"


def _callers_of_xfail(reports: list[Any]) -> Iterator[str]:
    """Files other than the test's own that called pytest.xfail()."""
    for report in (one for one in reports if one.skipped and hasattr(one, "wasxfail")):
        crash = getattr(report.longrepr, "reprcrash", None)
        is_called = crash and crash.message.startswith(f"{pytest.xfail.Exception.__module__}.XFailed")
        if crash and is_called and not crash.path.endswith(f"/{report.nodeid.partition('::')[0]}"):
            yield crash.path


class Journal:
    """Notes each result as it comes. pytest-isolate's own sessions use this class too."""

    judges_expected = False

    def __init__(self, config: Any, write: Callable[[bytes], object], lists_tests: bool) -> None:
        self._config, self._write, self._lists_tests = config, write, lists_tests
        self._collected: list[Any] = []
        self._started: set[str] = set()
        self._running: dict[str, list[Any]] = {}

    def note(self, *entry: object) -> None:
        self._write(line_of(*entry))

    def note_error(self, name: str, failure: str, details: str) -> None:
        last_line = failure.strip().rpartition("\n")[2][:MESSAGE_CHARACTERS]
        self.note("Case", name, "error", last_line, details, 0, [])

    def note_conftest_error(self, name: str, error: BaseException) -> None:
        """pytest has wrapped the error. Its own frames and those of the import system are left out."""
        shown = traceback.TracebackException.from_exception(error.__cause__ or error)
        runner = ("/_pytest/", "<frozen ", "/importlib/")
        shown.stack[:] = [one for one in shown.stack if not any(part in one.filename for part in runner)]
        vars(shown)["__notes__"] = None  # where our advice is
        text = "".join(shown.format()).strip()
        self.note_error(name, text, shortened(text))

    def is_ours_to_note(self, report: Any) -> bool:
        return not hasattr(self._config, "workerinput")

    def is_superseded(self, reports: list[Any]) -> bool:
        return any(one.outcome == "rerun" for one in reports)

    def pytest_sessionstart(self) -> None:
        if self.judges_expected:  # a file that none of them is in must not keep them from running
            self._config.option.continue_on_collection_errors = True

    def pytest_itemcollected(self, item: Any) -> None:
        self._collected.append(item)

    def pytest_collection_finish(self, session: Any) -> None:
        collected, self._collected = self._collected, []
        if self._lists_tests:
            selected = [item.nodeid for item in session.items]
            deselected = sorted({item.nodeid for item in collected}.difference(selected))
            if hasattr(self._config, "workeroutput"):
                self._config.workeroutput["isolate_deselected"] = deselected
            else:
                self.note("Collected", selected, deselected)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if self._lists_tests:
            self.note("Collected", list(ids), [])

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if deselected := getattr(node, "workeroutput", {}).get("isolate_deselected"):
            self.note("Collected", [], deselected)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed and self.is_ours_to_note(report):
            self.note_error(report.nodeid, _without_advice(report, str(report.longrepr)), _details([report]))
        elif report.skipped and self.is_ours_to_note(report):
            self.note("Case", report.nodeid, "skipped", _headline(report)[:MESSAGE_CHARACTERS], "", 0, [])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._started.add(nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._started.discard(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when not in ("setup", "call"):
            self._started.discard(report.nodeid)
        if not self.is_ours_to_note(report):
            return
        if report.when == "setup":
            self._running[report.nodeid] = []
        self._running.setdefault(report.nodeid, []).append(report)
        # xdist makes up a phase for the one report of a test whose worker died.
        if report.when in ("setup", "call"):
            return
        reports = self._running.pop(report.nodeid)
        if self.is_superseded(reports):
            return
        outcome, message = _outcome_of(reports)
        texts = outcome, message[:MESSAGE_CHARACTERS], _details(reports)
        seconds = sum(one.duration for one in reports if not hasattr(one, "context"))
        pairs = ((str(name), value) for name, value in report.user_properties)
        ours = [(name, str(value)) for name, value in pairs if name.startswith("isolation.")]
        for path in _callers_of_xfail(reports):
            ours.append(("isolation.xfailed_by", os.path.relpath(path, self._config.invocation_params.dir)))
        self.note("Case", report.nodeid, *texts, seconds, ours)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: Any) -> None:
        self.note("Broke", excinfo.exconly().strip().rpartition("\n")[2][:MESSAGE_CHARACTERS], False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        # pytest.exit() and errors in collection come here too, as subclasses or as other types.
        if excinfo.type is KeyboardInterrupt:
            self.note("Broke", "KeyboardInterrupt", True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for nodeid in sorted(self._started.union(self._running)):
            self.note("Unfinished", nodeid)


class ReportHandover:
    """Has pytest write its JUnit report to the supervisor, where nothing that a test did is in the way."""

    def __init__(self, find_writer: Callable[[], Any], descriptor: int) -> None:
        self._find_writer, self._descriptor = find_writer, descriptor

    def pytest_sessionstart(self, session: Any) -> None:
        writer = self._find_writer()
        for impl in session.config.pluginmanager.hook.pytest_sessionfinish.get_hookimpls():
            if impl.plugin is writer:
                impl.function = lambda write=impl.function: self._write(writer, write)

    def _write(self, writer: Any, write: Callable[[], None]) -> None:
        destination, writer.logfile = writer.logfile, f"/dev/fd/{self._descriptor}"
        try:
            write()
        finally:
            writer.logfile = destination
        # A copy for hooks and scripts inside that read the report. The supervisor writes the real one.
        with contextlib.suppress(OSError):
            if os.path.realpath(destination) == destination and not destination.startswith("/dev/"):
                os.makedirs(os.path.dirname(destination), exist_ok=True)
                if os.path.isfile(destination):
                    os.unlink(destination)
                with open(destination, "xb") as copy:
                    copy.write(os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0))


class _ScopeScheduling:
    """Mends xdist/scheduler/loadscope.py (3.9), which queues a test that crashed again, without end."""

    def remove_node(self: Any, node: Any) -> str | None:
        units = self.assigned_work.pop(node).values()
        pending = [nodeid for unit in units for nodeid, is_done in unit.items() if not is_done]
        for nodeid in pending[1:]:
            self.workqueue.setdefault(self._split_scope(nodeid), {})[nodeid] = False
        return pending[0] if pending else None

    def mark_test_pending(self: Any, item: str) -> None:
        scope = self._split_scope(item)
        self.workqueue[scope] = {item: False, **self.workqueue.get(scope, {})}

    def _reschedule(self: Any, node: Any) -> None:
        # xdist 3.6 schedules for a replacement that is still collecting, and may give it one test only.
        # A worker starts a test only once it knows the next.
        if hasattr(node, "isolate_has_collected"):
            super()._reschedule(node)  # type: ignore[misc]
            if self._pending_of(self.assigned_work[node]) < 2:
                super()._reschedule(node)  # type: ignore[misc]


class _EachScheduling:
    """Mends xdist/scheduler/each.py (3.9), which loses the remaining tests when a replacement crashes too."""

    def add_node(self: Any, node: Any) -> None:
        super().add_node(node)  # type: ignore[misc]
        if self.collection_is_completed:
            self._started.append(node)  # so that it is sent nothing until it has taken over some tests

    def add_node_collection(self: Any, node: Any, collection: list[str], *groups: object) -> None:
        if not node.shutting_down:
            super().add_node_collection(node, collection, *groups)  # type: ignore[misc]
        self.node2collection[node] = list(collection)
        if self.node2pending[node]:
            self._started.remove(node)

    def remove_node(self: Any, node: Any) -> Any:
        self._last_removed = node
        return super().remove_node(node)  # type: ignore[misc]

    def mark_test_pending(self: Any, item: str) -> None:
        node = self._last_removed
        self._removed2pending.setdefault(node, []).insert(0, self.node2collection[node].index(item))


class WorkerCrashes:
    """In an xdist controller, ours too: a test that ends its worker is reported once, and the rest run.

    `report_death` takes the test's id, the worker's wait status, and whether a plugin will repeat the test.
    It gives no reports if the worker died outside the test.
    """

    def __init__(self, config: Any, report_death: Callable[[str, int | None, bool], list[Any]]) -> None:
        self._config, self._report_death = config, report_death

    @pytest.hookimpl(optionalhook=True, hookwrapper=True)
    def pytest_xdist_make_scheduler(self) -> Generator[None, Any, None]:
        scheduler = (yield).get_result()
        for attribute, mended in (("assigned_work", _ScopeScheduling), ("_removed2pending", _EachScheduling)):
            if hasattr(scheduler, attribute):
                scheduler.__class__ = type(type(scheduler).__name__, (mended, type(scheduler)), {})

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        node.isolate_has_collected = True
        scheduler = self._config.pluginmanager.get_plugin("dsession").sched
        # xdist leaves out a replacement that starts during the shutdown, which another crash may call off.
        if node not in scheduler.nodes:
            scheduler.add_node(node)

    @pytest.hookimpl(optionalhook=True, hookwrapper=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> Generator[None, Any, None]:
        yield
        reports = self._report_death(crashitem, _wait_status_of(report.node), report.outcome == "rerun")
        if not reports:
            return
        # Each such death finishes one test, so there is an end to them. A limit that the user gave holds.
        distributor = self._config.pluginmanager.get_plugin("dsession")
        if self._config.getoption("maxworkerrestart") is None and distributor._max_worker_restart is not None:
            distributor._max_worker_restart += 1
        for one in reports:
            vars(one).update({**vars(report), **vars(one)})  # keeps what xdist and other plugins have added
        for one in reports[:-1]:
            self._config.hook.pytest_runtest_logreport(report=one)
        vars(report).update(vars(reports[-1]))  # xdist logs this one when the hook returns


def _wait_status_of(worker: Any) -> int | None:
    """Known only of a local worker, which is the controller's child."""
    process = getattr(worker.gateway._io, "popen", None)
    if process is not None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code: int = process.wait(_EXIT_PATIENCE_SECONDS)
            return -code if code < 0 else code << 8
    return None


def _unpack(config: Any, plain: dict[str, Any], location: object) -> Any:
    plain = {**plain, "location": location}
    if isinstance(plain["longrepr"], list):  # a skip's, which was a tuple before JSON
        plain["longrepr"] = tuple(plain["longrepr"])
    return config.hook.pytest_report_from_serializable(config=config, data=plain)


class _Session(Journal):
    """Runs tests under the limits. It saves their reports in `progress`, unless it is an xdist worker."""

    def __init__(
        self, config: Any, supervisor: Supervisor, progress: int | None, earlier: dict[str, Any]
    ) -> None:
        super().__init__(config, lambda line: os.write(supervisor.journal, line), lists_tests=True)
        self._supervisor, self._progress, self._earlier = supervisor, progress, earlier
        self._pid = os.getpid()
        self._held_at_start = _holdings() if earlier and sys.platform == "linux" else None
        self._needs_group, self.judges_expected = True, supervisor.judges_expected
        self._nodeid = ""  # of the test that is running
        self._reports: list[Any] = []
        self._started_at = 0.0
        self._ending = "completed"

    def is_ours_to_note(self, report: Any) -> bool:
        if report.when == "collect":
            return super().is_ours_to_note(report) and not self._earlier
        return report.nodeid not in self._earlier and not hasattr(report, "node")  # a worker notes its own

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        self._supervisor.announce(name, f"importing {name}", self._supervisor.timeout_seconds)
        yield
        self._supervisor.announce("session", "in a hook of pytest's or a plugin's", None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, None]:
        with self.importing(collector.nodeid or "session"):
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        faulthandler.enable(self._supervisor.trace)  # pytest has pointed it at the terminal

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> Generator[None, Any, None]:
        if self._earlier:
            self._recognise_renamed([item.nodeid for item in session.items])
            # pytest would take the earlier failures for errors in collection.
            session.config.option.continue_on_collection_errors = True
            self._resume(session)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
        yield

    def _resume(self, session: Any) -> None:
        """We stand by while a fork runs the tests, so that a further death costs no new collection."""
        assert self._progress is not None
        may_stand_by = self._held_at_start is not None and _holdings() <= self._held_at_start
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        while self._replay(session) and may_stand_by:
            sys.stdout.flush()
            has_died = _fork_session(self._supervisor, self._progress, self._earlier)
            self._pid = os.getpid()
            if not has_died:
                return
            self._supervisor.take_over()
            if capture and capture.is_globally_capturing():
                capture.read_global_capture()  # or the next test would seem to have printed it

    def _replay(self, session: Any) -> bool:
        """Logs the reports of the tests that have run, in place of running them. False if none is to run."""
        for item in (item for item in session.items if item.nodeid in self._earlier):
            item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            for plain in self._earlier[item.nodeid]:
                item.ihook.pytest_runtest_logreport(report=_unpack(item.config, plain, item.location))
            item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        session.items[:] = [item for item in session.items if item.nodeid not in self._earlier]
        return bool(session.items) and not (session.shouldfail or session.shouldstop)

    def _recognise_renamed(self, nodeids: list[str]) -> None:
        """An id may hold the time or a random value. Taken for new, a test would crash again without end."""
        current = set(nodeids)
        vanished: dict[str, list[Any]] = {}
        for nodeid, reports in reversed(self._earlier.items()):
            if nodeid not in current:
                vanished.setdefault(nodeid.partition("[")[0], []).append(reports)
        for nodeid in nodeids:
            if nodeid not in self._earlier and (waiting := vanished.get(nodeid.partition("[")[0])):
                self._earlier[nodeid] = waiting.pop()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
        if self._needs_group:
            self._needs_group = False
            self._supervisor.enter_own_group()
        self._nodeid = item.nodeid
        self._save([])
        self._start_round()
        yield
        self._save(self._reports)
        # Only now is the result noted, as a death until here would give the test a second one.
        self._supervisor.announce("session", "between tests", None)
        for report in self._reports:
            super().pytest_runtest_logreport(report)
        self._nodeid, self._reports = "", []

    def _start_round(self) -> None:
        self._ending, self._started_at = "completed", time.time()
        self._supervisor.start_measuring()
        self._announce_test(self._supervisor.timeout_seconds)

    def _announce_test(self, seconds: float | None, is_test: bool = True) -> None:
        if self._nodeid and os.getpid() == self._pid:
            test = [self._supervisor.limits, None, self._started_at]
            self._supervisor.announce(self._nodeid, f"running {self._nodeid}", seconds, test, is_test)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, request: Any) -> Generator[None, Any, None]:
        """Building and finalising a wide fixture is not the test's own work."""
        if request.scope == "function":
            yield
            return
        seconds = self._supervisor.timeout_seconds
        self._announce_test(seconds, is_test=False)
        yield
        request.addfinalizer(lambda: self._announce_test(seconds, is_test=False))
        self._announce_test(seconds)

    def _save(self, reports: list[Any]) -> None:
        if self._progress is not None:
            os.write(self._progress, line_of(self._nodeid, [self._pack(report) for report in reports]))

    def _pack(self, report: Any) -> dict[str, Any]:
        plain = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        most = _REPLAYED_OUTPUT_CHARACTERS
        sections = [
            (title, text if len(text) <= most else f"[...]{text[-most:]}") for title, text in report.sections
        ]
        return {**plain, "sections": sections}

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        if os.getpid() != self._pid and not self._config.pluginmanager.has_plugin("pytest_forked"):
            os._exit(0)  # the test forked, and this is the copy
        report = (yield).get_result()
        if os.getpid() != self._pid or not self._nodeid or (call.when == "setup" and not report.failed):
            return
        ending, explanation, used = self._supervisor.ask_about_phase(call.when == "teardown")
        if explanation and self._ending == "completed":
            self._ending = ending
            vars(report).pop("wasxfail", None)
            vars(report).update({"outcome": "failed", ADVICE: explanation.splitlines()[1:]})
            report.longrepr = f"{explanation}\n\n{report.longrepr or ''}".strip()
        report.user_properties = [*report.user_properties, *self._supervisor.properties(self._ending, *used)]
        if call.when == "teardown":
            self._start_round()  # a plugin may repeat the test

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid == self._nodeid:
            self._reports.append(report)
        else:
            super().pytest_runtest_logreport(report)

    def pytest_enter_pdb(self) -> None:
        self._announce_test(None)

    def report_worker_death(self, nodeid: str, wait_status: int | None, is_repeated: bool) -> list[Any]:
        reports = self._supervisor.report_death(nodeid, wait_status, of_worker=True, is_repeated=is_repeated)
        path, _, name = nodeid.partition("::")
        return [_unpack(self._config, plain, (path, None, name)) for plain in reports]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self) -> Generator[None, Any, None]:
        yield
        # Some suites leave by os._exit from here on, to get past threads that never end.
        self.finish()

    def finish(self) -> None:
        if os.getpid() == self._pid and not isinstance(sys.exc_info()[1], SystemExit):
            self._supervisor.send("Finished")


def _fork_session(supervisor: Supervisor, progress: int, earlier: dict[str, Any]) -> bool:
    """False in the new session, and True here once a test has ended it. Otherwise we end as it did."""
    interrupts, progress_read = [], os.lseek(progress, 0, os.SEEK_END)
    handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    pid = os.fork()
    status = os.waitpid(pid, 0)[1] if pid else 0
    signal.signal(signal.SIGINT, handler)
    if not pid:
        supervisor.take_over()
        return False
    nodeid = ""
    for line in os.pread(progress, os.fstat(progress).st_size, progress_read).split(b"\n"):
        with contextlib.suppress(ValueError, TypeError):
            nodeid, earlier[nodeid] = decode(line.decode())
    earlier[nodeid] = [] if interrupts else supervisor.report_death(nodeid, status, of_worker=False)
    if not earlier[nodeid]:
        _end_with(status)
    os.write(progress, line_of(nodeid, earlier[nodeid]))  # for the restarter, if we are a standby and die too
    os.write(1, b"\npytest-isolate: a test ended pytest, which starts again for the remaining tests\n")
    return True


def _holdings() -> set[str]:
    """This process's threads, children and open files, which a fork would lose or share."""
    found = set(os.listdir("/proc/self/task"))
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        found.add("a child")
    return {one for one in found if one != os.devnull and not one.endswith("(deleted)")}  # as capture's are


def _end_with(status: int) -> None:
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: Any) -> None:
    """Only xdist's workers may join. A pytest that a test starts is that test's own business."""
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    if not hasattr(session.config.hook, "pytest_isolate_result"):
        os.environ.pop(SUPERVISOR_VARIABLE, None)
    for name, separator, ours in (
        ("PYTHONPATH", ":", os.path.dirname(os.path.dirname(__file__))),
        ("PYTEST_PLUGINS", ",", __name__[1:].partition(".")[0]),
    ):
        entries = os.environ.get(name, "").split(separator)
        if entries == [ours]:
            del os.environ[name]
        elif ours in entries:
            os.environ[name] = separator.join(entry for entry in entries if entry != ours)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> Generator[None, Any, None]:
    manager, path = early_config.pluginmanager, os.environ.get(SUPERVISOR_VARIABLE)
    if not path or hasattr(early_config.hook, "pytest_isolate_result"):
        yield  # the whole plugin is here, or there is nobody to report to
        return
    is_worker = "execnet" in sys.modules and "PYTEST_XDIST_WORKER" in os.environ
    supervisor = Supervisor(path, is_worker, getattr(early_config.known_args_namespace, "xmlpath", None))
    if prefix := getattr(early_config.known_args_namespace, "junitprefix", None):
        supervisor.send("JUnitPrefix", prefix)
    sys.stdout.flush()
    # A worker's connection to its controller would not survive a fork. xdist replaces one that dies.
    progress = None
    earlier: dict[str, Any] = {}
    if not is_worker:
        with tempfile.TemporaryFile() as file:
            progress = os.dup(file.fileno())
        while _fork_session(supervisor, progress, earlier):
            pass
    supervisor.trace_fatal_signals()
    session = _Session(early_config, supervisor, progress, earlier)
    manager.register(session)
    manager.register(WorkerCrashes(early_config, session.report_worker_death))
    if supervisor.takes_report:
        manager.register(ReportHandover(lambda: _junit_writer(manager), supervisor.report))
    early_config.add_cleanup(session.finish)
    earlier_threads = threads.running()
    early_config.add_cleanup(lambda: threads.limit_wait_at_exit(earlier_threads, supervisor.announce_exit))
    with session.importing("conftest.py"):
        raised = (yield).excinfo
    if raised and raised[0].__name__ == "ConftestImportFailure":
        session.note_conftest_error(os.path.relpath(raised[1].path), raised[1])


def _junit_writer(manager: Any) -> Any:
    return next((plugin for plugin in manager.get_plugins() if type(plugin).__name__ == "LogXML"), None)
