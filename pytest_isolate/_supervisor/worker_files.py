"""Files between a controller and its private workers.

A worker starts with a copy of all that the controller's sandbox has written, and hands back its kept outputs.
Both copies go from one sandbox's storage into the other's view, and follow the symlinks of neither.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

from pytest_isolate._linux import locked_folders
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._protocol.worker_messages import Content
from pytest_isolate._sandbox.files import Files, version
from pytest_isolate._sandbox.layout import Access
from pytest_isolate._supervisor import export, first_contents

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PASSAGE = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_APPENDED = (Kind.FILE, Kind.LOG, Kind.REPORT)


def copy_controllers_files(controller: Files) -> None:
    """In a worker's sandbox. A conftest or an earlier command may have made what it needs."""
    assert controller.view is not None
    for place, access in controller.view.places.items():
        if access is not Access.HIDE and (store := controller.view.store(place)):
            with (
                contextlib.suppress(FileNotFoundError, PermissionError),
                export.closing(os.open(store[1], _FOLDER, dir_fd=controller.storages[store[0]])) as source,
                export.closing(os.open(place, _PASSAGE)) as destination,
            ):
                _replay(controller, source, destination, place)


def _replay(controller: Files, source: int, destination: int, path: str) -> None:
    assert controller.view is not None
    with os.scandir(source) as listing:
        entries = [entry for entry in listing if not controller.view.made(f"{path}/{entry.name}", entry)]
    for name in (entry.name for entry in entries):
        # The controller runs on meanwhile.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            stored, present = os.lstat(name, dir_fd=source), _status(destination, name)
            if not stat.S_ISDIR(stored.st_mode):
                if present is None or version(present) != version(stored):
                    _remove(destination, name)
                    _copy_file(source, destination, name, stored)
                continue
            with export.closing(os.open(name, _FOLDER, dir_fd=source)) as inner:
                if present is None or not stat.S_ISDIR(present.st_mode) or export.replaces_lower(inner):
                    _remove(destination, name)
                with export.closing(_enter(destination, name, stored.st_mode)) as copy:
                    _replay(controller, inner, copy, f"{path}/{name}")


class Handover:
    """Make it before the worker starts. `root` is a descriptor for the root of the controller's view."""

    def __init__(self, worker: Files, controller: Files, root: int, also: Iterable[Output]) -> None:
        self._worker, self._root, self._run_started_ns = worker, root, controller.started_ns
        wanted = {one.path: one for one in (*controller.kept, *also) if one.kind is not Kind.JUNIT}
        self._outputs = {
            controller.redirects.get(path, path): one
            for path, one in wanted.items()
            if path not in controller.streams
        }
        self.notes = worker.scratch.nameless_file()
        self._at_start: dict[str, Content] = {}
        self._lines: list[str] = []

    def note_first_contents(self) -> None:
        """In the worker's sandbox, once it has the controller's files."""
        paths = (path for path, one in self._outputs.items() if one.kind in _APPENDED)
        first_contents.note(paths, self.notes)

    def close(self) -> None:
        os.close(self.notes)

    def carry_out(self) -> list[str]:
        """Call this once the worker's sandbox has stopped. Returns the lines for the user."""
        if (at_start := first_contents.read(self.notes)) is None:
            return []  # it has run nothing, and its copies may be partial
        self._at_start = at_start
        for path, one in self._outputs.items():
            with self._noting_failure(one.path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._hand_over(one, path)
        return self._lines

    @contextlib.contextmanager
    def _noting_failure(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._lines.append(f"could not keep all that a worker wrote to {path}: {error.strerror}")

    def _open_parent(self, path: str, create: bool) -> int:
        folder = os.dup(self._root)
        for name in filter(None, os.path.dirname(path).split("/")):
            with export.closing(folder):
                folder = _enter(folder, name, 0o777) if create else os.open(name, _PASSAGE, dir_fd=folder)
        return folder

    def _hand_over(self, one: Output, path: str) -> None:
        assert self._worker.view is not None
        if (store := self._worker.view.store(path)) is None:
            return
        stored_parent, name = os.path.split(store[1])
        if not stored_parent:  # a layer of its own lies there
            self._hand_over_place(store, path, one)
            return
        with export.closing(
            export.open_stored_folder(self._worker.storages[store[0]], stored_parent)
        ) as source:
            folder = os.path.dirname(one.path)
            for entry in (
                entry for entry in os.listdir(source) if entry == name or one.covers(f"{folder}/{entry}")
            ):
                with export.closing(self._open_parent(path, create=True)) as destination:
                    if one.kind not in _APPENDED or not self._append(source, destination, path):
                        self._merge(source, destination, entry, one, export.MAX_DEPTH)

    def _hand_over_place(self, store: tuple[str, str], path: str, one: Output) -> None:
        with (
            export.closing(export.open_stored_folder(self._worker.storages[store[0]], store[1])) as source,
            export.closing(self._open_parent(f"{path}/.", create=False)) as destination,
        ):
            self._merge_entries(source, destination, one, export.MAX_DEPTH)

    def _merge_entries(self, source: int, destination: int, one: Output, depth_left: int) -> None:
        for name in os.listdir(source):
            with self._noting_failure(one.path):
                self._merge(source, destination, name, one, depth_left)

    def _merge(self, source: int, destination: int, name: str, one: Output, depth_left: int) -> None:
        """As in a shared folder, the last write to a file is the one that stays."""
        stored, present = os.lstat(name, dir_fd=source), _status(destination, name)
        if stat.S_ISDIR(stored.st_mode):
            if not depth_left:
                raise OSError(errno.ELOOP, f"it is nested more than {export.MAX_DEPTH} folders deep")
            with (
                export.closing(locked_folders.open_folder(name, source)) as inner,
                export.closing(_enter(destination, name, stored.st_mode)) as copy,
            ):
                self._merge_entries(inner, copy, one, depth_left - 1)
            return
        is_deletion = export.is_deletion(stored)
        if present:
            is_new = present.st_ctime_ns >= self._worker.started_ns
            if is_deletion and (is_new or one.kind is not Kind.CACHE or stat.S_ISDIR(present.st_mode)):
                return
            if version(present) == version(stored) or (is_new and present.st_mtime_ns > stored.st_mtime_ns):
                return
            os.unlink(name, dir_fd=destination)
        if stat.S_ISREG(stored.st_mode) and not stored.st_mode & 0o400:
            os.chmod(name, 0o600, dir_fd=source)
        _copy_file(source, destination, name, stored)

    def _append(self, source: int, destination: int, path: str) -> bool:
        """For a file that others have written too, such as a log that the controller still has open."""
        name, original = os.path.basename(path), self._at_start.get(path)
        stored, present = os.lstat(name, dir_fd=source), _status(destination, name)
        if not (present and stat.S_ISREG(stored.st_mode) and stat.S_ISREG(present.st_mode)):
            return False
        first_version = (original.modified_ns, original.size) if original else None
        if version(stored) == first_version:
            return True
        is_untouched = version(present) == first_version
        with _opened(source, name, "rb") as addition, _opened(destination, name, "r+b") as whole:
            extends = original is not None and _starts_with(addition, original.size, original.digest)
            start = original.size if original and extends else 0
            if extends and start == stored.st_size:
                return True
            if original and not extends:  # the worker has replaced the file
                if is_untouched and present.st_mtime_ns < self._run_started_ns:
                    return False
                if stored.st_size == present.st_size and _are_alike(addition, whole, stored.st_size):
                    return True
            addition.seek(start)
            if whole.seek(0, os.SEEK_END) and stored.st_size and not (is_untouched and extends):
                self._lines.append(
                    f"several processes wrote {path}, so it holds one's writes after another's"
                )
            shutil.copyfileobj(addition, whole)
        return True


def _opened(folder: int, name: str, mode: str) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    return cast(BinaryIO, open(name, mode, opener=opener))


def _starts_with(file: BinaryIO, length: int, digest: str) -> bool:
    is_long_enough = 0 <= length <= os.fstat(file.fileno()).st_size
    return is_long_enough and first_contents.digest(file.fileno(), length) == digest


def _are_alike(first: BinaryIO, second: BinaryIO, length: int) -> bool:
    return _starts_with(first, length, first_contents.digest(second.fileno(), length))


def _status(folder: int, name: str) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


def _enter(parent: int, name: str, mode: int) -> int:
    if _status(parent, name) is None:
        os.mkdir(name, mode & 0o1777 | 0o700, dir_fd=parent)
    return os.open(name, _PASSAGE, dir_fd=parent)


def _remove(folder: int, name: str) -> None:
    if present := _status(folder, name):
        if stat.S_ISDIR(present.st_mode):
            locked_folders.remove_tree(name, folder)
        else:
            os.unlink(name, dir_fd=folder)


def _copy_file(source: int, destination: int, name: str, stored: os.stat_result) -> None:
    """A socket or a pipe would lead nowhere, and is left out."""
    if stat.S_ISLNK(stored.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=destination)
    elif stat.S_ISREG(stored.st_mode):
        with _opened(source, name, "rb") as original, _opened(destination, name, "xb") as copy:
            export.copy_data(original.fileno(), copy.fileno())
            os.fchmod(copy.fileno(), stored.st_mode & 0o777)
