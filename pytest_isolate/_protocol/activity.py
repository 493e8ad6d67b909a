"""What a pytest is busy with. It posts that in a file, which the supervisor reads now and then.

A message would wake the supervisor for every test, which costs the sender a fifth of a trivial one.
"""

from typing import NamedTuple

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol import codec, packets

MAX_NAME_CHARACTERS = 2000
POLL_SECONDS = 0.05


class OwnTest(NamedTuple):
    """A test that a pytest runs in its own process, and that a new pytest can report if this one dies."""

    limits: Limits
    xfail_reason: str | None
    started: float


class Activity(NamedTuple):
    """The name that an error would carry, and the same in words. `in_child` marks a forked test.

    `is_test` is set while a test runs, but not in its wide fixtures.
    """

    name: str
    words: str
    timeout_seconds: float | None
    test: OwnTest | None = None
    in_child: bool = False
    is_test: bool = False

    def shortened(self) -> "Activity":
        return Activity(self.name[:MAX_NAME_CHARACTERS], self.words[:MAX_NAME_CHARACTERS], *self[2:])


class Doing(NamedTuple):
    """The serial makes doing the same thing again news too, as that starts the clock afresh."""

    serial: int
    activity: Activity


_DECODER: codec.Decoder[Doing] = codec.Decoder(Doing)
STARTING = Activity("session", "starting", None)


class ActivityFile:
    """Either side's view of the file. Its first line is the latest post, whose number is `serial`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.serial = 0
        self._seen = b""

    def post(self, activity: Activity) -> None:
        self.serial += 1
        line = packets.line_of(Doing(self.serial, activity.shortened()))
        os.pwrite(self.descriptor, line, 0)

    def news(self) -> Activity | None:
        """None if nothing has been posted since the last look, or nothing that makes sense."""
        line = os.pread(self.descriptor, packets.MAX_MESSAGE_BYTES, 0).partition(b"\n")[0]
        if line == self._seen:
            return None
        self._seen = line
        post = _DECODER.decode_or_none(line)
        if post is None:
            return None
        self.serial = post.serial
        return post.activity
