"""What a pytest is busy with. It posts that in a file, which the supervisor reads now and then.

A message would wake the supervisor for every test, which costs the sender a fifth of a trivial one.
"""

import itertools
from typing import Any, NamedTuple

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol import packets
from pytest_isolate._protocol.codec import ProtocolError

MAX_NAME_CHARACTERS = 2000
POLL_SECONDS = 0.05


class Activity(NamedTuple):
    """The name that an error would carry, and the same in words."""

    name: str
    words: str
    timeout_seconds: float | None

    def to_plain(self) -> list[object]:
        return [self.name[:MAX_NAME_CHARACTERS], self.words[:MAX_NAME_CHARACTERS], self.timeout_seconds]

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Activity":
        name, words, seconds = packets.field(message, "activity", list)
        if not (isinstance(name, str) and isinstance(words, str)):
            raise ProtocolError
        return cls(name, words, Limits(timeout_seconds=seconds).timeout_seconds)


STARTING = Activity("session", "starting", None)


class ActivityFile:
    """Either side's view of the file. Its first line is the latest post."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # Doing the same thing again is news too, as it starts the clock afresh.
        self._serials = itertools.count()
        self._seen = b""

    def post(self, activity: Activity) -> None:
        line = packets.encode("doing", serial=next(self._serials), activity=activity.to_plain())
        os.pwrite(self.descriptor, line, 0)

    def news(self) -> Activity | None:
        """None if nothing has been posted since the last look, or nothing that makes sense."""
        line = os.pread(self.descriptor, packets.MAX_MESSAGE_BYTES, 0).partition(b"\n")[0]
        if line == self._seen:
            return None
        self._seen = line
        try:
            return Activity.from_message(packets.decode(line) or {})
        except (ValueError, TypeError, OverflowError):
            return None
