"""Handing a private worker's kept outputs back to the controller.

They go from the worker's storage into the controller's view, and the symlinks of neither are followed.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

from pytest_isolate._linux import trees
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._protocol.worker_messages import Content
from pytest_isolate._sandbox.files.preparation import Files, version
from pytest_isolate._supervisor.outputs import export
from pytest_isolate._supervisor.workers import first_contents

_APPENDED = (Kind.FILE, Kind.LOG, Kind.REPORT)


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
        self._merger = _Merger(root, worker)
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

    def _hand_over(self, one: Output, path: str) -> None:
        assert self._worker.view is not None
        if (store := self._worker.view.store(path)) is None:
            return
        self._merger.deletes = one.kind is Kind.CACHE
        stored_parent, name = os.path.split(store[1])
        if not stored_parent:  # a layer of its own lies there
            self._hand_over_place(store, path, one)
            return
        with trees.closing(
            export.open_stored_folder(self._worker.storages[store[0]], stored_parent)
        ) as source:
            folder = os.path.dirname(one.path)
            for entry in (
                entry for entry in os.listdir(source) if entry == name or one.covers(f"{folder}/{entry}")
            ):
                with trees.closing(trees.open_parent(self._root, path, create=True)) as destination:
                    if one.kind not in _APPENDED or not self._append(source, destination, path):
                        inner = os.path.join(os.path.dirname(path), entry)
                        with self._noting_failure(one.path):
                            self._merger.copy(source, entry, destination, inner)

    def _hand_over_place(self, store: tuple[str, str], path: str, one: Output) -> None:
        with (
            trees.closing(export.open_stored_folder(self._worker.storages[store[0]], store[1])) as source,
            trees.closing(trees.open_parent(self._root, f"{path}/.")) as destination,
            self._noting_failure(one.path),
        ):
            self._merger.copy_entries(source, destination, path)

    def _append(self, source: int, destination: int, path: str) -> bool:
        """For a file that others have written too, such as a log that the controller still has open."""
        name, original = os.path.basename(path), self._at_start.get(path)
        stored, present = os.lstat(name, dir_fd=source), trees.status_of(destination, name)
        if not (present and stat.S_ISREG(stored.st_mode) and stat.S_ISREG(present.st_mode)):
            return False
        first_version = (original.modified_ns, original.size) if original else None
        if version(stored) == first_version or _is_stand_in(stored, present):
            return True
        is_untouched = version(present) == first_version
        with (
            _opened(source, name, "rb") as addition,
            _opened(destination, name, "r+b") as whole,
        ):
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


class _Merger(trees.TreeCopier):
    """As in a shared folder, the last write to a file is the one that stays."""

    unlocks_source = True

    def __init__(self, root: int, worker: Files) -> None:
        super().__init__(root)
        self._worker = worker
        self.deletes = False

    def copy_file(self, entry: trees.CopiedEntry) -> None:
        stored, present = entry.status, trees.status_of(entry.destination, entry.name)
        if present:
            is_new = present.st_ctime_ns >= self._worker.started_ns
            if _is_stand_in(stored, present) or version(present) == version(stored):
                return
            if is_new and present.st_mtime_ns > stored.st_mtime_ns:
                return
            if self.deletes and export.is_deletion(stored) and not (is_new or stat.S_ISDIR(present.st_mode)):
                os.unlink(entry.name, dir_fd=entry.destination)
        super().copy_file(entry)


def _opened(folder: int, name: str, mode: str) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)

    return cast(BinaryIO, open(name, mode, opener=opener))


def _is_stand_in(stored: os.stat_result, present: os.stat_result) -> bool:
    """For a file that it could not read, a worker starts with an empty one."""
    return not stored.st_mode & stat.S_IRUSR and version(stored) == (present.st_mtime_ns, 0)


def _starts_with(file: BinaryIO, length: int, digest: str) -> bool:
    is_long_enough = 0 <= length <= os.fstat(file.fileno()).st_size
    return is_long_enough and first_contents.digest(file.fileno(), length) == digest


def _are_alike(first: BinaryIO, second: BinaryIO, length: int) -> bool:
    return _starts_with(first, length, first_contents.digest(second.fileno(), length))
