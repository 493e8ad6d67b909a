"""What the caller does to a run: signals, which we pass on, pausing, and going away."""

import select
import signal

from pytest_isolate._linux import processes
from pytest_isolate._model import display
from pytest_isolate._model.results import Ending, Verdict
from pytest_isolate._protocol.activity import POLL_SECONDS
from pytest_isolate._supervisor.result.result_file import Caller
from pytest_isolate._supervisor.run import Intervention, Run
from pytest_isolate._supervisor.signals import Signals

_TERMINATION_GRACE_SECONDS = 1.0
_HANG_UP_GRACE_SECONDS = 1.5
_INTERRUPTS_BEFORE_KILL = 3


class Cancellation:
    def __init__(self, run: Run, signals: Signals) -> None:
        self._run, self._signals = run, signals
        self._interrupts = 0
        # An operator's SIGTERM must end unread code, whatever handler that has set.
        is_unread = run.sandbox.spec.needs.is_unread
        self._left_to_session = (signal.SIGINT,) if is_unread else (signal.SIGINT, signal.SIGTERM)
        run.loop.watch(signals.listen(), self._pass_on_signals)
        # If one came while the walls were being built, nothing need run.
        if number := signals.first_fatal:
            run.end(_stopped_by(number))

    def end_with_input(self) -> None:
        """Count the closing of standard input as a hang-up."""
        # The input is the command's to read, and `selectors` cannot wait for its end alone.
        poller = select.poll()
        poller.register(0, getattr(select, "POLLRDHUP", select.POLLHUP))
        verdict = Verdict(Ending.SIGNAL, "was stopped, as its controller had gone.")
        hang_up = Intervention(verdict, signal_number=signal.SIGHUP)
        self._run.loop.every(
            POLL_SECONDS, lambda: self._run.end(hang_up, _HANG_UP_GRACE_SECONDS) if poller.poll(0) else None
        )

    def end_with_caller(self, caller: Caller) -> None:
        """It cancels by ending its side of the connection, which a fork may hold open if it dies."""
        verdict = Verdict(Ending.SIGNAL, "was cancelled by its caller.")
        cancelled = Intervention(verdict, signal_number=signal.SIGTERM)
        self._run.loop.watch(caller.connection, lambda: self._run.end(cancelled))
        self._run.loop.every(POLL_SECONDS, lambda: None if caller.is_alive() else self._run.end(cancelled))

    def _pass_on_signals(self) -> None:
        for number in self._signals.take():
            if number == signal.SIGTSTP:
                self._pause()
                continue
            is_interrupt = number in self._left_to_session
            if is_interrupt and not self._interrupts:
                self._note_running_tests()
            for sandbox in self._run.sandbox.with_workers():
                processes.send(-sandbox.pid, number)
            self._interrupts += is_interrupt
            is_left_to_session = is_interrupt and self._interrupts < _INTERRUPTS_BEFORE_KILL
            if number != signal.SIGWINCH and not is_left_to_session:
                self._run.end(_stopped_by(number), _TERMINATION_GRACE_SECONDS)

    def _note_running_tests(self) -> None:
        """A session may log nothing of a test until it has ended, and an interrupted one never does."""
        for client in self._run.server.clients:
            client.read_activity()
            if client.activity.is_test:
                self._run.interrupted_tests.append(client.activity.name)

    def _pause(self) -> None:
        inside = self._run.sandbox.all_pids()
        for pid in inside:
            processes.send(pid, signal.SIGSTOP)
        self._signals.stop_until_continued()
        for pid in inside:
            processes.send(pid, signal.SIGCONT)


def _stopped_by(number: int) -> Intervention:
    verdict = Verdict(Ending.SIGNAL, f"was stopped, as the supervisor got {display.signal_name(number)}.")
    return Intervention(verdict, signal_number=number)
