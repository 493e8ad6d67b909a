"""Results, deadlines and limits for a pytest that does not have pytest-isolate.

This file is copied into the sandbox by itself. It must work from Python 3.8 and pytest 7, and import nothing
else of ours, so it writes the messages of `_protocol` as the lists in which they cross.

Before any conftest is loaded, pytest forks. The child is the real session, and the parent only monitors it.
When a test dies, the monitor forks again. The new session replays the earlier reports and runs the rest.
"""

from __future__ import annotations

import _socket
import array
import contextlib
import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

if not TYPE_CHECKING:
    # Copies, which a test that fakes the clock or the files does not reach.
    os, select, time, _socket = (SimpleNamespace(**vars(module)) for module in (os, select, time, _socket))

SUPERVISOR_VARIABLE = "_PYTEST_ISOLATE_SUPERVISOR"
_TEXT_CHARACTERS = 4000
_EXIT_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_TRACE_PATIENCE_SECONDS = 0.5
_encode = json.JSONEncoder(default=repr).encode
_decode = json.JSONDecoder().decode


def line_of(*message: object) -> bytes:
    """It starts a line of its own, whatever a test has written before it."""
    return f"\n{_encode(message)}\n".encode()


def _headline(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2])
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr or "")


def _outcome_of(reports: list[Any]) -> tuple[str, str, str]:
    """A test's outcome, message and details. A subtest, which has a context, counts only if it failed."""
    for report in reports:
        if report.failed:
            outcome = "error" if report.when in ("setup", "teardown") else "failed"
            return outcome, _headline(report), str(report.longrepr)
    for report in (report for report in reports if not hasattr(report, "context")):
        if hasattr(report, "wasxfail"):
            return "xfailed" if report.skipped else "xpassed", str(report.wasxfail), ""
        if report.skipped or report.when == "call":
            return report.outcome, _headline(report), ""
    return "skipped", "only its fixtures were run", ""


class Journal:
    """Notes each result as it comes. pytest-isolate's own sessions use this class too."""

    def __init__(self, config: Any, write: Callable[[bytes], object], lists_tests: bool) -> None:
        self._config, self._write, self._lists_tests = config, write, lists_tests
        self._collected: list[Any] = []
        self._started: set[str] = set()
        self._running: dict[str, list[Any]] = {}

    def note(self, *entry: object) -> None:
        self._write(line_of(*entry))

    def note_error(self, name: str, text: str) -> None:
        last_line = text.strip().rpartition("\n")[2][:_TEXT_CHARACTERS]
        self.note("Case", name, "error", last_line, text[-_TEXT_CHARACTERS:], 0, [])

    def is_ours_to_note(self, report: Any) -> bool:
        return not hasattr(self._config, "workerinput")

    def is_superseded(self, reports: list[Any]) -> bool:
        return any(one.outcome == "rerun" for one in reports)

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
            self.note_error(report.nodeid, str(report.longrepr))
        elif report.skipped and self.is_ours_to_note(report):
            self.note("Case", report.nodeid, "skipped", _headline(report)[:_TEXT_CHARACTERS], "", 0, [])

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
        texts = (text[:_TEXT_CHARACTERS] for text in _outcome_of(reports))
        seconds = sum(one.duration for one in reports if not hasattr(one, "context"))
        pairs = ((str(name), value) for name, value in report.user_properties)
        ours = [(name, str(value)) for name, value in pairs if name.startswith("isolation.")]
        self.note("Case", report.nodeid, *texts, seconds, ours)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: Any) -> None:
        self.note("Broke", excinfo.exconly().strip().rpartition("\n")[2][:_TEXT_CHARACTERS], False)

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


class _Supervisor:
    """The connection. A monitor and its session share it, and never speak at once."""

    def __init__(self, path: str, is_worker: bool, typed_report: str | None) -> None:
        is_linux = sys.platform == "linux"
        self._socket = _socket.socket(
            _socket.AF_UNIX, _socket.SOCK_SEQPACKET if is_linux else _socket.SOCK_STREAM
        )
        self._socket.setblocking(True)
        # A socket's address holds only about a hundred bytes.
        folder = os.open(os.path.dirname(path), getattr(os, "O_PATH", os.O_RDONLY))
        self._socket.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}" if is_linux else path)
        os.close(folder)
        report = typed_report and (
            os.path.realpath(os.path.expanduser(os.path.expandvars(typed_report))),
            typed_report,
        )
        self.send("Hello", os.getpid(), is_worker, report or None)
        self.trace, self.journal, self.report, _, self._activity = _receive(self._socket)[1][:5]
        self.limits, self.timeout_seconds, self._has_cgroups, self.takes_report, self.trace_signal = self.ask(
            "Standalone"
        )

    def send(self, *message: object, rights: Any = ()) -> None:
        self._socket.sendmsg([line_of(*message)[1:]], rights)

    def ask(self, *message: object) -> list[Any]:
        self.send(*message)
        return _receive(self._socket)[0][1:]

    def announce(self, name: str, words: str, seconds: float | None) -> None:
        activity = [name[:_TEXT_CHARACTERS], words[:_TEXT_CHARACTERS], seconds]
        os.pwrite(self._activity, line_of("Doing", time.monotonic_ns(), activity)[1:], 0)

    def enter_limits(self, ticket: int) -> None:
        if not self._has_cgroups:
            return
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        with contextlib.closing(ours), contextlib.closing(theirs):
            ours.setblocking(True)
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", [theirs.fileno()]))]
            self.send("Admit", ticket, self.limits, "session", rights=rights)
            answer, entrances = _receive(ours)
        if answer[0] != "Granted":
            raise RuntimeError(f"pytest-isolate could not apply the limits: {answer[1]}")
        for entrance in entrances:
            os.write(entrance, b"0")
            os.close(entrance)


def _receive(connection: Any) -> tuple[list[Any], list[int]]:
    data, descriptors = b"", []
    while not data.endswith(b"\n"):
        part, extras, _, _ = connection.recvmsg(256 * 1024, 1024)
        if not part:
            raise RuntimeError("pytest-isolate's supervisor has gone")
        data += part
        descriptors += [number for _, _, extra in extras for number in array.array("i", extra)]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return _decode(data.decode("utf-8", "surrogatepass")), descriptors


class _Session(Journal):
    """Runs tests under the limits, and tells the monitor through `events` which one is running."""

    def __init__(
        self, config: Any, supervisor: _Supervisor, events: int, ticket: int, earlier: dict[str, Any]
    ) -> None:
        super().__init__(config, lambda line: os.write(supervisor.journal, line), lists_tests=True)
        self._supervisor, self._ticket, self._earlier = supervisor, ticket, earlier
        self._events = open(events, "wb", closefd=False)  # noqa: SIM115
        self._pid = os.getpid()
        self._is_limited = False
        self._reports: list[object] = []

    def _tell(self, *event: object) -> None:
        self._events.write(line_of(*event))
        self._events.flush()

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
            session.items.sort(key=lambda item: item.nodeid not in self._earlier)
        yield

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
        if item.nodeid in self._earlier:
            yield
            return
        if not self._is_limited:
            self._is_limited = True
            self._supervisor.enter_limits(self._ticket)
        self._reports = []
        self._supervisor.announce(item.nodeid, f"running {item.nodeid}", None)
        self._tell("started", item.nodeid)
        yield
        self._tell("finished", item.nodeid, self._reports)
        self._supervisor.announce("session", "between tests", None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        if os.getpid() != self._pid and not self._config.pluginmanager.has_plugin("pytest_forked"):
            os._exit(0)  # the test forked, and this is the copy
        report = (yield).get_result()
        if os.getpid() != self._pid or (call.when == "setup" and not report.failed):
            return
        is_last = call.when == "teardown"
        explanation, properties = self._supervisor.ask("Assess", self._ticket, is_last)
        if explanation:
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", f"{explanation}\n\n{report.longrepr or ''}".strip()
        report.user_properties = [*report.user_properties, *map(tuple, properties)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        super().pytest_runtest_logreport(report)
        if self.is_ours_to_note(report):
            self._reports.append(
                self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            )

    def pytest_enter_pdb(self) -> None:
        self._tell("debugging")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self) -> Generator[None, Any, None]:
        yield
        # Some suites leave by os._exit from here on, to get past threads that never end.
        self.finish()

    def finish(self) -> None:
        if os.getpid() == self._pid and not isinstance(sys.exc_info()[1], SystemExit):
            self._supervisor.send("Finished")


class _Replay:
    """Logs the reports of the tests that an earlier session ran, in place of running them."""

    def __init__(self, earlier: dict[str, Any]) -> None:
        self._earlier = earlier

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        if item.nodeid not in self._earlier:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for plain in self._earlier[item.nodeid]:
            plain = {**plain, "location": item.location}
            if isinstance(plain["longrepr"], list):  # a skip's, which was a tuple before JSON
                plain["longrepr"] = tuple(plain["longrepr"])
            report = item.config.hook.pytest_report_from_serializable(config=item.config, data=plain)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


class _Monitor:
    """Keeps each test's deadline, and writes the result of one that dies."""

    def __init__(self, supervisor: _Supervisor) -> None:
        self._supervisor = supervisor
        self.finished: dict[str, Any] = {}
        self.status: int | None = None

    def watch(self, pid: int, events: int, ticket: int) -> bool:
        """Returns when the session, our child or our parent, has ended: True if that was in a test."""
        nodeid, unread, spent, limit, is_overdue = None, b"", 0.0, None, False
        is_parent, has_ended, sources = pid == os.getppid(), False, [events]
        while True:
            before = time.monotonic()
            is_ready = select.select(sources, [], [], 0 if has_ended else _POLL_SECONDS)[0]
            # A longer wait than we asked for is a pause of the whole run.
            spent += min(time.monotonic() - before, 4 * _POLL_SECONDS)
            data = os.read(events, 2**20) if is_ready else b""
            *lines, unread = (unread + data).split(b"\n")
            for kind, *fields in (_decode(line.decode()) for line in lines if line.startswith(b'["')):
                nodeid = fields[0] if kind == "started" else nodeid if kind == "debugging" else None
                spent, limit = 0.0, self._supervisor.timeout_seconds if kind == "started" else None
                self.finished.update([fields] if kind == "finished" else [])
            if has_ended and not data:
                break
            if is_ready and not data:
                sources = []
                time.sleep(0.002)
            has_ended = has_ended or (pid != os.getppid() if is_parent else self._reap(pid))
            if limit and spent >= limit and not has_ended:
                os.kill(pid, signal.SIGKILL if is_overdue else self._supervisor.trace_signal)
                is_overdue, limit = True, spent + _TRACE_PATIENCE_SECONDS
        if nodeid is not None:
            self._record_death(nodeid, spent, *self._supervisor.ask("Died", ticket, self.status, is_overdue))
        return nodeid is not None

    def _reap(self, pid: int) -> bool:
        reaped, status = os.waitpid(pid, os.WNOHANG)
        self.status = status if reaped else None
        return bool(reaped)

    def _record_death(self, nodeid: str, seconds: float, explanation: str, properties: list[Any]) -> None:
        headline = explanation.partition("\n")[0]
        os.write(
            self._supervisor.journal,
            line_of("Case", nodeid, "failed", headline, explanation, seconds, properties),
        )
        common = {
            "$report_type": "TestReport",
            "nodeid": nodeid,
            "keywords": {},
            "user_properties": properties,
        }
        self.finished[nodeid] = [
            {**common, "when": "call", "outcome": "failed", "longrepr": explanation, "duration": seconds},
            {**common, "when": "teardown", "outcome": "passed", "longrepr": None},
        ]


def _fork_sessions(supervisor: _Supervisor) -> tuple[int, int, dict[str, Any]]:
    """Returns in each new session. The monitor never returns, and ends as the last session did."""
    monitor, ticket, interrupts = _Monitor(supervisor), 0, []
    handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    while True:
        ticket += 1
        source, events = os.pipe()
        pid = os.fork()
        os.close(events if pid else source)
        if not pid:
            signal.signal(signal.SIGINT, handler)
            return events, ticket, monitor.finished
        signal.signal(supervisor.trace_signal, lambda number, _, pid=pid: os.kill(pid, number))  # type: ignore[misc]
        if not monitor.watch(pid, source, ticket) or interrupts:
            _end_with(monitor.status or 0)
        os.close(source)
        os.write(1, b"\npytest-isolate: a test ended pytest, which starts again for the remaining tests\n")


def _end_with(status: int) -> None:
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _fork_monitor(supervisor: _Supervisor) -> tuple[int, int, dict[str, Any]]:
    """For an xdist worker, whose connection would not survive a fork. xdist replaces one that dies."""
    (source, events), worker = os.pipe(), os.getpid()
    if not os.fork():
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.close(events)
            _Monitor(supervisor).watch(worker, source, 1)
        finally:
            os._exit(0)
    os.close(source)
    return events, 1, {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: Any) -> None:
    """Only xdist's workers may join. A pytest that a test starts is that test's own business."""
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    if not hasattr(session.config.hook, "pytest_isolate_result"):
        os.environ.pop(SUPERVISOR_VARIABLE, None)
    for name, separator, ours in (
        ("PYTHONPATH", ":", os.path.dirname(__file__)),
        ("PYTEST_PLUGINS", ",", __name__[1:]),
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
    supervisor = _Supervisor(path, is_worker, getattr(early_config.known_args_namespace, "xmlpath", None))
    sys.stdout.flush()
    events, ticket, earlier = (_fork_monitor if is_worker else _fork_sessions)(supervisor)
    signal.signal(supervisor.trace_signal, signal.SIG_DFL)
    faulthandler.register(supervisor.trace_signal, supervisor.trace, chain=True)
    session = _Session(early_config, supervisor, events, ticket, earlier)
    manager.register(session)
    manager.register(_Replay(earlier))
    if supervisor.takes_report:
        manager.register(ReportHandover(lambda: _junit_writer(manager), supervisor.report))
    early_config.add_cleanup(session.finish)
    with session.importing("conftest.py"):
        yield


def _junit_writer(manager: Any) -> Any:
    return next((plugin for plugin in manager.get_plugins() if type(plugin).__name__ == "LogXML"), None)
