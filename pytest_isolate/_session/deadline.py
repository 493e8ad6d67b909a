"""A child's deadline, as the session keeps it. The supervisor steps in only if the session is stuck too."""

import math

from pytest_isolate._linux.unpatched import time

POLL_SECONDS = 0.05
# A longer gap between two polls means that we were stopped, and then most likely so was the child.
_LONGEST_COUNTED_GAP_SECONDS = 0.25


class Deadline:
    """Counts only the time that passes while the session is watching."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self.remaining_seconds = timeout_seconds or math.inf
        self._last_tick = time.monotonic()

    def tick(self, is_counted: bool = True) -> None:
        now = time.monotonic()
        if is_counted:
            self.remaining_seconds -= min(now - self._last_tick, _LONGEST_COUNTED_GAP_SECONDS)
        self._last_tick = now

    def lift(self) -> None:
        self.remaining_seconds = math.inf

    def seconds_to_wait(self) -> float:
        return min(POLL_SECONDS, max(0.0, self.remaining_seconds))
