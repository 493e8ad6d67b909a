"""A child's events on their way to the session."""

import pytest

from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import ChildEvent, Order
from pytest_isolate._protocol.outbox import Outbox
from pytest_isolate._pytest_api import pytest_private


class Sender:
    connection: Channel[Order]

    def __init__(self, config: pytest.Config, outbox: Outbox) -> None:
        self._config, self._outbox = config, outbox
        self._pid = 0
        self._unsent = b""

    def connect(self, connection: Channel[Order]) -> None:
        self.connection, self._pid = connection, os.getpid()

    def hold(self, event: ChildEvent) -> None:
        """It goes with the next message, but the session gets it even if we die before that."""
        self.exit_if_a_copy()
        self.queue(event)
        if not self._outbox.hold(self._unsent):
            self.send()

    def queue(self, event: ChildEvent) -> None:
        self.queue_frame(channel.frame(event))

    def queue_frame(self, frame: bytes) -> None:
        self._unsent += frame

    def send(self, *events: ChildEvent, wait: bool = False) -> None:
        """With `wait`, return only when the session has shown them."""
        self.exit_if_a_copy()
        for event in events:
            self.queue(event)
        if wait:
            self.flush_output()
        unsent, self._unsent = self._unsent, b""
        self._outbox.hold(b"")
        try:
            self.connection.send_frames(unsent)
        except OSError:
            processes.exit_now(1)  # the test has closed our end, so nothing more can be said
        if wait:
            self.connection.receive()

    def exit_if_a_copy(self) -> None:
        """The test forked, and this is the copy that returned into pytest."""
        if os.getpid() != self._pid:
            processes.exit_now(0)

    def flush_output(self) -> None:
        processes.flush_streams()
        pytest_private.flush_terminal(self._config)
