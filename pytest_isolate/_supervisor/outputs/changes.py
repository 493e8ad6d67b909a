"""What a run has written and will not keep: listing it, measuring it and copying it out."""

import contextlib
import itertools
import os
import stat
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from pytest_isolate._linux import locked_folders, paths, trees
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.files.scratch import APPENDED
from pytest_isolate._supervisor.outputs import export

_MAX_DEPTH_MEASURED = 400
_CHUNK_BYTES = 2**20
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Change(NamedTuple):
    """`folder` holds the new content under the path's last name. It is open until the next change.

    None where the file lies at `path` itself, or is gone.
    """

    path: str
    folder: int | None
    is_gone: bool = False


def changed_files(files: Files, only: Container[str] | None = None) -> list[str]:
    """The paths in the project or the home folder that were made, changed or removed."""
    requested = files.requested
    found = (one.path for one in _changes(files, only=only) if not _was_only_opened(one))
    return sorted(path for path in found if not (requested and requested.includes(path)))


def _was_only_opened(change: _Change) -> bool:
    """A layer copies a file that is opened for writing, with its time. A restored file looks the same."""
    if change.folder is None or change.is_gone:
        return False
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        name = os.path.basename(change.path)
        ours, theirs = os.lstat(name, dir_fd=change.folder), os.lstat(change.path)
        if stat.S_ISREG(ours.st_mode) and (ours.st_mode, ours.st_mtime_ns) == (
            theirs.st_mode,
            theirs.st_mtime_ns,
        ):
            opened = (os.open(path, _READING, dir_fd=change.folder) for path in (name, change.path))
            return have_same_content(*(cleanup.enter_context(trees.closing(one)) for one in opened))
    return False


def have_same_content(one: int, other: int) -> bool:
    size = os.fstat(one).st_size
    return size == os.fstat(other).st_size and all(
        os.pread(one, _CHUNK_BYTES, at) == os.pread(other, _CHUNK_BYTES, at)
        for at in range(0, size, _CHUNK_BYTES)
    )


def are_any_saved(files: Files, changed: list[str]) -> bool:
    roots = files.requested.roots if files.requested else []
    return any(paths.is_within_any(path, roots) for path in changed)


def with_content(files: Files, only: Container[str] | None) -> Iterator[_Change]:
    """For a sandbox that has stopped, or is between two tests."""
    return _changes(files, unlock=True, only=only)


def copy_out(
    files: Files, destination: str, exporter: export.Exporter, only: Container[str] | None
) -> list[str]:
    """Copy the project files that were made or changed. Returns a line if some could not be."""
    project = files.layout.project if files.layout else ""
    failures = []
    for path, folder, is_gone in itertools.filterfalse(_was_only_opened, with_content(files, only)):
        if paths.is_within(path, project) and not is_gone:
            copy = os.path.join(destination, os.path.relpath(path, project))
            try:
                parent = os.open(os.path.dirname(path), _FOLDER) if folder is None else os.dup(folder)
                with trees.closing(parent):
                    exporter.export(parent, os.path.basename(path), copy, deletions=False)
            except OSError as error:
                failures.append(f"could not copy all changes to {destination}: {path}: {error.strerror}")
    return failures[:1]


def disk_bytes(files: Files, unlock: bool = False) -> int:
    """The space that the sandbox's files take, apart from those that it writes straight to the host."""
    seen: set[tuple[int, int]] = set()
    used = sum(
        _bytes_beneath(storage, ".", seen, _MAX_DEPTH_MEASURED, unlock) for storage in files.storages.values()
    )
    made = files.scratch.journal.files(unlock).values() if files.scratch.journal else ()
    used += sum({status.identity: status.stored_bytes for status in made}.values())
    given = files.view or files.copy
    return max(0, used - (given.copied_bytes if given else 0))


def direct_bytes(files: Files) -> int:
    """The space of the outputs that a sandbox without mounts writes in place."""
    total = 0
    for path in files.direct:
        with contextlib.suppress(OSError), trees.closing(os.open(os.path.dirname(path), _FOLDER)) as parent:
            total += os.lstat(path).st_blocks * 512
            total += _bytes_beneath(parent, os.path.basename(path), set(), _MAX_DEPTH_MEASURED, unlock=False)
    return total


def _bytes_beneath(parent: int, name: str, seen: set[tuple[int, int]], depth_left: int, unlock: bool) -> int:
    total = 0
    with contextlib.suppress(OSError), trees.closing(_open_folder(name, parent, unlock)) as folder:
        for inner in os.listdir(folder):
            with contextlib.suppress(OSError):  # the run goes on meanwhile
                status = os.stat(inner, dir_fd=folder, follow_symlinks=False)
                if (status.st_dev, status.st_ino) not in seen:
                    seen.add((status.st_dev, status.st_ino))
                    total += status.st_blocks * 512
                if stat.S_ISDIR(status.st_mode) and depth_left:
                    total += _bytes_beneath(folder, inner, seen, depth_left - 1, unlock)
    return total


def _open_folder(name: str, parent: int, unlock: bool) -> int:
    return locked_folders.open_folder(name, parent) if unlock else os.open(name, _FOLDER, dir_fd=parent)


def _changes(files: Files, unlock: bool = False, only: Container[str] | None = None) -> Iterator[_Change]:
    """`unlock` opens folders whatever their mode, so it is for when the sandbox has stopped."""
    if files.layout and files.storages:
        found = _layered_changes(files, unlock) if files.view else _changes_in_place(files, unlock)
        yield from (one for one in found if only is None or one.path in only)


def _changes_in_place(files: Files, unlock: bool) -> Iterator[_Change]:
    assert files.layout is not None
    for path, status in files.scratch.journal.files(unlock).items() if files.scratch.journal else ():
        if stat.S_ISDIR(status.mode) or files.layout.access(path) is not Access.LAYER:
            continue
        if not any(map(export.is_bytecode, path.split("/"))) and not any(
            one.covers(path) for one in files.kept
        ):
            yield _Change(path, None)
    yield from (
        one for one in in_copy(files, unlock) if not any(kept.covers(one.path) for kept in files.kept)
    )
    with (
        contextlib.suppress(OSError),
        trees.closing(export.open_stored_folder(files.storages["scratch"], APPENDED)) as folder,
    ):
        # Tests can write in there, so a name alone proves nothing.
        appended = _stored_changes(files, folder, "", trees.MAX_DEPTH, unlock)
        yield from (one for one in appended if files.layout.access(one.path) is Access.LAYER)
    for home in files.layout.homes[:1]:
        with (
            contextlib.suppress(OSError),
            trees.closing(export.open_stored_folder(files.storages["scratch"], "shared/home")) as folder,
        ):
            changes = _stored_changes(files, folder, home, trees.MAX_DEPTH, unlock)
            yield from (change for change in changes if change.path not in files.home_links)


def in_copy(files: Files, unlock: bool) -> Iterator[_Change]:
    """How the project's copy differs from what was copied, with the kept outputs."""
    if (copy := files.copy) is None:
        return
    given: defaultdict[str, set[str]] = defaultdict(set)
    for path in copy.stamps:
        given[os.path.dirname(path)].add(os.path.basename(path))

    def compare(folder: int, path: str, depth_left: int) -> Iterator[_Change]:
        present = set(os.listdir(folder))
        for name in itertools.filterfalse(export.is_bytecode, sorted(present | given[path])):
            inner = f"{path}/{name}"
            status = trees.status_of(folder, name)
            if status is None:
                yield _Change(inner, None, is_gone=True)
            elif stat.S_ISDIR(status.st_mode) and depth_left:
                try:
                    subfolder = _open_folder(name, folder, unlock)
                except OSError:
                    yield _Change(inner, folder)
                    continue
                with trees.closing(subfolder):
                    yield from compare(subfolder, inner, depth_left - 1)
            elif not copy.is_unchanged(inner, status):
                yield _Change(inner, folder)

    stored = os.path.relpath(copy.root + copy.top, files.scratch.path)
    with (
        contextlib.suppress(OSError),
        trees.closing(export.open_stored_folder(files.storages["scratch"], stored)) as top,
    ):
        yield from compare(top, copy.top, copy.max_depth)


def _layered_changes(files: Files, unlock: bool) -> Iterator[_Change]:
    assert files.view is not None and files.layout is not None
    for place, access in files.view.places.items():
        store = files.view.store(place)
        if store and (access in (Access.LAYER, Access.SPLIT) or place in files.layout.homes):
            with (
                contextlib.suppress(OSError),
                trees.closing(export.open_stored_folder(files.storages[store[0]], store[1])) as folder,
            ):
                yield from _stored_changes(files, folder, place, trees.MAX_DEPTH, unlock)
                if access is Access.SPLIT:
                    yield from _gone_beside_a_mount(files, folder, place)


def _gone_beside_a_mount(files: Files, folder: int, path: str) -> Iterator[_Change]:
    assert files.view is not None
    left = set(os.listdir(folder))
    for inner in files.view.copied_into(path):
        name = os.path.basename(inner)
        if (
            name not in left
            and not export.is_bytecode(name)
            and not any(one.covers(inner) for one in files.kept)
        ):
            yield _Change(inner, None, is_gone=True)


def _gone_with_a_folder(files: Files, folder: int, path: str) -> Iterator[_Change]:
    """A folder that was removed and made anew keeps no record of each entry that it had."""
    is_plain = os.path.realpath(path) == path  # what a symlink led to is still there
    with contextlib.suppress(OSError):
        for name in set(os.listdir(path)).difference(os.listdir(folder)) if is_plain else ():
            inner = f"{path}/{name}"
            if not export.is_bytecode(name) and not any(one.covers(inner) for one in files.kept):
                yield _Change(inner, None, is_gone=True)


def _stored_changes(
    files: Files, folder: int, path: str, depth_left: int, unlock: bool, is_anew: bool = False
) -> Iterator[_Change]:
    is_anew = is_anew or export.replaces_lower(folder)
    if is_anew:
        yield from _gone_with_a_folder(files, folder, path)
    with os.scandir(folder) as listing:
        for entry in listing:
            inner = f"{path}/{entry.name}"
            if export.is_bytecode(entry.name) or (files.view and files.view.made(inner, entry)):
                continue
            if any(one.covers(inner) for one in files.kept):
                continue
            if not entry.is_dir(follow_symlinks=False) or not depth_left:
                yield _Change(inner, folder)
                continue
            try:
                subfolder = _open_folder(entry.name, folder, unlock)
            except PermissionError:
                yield _Change(inner, folder)
            except OSError:
                continue  # a test has just removed it
            else:
                with trees.closing(subfolder):
                    yield from _stored_changes(files, subfolder, inner, depth_left - 1, unlock, is_anew)
