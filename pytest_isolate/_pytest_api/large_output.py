"""Captured output that is too large to read in one piece."""

import codecs
import itertools
from collections.abc import Callable, Iterator

import pytest

from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol.child_messages import Printed
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.serialisation import MAX_TEXT_CHARACTERS, truncation_notice

_PIECE_BYTES = 64 * 1024
# A text is copied several times on its way into a message.
_SHARE_OF_MEMORY_LIMIT = 32


def _pieces(descriptor: int, start: int, end: int) -> Iterator[str]:
    blocks = (os.pread(descriptor, min(_PIECE_BYTES, end - at), at) for at in range(start, end, _PIECE_BYTES))
    return codecs.iterdecode(blocks, "utf-8", "replace")


def _kept_pieces(descriptor: int, size: int) -> Iterator[str]:
    """Only the two ends of a flood."""
    if size <= MAX_TEXT_CHARACTERS:
        return _pieces(descriptor, 0, size)
    kept = MAX_TEXT_CHARACTERS // 64
    notice = truncation_notice(size - 2 * kept)
    return itertools.chain(_pieces(descriptor, 0, kept), [notice], _pieces(descriptor, size - kept, size))


def truncate_floods(config: pytest.Config) -> None:
    pytest_private.divert_large_capture(
        config, MAX_TEXT_CHARACTERS, lambda *file: "".join(_kept_pieces(*file))
    )


def send_in_pieces(config: pytest.Config, memory_bytes: int, send: Callable[[Printed], None]) -> None:
    """In a child, whose memory limit is not meant for our copies of what it printed."""

    def send_ahead(descriptor: int, size: int) -> str:
        placeholder = (
            f"[pytest-isolate passed {size} bytes of output to the session as {os.urandom(4).hex()}]"
        )
        for piece in _kept_pieces(descriptor, size):
            send(Printed(placeholder, piece))
        return placeholder

    threshold = min(memory_bytes // _SHARE_OF_MEMORY_LIMIT, MAX_TEXT_CHARACTERS)
    pytest_private.divert_large_capture(config, threshold, send_ahead)
