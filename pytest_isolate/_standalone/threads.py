"""Python waits for every non-daemon thread before it exits, and a test may have left one that never ends."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection

PATIENCE_SECONDS = 3.0
_UNWINDING_SECONDS = 0.1


class _Overdue(BaseException):
    pass


def running() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if not thread.daemon}


def limit_wait_at_exit(earlier: Collection[threading.Thread], on_exit: Callable[[], object]) -> None:
    """Call this once the tests are over. The exit status and the exit handlers stay as they are."""
    wait = vars(threading)["_shutdown"]  # the interpreter calls it by this name
    left = running().difference(earlier, [threading.current_thread()])

    def give_up(*_: object) -> None:
        raise _Overdue

    def wait_briefly() -> None:
        on_exit()
        if not any(thread.is_alive() for thread in left):
            wait()
            return
        signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS)
            wait()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except _Overdue:
            _stop(running() - {threading.current_thread()})

    vars(threading)["_shutdown"] = wait_briefly


def _stop(threads: Collection[threading.Thread]) -> None:
    """Python aborts at exit if a thread that it has frozen holds the lock of standard output."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        for thread in threads:
            ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        time.sleep(_UNWINDING_SECONDS)
