"""The locks of buffered streams, which a fork copies as they are, even while another thread holds one."""

import contextlib
import io
import sys
from collections.abc import Iterator

from pytest_isolate._child.after_fork import log_handlers


class _Discard(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        return len(data)


def _shared_streams() -> Iterator[object]:
    yield from (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    yield from (getattr(handler, "stream", None) for handler in log_handlers.existing())


def reset(*others: object) -> None:
    """In a child. What the threads had written but not flushed is the session's to write, and is dropped."""
    for stream in (*_shared_streams(), *others):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):
                _reset(stream)


def _reset(stream: io.TextIOWrapper) -> None:
    buffer = stream.buffer
    if type(buffer) is io.BufferedWriter and not buffer.raw.closed:
        raw = buffer.raw
        # Initialising a buffer again is the one way to give it a new lock.
        io.BufferedWriter.__init__(buffer, _Discard())
        try:
            stream.flush()
        finally:
            io.BufferedWriter.__init__(buffer, raw)
