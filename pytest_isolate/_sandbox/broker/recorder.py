"""Init's end of the touch log."""

from collections.abc import Hashable

from pytest_isolate._linux import owner_tags
from pytest_isolate._linux.notifications import Call
from pytest_isolate._protocol.touch_log import TouchLog

_REMEMBERED = 20_000


class TouchRecorder:
    def __init__(self, log: TouchLog) -> None:
        self.append = log.append
        self._seen: set[tuple[int, Hashable]] = set()

    def owner_if_new(self, call: Call, subject: Hashable) -> int | None:
        """None if the caller's owner has touched this already in its present turn, as in a loop."""
        tag = owner_tags.tag_of(call.pid)
        if (tag, subject) in self._seen:
            return None
        if len(self._seen) == _REMEMBERED:
            self._seen.clear()
        self._seen.add((tag, subject))
        return owner_tags.owner_in(tag)
