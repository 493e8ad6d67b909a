"""The copy of all that the controller's sandbox has written, with which a private worker starts."""

import contextlib
import os
import stat
from typing import NamedTuple

from pytest_isolate._linux import locked_folders, trees
from pytest_isolate._linux.trees import CopiedEntry
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.mounts import CONTROL_FOLDER, View
from pytest_isolate._sandbox.files.preparation import Files, version
from pytest_isolate._supervisor.outputs import export

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_OWN_MOUNTS = (CONTROL_FOLDER, "/dev/pts")


class _Attributes(NamedTuple):
    status: os.stat_result
    extended: dict[str, bytes]


def make(controller: Files) -> None:
    """In a worker's sandbox. A conftest or an earlier command may have made what it needs."""
    assert controller.view is not None
    copier = _ExactCopier(controller.view)
    for place, access in controller.view.places.items():
        if access is not Access.HIDE and (store := controller.view.store(place)):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                copier.add_place(controller.storages[store[0]], store[1], place)
    copier.finish_folders()


class _ExactCopier(trees.TreeCopier):
    max_depth = 200  # well within Python's limit on recursion
    ignored_errors = (FileNotFoundError, PermissionError)  # the controller runs on meanwhile

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self._folders: dict[str, _Attributes] = {}

    def add_place(self, storage: int, name: str, place: str) -> None:
        with trees.closing(os.open(name, _FOLDER, dir_fd=storage)) as source:
            self._folders[place] = _attributes(storage, name, os.fstat(source))
            os.close(locked_folders.open_folder(place))
            with trees.closing(os.open(place, trees.PASSAGE)) as destination:
                for given in self._view.copied_into(place):
                    is_gone = trees.status_of(source, os.path.basename(given)) is None
                    if is_gone and self._view.places[place] is Access.SPLIT:
                        trees.remove(destination, os.path.basename(given))
                self.copy_entries(source, destination, place)

    def finish_folders(self) -> None:
        """Last, and the innermost first, as a mode may shut us out and a new entry changes the time."""
        for path in sorted(self._folders, reverse=True):
            with (
                contextlib.suppress(OSError),
                trees.closing(trees.open_parent(None, path)) as parent,
            ):
                name = os.path.basename(path) or "."
                trees.copy_times(self._folders[path].status, parent, name)
                _apply(self._folders[path], parent, name)

    def wants(self, path: str, status: os.stat_result) -> bool:
        return path not in self._view.places and path not in _OWN_MOUNTS

    def open_original(self, folder: CopiedEntry) -> int:
        """Its mode is left alone, so the copy of one that we may not read is empty."""
        source, name, stored, destination, path = folder
        present = trees.status_of(destination, name)
        if present and not stat.S_ISDIR(present.st_mode):
            trees.remove(destination, name)
        os.close(trees.enter(destination, name, stored.st_mode))
        self._folders[path] = _attributes(source, name, stored)
        return super().open_original(folder)

    def open_copy(self, folder: CopiedEntry, original: int) -> int:
        os.close(locked_folders.open_folder(folder.name, folder.destination))
        if export.replaces_lower(original):
            trees.remove(folder.destination, folder.name)
        return super().open_copy(folder, original)

    def copy_file(self, entry: CopiedEntry) -> None:
        source, name, stored, destination, _ = entry
        kind, present = stat.S_IFMT(stored.st_mode), trees.status_of(destination, name)
        is_unreadable = kind == stat.S_IFREG and not stored.st_mode & stat.S_IRUSR
        if self.link_to_first_copy(entry):
            return
        # The host's file stands in for one that we cannot read, if only the mode seems to differ.
        if not (
            is_unreadable
            and present
            and stat.S_ISREG(present.st_mode)
            and version(present) == version(stored)
        ):
            trees.remove(destination, name)
            if kind == stat.S_IFIFO or is_unreadable:
                os.mknod(name, kind | 0o600, dir_fd=destination)
                trees.copy_times(stored, destination, name)
            else:
                super().copy_file(entry)
        if kind in (stat.S_IFREG, stat.S_IFIFO):
            self.note_copy(entry)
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
