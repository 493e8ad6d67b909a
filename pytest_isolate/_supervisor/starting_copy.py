"""The copy of all that the controller's sandbox has written, with which a private worker starts."""

import contextlib
import os
import stat
from typing import NamedTuple

from pytest_isolate._linux import locked_folders
from pytest_isolate._sandbox.files import Files, version
from pytest_isolate._sandbox.layout import Access
from pytest_isolate._sandbox.mounts import CONTROL_FOLDER, View
from pytest_isolate._supervisor import entries, export

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_OWN_MOUNTS = (CONTROL_FOLDER, "/dev/pts")


class _Attributes(NamedTuple):
    status: os.stat_result
    extended: dict[str, bytes]


def make(controller: Files) -> None:
    """In a worker's sandbox. A conftest or an earlier command may have made what it needs."""
    assert controller.view is not None
    with export.closing(os.open("/", entries.PASSAGE)) as root:
        copy = _Copy(controller.view, root)
        for place, access in controller.view.places.items():
            if access is not Access.HIDE and (store := controller.view.store(place)):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    copy.add_place(controller.storages[store[0]], store[1], place)
        copy.finish_folders()


class _Copy:
    def __init__(self, view: View, root: int) -> None:
        self._view, self._root = view, root
        self._links = entries.HardLinks(root)
        self._folders: dict[str, _Attributes] = {}

    def add_place(self, storage: int, name: str, place: str) -> None:
        with export.closing(os.open(name, _FOLDER, dir_fd=storage)) as source:
            self._folders[place] = _attributes(storage, name, os.fstat(source))
            _unlock(self._root, f".{place}")
            with export.closing(os.open(place, entries.PASSAGE)) as destination:
                for given in self._view.copied_into(place):
                    is_gone = entries.status(source, os.path.basename(given)) is None
                    if is_gone and self._view.places[place] is Access.SPLIT:
                        _remove(destination, os.path.basename(given))
                self._add_entries(source, destination, place)

    def finish_folders(self) -> None:
        """Last, and the innermost first, as a mode may shut us out and a new entry changes the time."""
        for path in sorted(self._folders, reverse=True):
            with (
                contextlib.suppress(OSError),
                export.closing(entries.open_parent(self._root, path)) as parent,
            ):
                name = os.path.basename(path) or "."
                entries.copy_times(self._folders[path].status, parent, name)
                _apply(self._folders[path], parent, name)

    def _add_entries(self, source: int, destination: int, folder: str) -> None:
        for name in os.listdir(source):
            path = os.path.join(folder, name)
            if path in self._view.places or path in _OWN_MOUNTS:
                continue
            # The controller runs on meanwhile.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                stored = os.lstat(name, dir_fd=source)
                if stat.S_ISDIR(stored.st_mode):
                    self._add_folder(source, destination, path, stored)
                else:
                    self._add_file(source, destination, path, stored)

    def _add_folder(self, source: int, destination: int, path: str, stored: os.stat_result) -> None:
        name = os.path.basename(path)
        present = entries.status(destination, name)
        if present and not stat.S_ISDIR(present.st_mode):
            _remove(destination, name)
        os.close(entries.enter(destination, name, stored.st_mode))
        self._folders[path] = _attributes(source, name, stored)
        with export.closing(os.open(name, _FOLDER, dir_fd=source)) as inner:
            if present and export.replaces_lower(inner):
                _remove(destination, name)
            elif present:
                _unlock(destination, name)
            with export.closing(entries.enter(destination, name, stored.st_mode)) as copy:
                self._add_entries(inner, copy, path)

    def _add_file(self, source: int, destination: int, path: str, stored: os.stat_result) -> None:
        name, kind = os.path.basename(path), stat.S_IFMT(stored.st_mode)
        present = entries.status(destination, name)
        is_unreadable = kind == stat.S_IFREG and not stored.st_mode & stat.S_IRUSR
        # The host's file stands in for one that we cannot read, if only the mode seems to differ.
        is_there = (
            is_unreadable
            and present
            and stat.S_ISREG(present.st_mode)
            and version(present) == version(stored)
        )
        if not is_there or self._links.has_copy(stored):
            _remove(destination, name)
            if self._links.link(stored, destination, name):
                return
            if kind == stat.S_IFIFO or is_unreadable:
                os.mknod(name, kind | 0o600, dir_fd=destination)
                entries.copy_times(stored, destination, name)
            elif kind in (stat.S_IFREG, stat.S_IFLNK):
                entries.copy(source, destination, name, stored)
            else:
                return  # a deletion, or a socket, which would lead nowhere
        self._links.note(stored, path)
        if kind != stat.S_IFLNK:
            _apply(_attributes(source, name, stored), destination, name)


def _attributes(folder: int, name: str, status: os.stat_result) -> _Attributes:
    path, extended = f"/proc/self/fd/{folder}/{name}", {}
    with contextlib.suppress(OSError):
        for key in os.listxattr(path, follow_symlinks=False):
            if not key.startswith("user.overlay."):
                extended[key] = os.getxattr(path, key, follow_symlinks=False)
    return _Attributes(status, extended)


def _apply(attributes: _Attributes, folder: int, name: str) -> None:
    """`name` is no symlink, and nothing else runs in the worker's sandbox yet that could make it one."""
    if attributes.extended:
        os.chmod(name, 0o700, dir_fd=folder)
    for key, value in attributes.extended.items():
        with contextlib.suppress(OSError):  # such as a label that only the kernel sets
            os.setxattr(f"/proc/self/fd/{folder}/{name}", key, value, follow_symlinks=False)
    os.chmod(name, stat.S_IMODE(attributes.status.st_mode), dir_fd=folder)


def _unlock(parent: int, name: str) -> None:
    os.close(locked_folders.open_folder(name, parent))


def _remove(folder: int, name: str) -> None:
    if present := entries.status(folder, name):
        if stat.S_ISDIR(present.st_mode):
            locked_folders.remove_tree(name, folder)
        else:
            os.unlink(name, dir_fd=folder)
