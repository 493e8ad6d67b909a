"""A child's life: take over from the session, run the tests that it orders, and exit."""

import mmap
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import pytest

from pytest_isolate._child.assignment import Assignment, Wanted
from pytest_isolate._child.finalizers import Finalizers
from pytest_isolate._child.hooks import ChildHooks
from pytest_isolate._child.import_timer import ImportTimer
from pytest_isolate._child.sender import Sender
from pytest_isolate._compat import (
    coverage,
    fixture_files,
    large_output,
    process_exit,
    pytest_private,
    serialisation,
    stdlib_repair,
    syrupy,
    uncompiled,
)
from pytest_isolate._linux import process_usage, processes, rlimits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._sandbox import environment


def serve(assignment: Assignment, connection: Channel[messages.Order], reserve: mmap.mmap | None) -> NoReturn:
    try:
        _Child(assignment, connection, reserve).follow_orders()
    finally:
        processes.exit_now(1)


class _Child:
    def __init__(
        self, assignment: Assignment, connection: Channel[messages.Order], reserve: mmap.mmap | None
    ) -> None:
        self._assignment, self._session = assignment, assignment.session
        self._config = assignment.session.config
        self._sender = Sender(connection, self._config)
        self._coverage = coverage.Diversion()
        self._finalizers = Finalizers(assignment.session, assignment.wide_fixtures)
        self._hooks = ChildHooks(assignment, self._sender, reserve, self._start_over)
        self._module_count = len(sys.modules)
        self._item: pytest.Item | None = None
        self._imports = ImportTimer()
        self._mapped_size = process_usage.mapped_size()

    def follow_orders(self) -> None:
        try:
            self._assignment.inheritance.claim()
            if self._assignment.times_imports:
                self._imports.start()
            os.environ.update(environment.assignments(self._assignment.env))
            if self._assignment.memory_bytes:
                large_output.send_in_pieces(self._config, self._assignment.memory_bytes, self._sender.send)
            while isinstance(order := self._sender.connection.receive(), messages.Run):
                self._run(order)
                if order.is_last:
                    break
                self._sender.flush_output()
                self._sender.send(messages.Done(self._effects()))
            self._finish(messages.Done)
        except BaseException as error:
            self._give_up(error)

    def _run(self, order: messages.Run) -> None:
        assignment = self._assignment
        item = assignment.items[order.position]
        nextitem = None if order.next_position is None else assignment.items[order.next_position]
        is_first, self._item = self._item is None, item
        self._hooks.item, self._hooks.is_start_logged = item, True
        if is_first:
            self._finalizers.disown_class_cleanups(item)
            fixture_files.catch_up(assignment.wide_fixtures)
            assignment.inheritance.random_state.vary(order.random_users)
        else:
            pytest_private.tear_down_to(self._session, item)
        if order.cpu_seconds:
            rlimits.allow_cpu_seconds(order.cpu_seconds)
        arguments = {"item": item, "nextitem": nextitem}
        pytest_private.hook_executor(self._config)(
            "pytest_runtest_protocol", assignment.protocol, arguments, True
        )

    def _effects(self) -> messages.Effects:
        used_plugins, self._hooks.used_plugins = tuple(self._hooks.used_plugins), set()
        if used_plugins:
            syrupy.write_snapshots(self._config)
        sources = uncompiled.since(self._module_count)
        self._module_count = len(sys.modules)
        return messages.Effects(
            rlimits.own_usage(),
            self._coverage.take(),
            sources or None,
            self._assignment.inheritance.random_state.used_since_fork(),
            str(self._session.shouldstop or ""),
            str(self._session.shouldfail or ""),
            self._assignment.snapshot.take_changes(self._item, is_over=True)
            if self._assignment.snapshot
            else None,
            used_plugins,
            self._imports.take() or None,
            not self._mapped_size or self._mapped_size != process_usage.mapped_size(),
        )

    def _start_over(self, wanted: Wanted) -> NoReturn:
        self._finish(lambda effects: messages.NeedsFixture(effects, *wanted))

    def _finish(self, conclusion: Callable[[messages.Effects], messages.Conclusion]) -> NoReturn:
        sender = self._sender
        sender.exit_if_a_copy()
        self._hooks.may_start_over = False
        if self._item and (report := self._finalizers.run_added(self._item)):
            sender.queue(messages.Finalised(serialisation.pack_report(self._config, report)))
        fixture_files.flush(self._assignment.wide_fixtures)
        process_exit.end_child()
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
            self._sender.send(messages.Broke("".join(traceback.format_exception(error))))
