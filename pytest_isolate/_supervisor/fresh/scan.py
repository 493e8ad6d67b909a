"""Finding all that may differ from the host in a running sandbox, and hearing when that changes."""

import contextlib
import os
import stat
from collections.abc import Container
from typing import NamedTuple

from pytest_isolate._linux import inotify, locked_folders, paths, trees
from pytest_isolate._model.accepted import FILE, Accepted
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.files.scratch import APPENDED

BYTECODE = "__pycache__"
MAX_DEPTH = 200  # well within Python's limit on recursion
_NAMING = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
_WRITING = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Area(NamedTuple):
    """A folder that tests see at `top`, and the user knows as `on_host`.

    If it `starts_as_host`, what nobody has written there is the host's. `upper` stores an overlay's writes.
    """

    top: str
    on_host: str
    starts_as_host: bool = False
    upper: str | None = None

    def host_path(self, path: str) -> str:
        return self.on_host + path.removeprefix(self.top)


IN_PLACE = Area("", "")  # the real files that the broker has made for tests


class Found(NamedTuple):
    """Without `status`, a file of the host's is gone."""

    area: Area
    status: os.stat_result | None


def _areas(files: Files) -> list[Area]:
    assert files.layout is not None
    if view := files.view:
        areas = []
        for place, access in view.places.items():
            if (store := view.store(place)) and access is not Access.HIDE and place != "/dev":
                stored = f"/proc/self/fd/{files.storages[store[0]]}/{store[1]}"
                is_layer = access is Access.LAYER
                areas += [Area(place, place, is_layer, stored if is_layer else None)] * os.path.isdir(stored)
        return areas
    scratch, copy = files.scratch.path, files.copy
    areas = [
        Area(files.temp_folder, files.temp_folder),
        Area(f"{scratch}/{APPENDED}", "", starts_as_host=True),
    ]
    areas += [Area(f"{scratch}/shared/home", home) for home in files.layout.homes[:1]]
    areas += [Area(copy.root + copy.top, copy.top)] if copy else []
    return [area for area in areas if os.path.isdir(area.top)]


class Scanner:
    """Kept outputs, `tmp_path` folders, byte code and libraries' caches are left out.

    A folder that shuts us out is opened, and `locked` has the mode that it is to get back.
    """

    def __init__(self, files: Files) -> None:
        assert files.layout is not None
        self._files, self._areas = files, _areas(files)
        self._mounts = files.view.places if files.view else {}
        self._caches = Accepted((), files.layout.project, *files.layout.homes[:1])
        self._queue: int | None = None
        with contextlib.suppress(OSError):  # as at fs.inotify.max_user_instances
            self._queue = inotify.open_queue()
        self._journal_bytes = 0
        self._like_nameless: set[str] = set()
        self.is_fully_watched = False
        self.locked: dict[str, int] = {}

    def take_news(self) -> bool:
        """Whether anything may have changed since the last call."""
        events = [] if self._queue is None else inotify.take_events(self._queue)
        before, scratch = self._journal_bytes, self._files.scratch
        self._journal_bytes = os.path.getsize(scratch.journal_path) if scratch.journal else 0
        return any(map(self._matters, events)) or before != self._journal_bytes or not self.is_fully_watched

    def _matters(self, event: inotify.Event) -> bool:
        """pytest captures output in files without a name, which the kernel calls #INODE."""
        is_nameless = event.name.startswith("#") and event.name not in self._like_nameless
        return not (is_nameless and event.mask & _WRITING)

    def scan(self, root: int | None, left_out: Container[str]) -> dict[str, Found]:
        self._found: dict[str, Found] = {}
        self._left_out, self.is_fully_watched = left_out, self._queue is not None
        for area in self._areas:
            with trees.closing(trees.open_parent(root, area.top)) as parent:
                self._visit(area, parent, area.top)
        journal = self._files.scratch.journal
        while journal:  # again for what a locked folder hid
            locked = len(self.locked)
            for path in journal.files().keys() - self._found.keys():
                if paths.nearest(path, left_out) is None and BYTECODE not in path.split("/"):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                        self._visit_in_place(path)
            if locked == len(self.locked):
                break
        return self._found

    def _visit_in_place(self, path: str) -> None:
        with trees.closing(trees.open_parent(None, path)) as parent:
            if self._note(IN_PLACE, parent, path):
                self._watch(path, _WRITING)

    def _note(self, area: Area, parent: int, path: str) -> os.stat_result | None:
        on_host, name = area.host_path(path), os.path.basename(path)
        if any(one.covers(on_host) for one in self._files.kept) or self._caches.covers_deed(FILE, on_host):
            return None
        status = trees.status_of(parent, name)
        self._found[path] = Found(area, status)
        if name.startswith("#"):
            self._like_nameless.add(name)
        if status and stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
            os.close(locked_folders.open_folder(name, parent))
            self.locked[path] = status.st_mode
        return status

    def _visit(self, area: Area, parent: int, path: str) -> None:
        status = self._note(area, parent, path)
        if not (status and stat.S_ISDIR(status.st_mode) and path.count("/") < MAX_DEPTH):
            return
        with trees.closing(os.open(os.path.basename(path), _FOLDER, dir_fd=parent)) as folder:
            self._watch(f"/proc/self/fd/{folder}/.", _NAMING | _WRITING)
            names = set(os.listdir(folder))
            if area.upper:
                # Only the upper folder hears of a copy-up.
                self._watch(upper := area.upper + path.removeprefix(area.top), _NAMING)
                names = (names & names_in(upper)) | (names_in(path) - names)
            for name in names - {BYTECODE}:
                inner = f"{path}/{name}"
                is_pytests = path == area.top and name.startswith("pytest-of-")
                if not (is_pytests or inner in self._mounts or inner in self._left_out):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # a server runs on
                        self._visit(area, folder, inner)

    def _watch(self, path: str, events: int) -> None:
        try:
            if self._queue is not None:
                inotify.watch(self._queue, path, events | inotify.EXCL_UNLINK)
        except OSError:
            self.is_fully_watched = False

    def close(self) -> None:
        if self._queue is not None:
            os.close(self._queue)


def names_in(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder))
    return set()
