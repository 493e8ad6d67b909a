"""The link to the supervisor. It writes each message of `_protocol` as the list in which it crosses."""

from __future__ import annotations

import _socket
import array
import contextlib
import faulthandler
import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if not TYPE_CHECKING:
    # Copies, which a test that fakes the clock or the files does not reach.
    os, time, _socket = (SimpleNamespace(**vars(module)) for module in (os, time, _socket))

__all__ = ["ADVICE", "MESSAGE_CHARACTERS", "Supervisor", "decode", "line_of", "os", "shortened", "time"]
ADVICE = "isolation_advice"  # on a report: the parts of its text that are for the operator
MESSAGE_CHARACTERS = 4000
_DETAILS_CHARACTERS = 16_000
_NAME_CHARACTERS = 2000
_OWN_TICKET = 0
_EXIT_SECONDS = 300  # a short timeout is not meant for plugins that write their reports
_encode = json.JSONEncoder(default=repr).encode
decode = json.JSONDecoder().decode


def line_of(*message: object) -> bytes:
    """It starts a line of its own, whatever a test has written before it."""
    return f"\n{_encode(message)}\n".encode()


def shortened(text: str, most: int = _DETAILS_CHARACTERS) -> str:
    """A traceback has the test at its start and the error at its end."""
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


class Supervisor:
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
        self.timeout_seconds, self._resident_at_start = self.limits[3], (0, 0)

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

    def announce_exit(self) -> None:
        self.announce(
            "session",
            "waiting for its threads and exit handlers",
            self.timeout_seconds and max(self.timeout_seconds, _EXIT_SECONDS),
        )

    def note(self, *entry: object) -> None:
        os.write(self.journal, line_of(*entry))

    def trace_fatal_signals(self) -> None:
        for number in self.fatal_signals:
            signal.signal(number, signal.SIG_DFL)
            faulthandler.register(number, self.trace, chain=True)

    def enter_own_group(self) -> None:
        if self.has_cgroups:
            self.ask_in_private("Admit", _OWN_TICKET, self.limits, "session")

    def start_measuring(self) -> None:
        self._resident_at_start = _resident_bytes(reset_peak=True)

    def ask_about_phase(self, is_last: bool) -> tuple[str, str, tuple[int, float]]:
        """The ending so far, the words for it unless all is well, and the test's memory and CPU time."""
        (ending, explanation), usage = self.ask("AskAboutPhase", is_last)
        (start, earlier_peak), (now, peak) = self._resident_at_start, _resident_bytes()
        # Where the peak cannot be reset, one that has not risen is an earlier test's.
        own_peak = max(0, (peak if peak > earlier_peak else now) - start)
        return ending, explanation and _explained(explanation), (own_peak, usage[1])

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
            headline = text.partition("\n")[0]
            self.note("Case", nodeid, "failed", headline, f"{headline}\n{trace}".strip(), seconds, properties)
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
    return decode(data.decode("utf-8", "surrogatepass")), descriptors
