"""Attending one child through one test: its messages, its deadline, and how it ended."""

import contextlib
import re
import signal
from collections.abc import Callable
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private, serialisation
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os, select, time
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.results import Ending, Limits, Result, Usage
from pytest_isolate._protocol import channel, endings
from pytest_isolate._protocol.channel import Message
from pytest_isolate._protocol.codec import ProtocolError
from pytest_isolate._protocol.control_client import Surroundings
from pytest_isolate._protocol.endings import COMPLETED, Verdict
from pytest_isolate._session import child_handle, hints
from pytest_isolate._session.attempt import Attempt, turn_into_failure
from pytest_isolate._session.child_handle import ChildHandle

TIMEOUT_OPTIONS = "@pytest.mark.isolated(timeout=...) or --isolate-timeout"
_POLL_MILLISECONDS = 50
# A longer gap between two polls means that we were stopped with Ctrl-Z, and so was the child.
_LONGEST_COUNTED_GAP_SECONDS = 2.0
_LAST_WORDS = {"done": 1, "need": 3, "exit": 3, "interrupted": 1}
_OUT_OF_MEMORY = re.compile(r"MemoryError|Cannot allocate memory|bad_alloc|memory allocation of \d+ bytes")
_OUT_OF_TASKS = re.compile(r"\[Errno 11\] Resource temporarily unavailable|can't start new thread")


def by_symptom(text: str, limits: Limits, surroundings: Surroundings) -> Verdict:
    """An rlimit keeps no count of what it refused. All that shows is an error in the test."""
    fallbacks = child_handle.by_rlimit(surroundings.achieved)
    if "memory" in fallbacks and _OUT_OF_MEMORY.search(text):
        return endings.out_of_memory(limits, surroundings.ceilings, Usage())
    if "pids" in fallbacks and _OUT_OF_TASKS.search(text):
        return endings.out_of_pids(limits, surroundings.ceilings, refusals=0)
    return COMPLETED


class ChildMonitor:
    """After `attend`, `last_words` is the child's final message for this test, if it sent one."""

    def __init__(
        self,
        process: ChildHandle,
        transcript: Attempt,
        limits: Limits,
        live: bool,
        lost_threads: list[str],
        on_debugger: Callable[[], None],
    ) -> None:
        self._process, self._transcript, self._limits = process, transcript, limits
        self._live, self._lost_threads, self._on_debugger = live, lost_threads, on_debugger
        self._item = transcript.item
        self._remaining_seconds = limits.timeout_seconds or float("inf")
        self._is_excusable = True
        self._is_judged = False
        self.verdict = COMPLETED
        self.last_words: Message | None = None
        self.usage = Usage()
        self.achieved = process.surroundings.achieved

    def attend(self, closing: bool) -> None:
        """With `closing`, the child runs no test and only finalises its fixtures."""
        process = self._process
        process.channel.received_bytes = 0
        try:
            is_overdue = not self._listen()
            is_done = self.last_words is not None and self.last_words[0] == "done"
            if is_done and not closing and not self._transcript.is_complete():
                self.verdict = Verdict(Ending.EXIT, "ended without reporting a result.")
                self._is_excusable = False
        except ProtocolError as garbage:
            is_overdue, self.last_words, self._is_excusable = False, None, False
            self.verdict = Verdict(
                Ending.EXIT, f"wrote garbage to its report channel ({garbage}) and was killed."
            )
            self._is_judged = False
            process.kill()
        if is_overdue:
            processes.send(process.pid, endings.TRACE_SIGNAL)
        if self.last_words is None:
            # Its channel closes a moment before it can be waited for.
            processes.wait_until(process.has_ended, endings.TRACE_PATIENCE_SECONDS)
            process.kill()
        if not closing or self.last_words is None:
            self._judge(is_overdue)

    def _listen(self) -> bool:
        """Returns False at the deadline."""
        connection = self._process.channel
        poller = select.poll()
        poller.register(connection.socket.fileno(), select.POLLIN)
        has_ended = False
        while True:
            while message := connection.decoder.next():
                self._take(message)
                if self.last_words:
                    return True
            if connection.received_bytes > channel.MAX_BYTES_PER_TEST:
                raise ProtocolError(f"its reports are larger than {channel.MAX_BYTES_PER_TEST >> 20} MiB")
            before = time.monotonic()
            is_readable = poller.poll(
                0 if has_ended else min(_POLL_MILLISECONDS, max(0, self._remaining_seconds) * 1000)
            )
            if is_readable and not connection.fill():
                if processes.wait_until(self._process.has_ended, endings.TRACE_PATIENCE_SECONDS):
                    return True
                raise ProtocolError("it closed the channel")
            if has_ended and not is_readable:
                return True
            # A process that the test left behind may keep the channel open.
            has_ended = has_ended or (not is_readable and self._process.has_ended())
            self._remaining_seconds -= min(time.monotonic() - before, _LONGEST_COUNTED_GAP_SECONDS)
            if (
                self._remaining_seconds <= 0
                and not has_ended
                and (not is_readable or self._remaining_seconds < -1)
            ):
                return False

    def _take(self, message: Message) -> None:
        """Only reading is guarded. An error from a hook that logs the result is not the child's."""
        try:
            follow_up = self._read(*message)
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise (
                error if isinstance(error, ProtocolError) else ProtocolError("a message has the wrong shape")
            ) from None
        if follow_up:
            follow_up()

    def _read(self, name: str, *fields: Any) -> Callable[[], None] | None:
        transcript, config = self._transcript, self._item.config
        if name == "report":
            report = serialisation.unpack_report(config, fields[0])
            self._take_extras(**fields[1])
            return lambda: self._add_report(report)
        if name == "start":
            return lambda: self._add_and_answer("start")
        if name == "finish":
            return lambda: transcript.add("finish")
        if name == "debugging":
            return self._enter_debugger
        if name == "ready" and not self._process.is_ready:
            self._process.on_ready(*fields)
        elif name == "warning":
            transcript.add_warning(serialisation.unpack_warning(*fields))
        elif name == "leftovers":
            transcript.add_to_teardown(serialisation.unpack_report(config, *fields))
        elif name == "starved":
            self.verdict = endings.out_of_memory(self._limits, self._process.surroundings.ceilings, Usage())
        elif name == "fault":
            raise Fault(f"in the child that ran {self._item.nodeid}:\n{fields[0]}")
        elif _LAST_WORDS[name] == len(fields):
            peak, seconds = fields[-1]["usage"][:2]
            self._process.final_usage = Usage(int(peak), float(seconds))
            self.last_words = [name, *fields]
        else:
            raise ProtocolError("a message has the wrong shape")
        return None

    def _take_extras(
        self,
        xfail: object = None,
        failed_subtests: int = 0,
        attributes: dict[str, str] | None = None,
        suite_properties: list[list[str]] | None = None,
    ) -> None:
        if xfail is not None:
            self._transcript.excuse = str(xfail)
        if failed_subtests:
            pytest_private.failed_subtests(self._item, int(failed_subtests))
        if attributes:
            pytest_private.add_junit_attributes(self._item, attributes)
        for key, value in suite_properties or ():
            pytest_private.junit_writer(self._item.config).add_global_property(str(key), value)

    def _add_report(self, report: pytest.TestReport) -> None:
        surroundings = self._process.surroundings
        if report.failed:
            if self.verdict is COMPLETED:
                self.verdict = by_symptom(
                    pytest_private.failure_headline(report) + report.capstderr[-2000:],
                    self._limits,
                    surroundings,
                )
            hints.add(report, surroundings, self._lost_threads)
        if self._live and report.when == "call" and type(report) is pytest.TestReport:
            # It is logged at once, so this is the last chance for a limit to fail it.
            if self.verdict is COMPLETED:
                self.verdict = endings.by_counters(self._limits, surroundings.ceilings, self._process.usage())
            if self.verdict is not COMPLETED:
                turn_into_failure(self._item, report, self.verdict, "", self._transcript.excuse)
                self._is_judged = True
        self._add_and_answer(report)

    def _add_and_answer(self, event: Any) -> None:
        self._transcript.add(event)
        if self._live:
            self._answer()

    def _answer(self) -> None:
        if writer := pytest_private.terminal_writer(self._item.config):
            writer.flush()
        with contextlib.suppress(OSError):
            self._process.channel.send("logged")

    def _enter_debugger(self) -> None:
        self._remaining_seconds = float("inf")
        self._on_debugger()
        for report in self._transcript.phases.values():
            if report.failed and self._item.config.getoption("usepdb", False):
                pytest_private.mark_shown_in_debugger(report)
        self._answer()

    def _judge(self, is_overdue: bool) -> None:
        process, limits = self._process, self._limits
        self.usage = process.usage()
        died = self.last_words is None
        output = self._take_output() if died else []
        verdict = endings.by_counters(limits, process.surroundings.ceilings, self.usage)
        if verdict is COMPLETED:
            verdict = self.verdict
        if verdict is COMPLETED and died:
            verdict = self._cause_of_death(is_overdue, output)
        self.verdict = verdict
        if verdict is COMPLETED or (self._is_judged and not died):
            return
        self._transcript.fail(verdict, process.take_trace() if died else "", output, self._is_excusable)
        for report in self._transcript.phases.values():
            if died and report.failed and self._transcript.is_held(report):
                hints.add(report, process.surroundings, self._lost_threads)

    def _cause_of_death(self, is_overdue: bool, output: list[tuple[str, str]]) -> Verdict:
        status, limits = self._process.status, self._limits
        if is_overdue:
            return endings.out_of_time(limits.timeout_seconds or 0, TIMEOUT_OPTIONS)
        has_cpu_rlimit = (
            "cpu" in child_handle.by_rlimit(self._process.surroundings.achieved) and limits.cpu_cores
        )
        if (
            has_cpu_rlimit
            and status is not None
            and os.WIFSIGNALED(status)
            and os.WTERMSIG(status) == signal.SIGXCPU
        ):
            return Verdict(
                Ending.TIMEOUT,
                f"used up the CPU time of {limits.cpu_cores:g} cores over its timeout; an rlimit can "
                "cap only that.\nRaise it with @pytest.mark.isolated(cpu=...) or --isolate-cpu.",
            )
        verdict = by_symptom(dict(output).get("stderr", "")[-2000:], limits, self._process.surroundings)
        return endings.by_status(status) if verdict is COMPLETED else verdict

    def _take_output(self) -> list[tuple[str, str]]:
        """The child wrote to the same files that the session captures into."""
        manager = self._item.config.pluginmanager.get_plugin("capturemanager")
        if manager is None or not manager.is_globally_capturing():
            return []
        return [
            (name, text)
            for name, text in zip(("stdout", "stderr"), manager.read_global_capture(), strict=True)
            if text
        ]

    def result(self) -> Result:
        """In a shared child the peak is the child's so far, but the CPU time is this test's own."""
        process, counted, own = self._process, self.usage, self._process.final_usage
        cpu_seconds = (own.cpu_seconds or 0.0) if counted.cpu_seconds is None else counted.cpu_seconds
        peak = (
            (own.peak_memory_bytes or 0) if counted.peak_memory_bytes is None else counted.peak_memory_bytes
        )
        spent, process.cpu_seconds_reported = cpu_seconds - process.cpu_seconds_reported, cpu_seconds
        return Result(self.achieved.level, self.verdict.ending, peak, max(0.0, spent))
