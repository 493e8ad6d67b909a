"""A child's life: take over from the session, run the tests that it orders, and exit."""

import contextlib
import mmap
import sys
import traceback
from collections.abc import Callable, Generator
from typing import NoReturn

import pytest

from pytest_isolate._child import shutdown
from pytest_isolate._child.after_fork import fixture_files, process_exit
from pytest_isolate._child.after_fork.finalizers import Finalizers
from pytest_isolate._child.assignment import Assignment, Task, Wanted
from pytest_isolate._child.hooks import ChildHooks
from pytest_isolate._child.import_timer import ImportTimer
from pytest_isolate._child.sender import Sender
from pytest_isolate._linux import process_usage, processes, rlimits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._linux.usage_meter import UsageMeter
from pytest_isolate._plugins import coverage, syrupy
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._pytest_api import (
    large_output,
    phases,
    pytest_private,
    serialisation,
    stdlib_repair,
    uncompiled,
)
from pytest_isolate._sandbox import environment


class ChildProgram:
    """Making it is the work that is the same for every child. The fork server does that once."""

    _task: Task
    _coverage: coverage.Diversion
    _garbage: shutdown.Garbage

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._session = assignment, assignment.session
        self._config = assignment.session.config
        self._execute = pytest_private.hook_executor(self._config)
        self._sender = Sender(self._config, assignment.outbox)
        self._finalizers = Finalizers(assignment.session, assignment.wide_fixtures)
        self._hooks = ChildHooks(assignment, self._sender, self._start_over)
        self._ending = pytest_private.implementation(self._end_after_protocol, is_wrapper=True)
        self._item: pytest.Item | None = None
        self._has_ended = False
        self._meter: UsageMeter | None = None
        self._rlimits = contextlib.ExitStack()
        self._memory_limits: set[int | None] = {None}
        self._imports = ImportTimer()
        self._mapped_size = process_usage.mapped_size()
        self._module_count = len(sys.modules)
        self._failures = self._session.testsfailed
        assignment.inheritance.claim()
        if assignment.times_imports:
            self._imports.start()

    def serve(self, connection: Channel[messages.Order], reserve: mmap.mmap | None) -> NoReturn:
        self._sender.connect(connection)
        self._coverage = coverage.Diversion()
        self._hooks.reserve = reserve
        try:
            self._follow_orders()
        except BaseException as error:
            self._give_up(error)
        finally:
            processes.exit_now(1)

    def _follow_orders(self) -> None:
        self._assignment.inheritance.start_child()
        self._garbage = shutdown.Garbage()
        items = self._assignment.items
        while isinstance(order := self._sender.connection.receive(), messages.RunTest | messages.TearDown):
            item = items[order.position]
            nextitem = None if order.next_position is None else items[order.next_position]
            if isinstance(order, messages.RunTest):
                self._run(order, item, nextitem)
            else:
                self._tear_down(order, item, nextitem)
            if order.is_last:
                break
            self._sender.flush_output()
            self._sender.send(messages.Done(self._effects()))
        self._finish(messages.Done)

    def _run(self, order: messages.RunTest, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        assignment, is_first = self._assignment, self._item is None
        self._item, self._task = item, assignment.begin(item, self._on_fixture)
        task = self._task
        self._hooks.begin(item)
        if is_first:
            if task.env:
                os.environ.update(environment.assignments(task.env))
            if not task.by_rule:
                self._finalizers.disown_class_cleanups(item)
                fixture_files.catch_up(assignment.wide_fixtures)
            assignment.inheritance.random_state.vary(order.random_users)
            self._meter = UsageMeter() if task.is_shared else None
        else:
            pytest_private.tear_down_to(self._session, item)
        self._hold_limits(task)
        protocol = [*task.protocol]
        if order.is_last:
            protocol.insert(sum(not pytest_private.is_wrapper(impl) for impl in protocol), self._ending)
        # Such a child has built all that it has, so pytest's own teardown can finalise it.
        nextitem = None if order.is_last and task.by_rule else nextitem
        self._execute("pytest_runtest_protocol", protocol, {"item": item, "nextitem": nextitem}, True)

    def _hold_limits(self, task: Task) -> None:
        if task.memory_bytes and task.memory_bytes not in self._memory_limits:
            self._memory_limits.add(task.memory_bytes)
            large_output.send_in_pieces(self._config, task.memory_bytes, self._sender.send)
        if task.is_shared:
            self._rlimits.close()
        if task.rlimits:
            self._rlimits.enter_context(task.rlimits)
        if self._meter:
            self._meter.start()

    def _on_fixture(self, event: messages.InFixture) -> None:
        """The session lifts the test's limits meanwhile, and starts its clock afresh."""
        self._sender.send(event, wait=True)
        if self._meter:
            self._meter.count(is_counted=not event.words)

    def _tear_down(self, order: messages.TearDown, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        def tear_down() -> None:
            if self._task.by_rule or not order.is_last:
                self._report(phases.tear_down_to(item, None if order.is_last else nextitem))
            if order.is_last:
                self._end()

        phases.within_protocol(item, tear_down)

    def _report(self, teardown: pytest.TestReport) -> None:
        self._sender.queue(messages.Finalised(serialisation.pack_report(self._config, teardown)))

    def _end_after_protocol(self) -> Generator[None, object, object]:
        """The innermost wrapper, so the test's warning filters still hold."""
        __tracebackhide__ = True
        result = yield
        self._end()
        return result

    def _end(self, is_orderly: bool = True) -> None:
        """What this raises or prints is a part of the last test's teardown."""
        self._sender.exit_if_a_copy()
        if self._has_ended or self._item is None:
            return
        self._has_ended, self._hooks.may_start_over = True, False
        has_torn_down = is_orderly and self._task.by_rule
        steps = [] if has_torn_down else self._finalizers.take_added(self._item)
        # No wait can save a test that has failed.
        may_wait = has_torn_down and self._session.testsfailed == self._failures
        if may_wait and shutdown.has_threads_to_wait_for(self._item):
            steps.insert(0, shutdown.wait_for_threads)
        if steps:
            steps.insert(0, self._garbage.collect)
        else:
            self._garbage.collect()
        if steps or any(pytest_private.exception_queues(self._config)):
            self._report(phases.tear_down(self._item, lambda: phases.run_all(steps)))

    def _effects(self) -> messages.Effects:
        used_plugins, self._hooks.used_plugins = tuple(self._hooks.used_plugins), set()
        if used_plugins:
            syrupy.write_snapshots(self._config)
        sources = uncompiled.since(self._module_count)
        self._module_count = len(sys.modules)
        return messages.Effects(
            self._meter.read() if self._meter else rlimits.own_usage(),
            self._coverage.take(),
            sources or None,
            self._assignment.inheritance.random_state.used_since_fork(),
            str(self._session.shouldstop or ""),
            str(self._session.shouldfail or ""),
            used_plugins,
            self._imports.take() or None,
            not self._mapped_size or self._mapped_size != process_usage.mapped_size(),
        )

    def _start_over(self, wanted: Wanted) -> NoReturn:
        self._finish(lambda effects: messages.NeedsFixture(effects, *wanted))

    def _finish(self, conclusion: Callable[[messages.Effects], messages.Conclusion]) -> NoReturn:
        sender = self._sender
        self._end(is_orderly=False)
        if self._item:
            fixture_files.flush(self._assignment.wide_fixtures)
            process_exit.end_child()
            self._garbage.close_files()
        sender.flush_output()
        sender.queue(conclusion(self._effects()))
        # The next test may start before our exit is over, and must find our ports and locks free.
        ours = sender.connection.fileno()
        os.closerange(0, ours)
        os.closerange(ours + 1, processes.descriptor_limit())
        sender.send()
        processes.exit_now(0)

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, pytest.exit.Exception):
            reason, status = str(error.msg), error.returncode
            self._finish(
                lambda effects: messages.Exited(effects, reason, status if isinstance(status, int) else None)
            )
        if isinstance(error, KeyboardInterrupt):
            self._finish(messages.Interrupted)
        self._hooks.release_reserve()
        self._sender.exit_if_a_copy()
        if isinstance(error, MemoryError):
            self._sender.send(messages.OutOfMemory())
        elif stdlib_repair.restore_everything():
            # The test has broken what pytest relies on. That is its own failure, so it dies of it.
            self._sender.send()
            os.write(2, "".join(traceback.format_exception(error)).encode(errors="replace"))
        else:
            self._sender.send(messages.ChildBroke("".join(traceback.format_exception(error))))
