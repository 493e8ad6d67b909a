"""Init's end of the layer link: it logs changes and opened masks after the fact, when a pytest asks."""

import contextlib
import struct

from pytest_isolate._linux import inotify, libc, owner_tags, paths
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import INT_MASK, WatchedCall, bits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import layer_link
from pytest_isolate._protocol.layer_link import LayerRequest
from pytest_isolate._protocol.touch_log import Named, OpenedMask, TouchLog
from pytest_isolate._sandbox.broker.dispatch import Answer, Descriptor
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.watchers.layer_changes import LayerChanges

_WORD = struct.Struct("Q")


class LayerWatcher:
    """A handler. Without `finds_changes`, another one logs them, and this sees to the masks alone."""

    watches = tuple(WatchedCall("ioctl", bits(1, INT_MASK, request)) for request in LayerRequest)

    def __init__(self, files: Files, log: TouchLog, finds_changes: bool) -> None:
        self._files, self._log, self._finds_changes = files, log, finds_changes
        self._key = layer_link.sandbox_key(log.descriptor)
        self._changes: LayerChanges | None = None
        self._page: int | None = None
        self._queue: int | None = None
        self._masks: dict[int, str] = {}
        self._latest_pytest = self._owner_of_all = 0

    def before_mounts(self) -> None:
        self._changes = LayerChanges(self._files) if self._finds_changes else None

    def after_mounts(self, storages: dict[str, int]) -> list[int]:
        """Returns descriptors that lead out of the walls. Init keeps them, and its child must not."""
        if self._changes is None:
            return []
        self._changes.start(storages)
        return self._changes.descriptors

    def answer(self, call: Call) -> Answer:
        if call.integer(2) != self._key:
            return None
        self.look()
        if call.integer(1) == LayerRequest.START_AFRESH and self._changes and self._page is None:
            self._changes.start_afresh()
        if call.integer(1) == LayerRequest.PAGE:
            return Descriptor(os.dup(self._admit(call.pid)), close_on_exec=True)
        if call.integer(1) == LayerRequest.QUEUE:
            return Descriptor(os.dup(self._listen()), close_on_exec=True)
        return 0

    def _admit(self, pid: int) -> int:
        if self._page is None:
            self._page = libc.memory_file("pytest-isolate")
            os.ftruncate(self._page, layer_link.PAGE_BYTES)
            self._publish(layer_link.FILE_CALLS_WAIT, not self._finds_changes)
        elif not self._owner_of_all and os.access(f"/proc/{self._latest_pytest}", os.F_OK):
            self._owner_of_all = owner_tags.owner_named(layer_link.THE_RUN)
            self._publish(layer_link.IS_SHARED, True)
        if self._owner_of_all:  # for each pytest, as one reads only what is logged after it joined
            self._log.append(Named(self._owner_of_all, layer_link.THE_RUN))
        self._latest_pytest = pid
        self._publish(layer_link.OWNER, owner_tags.NOBODY)
        return self._page

    def _listen(self) -> int:
        if self._queue is None:
            self._queue = inotify.open_queue()
            layout = self._files.layout
            for path in layout.hidden if layout else ():
                with contextlib.suppress(OSError):
                    # pytest itself lists the project's folders.
                    if not (layout and paths.is_within(path, layout.project) and os.path.isdir(path)):
                        self._masks[inotify.watch(self._queue, path, inotify.OPEN)] = path
            if self._changes:
                self._changes.queue = self._queue
            self.look(everywhere=True)
        return self._queue

    def look(self, everywhere: bool = False) -> None:
        if self._page is None:
            return
        turn = os.pread(self._page, _WORD.size, layer_link.OWNER * _WORD.size).ljust(_WORD.size, b"\0")
        owner = self._owner_of_all or _WORD.unpack(turn)[0]
        # Another pytest that finds the queue empty from here on must still wait for us.
        self._publish(layer_link.QUEUE_IS_COMPLETE, False)
        events = [] if self._queue is None else inotify.take_events(self._queue)
        for watch in self._masks.keys() & {event.watch for event in events}:
            self._log.append(OpenedMask(owner, self._masks[watch]))
        is_complete = self._queue is not None
        if changes := self._changes:
            for change in changes.find_named(owner, events):
                self._log.append(change)
            everywhere |= any(event.mask & inotify.OVERFLOW for event in events)
            if everywhere or not (is_complete and changes.is_fully_watched):
                for change in changes.find_all(owner):
                    self._log.append(change)
            is_complete &= changes.is_fully_watched
        self._publish(layer_link.QUEUE_IS_COMPLETE, is_complete)

    def _publish(self, position: int, value: int) -> None:
        assert self._page is not None
        os.pwrite(self._page, _WORD.pack(value), position * _WORD.size)
