"""A child's events on their way to the session."""

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import channel
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import ChildEvent, Order


class Sender:
    def __init__(self, connection: Channel[Order], config: pytest.Config) -> None:
        self.connection, self._config = connection, config
        self._pid = os.getpid()
        self._unsent = b""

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
