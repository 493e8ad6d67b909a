"""The supervisor's signals. The sandbox has its own session, so the terminal's signals reach only us."""

import contextlib
import os
import signal
import threading
from typing import Any

_FATAL = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CAUGHT = (*_FATAL, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)


class Signals:
    """Turns signals into bytes on a descriptor. Until `listen`, they wait.

    `first_fatal` is the number of the first one that asked us to stop, or 0.
    """

    def __init__(self) -> None:
        self.first_fatal = self.continuations = 0
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        self._handlers: dict[int, Any] = {}
        self._pipe: tuple[int, ...] = ()

    def listen(self) -> int:
        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        if threading.current_thread() is threading.main_thread():
            for number in _CAUGHT:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return self._pipe[0]

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGCONT:
            self.continuations += 1
            return
        if number in _FATAL:
            self.first_fatal = self.first_fatal or number
        with contextlib.suppress(BlockingIOError):
            os.write(self._pipe[1], bytes([number]))

    def take(self) -> bytes:
        return os.read(self._pipe[0], 64)

    def stop_until_continued(self) -> None:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._note)

    def exit_on_later_interrupt(self, status: int) -> None:
        """After `restore`, pytest would only print a traceback, or swallow the interrupt."""
        if signal.SIGINT in self._handlers:
            self._handlers[signal.SIGINT] = lambda *_: os._exit(status)

    def restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for end in self._pipe:
            os.close(end)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
