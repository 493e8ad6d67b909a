"""How a session learns that a child has passed its deadline."""

import itertools
from typing import Protocol

from pytest_isolate._supervisor.loop import Clock


class Deadline(Protocol):
    """With a `descriptor`, `has_passed` is asked when that is readable, and otherwise at every poll."""

    descriptor: int | None

    def has_passed(self) -> bool: ...

    def on_debugger(self) -> None: ...


class OwnDeadline:
    """With the marker alone, where pytest itself is the supervisor."""

    descriptor: int | None = None

    def __init__(self) -> None:
        self.start(None)

    def start(self, seconds: float | None) -> None:
        # We may not handle SIGCONT in the user's process, so any long gap counts as a pause.
        self._seconds, self._clock = seconds, Clock(itertools.count(1).__next__)

    def has_passed(self) -> bool:
        return bool(self._seconds and self._clock.now() >= self._seconds)
