"""Telling a person's edit of a file that a test made from the tests' own writes.

The broker opens such a file for every test that writes it, and inotify says when a writer has closed it.
Once the last has, the file's size and time go into the journal, and any other value is somebody's edit.
"""

import contextlib
import fcntl
from dataclasses import dataclass

from pytest_isolate._linux import inotify, libc
from pytest_isolate._linux.libc import Identity
from pytest_isolate._linux.unpatched import os
from pytest_isolate._sandbox.broker.dispatch import Broker
from pytest_isolate._sandbox.files.made_files import Edited, MadeFilesJournal, Written

_UNCOUNTED = 2**62  # writers, of whom only a lease can tell that they have gone


@dataclass(eq=False)
class _Watched:
    identity: Identity
    writers: int = 0


class Edits:
    """A file that cannot be watched, as when the user's watches have run out, stays the tests' own."""

    def __init__(self, broker: Broker, journal: MadeFilesJournal) -> None:
        self._broker, self._journal = broker, journal
        self._queue: int | None = None
        self._by_watch: dict[int, _Watched] = {}
        self._by_identity: dict[Identity, _Watched] = {}
        self._just_closed: set[_Watched] = set()

    def watch(self, path: str, identity: Identity, is_open: bool | None = None) -> None:
        """`is_open` says whether a test is writing it, if that is known."""
        with contextlib.suppress(OSError):
            if self._queue is None:
                self._queue = inotify.open_queue()
                self._broker.when_readable(self._queue, self._take_events)
                self._journal.hears_of_edits = True
            number = inotify.watch(self._queue, path, inotify.CLOSE_WRITE)
            watched = _Watched(identity, _UNCOUNTED if is_open is None else int(is_open))
            self._by_watch[number] = self._by_identity[identity] = watched
            self.note_change(identity)
            if is_open is None:
                self._settle({watched})

    def stop_watching(self, identity: Identity) -> None:
        """For a file that tests can now write without the broker."""
        if watched := self._by_identity.pop(identity, None):
            self._journal.note(Written(watched.identity, None))

    def note_writer(self, identity: Identity) -> None:
        if watched := self._by_identity.get(identity):
            watched.writers += 1
            if watched.writers == 1:
                self._journal.note(Written(identity, None))

    def note_change(self, identity: Identity) -> None:
        """What the file is now, the tests have made it."""
        watched = self._by_identity.get(identity)
        if watched and not watched.writers and (path := self._journal.path_of(identity)):
            self._journal.note(Written(identity, libc.file_status(path).version))

    def _take_events(self) -> None:
        self._settle(self._count_closes())

    def look_again(self) -> None:
        """The kernel tells of a close a moment before the file ceases to have that writer."""
        if self._just_closed:
            unsure, self._just_closed = self._just_closed, set()
            self._settle(unsure)

    def _settle(self, unsure: set[_Watched]) -> None:
        """The kernel merges like events that follow one another, so a count may be too high."""
        while idle := {one for one in unsure if one.writers and self._is_idle(one)}:
            # Their last closes may have come since we looked, and must not be taken for a person's.
            unsure = self._count_closes()
            for one in idle:
                one.writers = 0
                with contextlib.suppress(OSError):
                    self.note_change(one.identity)

    def _is_idle(self, watched: _Watched) -> bool:
        with contextlib.suppress(OSError):
            path = self._journal.path_of(watched.identity)
            return path is not None and not _has_writer(path)
        return False

    def _count_closes(self) -> set[_Watched]:
        assert self._queue is not None
        closed = set()
        for event in inotify.take_events(self._queue):
            watched = self._by_watch.get(event.watch)
            is_current = watched is not None and self._by_identity.get(watched.identity) is watched
            if watched and event.mask & inotify.IGNORED:
                del self._by_watch[event.watch]
                if is_current:
                    del self._by_identity[watched.identity]
            elif watched and is_current:
                closed.add(watched)
                with contextlib.suppress(OSError):
                    self._on_close(watched)
        self._just_closed |= closed
        return closed

    def _on_close(self, watched: _Watched) -> None:
        if watched.writers:
            watched.writers -= 1
            self.note_change(watched.identity)
        else:
            self._journal.note(Edited(watched.identity))


def _has_writer(path: str) -> bool:
    """Only a file that nobody is writing gets a read lease. Raises OSError where there are no leases."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
