"""What a child takes over from the session, and what it must not.

A test expects to find things as its fixtures left them, though Python resets some state at a fork. And it
must find nothing of the session's that is pending or locked.
"""

import contextlib
import gc
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_isolate._child.after_fork import log_handlers, process_exit, stream_locks
from pytest_isolate._child.after_fork.faulthandler_timer import FaulthandlerTimer
from pytest_isolate._child.after_fork.random_state import RandomState
from pytest_isolate._linux import open_files
from pytest_isolate._linux.unpatched import os
from pytest_isolate._plugins import idle_executors
from pytest_isolate._plugins.databases import Databases
from pytest_isolate._pytest_api import pytest_private


class Inheritance:
    """Kept by the session. Each fork calls `claim` on its own copy, and `start_child` before a test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.random_state = RandomState()
        self.databases = Databases()
        self._our_descriptors = open_files.targets().keys()
        self._positions: list[open_files.FilePosition] = []
        self._has_run_project_code = True
        self._loop_policy: Any = None
        self._loops: object = None
        self._idle_executors: list[Any] = []
        self._pending_exceptions: list[list[object]] = []
        self._interrupt = _DeferredInterrupt()
        self._timer = FaulthandlerTimer()
        self._has_other_threads = self._is_for_server = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._timer.tracking())
            config.add_cleanup(stack.pop_all().close)
        # With the marker alone, the keeper and init write to the streams before the child exists.
        os.register_at_fork(after_in_child=self._reset_locks)

    def note_session_work(self) -> None:
        """The session is about to run project code."""
        self._has_run_project_code = True

    def rewind_files(self) -> None:
        """After a child. It shared the position in each open file, which the buffers here rely on."""
        self._positions = [position.restore() for position in self._positions]

    def take_back(self) -> None:
        """The last child will not report the exceptions that it was given."""
        for queue, pending in zip(
            pytest_private.exception_queues(self._config), self._pending_exceptions, strict=False
        ):
            queue.extend(pending)
        self._pending_exceptions = []

    @contextlib.contextmanager
    def handing_over(self, is_for_server: bool = False) -> Iterator[None]:
        """Fork a child, or the fork server, within this."""
        if self._has_run_project_code:
            self._has_run_project_code = False
            log_handlers.flush_memory_handlers()
            # Otherwise each child that collects would finalise the fixtures' garbage, and warn of it.
            if gc.isenabled():
                gc.collect(1)
            self._positions = [
                *filter(
                    None, map(open_files.position_of, open_files.targets().keys() - self._our_descriptors)
                )
            ]
        self.random_state.refresh()
        self._loop_policy = getattr(sys.modules.get("asyncio.events"), "_event_loop_policy", None)
        self._loops = getattr(self._loop_policy, "_local", None)
        # They belong to the test whose turn it is, as in plain pytest, and to no later one.
        queues = [] if is_for_server else pytest_private.exception_queues(self._config)
        self._pending_exceptions = [[queue.popleft() for _ in range(len(queue))] for queue in queues]
        self._is_for_server = is_for_server
        with self.forking():
            yield

    @contextlib.contextmanager
    def forking(self) -> Iterator[None]:
        self._has_other_threads = len(sys._current_frames()) > 1
        self._idle_executors = idle_executors.find() if self._has_other_threads else []
        self._interrupt.defer()
        self._timer.pause()
        try:
            yield
        finally:
            self._has_other_threads = False
            self._timer.resume()
            self._interrupt.deliver()

    def _reset_locks(self) -> None:
        if self._has_other_threads:
            self._has_other_threads = False
            stream_locks.reset(pytest_private.terminal_stream(self._config))

    def claim(self) -> None:
        age_all_objects()
        process_exit.disown_handlers()
        self.databases.renew_in_child()
        idle_executors.forget_threads(self._idle_executors)
        for queue in pytest_private.exception_queues(self._config):
            queue.clear()
        self.take_back()
        # The session goes on beside the server's children, and may move its positions at any time.
        read = (one for one in self._positions if not open_files.is_written(one.descriptor))
        self._positions = [*read] if self._is_for_server else []
        if self._is_for_server:
            self._interrupt.deliver()

    def start_child(self) -> None:
        self.random_state.restore()
        if self._loops is not None:
            self._loop_policy._local = self._loops
        for position in self._positions:
            position.unshare()
        self._interrupt.deliver()


def age_all_objects() -> None:
    """Move them to the oldest generation, as a routine collection would copy every page that a fork shares.

    They do not stay frozen, which would hide them from a test that looks for leaks.
    """
    # A free-threaded build has no generations, and marks each object that it freezes (gc_free_threading.c).
    is_free_threaded = "t" in getattr(sys, "abiflags", "")
    if not is_free_threaded and not gc.get_freeze_count():  # the project may have frozen some itself
        gc.freeze()
        gc.unfreeze()


class _DeferredInterrupt:
    """Python ignores an exception in a fork handler, even a KeyboardInterrupt."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_pending = False

    def defer(self) -> None:
        if (
            callable(signal.getsignal(signal.SIGINT))
            and threading.current_thread() is threading.main_thread()
        ):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def _note(self, number: int, frame: object) -> None:
        self._is_pending = True

    def deliver(self) -> None:
        if self._handler is not None:
            handler, self._handler = self._handler, None
            signal.signal(signal.SIGINT, handler)
            if self._is_pending:
                self._is_pending = False
                handler(signal.SIGINT, None)
