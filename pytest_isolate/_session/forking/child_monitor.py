"""Following one child through one test, and telling the attempt what happened."""

import _signal  # type: ignore[import-not-found]  # without the enums, which are slow for each test
import contextlib
import math
import warnings
from collections.abc import Callable
from selectors import EVENT_READ, PollSelector

import pytest

from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model.errors import Fault
from pytest_isolate._protocol import channel, traces
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._protocol.activity import POLL_SECONDS
from pytest_isolate._protocol.codec import ProtocolError
from pytest_isolate._protocol.outbox import Outbox
from pytest_isolate._pytest_api import pytest_private, serialisation
from pytest_isolate._session.deadline import Deadline
from pytest_isolate._session.forking.child_handle import ChildHandle
from pytest_isolate._session.reporting.attempt import Attempt, Death, Round

# A child that is still sending at its deadline gets this long to finish.
_GRACE_SECONDS = 1.0


class ChildMonitor:
    """`show` is given where the child waits until each of its reports has been shown."""

    def __init__(
        self,
        child: ChildHandle,
        item: pytest.Item,
        attempt: Attempt,
        deadline: Deadline,
        outbox: Outbox,
        on_fixture: Callable[[messages.InFixture], None],
        show: Callable[[], None] | None,
    ) -> None:
        self._child, self._item, self._attempt, self._deadline = child, item, attempt, deadline
        self._outbox, self._on_fixture, self._show = outbox, on_fixture, show
        self._large_outputs: dict[str, list[str]] = {}
        self._keywords: dict[str, int] = {}
        self._started, self._is_overdue = time.monotonic(), False
        self._holds_termination = False
        self.conclusion: messages.Conclusion | None = None
        self.fixture = messages.InFixture()
        self.warnings: list[warnings.WarningMessage] = []
        self.late_teardowns: list[pytest.TestReport] = []

    def follow(self) -> None:
        """Afterwards the child has either sent its `conclusion` for this test, or is dead."""
        self._child.channel.received_bytes = 0
        # The test may have a handler that we lack. So SIGTERM goes to it first, and ends us afterwards.
        self._holds_termination = _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM] * self._holds_termination)
        try:
            self._listen()
        except ProtocolError as error:
            self._attempt.on_protocol_error(str(error))
            self._child.kill()
        except Fault:
            # If the supervisor has gone, an interrupt would start teardowns that the keeper cuts short.
            self._child.kill()
            raise
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        if self.conclusion is None:
            self._see_to_its_death()

    def _listen(self) -> None:
        child, deadline = self._child, self._deadline
        has_ended, last_moment = False, math.inf
        with PollSelector() as selector:
            selector.register(child.channel.fileno(), EVENT_READ)
            if deadline.descriptor is not None:
                selector.register(deadline.descriptor, EVENT_READ)
            while not self._take_what_has_come():
                ready = [key.fd for key, _ in selector.select(0 if has_ended else POLL_SECONDS)]
                if self._holds_termination and _signal.SIGTERM in _signal.sigpending():
                    self._holds_termination = False
                    processes.send(-child.pid, _signal.SIGTERM)
                is_readable = child.channel.fileno() in ready
                if is_readable and not child.channel.fill():
                    if processes.wait_until(child.has_ended, traces.TRACE_PATIENCE_SECONDS):
                        return
                    raise ProtocolError("it closed the channel")
                if has_ended and not is_readable:
                    return
                # A process that the test left behind may keep the channel open.
                has_ended = has_ended or (not is_readable and child.has_ended())
                if deadline.descriptor in (None, *ready) and deadline.has_passed():
                    last_moment = min(last_moment, time.monotonic() + _GRACE_SECONDS)
                if not has_ended and last_moment < (time.monotonic() if is_readable else math.inf):
                    self._is_overdue = True
                    return

    def _take_what_has_come(self) -> bool:
        """Returns True once the conclusion is among it."""
        connection = self._child.channel
        while self.conclusion is None and (event := connection.reader.next()) is not None:
            self._take(event)
        if self.conclusion is None and connection.received_bytes > channel.MAX_BYTES_PER_TEST:
            raise ProtocolError(f"its reports are larger than {channel.MAX_BYTES_PER_TEST >> 20} MiB")
        return self.conclusion is not None

    def _take(self, event: messages.ChildEvent) -> None:
        attempt = self._attempt
        match event:
            case messages.Passed():
                self._keywords = self._keywords or dict.fromkeys(self._item.keywords, 1)
                attempt.on_report(serialisation.bare_report(self._item, event, self._keywords))
            case messages.Reported():
                self._take_report(event)
                self._show_and_answer()
            case messages.RoundFinished():
                attempt.on_round(Round.FINISH)
            case messages.Ready() if not self._child.is_ready:
                self._child.on_ready(event.grant)
            case messages.Done() | messages.NeedsFixture() | messages.Exited() | messages.Interrupted():
                self.conclusion = event
                self._child.final_usage = event.effects.usage
            case messages.InFixture():
                self.fixture = event
                self._on_fixture(event)
                self._answer()
            case messages.RoundStarted():
                attempt.on_round(Round.START)
                self._show_and_answer()
            case messages.Warned():
                self.warnings.append(serialisation.unpack_warning(event))
            case messages.Printed():
                self._large_outputs.setdefault(event.placeholder, []).append(event.text)
            case messages.Finalised():
                self.late_teardowns.append(self._unpack(event.report))
            case messages.Debugging():
                self._enter_debugger()
            case messages.OutOfMemory():
                attempt.on_out_of_memory()
            case messages.ChildBroke():
                raise Fault(f"in the child that ran {self._item.nodeid}:\n{event.traceback}")
            case _:
                raise ProtocolError("a message came out of turn")

    def _unpack(self, plain: object) -> pytest.TestReport:
        report = serialisation.unpack_report(self._item.config, plain)
        for placeholder, pieces in self._large_outputs.items():
            pieces[:] = ["".join(pieces)]
            report.sections = [
                (title, text.replace(placeholder, pieces[0])) for title, text in report.sections
            ]
        return report

    def _take_report(self, event: messages.Reported) -> None:
        item, report = self._item, self._unpack(event.report)
        if event.xfail_reason is not None:
            self._attempt.xfail_reason = event.xfail_reason
        if event.failed_subtests:
            pytest_private.failed_subtests(item, event.failed_subtests)
        if event.junit_attributes or event.suite_properties:
            pytest_private.add_to_junit(item, event.junit_attributes, event.suite_properties)
        self._attempt.on_report(report)

    def _show_and_answer(self) -> None:
        if self._show:
            self._show()
            self._answer()

    def _answer(self) -> None:
        pytest_private.flush_terminal(self._item.config)
        with contextlib.suppress(OSError):
            self._child.channel.send(messages.Logged())

    def _enter_debugger(self) -> None:
        self._deadline.on_debugger()
        for report in self._attempt.phases.values():
            if report.failed and self._item.config.getoption("usepdb", False):
                pytest_private.mark_shown_in_debugger(report)
        self._answer()

    def _take_unsent(self) -> None:
        reader = self._child.channel.reader
        if not reader.has_part():
            reader.feed(self._outbox.held())
            with contextlib.suppress(ProtocolError):
                while (event := reader.next()) is not None:
                    if isinstance(event, messages.Passed | messages.Reported | messages.RoundFinished):
                        self._take(event)
        self._outbox.hold(b"")

    def _see_to_its_death(self) -> None:
        child, attempt = self._child, self._attempt
        if self._is_overdue:
            processes.send(child.pid, traces.TRACE_SIGNAL)
            attempt.on_deadline(time.monotonic() - self._started)
        # Its channel closes a moment before it can be waited for.
        processes.wait_until(child.has_ended, traces.TRACE_PATIENCE_SECONDS)
        child.kill()
        self._take_unsent()
        if "setup" not in attempt.phases:
            attempt.xfail_reason = pytest_private.expected_failure(self._item)
        # The child wrote to the same files that the session captures into.
        output = pytest_private.take_captured_output(self._item.config)
        attempt.on_death(Death(child.status, child.take_trace(), output))
