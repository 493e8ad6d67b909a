"""What the kept files held when a private worker started, by which its own writes are told from the rest.

The worker takes the notes, as the controller may write between any look of ours and the worker's copy.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable

from pytest_isolate._linux import trees
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.worker_messages import Content, FirstContents

_CHUNK_BYTES = 2**20


def note(paths: Iterable[str], notes: int) -> None:
    """In the worker's sandbox, before any project code runs there."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                with trees.closing(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as file:
                    found[path] = Content(status.st_mtime_ns, status.st_size, digest(file, status.st_size))
    with open(notes, "wb") as stream:
        stream.write(codec.encode(FirstContents(found)))


def read(notes: int) -> dict[str, Content] | None:
    """None if the worker ended before it had taken them."""
    decoder = codec.Decoder[FirstContents](FirstContents)
    message = decoder.decode_or_none(os.pread(notes, _CHUNK_BYTES, 0))
    return None if message is None else message.by_path


def digest(file: int, length: int) -> str:
    """Of the file's first `length` bytes."""
    hashed, position = hashlib.sha256(), 0
    while position < length and (chunk := os.pread(file, min(_CHUNK_BYTES, length - position), position)):
        hashed.update(chunk)
        position += len(chunk)
    return hashed.hexdigest()
