"""Hearing from the kernel of what happens to files. The names are those of inotify(7)."""

import array
import struct
import termios
from fcntl import ioctl
from typing import NamedTuple

from pytest_isolate._linux import libc
from pytest_isolate._linux.unpatched import os

MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x2, 0x4, 0x8, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, ONLYDIR = 0x4000, 0x8000, 0x1000000
EXCL_UNLINK = 0x4000000
_DONT_FOLLOW, _MASK_ADD = 0x2000000, 0x20000000
_HEADER = struct.Struct("iIII")


class Event(NamedTuple):
    """`name` is empty where it concerns what is watched, and not an entry in it."""

    watch: int
    mask: int
    name: str


def open_queue() -> int:
    return libc.inotify_queue(os.O_NONBLOCK | os.O_CLOEXEC)


def watch(queue: int, path: str, events: int) -> int:
    """Adds to the events that are watched there. A file keeps its number when it is moved."""
    return libc.inotify_watch(queue, path, events | _DONT_FOLLOW | _MASK_ADD)


def take_events(queue: int) -> list[Event]:
    """Those that are waiting now, however fast more come."""
    size = array.array("i", [0])
    ioctl(queue, termios.FIONREAD, size)
    data, position, events = os.read(queue, size[0]) if size[0] else b"", 0, []
    while position < len(data):
        number, mask, _, length = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        events.append(Event(number, mask, os.fsdecode(data[position - length : position].rstrip(b"\0"))))
    return events
