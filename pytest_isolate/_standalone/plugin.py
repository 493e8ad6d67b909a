"""Results, deadlines and limits for a pytest that does not have pytest-isolate.

This file is copied into the sandbox by itself. It must work from Python 3.8 and pytest 7, and import nothing
else of ours, so it writes the messages of `_protocol` as the lists in which they cross.

Before any conftest is loaded, pytest forks. The child is the real session, and the parent is its restarter.
When a test dies, the restarter forks again. The new session replays the earlier reports and runs the rest.
The supervisor keeps the deadlines and judges the tests.
"""

from __future__ import annotations

import _socket
import array
import contextlib
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

if not TYPE_CHECKING:
    # Copies, which a test that fakes the clock or the files does not reach.
    os, time, _socket = (SimpleNamespace(**vars(module)) for module in (os, time, _socket))

SUPERVISOR_VARIABLE = "_PYTEST_ISOLATE_SUPERVISOR"
_OWN_TICKET = 0
_TEXT_CHARACTERS = 4000
_EXIT_PATIENCE_SECONDS = 5
_NAME_CHARACTERS = 2000
_REPLAYED_OUTPUT_CHARACTERS = 100_000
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

    def note_error(self, name: str, text: str) -> None:
        last_line = text.strip().rpartition("\n")[2][:_TEXT_CHARACTERS]
        self.note("Case", name, "error", last_line, text[-_TEXT_CHARACTERS:], 0, [])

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
        for path in _callers_of_xfail(reports):
            ours.append(("isolation.xfailed_by", os.path.relpath(path, self._config.invocation_params.dir)))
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
    """The connection, which a restarter shares with its sessions."""

    def __init__(self, path: str, is_worker: bool, typed_report: str | None) -> None:
        is_linux = sys.platform == "linux"
        self._kind = _socket.SOCK_SEQPACKET if is_linux else _socket.SOCK_STREAM
        self._socket = _socket.socket(_socket.AF_UNIX, self._kind)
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
        terms = self.ask("Standalone")
        self.limits, self._level, self.has_cgroups, self.takes_report, self.fatal_signals = terms[:5]
        self.judges_expected = terms[5]
        self.timeout_seconds = self.limits[3]

    def send(self, *message: object, rights: Any = ()) -> None:
        self._socket.sendmsg([line_of(*message)[1:]], rights)

    def ask(self, *message: object) -> list[Any]:
        self.send(*message)
        return _receive(self._socket)[0][1:]

    def take_over(self) -> None:
        """In a new session. The last one may have died before it had read an answer."""
        with contextlib.suppress(BlockingIOError):
            self._socket.recv(2**16, _socket.MSG_DONTWAIT)
        self.send("TakeOver", os.getpid())

    def ask_in_private(self, *message: object) -> list[Any]:
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, self._kind)
        with contextlib.closing(ours):
            with contextlib.closing(theirs):
                self.send(
                    *message,
                    rights=[(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", [theirs.fileno()]))],
                )
            ours.setblocking(True)
            kind, *fields = _receive(ours)[0]
        if kind == "Denied":
            raise RuntimeError(f"pytest-isolate's supervisor refused a request: {fields[0]}")
        return fields

    def announce(
        self, name: str, words: str, seconds: float | None, test: object = None, is_test: bool = False
    ) -> None:
        activity = [name[:_NAME_CHARACTERS], words[:_NAME_CHARACTERS], seconds, test, False, is_test]
        os.pwrite(self._activity, line_of("Doing", time.monotonic_ns(), activity)[1:], 0)

    def properties(self, ending: str, peak_bytes: int | None, cpu_seconds: float) -> list[tuple[str, str]]:
        names = ("level", "ending", "peak_memory_bytes", "cpu_seconds")
        values = (self._level, ending, str(peak_bytes or 0), f"{cpu_seconds:.3f}")
        return [(f"isolation.{name}", value) for name, value in zip(names, values)]

    def report_death(
        self, nodeid: str, wait_status: int | None, of_worker: bool, is_repeated: bool = False
    ) -> list[Any]:
        """Notes the test's result, and returns its reports as plain data: none if no test is to blame."""
        (facts,) = self.ask_in_private(
            "AskAboutDeath", nodeid[:_NAME_CHARACTERS] if of_worker else None, wait_status, ""
        )
        if facts is None:
            return []
        _, (_, _, started), (ending, explanation), usage, trace = facts
        text, seconds = f"{_explained(explanation)}\n{trace}".strip(), max(0.0, time.time() - started)
        properties = self.properties(ending, *usage[:2])
        if not is_repeated:
            os.write(
                self.journal,
                line_of("Case", nodeid, "failed", text.partition("\n")[0], text, seconds, properties),
            )
        common = {
            "$report_type": "TestReport",
            "nodeid": nodeid,
            "keywords": {},
            "user_properties": properties,
        }
        outcome = "rerun" if is_repeated else "failed"
        return [
            {**common, "when": "call", "outcome": outcome, "longrepr": text, "duration": seconds},
            {**common, "when": "teardown", "outcome": "passed", "longrepr": None},
        ]


def _explained(explanation: str) -> str:
    """The marker is not available here, so the advice leaves it out."""
    return "the test " + re.sub(r"@pytest\.mark\.isolated\S* or ", "", explanation)


def _unpack(config: Any, plain: dict[str, Any], location: object) -> Any:
    plain = {**plain, "location": location}
    if isinstance(plain["longrepr"], list):  # a skip's, which was a tuple before JSON
        plain["longrepr"] = tuple(plain["longrepr"])
    return config.hook.pytest_report_from_serializable(config=config, data=plain)


def _resident_bytes(reset_peak: bool = False) -> tuple[int, int]:
    """Our size now and at its peak, or zeros where there is no /proc. See proc_pid_clear_refs(5)."""
    sizes = {}
    if reset_peak:
        with contextlib.suppress(OSError), _opened("/proc/self/clear_refs", os.O_WRONLY) as file:
            os.write(file, b"5")
    with contextlib.suppress(OSError), _opened("/proc/self/status", os.O_RDONLY) as file:
        sizes = dict(re.findall(rb"Vm(RSS|HWM):\s*(\d+)", os.read(file, 2**16)))
    return 1024 * int(sizes.get(b"RSS", 0)), 1024 * int(sizes.get(b"HWM", 0))


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """A test may have replaced `open`."""
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
    """Runs tests under the limits. It saves their reports in `progress`, unless it is an xdist worker."""

    def __init__(
        self, config: Any, supervisor: _Supervisor, progress: int | None, earlier: dict[str, Any]
    ) -> None:
        super().__init__(config, lambda line: os.write(supervisor.journal, line), lists_tests=True)
        self._supervisor, self._progress, self._earlier = supervisor, progress, earlier
        self._pid = os.getpid()
        self._needs_group, self.judges_expected = supervisor.has_cgroups, supervisor.judges_expected
        self._nodeid = ""  # of the test that is running
        self._reports: list[Any] = []
        self._started_at, self._resident_at_start = 0.0, (0, 0)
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
        if self._needs_group:
            self._needs_group = False
            self._supervisor.ask_in_private("Admit", _OWN_TICKET, self._supervisor.limits, "session")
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
        self._ending, self._resident_at_start = "completed", _resident_bytes(reset_peak=True)
        self._started_at = time.time()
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
        (ending, explanation), usage = self._supervisor.ask("AskAboutPhase", call.when == "teardown")
        if explanation and self._ending == "completed":
            self._ending = ending
            vars(report).pop("wasxfail", None)
            report.outcome = "failed"
            report.longrepr = f"{_explained(explanation)}\n\n{report.longrepr or ''}".strip()
        (start, earlier_peak), (now, peak) = self._resident_at_start, _resident_bytes()
        # Where the peak cannot be reset, one that has not risen is an earlier test's.
        own_peak = max(0, (peak if peak > earlier_peak else now) - start)
        report.user_properties = [
            *report.user_properties,
            *self._supervisor.properties(self._ending, own_peak, usage[1]),
        ]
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
            item.ihook.pytest_runtest_logreport(report=_unpack(item.config, plain, item.location))
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


def _fork_sessions(supervisor: _Supervisor) -> tuple[int, dict[str, Any]]:
    """Returns in each new session. The restarter never returns, and ends as the last session did."""
    earlier: dict[str, Any] = {}
    interrupts = []
    handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    while True:
        with tempfile.TemporaryFile() as progress:
            pid = os.fork()
            if not pid:
                signal.signal(signal.SIGINT, handler)
                supervisor.take_over()
                return os.dup(progress.fileno()), earlier
            status = os.waitpid(pid, 0)[1]
            progress.seek(0)
            nodeid = ""
            for line in progress:
                with contextlib.suppress(ValueError, TypeError):
                    nodeid, earlier[nodeid] = _decode(line.decode())
        earlier[nodeid] = [] if interrupts else supervisor.report_death(nodeid, status, of_worker=False)
        if not earlier[nodeid]:
            _end_with(status)
        os.write(1, b"\npytest-isolate: a test ended pytest, which starts again for the remaining tests\n")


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
    # A worker's connection to its controller would not survive a fork. xdist replaces one that dies.
    progress, earlier = (None, {}) if is_worker else _fork_sessions(supervisor)
    for number in supervisor.fatal_signals:
        signal.signal(number, signal.SIG_DFL)
        faulthandler.register(number, supervisor.trace, chain=True)
    session = _Session(early_config, supervisor, progress, earlier)
    manager.register(session)
    manager.register(_Replay(earlier))
    manager.register(WorkerCrashes(early_config, session.report_worker_death))
    if supervisor.takes_report:
        manager.register(ReportHandover(lambda: _junit_writer(manager), supervisor.report))
    early_config.add_cleanup(session.finish)
    with session.importing("conftest.py"):
        yield


def _junit_writer(manager: Any) -> Any:
    return next((plugin for plugin in manager.get_plugins() if type(plugin).__name__ == "LogXML"), None)
