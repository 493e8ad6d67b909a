"""Hearing from the kernel of the names that appear in folders."""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._linux import host, libc
from pytest_isolate._linux.unpatched import os

_ATTRIB, _MOVED_TO, _CREATE = 0x4, 0x80, 0x100
_OVERFLOW, _IGNORED, _ISDIR = 0x4000, 0x8000, 0x40000000
_ONLYDIR, _DONT_FOLLOW = 0x1000000, 0x2000000
_HEADER = struct.Struct("iIII")


class Event(NamedTuple):
    """`name` has appeared in the folder of `watch`, or has new permissions."""

    watch: int
    mask: int
    name: str

    @property
    def is_folder(self) -> bool:
        return bool(self.mask & _ISDIR)

    @property
    def ends_watch(self) -> bool:
        return bool(self.mask & _IGNORED)

    @property
    def follows_lost_events(self) -> bool:
        return bool(self.mask & _OVERFLOW)


def most_watches() -> int:
    """For all the processes of this user together."""
    return int(host.read_or("/proc/sys/fs/inotify/max_user_watches", "0"))


def open_queue() -> int:
    return libc.inotify_queue(os.O_NONBLOCK | os.O_CLOEXEC)


def watch(queue: int, folder: str) -> int:
    """A folder keeps its number when it is moved."""
    return libc.inotify_watch(queue, folder, _ATTRIB | _MOVED_TO | _CREATE | _ONLYDIR | _DONT_FOLLOW)


def take_events(queue: int) -> Iterator[Event]:
    with contextlib.suppress(BlockingIOError):
        while data := os.read(queue, 2**16):
            position = 0
            while position < len(data):
                number, mask, _, length = _HEADER.unpack_from(data, position)
                position += _HEADER.size + length
                yield Event(number, mask, os.fsdecode(data[position - length : position].rstrip(b"\0")))
        raise OSError("the queue has been closed")
