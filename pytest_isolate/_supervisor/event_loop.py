"""The supervisor's loop: it serves clients and signals until the session ends or has to be ended."""

import math
import select
import signal
import socket
import time
from typing import NamedTuple

from pytest_isolate._linux import processes
from pytest_isolate._model import display
from pytest_isolate._model.results import Ending
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.activity import POLL_SECONDS
from pytest_isolate._protocol.control_messages import Request
from pytest_isolate._protocol.endings import Verdict
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._supervisor.control_server import Client, ControlServer
from pytest_isolate._supervisor.sandbox import Sandbox
from pytest_isolate._supervisor.signals import Signals

MAX_CONNECTIONS = 512
_TERMINATION_GRACE_SECONDS = 1.0
_HANG_UP_GRACE_SECONDS = 1.5
_INTERRUPTS_BEFORE_KILL = 3
_LAST_READS = 10_000


class Intervention(NamedTuple):
    """Why the supervisor ended the session, and the client that gave it cause."""

    verdict: Verdict
    client: Client | None = None
    signal_number: int = 0


class EventLoop:
    def __init__(
        self, sandbox: Sandbox, server: ControlServer, signals: Signals, listener: socket.socket | None
    ) -> None:
        self._sandbox, self._server, self._signals, self._listener = sandbox, server, signals, listener
        self._timeout_seconds = sandbox.resources.ceilings.timeout_seconds
        self._deadline = time.monotonic() + (self._timeout_seconds or math.inf)
        self._interrupts = 0
        self._poller = select.poll()
        self._connected: dict[int, Client] = {}
        self.intervention: Intervention | None = None

    def add(self, connection: PacketSocket) -> None:
        connection.socket.setblocking(False)
        client = self._connected[connection.fileno()] = Client(connection)
        self._server.clients.append(client)
        self._poller.register(connection, select.POLLIN)

    def run(self, ends_with_input: bool) -> None:
        """With `ends_with_input`, the closing of standard input counts as a hang-up."""
        wakeup, control = self._signals.listen(), self._sandbox.control.fileno()
        listening = self._listener.fileno() if self._listener else None
        for source in (wakeup, control) if listening is None else (wakeup, control, listening):
            self._poller.register(source, select.POLLIN)
        if ends_with_input:
            self._poller.register(0, getattr(select, "POLLRDHUP", select.POLLHUP))
        self._sandbox.release()
        next_poll = 0.0
        while True:
            now = time.monotonic()
            if now >= self._deadline:
                if self.intervention:
                    return
                self._time_out(None)
            elif now >= next_poll:
                next_poll = now + POLL_SECONDS
                self._poll_activities(now)
            for source, _ in self._poller.poll(max(0, min(next_poll, self._deadline) - now) * 1000):
                if source in self._connected:
                    self._serve(source)
                elif source == wakeup:
                    for number in self._signals.take():
                        self._pass_on(number)
                elif source == listening:
                    self._accept()
                elif source != control:
                    self._poller.unregister(source)
                    verdict = Verdict(Ending.SIGNAL, "was stopped, as its controller had gone.")
                    self._intervene(
                        Intervention(verdict, signal_number=signal.SIGHUP), _HANG_UP_GRACE_SECONDS
                    )
                elif self._sandbox.poll() is not None:
                    return

    def drain(self) -> None:
        """Read what clients said just before they ended."""
        for client in self._connected.values():
            for _ in range(_LAST_READS):
                if not self._server.serve(client):
                    break
            client.read_activity()

    def _poll_activities(self, now: float) -> None:
        for client in self._connected.values():
            client.read_activity()
        overdue = min(self._connected.values(), key=lambda client: client.deadline, default=None)
        if overdue and overdue.deadline <= now and not self.intervention:
            self._time_out(overdue)

    def _serve(self, source: int) -> None:
        client = self._connected[source]
        self._server.serve(client)
        if not client.is_connected:
            self._poller.unregister(source)
            del self._connected[source]
            client.connection.close()
            if not client.pid or (
                client.has_finished and not client.report_path and client.pid != self._sandbox.pid
            ):
                self._server.clients.remove(client)
                client.close()

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        if len(self._connected) < MAX_CONNECTIONS:
            self.add(PacketSocket(connection, Request))
        else:
            connection.close()

    def _time_out(self, client: Client | None) -> None:
        if client and _output_is_blocked():
            # Our reader, a pager perhaps, has stopped reading. The session is only waiting for it.
            client.deadline = time.monotonic() + (client.activity.timeout_seconds or 0)
            return
        if client:
            verdict = endings.out_of_time(client.activity.timeout_seconds or 0, "--isolate-timeout")
        else:
            verdict = endings.out_of_time(self._timeout_seconds or 0, "--isolate-session-timeout")
        for traced in [client] if client else self._connected.values():
            if traced.pid:
                processes.send(traced.pid, endings.TRACE_SIGNAL)
        self._intervene(Intervention(verdict, client), endings.TRACE_PATIENCE_SECONDS)

    def _intervene(self, intervention: Intervention, grace_seconds: float) -> None:
        if self.intervention is None:
            self.intervention = intervention
            self._deadline = time.monotonic() + grace_seconds

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._pause()
            return
        processes.send(-self._sandbox.pid, number)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGWINCH or (
            number == signal.SIGINT and self._interrupts < _INTERRUPTS_BEFORE_KILL
        ):
            return
        verdict = Verdict(Ending.SIGNAL, f"was stopped, as the supervisor got {display.signal_name(number)}.")
        self._intervene(Intervention(verdict, signal_number=number), _TERMINATION_GRACE_SECONDS)

    def _pause(self) -> None:
        started = time.monotonic()
        inside = processes.descendants(self._sandbox.keeper)
        for pid in inside:
            processes.send(pid, signal.SIGSTOP)
        self._signals.stop_until_continued()
        for pid in inside:
            processes.send(pid, signal.SIGCONT)
        paused = time.monotonic() - started
        self._deadline += paused
        for client in self._connected.values():
            client.deadline += paused


def _output_is_blocked() -> bool:
    poller = select.poll()
    poller.register(1, select.POLLOUT)
    return not poller.poll(0)
