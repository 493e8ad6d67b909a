"""The log of what the processes in a sandbox touch, one event to a line.

Init appends an event before it lets the call go on or, for the layer, when it is asked to look. So a session
learns that a test touched nothing from one read that returns nothing.
"""

import fcntl
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest
from typing import Literal, NamedTuple

from pytest_isolate._linux.owner_tags import NOBODY
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._model.requests import Reason
from pytest_isolate._protocol import codec

MAX_BYTES = 256 * 2**20
RESTORER = 1  # the owner of the changes that undo a child's
_READ_BYTES = 2**16
_CLOCK_TICK_NS = 20 * 10**6
Version = tuple[int, int, int]  # a file's mode, size and time of modification


class Named(NamedTuple):
    """An owner that is not a test. `nodeid` is where an entry of --isolate-accept would say that it lies."""

    owner: int
    name: str
    nodeid: str = ""


class Changing(NamedTuple):
    """This file was `before` as the owner came to it, and may differ now. The user knows it as `on_host`.

    `may_keep_version` marks a rewrite so soon after the last one that the version may not show it.
    """

    owner: int
    path: str
    on_host: str
    before: Version | None
    may_keep_version: bool = False


class Refused(NamedTuple):
    """`target` is HOST:PORT, a Unix socket or, for a lookup, a name. `closed` is by `network=False`."""

    owner: int
    target: str
    kind: Literal["service", "datagram", "lookup", "closed"]


class RefusedChange(NamedTuple):
    """To a file that was there before, where no layer can take it.

    `is_needed` says that a layer would have taken it, and `copy_flags` ask for a copy that would.
    """

    owner: int
    path: str
    pid: int
    is_needed: bool = False
    copy_flags: str = ""


class OpenedMask(NamedTuple):
    """A hidden file, which reads as empty."""

    owner: int
    path: str


class Sought(NamedTuple):
    """Python could not look up this name. A resolver's query lacks the port, and may add a domain."""

    owner: int
    name: str
    port: int


class Dialled(NamedTuple):
    """An allowed service, whether or not it answered."""

    owner: int
    service: str


class Left(NamedTuple):
    """By a wide fixture of a shared child. These are killed with the child, before anyone could look."""

    owner: int
    commands: list[str]


class Requested(NamedTuple):
    """The sender is about to change this file, and says that the user asked for that."""

    path: str
    reason: Reason


class Full(NamedTuple):
    """No more is logged."""

    owner: int = 0


Event = Named | Changing | Refused | RefusedChange | OpenedMask | Sought | Dialled | Left | Requested | Full
_DECODER: codec.Decoder[Event] = codec.Decoder(Event)


def version_of(path: str) -> Version | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_mode, status.st_size, status.st_mtime_ns


def is_recent(version: Version | None) -> bool:
    """Two writes within one tick of the kernel's clock leave the same time on a file."""
    return version is not None and abs(time.time_ns() - version[2]) < _CLOCK_TICK_NS


def differs_now(change: Changing) -> bool:
    return _differs(change, version_of(change.path))


def _differs(change: Changing, after: Version | None) -> bool:
    return after != change.before or change.may_keep_version


class TouchLog:
    """Either side's view of the log. A reader starts at what is its end now."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        status = os.fstat(descriptor)
        self.identity, self._position = (status.st_dev, status.st_ino), status.st_size
        self._unfinished = b""
        self._changes: defaultdict[int, dict[str, Changing]] = defaultdict(dict)
        # For a path, each event with which it passed to or from an owner that is no test.
        self._handovers: dict[str, list[Changing]] = {}
        self._refusals: defaultdict[int, dict[Refused | Sought, None]] = defaultdict(dict)
        self._dialled: defaultdict[int, set[str]] = defaultdict(set)
        self.refused_changes: dict[int, list[RefusedChange]] = {}
        self.opened_masks: list[OpenedMask] = []
        # These two outlast a test's turn, as a later skip may depend on them.
        self.masks: defaultdict[int, set[str]] = defaultdict(set)
        self.services: defaultdict[int, set[str]] = defaultdict(set)
        self.names: dict[int, Named] = {}
        self.left: dict[int, list[str]] = {}
        self.requested: dict[str, set[Reason]] = {}
        self.is_full = False
        # What the hooks of xdist's controller were refused concerns its workers' tests.
        for line in re.findall(rb'(?m)^\["RefusedChange",0,.*', os.pread(descriptor, self._position, 0)):
            if isinstance(event := _DECODER.decode_or_none(line), RefusedChange):
                self.refused_changes.setdefault(NOBODY, []).append(event)

    def append(self, event: Event) -> None:
        try:
            # A test may have closed the descriptor, and opened a file of its own under that number.
            status = os.fstat(self.descriptor)
            if (status.st_dev, status.st_ino) == self.identity and status.st_size < MAX_BYTES:
                line = codec.encode(event) + b"\n"
                is_last = status.st_size + len(line) >= MAX_BYTES
                os.write(self.descriptor, line + (codec.encode(Full()) + b"\n" if is_last else b""))
        except OSError:
            pass  # the call that is being logged must not fail for it

    def catch_up(self) -> None:
        while self._position < 2 * MAX_BYTES and (
            data := os.pread(self.descriptor, _READ_BYTES, self._position)
        ):
            self._position += len(data)
            *lines, rest = (self._unfinished + data).split(b"\n")
            self._unfinished = rest[-_READ_BYTES:]
            for event in map(_DECODER.decode_or_none, lines):
                match event:
                    case Changing():
                        self._changes[event.owner].setdefault(event.path, event)
                        self._note_handover(event)
                    case Refused() | Sought():
                        self._refusals[event.owner][event] = None
                        if isinstance(event, Refused) and event.kind == "service":
                            self.services[event.owner].add(event.target)
                    case RefusedChange():
                        self.refused_changes.setdefault(event.owner, []).append(event)
                    case OpenedMask():
                        self.opened_masks.append(event)
                        self.masks[event.owner].add(event.path)
                    case Dialled():
                        self._dialled[event.owner].add(event.service)
                    case Named():
                        self.names[event.owner] = event
                    case Left():
                        self.left[event.owner] = event.commands
                    case Requested():
                        self.requested.setdefault(event.path, set()).add(event.reason)
                    case Full():
                        self.is_full = True

    def is_test(self, owner: int) -> bool:
        return owner != NOBODY and owner not in self.names

    def _note_handover(self, event: Changing) -> None:
        earlier = self._handovers.get(event.path)
        if earlier and earlier[-1].owner == event.owner:
            return
        if not self.is_test(event.owner) or (earlier and not self.is_test(earlier[-1].owner)):
            self._handovers.setdefault(event.path, []).append(event)

    def has_events(self, owner: int) -> bool:
        return (
            owner in self._changes
            or owner in self._refusals
            or owner in self._dialled
            or owner in self.refused_changes
        )

    def forget(self, owner: int) -> None:
        self._changes.pop(owner, None)
        self._refusals.pop(owner, None)
        self._dialled.pop(owner, None)
        self.refused_changes.pop(owner, None)

    def changed_files(self, owner: int, has_changed: Callable[[Changing], bool] = differs_now) -> list[str]:
        """A file that was made and removed again is no change, nor is one that was only opened."""
        restored = () if self.is_test(owner) else self._changes.get(RESTORER, ())
        changes = [
            one for one in self._changes.get(owner, {}).values() if one.path in restored or has_changed(one)
        ]
        if not self.is_test(owner):
            changes = [one for one in changes if self._is_own_change(one, has_changed)]
        return sorted({one.on_host for one in changes} - self.requested.keys())

    def _is_own_change(self, first: Changing, has_changed: Callable[[Changing], bool]) -> bool:
        """Only a test is judged as it ends. What another owner left is what the next one found."""

        def differs(start: Changing, end: Changing | None) -> bool:
            return _differs(start, end.before) if end else has_changed(start)

        events = self._handovers.get(first.path, [])
        spans = [span for span in zip_longest(events, events[1:]) if span[0].owner == first.owner]
        return not spans or (any(differs(*span) for span in spans) and differs(first, spans[-1][1]))

    def refusals(self, owner: int) -> list[Refused]:
        """In the order in which they came. A lookup whose port is known counts as that service."""
        events = self._refusals.get(owner, {})
        sought: defaultdict[str, list[Refused]] = defaultdict(list)
        for one in events:
            if isinstance(one, Sought):
                target = f"{one.name}:{one.port}" if one.port else one.name
                sought[one.name].append(Refused(owner, target, "service" if one.port else "lookup"))
        found: list[Refused] = []
        for one in events:
            if isinstance(one, Refused):
                found += _as_sought(one, sought) if one.kind == "lookup" else [one]
        return list(dict.fromkeys(found))

    def dialled(self, owner: int) -> set[str]:
        """A service whose name does not resolve is only ever looked up."""
        sought = (one for one in self._refusals.get(owner, {}) if isinstance(one, Sought))
        return {*self._dialled.get(owner, ()), *(f"{one.name}:{one.port}" for one in sought)}

    def all_refusals(self) -> list[Refused]:
        return [one for owner in self._refusals for one in self.refusals(owner)]


def _as_sought(lookup: Refused, sought: dict[str, list[Refused]]) -> list[Refused]:
    """A resolver adds a search domain to a short name, and init takes it off again, even from a long one."""
    names = [lookup.target] if lookup.target in sought else sought
    longer = (name for name in names if f"{name}.".startswith(f"{lookup.target}."))
    return [one for name in longer for one in sought[name]] or [lookup]


def words_for(refused: Refused) -> str:
    return f"{refused.target} (UDP)" if refused.kind == "datagram" else refused.target
