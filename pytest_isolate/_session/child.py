"""A child's side: run the tests that the session orders, and stream back what pytest would have logged."""

import atexit
import contextlib
import functools
import gc
import mmap
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_isolate._compat import coverage, phases, pytest_private, serialisation, uncompiled
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._linux import pages, processes, rlimits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._sandbox import environment
from pytest_isolate._session.inheritance import Inheritance
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.wide_fixtures import SessionSetUp, Wanted, WideFixtures

_SHORT_TEXT_CHARACTERS = 2**20


class Assignment(NamedTuple):
    """What a child is forked with. `live` makes it wait until each report has been logged."""

    item: pytest.Item
    plan: Plan
    protocol: Sequence[Impl]
    live: bool
    head: SessionSetUp | None
    requested: Sequence[Wanted]
    inheritance: Inheritance
    is_spare: bool = False


class _SessionMustBuild(BaseException):
    """Unwinds a set-up that has asked for a wide fixture which the session has not built."""


class Child:
    def __init__(
        self,
        assignment: Assignment,
        planner: Planner,
        wide: WideFixtures,
        connection: Channel,
        reserve: mmap.mmap | None,
    ) -> None:
        self._assignment, self._planner, self._wide = assignment, planner, wide
        self._channel, self._reserve = connection, reserve
        self._item, self._plan = assignment.item, assignment.plan
        self._config = self._item.config
        self._execute = pytest_private.hook_executor(self._config)
        self._terminal = pytest_private.terminal_writer(self._config)
        self._junit = pytest_private.junit_writer(self._config)
        self._suite_properties_sent = len(self._junit.global_properties) if self._junit else 0
        self._pid = os.getpid()
        self._module_count = len(sys.modules)
        self._head = assignment.head
        self._may_restart = True
        self._is_setting_up = self._surveys = False
        self._is_announced = True
        self._unsent = b""

    def serve(self) -> NoReturn:
        try:
            self._take_over()
            self._follow_orders()
        except BaseException as error:
            self._give_up(error)
        finally:
            processes.exit_now(1)

    def _take_over(self) -> None:
        # A collection would touch every inherited page, and could run the session's finalizers here.
        gc.freeze()
        atexit._clear()
        self._coverage = coverage.Diversion()
        self._assignment.inheritance.claim()
        os.environ.update(environment.assignments(self._assignment.plan.env))
        self._wide.watch = lambda words: None
        self._inherited_fixtures = list(self._wide.built)
        # These are the session's to run. We keep them, as a generator that is freed runs its `finally`.
        self._not_ours: list[object] = []
        for finalizers in self._finalizer_lists():
            self._not_ours += finalizers
            finalizers.clear()
        hook = self._config.hook
        for caller, replacement in (
            (hook.pytest_runtest_logstart, self._on_start),
            (hook.pytest_runtest_setup, self._on_setup),
            (hook.pytest_fixture_setup, self._on_fixture),
            (hook.pytest_runtest_makereport, self._on_outcome),
            (hook.pytest_runtest_logreport, self._on_report),
            (hook.pytest_runtest_logfinish, self._on_finish),
            (hook.pytest_warning_recorded, self._on_warning),
        ):
            pytest_private.intercept(caller, replacement)
        if hasattr(hook, "pytest_enter_pdb"):
            pytest_private.intercept(hook.pytest_enter_pdb, self._on_debugger)

    def _finalizer_lists(self) -> list[list[Callable[[], object]]]:
        of_fixtures = map(pytest_private.fixture_finalizers, self._inherited_fixtures)
        return [*pytest_private.node_finalizers(self._item.session), *of_fixtures]

    def _class_cleanups(self) -> list[Any]:
        cleanups: list[Any] = getattr(getattr(self._item, "cls", None), "_class_cleanups", [])
        return cleanups

    def _follow_orders(self) -> None:
        is_first = True
        while (order := self._channel.receive()) is not None and order[0] == "run":
            _, position, next_position, is_last, dice_users, cpu_seconds, self._surveys = order
            self._item = item = self._planner.items[position]
            nextitem = None if next_position is None else self._planner.items[next_position]
            if is_first:
                self._not_ours += self._class_cleanups()
                self._class_cleanups().clear()
                if self._plan.node is self._assignment.item:
                    self._plan = self._plan._replace(node=item)  # a spare may get any test with its limits
                self._assignment.inheritance.vary_dice(dice_users)
            else:
                pytest_private.tear_down_to(item.session, item)
            if cpu_seconds:
                rlimits.allow_cpu_seconds(cpu_seconds)
            self._is_announced, is_first = True, False
            arguments = {"item": item, "nextitem": nextitem}
            self._execute("pytest_runtest_protocol", self._assignment.protocol, arguments, True)
            if is_last:
                break
            self._flush_output()
            self._send("done", self._news())
        self._finish("done")

    def _news(self) -> dict[str, object]:
        session = self._item.session
        news = {
            "coverage": self._coverage.take(),
            "sources": uncompiled.since(self._module_count),
            "drew": self._assignment.inheritance.has_drawn(),
            "shouldstop": session.shouldstop and str(session.shouldstop),
            "shouldfail": session.shouldfail and str(session.shouldfail),
        }
        self._module_count = len(sys.modules)
        always: dict[str, object] = {"usage": rlimits.own_usage()}
        if self._surveys:
            always["pages"] = pages.own_pages()
        return {name: value for name, value in news.items() if value} | always

    def _finish(self, *last_words: object) -> NoReturn:
        """Finalise whatever was added here to the session's fixtures, say the last words and exit."""
        self._leave_if_a_copy()
        if self._has_leftovers():
            report = phases.tear_down(self._item, self._finalise_leftovers)
            self._queue("leftovers", serialisation.pack_report(self._config, report))
        atexit._run_exitfuncs()
        self._flush_output()
        self._queue(*last_words, self._news())
        # The next test may start before our exit is over, and must find our ports and locks free.
        ours = self._channel.socket.fileno()
        os.closerange(0, ours)
        os.closerange(ours + 1, processes.descriptor_limit())
        self._send()
        processes.exit_now(0)

    def _has_leftovers(self) -> bool:
        idle = pytest.Collector.teardown
        own = (finalizer for finalizers in self._finalizer_lists() for finalizer in finalizers)
        return bool(self._class_cleanups()) or not all(
            getattr(finalizer, "__func__", None) is idle or pytest_private.is_spent(finalizer)
            for finalizer in own
        )

    def _finalise_leftovers(self) -> None:
        __tracebackhide__ = True
        added = [
            finalizer
            for fixture in self._inherited_fixtures
            for finalizer in pytest_private.fixture_finalizers(fixture)
        ]
        if self._class_cleanups():
            added += (
                functools.partial(call, *given, **named) for call, given, named in self._class_cleanups()
            )
        phases.run_all([*added, lambda: pytest_private.tear_down_to(self._item.session, None)])

    def _give_up(self, error: BaseException) -> None:
        self._may_restart = False
        if isinstance(error, pytest.exit.Exception):
            self._finish("exit", str(error.msg), error.returncode)
        if isinstance(error, KeyboardInterrupt):
            self._finish("interrupted")
        self._release_reserve()
        self._leave_if_a_copy()
        if isinstance(error, MemoryError):
            self._send("starved")
        else:
            self._send("fault", "".join(traceback.format_exception(error)))

    # Sending

    def _queue(self, *message: object) -> None:
        self._unsent += channel.frame(list(message))

    def _send(self, *message: object, wait: bool = False) -> None:
        self._leave_if_a_copy()
        if message:
            self._queue(*message)
        if wait:
            self._flush_output()
        unsent, self._unsent = self._unsent, b""
        try:
            self._channel.send_frames(unsent)
        except OSError:
            processes.exit_now(1)  # the test has closed our end, so nothing more can be said
        if wait:
            self._channel.receive()

    def _leave_if_a_copy(self) -> None:
        """The test forked, and this is the copy that returned into pytest."""
        if os.getpid() != self._pid:
            processes.exit_now(0)

    def _flush_output(self) -> None:
        processes.flush_streams()
        if self._terminal:
            with contextlib.suppress(OSError, ValueError):
                self._terminal.flush()

    def _release_reserve(self) -> None:
        """Under an rlimit, this is the room in which a MemoryError can still be reported."""
        if self._reserve is not None:
            self._reserve.close()

    # Hooks, taken over

    def _on_start(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        if not self._is_announced:
            self._send("start", wait=self._assignment.live)
        self._is_announced = False
        return []

    def _on_finish(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        self._queue("finish")
        return []

    def _on_warning(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        self._queue("warning", serialisation.pack_warning(arguments["warning_message"]))
        return []

    def _on_debugger(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        self._send("debugging", wait=True)
        return self._execute(name, impls, arguments, first)

    def _on_setup(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        head, self._head = self._head, None
        if head:
            impls = [impl for impl in impls if impl not in head.hooks]
        if head and head.error:
            impls = [
                pytest_private.implementation(_raiser(head.error)),
                *filter(pytest_private.is_wrapper, impls),
            ]
        self._is_setting_up = True
        try:
            return self._execute(name, impls, arguments, first)
        except _SessionMustBuild as need:
            self._finish("need", *need.args)
        finally:
            self._is_setting_up = self._may_restart = False

    def _on_fixture(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        fixture, item = arguments["fixturedef"], self._item
        if self._is_setting_up and self._may_restart and self._wide.session_owns(self._plan, item, fixture):
            definitions = pytest_private.definitions(item, fixture.argname)
            if fixture in definitions:
                wanted = fixture.argname, definitions.index(fixture)
                if wanted not in self._assignment.requested:
                    raise _SessionMustBuild(*wanted)
        return self._execute(name, impls, arguments, first)

    def _on_outcome(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        self._leave_if_a_copy()
        if arguments["call"].excinfo:
            self._release_reserve()
        return self._execute(name, impls, arguments, first)

    def _on_report(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        report, item = arguments["report"], self._item
        # Fixtures compare this before and after, to learn whether their test has failed.
        item.session.testsfailed += report.failed and not hasattr(report, "wasxfail")
        extras: dict[str, object] = {}
        if report.when == "setup" and (reason := pytest_private.expected_failure(item)) is not None:
            extras["xfail"] = reason
        if report.when == "call" and (failed := pytest_private.failed_subtests(item)):
            extras["failed_subtests"] = failed
        if self._junit:
            if attributes := pytest_private.junit_attributes(item):
                extras["attributes"] = attributes
            if added := self._junit.global_properties[self._suite_properties_sent :]:
                extras["suite_properties"] = [[str(key), str(value)] for key, value in added]
                self._suite_properties_sent += len(added)
        frame = channel.frame(["report", serialisation.pack_report(self._config, report), extras])
        if len(frame) > channel.MAX_MESSAGE_BYTES // 4:
            frame = channel.frame(
                ["report", serialisation.pack_report(self._config, report, _SHORT_TEXT_CHARACTERS), extras]
            )
        self._unsent += frame
        # Nothing that could crash runs between the teardown's report and our last words.
        if self._assignment.live or report.when != "teardown":
            self._send(wait=self._assignment.live)
        return []


def _raiser(error: BaseException) -> Callable[[], None]:
    def raise_again() -> None:
        __tracebackhide__ = True
        raise error

    return raise_again
