"""The two small processes between the supervisor and the session.

The keeper stays outside the walls, and cleans up if the supervisor is killed. Init is pid 1 inside:
it builds the walls, reaps orphans and tells how the session ended. Python cannot be pid 1 itself,
as that ignores signals such as the one from abort().
"""

import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from pytest_isolate._linux import descriptors, host, libc, processes, rlimits
from pytest_isolate._linux.unpatched import os, select
from pytest_isolate._model.errors import EXIT_FAULT, Unavailable
from pytest_isolate._protocol.launch_messages import Broke, Ended, NotOffered, Stopped
from pytest_isolate._protocol.packets import PacketSocket

_PARENT_CHECK_MILLISECONDS = 500


@contextlib.contextmanager
def reporting_failure(control: PacketSocket) -> Iterator[None]:
    """No exception may unwind into the supervisor's own frames, which these processes have inherited."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            if isinstance(error, OSError | Unavailable):
                control.send(NotOffered(host.explain(error) if isinstance(error, OSError) else str(error)))
            else:
                control.send(Broke(traceback.format_exc()[-8000:]))
        processes.exit_now(EXIT_FAULT)


def _let_go_of_all_but(kept: list[int]) -> None:
    for descriptor in descriptors.listing() - set(kept):
        os.close(descriptor)


def keep(
    init: int,
    supervisor: int,
    lifeline: PacketSocket,
    locks: list[int],
    own_pids: bool,
    clean_up: Callable[[], None],
) -> NoReturn:
    """End the sandbox when asked. If the supervisor goes away instead, clean up in its place."""

    def wait_for_request() -> bool:
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        # A process that pytest forked may hold the supervisor's end open.
        while not poller.poll(_PARENT_CHECK_MILLISECONDS):
            if os.getppid() != supervisor:
                return False
        return lifeline.next() is not None

    try:
        _let_go_of_all_but([lifeline.fileno(), *locks])
        asked = wait_for_request()
        if not own_pids:
            processes.kill_until_gone(lambda: set(processes.descendants(os.getpid())) - {init})
        processes.send(init, signal.SIGKILL)
        # In a pid namespace this returns only when every other process in it has gone.
        processes.reap(init)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if asked:
            with contextlib.suppress(OSError):
                lifeline.send(Stopped())
            wait_for_request()
        clean_up()
    finally:
        processes.exit_now(0)


def tie_to_keeper() -> None:
    if host.is_linux():
        libc.set_parent_death_signal(signal.SIGKILL)


def serve_as_init(session: int, control: PacketSocket) -> NoReturn:
    try:
        if host.is_linux():
            libc.forbid_inspection()
        _let_go_of_all_but([control.fileno()])
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status, usage = os.wait3(0)
                if pid == session:
                    control.send(Ended(status, rlimits.usage_of(usage)))
        control.next()
    finally:
        processes.exit_now(0)
