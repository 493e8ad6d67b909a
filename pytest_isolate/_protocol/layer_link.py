"""Asking init to log what has changed in the layer, and which masks were opened, since it last looked.

The layer does not say who did it. So a page of shared memory names the owner whose turn it is, and a pytest
has init look before each new turn. It holds init's inotify queue, and asks only if something waits there.

A request is an ioctl that the broker answers. It finds the caller's own sandbox, and needs no socket.
"""

import array
import contextlib
import fcntl
import functools
import mmap
import termios
from enum import IntEnum
from types import SimpleNamespace

from pytest_isolate._linux.unpatched import os

THE_RUN = "the run"  # the owner of all, where several pytests share a layer
# The positions of the page's 64-bit words.
OWNER, QUEUE_IS_COMPLETE, FILE_CALLS_WAIT, IS_SHARED = range(4)
PAGE_BYTES = 4 * 8
_KEYS = 2**31
_fcntl = SimpleNamespace(ioctl=fcntl.ioctl)  # out of the reach of fake file systems


class LayerRequest(IntEnum):
    """No driver has these numbers."""

    PAGE = 0x3F150100
    QUEUE = 0x3F150101
    LOOK = 0x3F150102
    START_AFRESH = 0x3F150103


def sandbox_key(log: int) -> int:
    """The argument of each request, so that the init of a sandbox around this one does not answer."""
    return os.fstat(log).st_ino % _KEYS


def _ask(descriptor: int, key: int, request: LayerRequest) -> int:
    while True:
        with contextlib.suppress(InterruptedError):
            return int(_fcntl.ioctl(descriptor, request, key))


def start_afresh(log_inode: int) -> None:
    """What the layer holds now is no change. Init agrees only until the first pytest has come."""
    with contextlib.suppress(OSError), open(os.devnull, "rb") as any_file:
        _ask(any_file.fileno(), log_inode % _KEYS, LayerRequest.START_AFRESH)


class LayerLink:
    """Without namespaces, and outside the walls, it never connects and does nothing."""

    def __init__(self) -> None:
        self._page: memoryview | None = None
        self._queue: int | None = None
        self._waiting_bytes = array.array("i", [0])

    def connect(self, log: int) -> None:
        """`log` is the descriptor of the touch log."""
        with contextlib.suppress(OSError):
            file = _ask(log, key := sandbox_key(log), LayerRequest.PAGE)
            self._ask = functools.partial(_ask, log, key)
            self._page = memoryview(mmap.mmap(file, PAGE_BYTES)).cast("Q")
            os.close(file)

    def listen(self) -> None:
        """Without this, masks are not watched, and each look walks the layer."""
        if self._page is not None:
            with contextlib.suppress(OSError):
                self._queue = self._ask(LayerRequest.QUEUE)

    @property
    def do_file_calls_wait(self) -> bool:
        return self._page is None or bool(self._page[FILE_CALLS_WAIT])

    def begin_turn(self, owner: int) -> None:
        if self._page is not None:
            self._page[OWNER] = owner

    def is_turn_of(self, owner: int) -> bool:
        """Where pytests share the layer, turns overlap, and each overwrites the others' name."""
        return self._page is not None and (self._page[OWNER] == owner or bool(self._page[IS_SHARED]))

    def put_down_to(self, owner: int) -> None:
        """Returns once all that has happened since the last look is in the log as this owner's."""
        if self._page is not None:
            self._page[OWNER] = owner
            with contextlib.suppress(OSError):
                if not (self._is_queue_empty() and self._page[QUEUE_IS_COMPLETE]):
                    self._ask(LayerRequest.LOOK)

    def _is_queue_empty(self) -> bool:
        if self._queue is None:
            return False
        try:
            _fcntl.ioctl(self._queue, termios.FIONREAD, self._waiting_bytes)
        except OSError:
            return False  # a test has closed it
        return not self._waiting_bytes[0]


LAYER = LayerLink()  # a process lies in one sandbox
