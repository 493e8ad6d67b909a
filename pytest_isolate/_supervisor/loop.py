"""The supervisor's loop: callbacks for descriptors and timers, on a clock that stands still in a pause."""

import heapq
import itertools
import selectors
from collections.abc import Callable
from typing import Any

from pytest_isolate._linux.unpatched import time

Callback = Callable[[], object]

_LONGEST_WAIT_SECONDS = 0.05
_NOTICEABLE_PAUSE_SECONDS = 0.2
# A frozen cgroup, as under `docker pause`, is thawed without a signal. Load alone never delays us this long.
_SURE_PAUSE_SECONDS = 3.0


class Clock:
    """`continuations` counts the SIGCONTs that this process has had. Look at it often."""

    def __init__(self, continuations: Callable[[], int]) -> None:
        self._continuations, self._continuations_seen = continuations, 0
        self._seconds, self._last_look = 0.0, time.monotonic()
        self._cpu_seconds = time.process_time()

    def now(self) -> float:
        """Seconds since the clock was made, less those for which this process was paused."""
        look, continuations = time.monotonic(), self._continuations()
        gap = look - self._last_look
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        idle = gap - (self._cpu_seconds - before)
        was_continued = continuations != self._continuations_seen
        is_pause = idle > (_NOTICEABLE_PAUSE_SECONDS if was_continued else _SURE_PAUSE_SECONDS)
        self._seconds += _LONGEST_WAIT_SECONDS if is_pause else gap
        self._last_look, self._continuations_seen = look, continuations
        return self._seconds


class EventLoop:
    """Callbacks must not block."""

    def __init__(self, continuations: Callable[[], int]) -> None:
        # Unlike epoll, poll holds no descriptor that a fork would inherit.
        self._selector = selectors.PollSelector()
        self._timers: list[tuple[float, int, Callback]] = []
        self._serials = itertools.count()
        self.now = Clock(continuations).now
        self._is_stopped = False

    def watch(self, source: Any, callback: Callback, events: int = selectors.EVENT_READ) -> None:
        """Call back whenever `source`, a descriptor or a socket, is ready. Unwatch it before closing it."""
        self._selector.register(source, events, callback)

    def unwatch(self, source: Any) -> None:
        self._selector.unregister(source)

    def after(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (self.now() + seconds, next(self._serials), callback))

    def every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            callback()
            self.after(seconds, repeat)

        self.after(seconds, repeat)

    def stop(self) -> None:
        self._is_stopped = True

    def run(self) -> None:
        while not self._is_stopped:
            until_timer = self._timers[0][0] - self.now() if self._timers else _LONGEST_WAIT_SECONDS
            for key, _ in self._selector.select(min(until_timer, _LONGEST_WAIT_SECONDS)):
                # An earlier callback may have unwatched it.
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            now = self.now()
            while not self._is_stopped and self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
