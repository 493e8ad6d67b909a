"""faulthandler's timer. A child that inherits it armed hangs for good when pytest cancels it."""

import contextlib
import faulthandler
import functools
from collections.abc import Callable, Iterator
from typing import Any

from pytest_isolate._linux.unpatched import time

_arm, _cancel = faulthandler.dump_traceback_later, faulthandler.cancel_dump_traceback_later


class FaulthandlerTimer:
    """faulthandler cannot be asked how it was armed, so this takes note of each call."""

    def __init__(self) -> None:
        self._arm_again: Callable[[], None] | None = None

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        @functools.wraps(_arm)
        def arm(timeout: float, repeat: bool = False, *given: Any, **named: Any) -> None:
            _arm(timeout, repeat, *given, **named)
            due = time.monotonic() + timeout

            def arm_again() -> None:
                remaining = due - time.monotonic()
                if repeat or remaining > 0.001:
                    _arm(timeout if repeat else remaining, repeat, *given, **named)

            self._arm_again = arm_again

        @functools.wraps(_cancel)
        def cancel() -> None:
            self._arm_again = None
            _cancel()

        vars(faulthandler).update(dump_traceback_later=arm, cancel_dump_traceback_later=cancel)
        try:
            yield
        finally:
            vars(faulthandler).update(dump_traceback_later=_arm, cancel_dump_traceback_later=_cancel)

    def pause(self) -> None:
        _cancel()

    def resume(self) -> None:
        if self._arm_again:
            with contextlib.suppress(OSError, ValueError):  # its file may have been closed
                self._arm_again()
