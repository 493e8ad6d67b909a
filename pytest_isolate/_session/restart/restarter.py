"""The process that starts a new session when a test has ended the last one.

It is the pytest as it was before any conftest was loaded, so each session that it forks starts afresh.
"""

import contextlib
import signal
import tempfile
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._linux import host, libc, processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.control_messages import DeathFacts
from pytest_isolate._protocol.traces import STDERR_TAIL_CHARACTERS
from pytest_isolate._pytest_api import pytest_private

_ENDING_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
_AWAITED_SIGNALS = _ENDING_SIGNALS | {signal.SIGWINCH, signal.SIGCHLD}


class RestartState(NamedTuple):
    """What the sessions of one run have in common, and how the last one died, unless this is the first.

    `progress` and `capture` are descriptors. `started` is pytest's own record of the time.
    """

    progress: int
    capture: tuple[int, int]
    started: object
    death: DeathFacts | None = None


def fork_sessions(link: ControlClient) -> RestartState:
    """Returns in each new session. The caller's process ends as the last session did."""
    state = RestartState(_new_file(), (_new_file(), _new_file()), pytest_private.now())
    while death := fork_session(link, state):
        state = state._replace(death=death)
    return state


def fork_session(link: ControlClient, state: RestartState) -> DeathFacts | None:
    """Returns None in the new session, and here only if a test has ended it. Otherwise we end as it did."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    # Without a handler, some systems discard the signal although it is blocked.
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
    if host.is_linux():
        libc.adopt_orphans()
    death = None
    if pid := processes.fork():
        with _ending_the_process():
            wait_status, was_told_to_end = _wait_for(pid)
            if not was_told_to_end:
                death = link.ask_about_death(None, wait_status, _tail_of(state.capture[1]))
            if death is None:
                processes.end_with(wait_status)
            # The servers that its fixtures started would hold the ports that the next session needs.
            processes.kill_until_gone(lambda: processes.descendants(os.getpid()))
    else:
        # Its own group, so that a test which signals its group does not end the restarter.
        os.setpgid(0, 0)
        link.take_over()
    signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return death


def _new_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _tail_of(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - STDERR_TAIL_CHARACTERS)
    return os.pread(descriptor, STDERR_TAIL_CHARACTERS, start).decode(errors="replace")


@contextlib.contextmanager
def _ending_the_process() -> Iterator[None]:
    """No error may unwind into pytest, which would then run the tests here."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        processes.exit_now(EXIT_FAULT)


def _wait_for(session: int) -> tuple[int, bool]:
    """Passes signals on meanwhile. Returns its wait status, and whether one of them should end the run."""
    with contextlib.suppress(OSError):
        os.setpgid(session, session)
    was_told_to_end = False
    while True:
        number = signal.sigwait(_AWAITED_SIGNALS)
        if number != signal.SIGCHLD:
            was_told_to_end |= number in _ENDING_SIGNALS
            processes.send(-session, number)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == session:
                return reaped[1], was_told_to_end
