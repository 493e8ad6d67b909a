"""Finding what has changed in the layer, from the folders that store its writes."""

import contextlib
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pytest_isolate._linux import inotify
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.touch_log import Changing, Version
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.watchers.file_changes import is_listed

_NAMING = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
# A write through a mapping shows only as its file is closed.
_WRITING = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE
_NEW_CONTENT = inotify.MODIFY | inotify.CREATE | inotify.MOVED_TO


@dataclass(eq=False)
class _Folder:
    """`path` is what tests see, `upper` stores their writes, and `lower` is the host's folder, if it has one.

    `files` holds each version as it was last seen, and whether it was recent then.
    """

    path: str
    upper: str
    lower: str | None
    exists: bool = True
    files: dict[str, tuple[Version | None, bool]] = field(default_factory=dict)
    folders: dict[str, "_Folder"] = field(default_factory=dict)


class LayerChanges:
    """Made in init, before the mounts cover the host's folders. No other process may keep `descriptors`."""

    def __init__(self, files: Files) -> None:
        assert files.view is not None
        self._files, self._view = files, files.view
        self._lower: dict[str, int] = {}
        for place, access in self._view.places.items():
            if access is Access.LAYER:
                with contextlib.suppress(OSError):  # mounting it will tell
                    self._lower[place] = os.open(place, os.O_PATH)
        self.descriptors = [*self._lower.values()]
        self._tops: list[_Folder] = []
        self._watched: dict[int, _Folder] = {}
        self.queue: int | None = None
        self.is_fully_watched = True

    def start(self, storages: dict[str, int]) -> None:
        """Once the mounts stand. What the layer holds by then is no change."""
        view, kept = self._view, {name: os.dup(storages[name]) for name in ("layers", "folders")}
        self.descriptors += kept.values()
        for place, access in view.places.items():
            store = view.store(place)
            if store and (access in (Access.LAYER, Access.SPLIT) or place in view.layout.homes):
                lower = f"/proc/self/fd/{self._lower[place]}" if place in self._lower else None
                self._tops.append(_Folder(place, f"/proc/self/fd/{kept[store[0]]}/{store[1]}", lower))
        self.start_afresh()

    def start_afresh(self) -> None:
        for _ in self.find_all(owner=0):
            pass

    def find_all(self, owner: int) -> Iterator[Changing]:
        return self._look(owner, [entry for top in self._tops for entry in self._entries(top)], set())

    def find_named(self, owner: int, events: Iterable[inotify.Event]) -> Iterator[Changing]:
        named, rewritten = set(), set()
        for event in events:
            if event.mask & inotify.IGNORED:
                self._watched.pop(event.watch, None)
            elif event.name and (folder := self._watched.get(event.watch)):
                named.add((folder, event.name))
                if event.mask & _NEW_CONTENT:
                    rewritten.add((folder, event.name))
        # A folder is looked at before what is in it, as it may have gone.
        return self._look(owner, sorted(named, key=lambda one: one[0].path, reverse=True), rewritten)

    def _look(
        self, owner: int, waiting: list[tuple[_Folder, str]], rewritten: set[tuple[_Folder, str]]
    ) -> Iterator[Changing]:
        while waiting:
            folder, name = waiting.pop()
            path = f"{folder.path}/{name}"
            if path in self._view.places or not is_listed(path, self._files):
                continue
            on_host = touch_log.version_of(f"{folder.lower}/{name}") if folder.lower else None
            now = touch_log.version_of(path) if folder.exists else None
            before, was_recent = folder.files.pop(name, (_unless_folder(on_host), False))
            after = _unless_folder(now)
            may_keep_version = was_recent and (folder, name) in rewritten
            if after != before or may_keep_version:
                yield Changing(owner, path, path, before, may_keep_version)
            if after or on_host:
                folder.files[name] = after, touch_log.is_recent(after)
            if _is_folder(now) or _is_folder(on_host) or name in folder.folders:
                lower = f"{folder.lower}/{name}" if _is_folder(on_host) else None
                inner = folder.folders.pop(name, None) or _Folder(path, f"{folder.upper}/{name}", lower)
                inner.exists = _is_folder(now)
                if inner.exists or lower:
                    folder.folders[name] = inner
                waiting += self._entries(inner)

    def _entries(self, folder: _Folder) -> list[tuple[_Folder, str]]:
        """Those that may have changed. The watch comes first, so that nothing slips between the two."""
        names, missing = {*folder.files, *folder.folders}, _names_in(folder.lower)
        if folder.exists:
            if not os.access(folder.path, os.R_OK | os.X_OK):
                return []  # until a test unlocks it
            self._watch(folder)
            names |= _names_in(folder.upper)
            missing -= _names_in(folder.path) if missing else set()
        return [(folder, name) for name in names | missing]

    def _watch(self, folder: _Folder) -> None:
        """Only the upper folder hears of a copy-up. Older kernels tell only the overlay of a write."""
        if self.queue is None:
            return
        for path, events in ((folder.upper, _NAMING), (folder.path, _WRITING)):
            try:
                self._watched[inotify.watch(self.queue, path, events | inotify.ONLYDIR)] = folder
            except (FileNotFoundError, NotADirectoryError):
                return  # its parent will tell
            except OSError:
                self.is_fully_watched = False  # as at fs.inotify.max_user_watches


def _is_folder(version: Version | None) -> bool:
    return version is not None and stat.S_ISDIR(version[0])


def _unless_folder(version: Version | None) -> Version | None:
    return None if _is_folder(version) else version


def _names_in(folder: str | None) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder) if folder else ())
    return set()
