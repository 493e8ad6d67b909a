"""What a run has written and will not keep: listing it, measuring it and copying it out."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._linux import paths
from pytest_isolate._sandbox.files import Files
from pytest_isolate._sandbox.layout import Access
from pytest_isolate._supervisor import export

MAX_LISTED = 10_000
_MAX_DEPTH_MEASURED = 400
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Change(NamedTuple):
    """`folder` holds the new content under the path's last name. It is open until the next change."""

    path: str
    folder: int


def changed_files(files: Files) -> list[str]:
    """The first `MAX_LISTED` paths in the project or the home folder that were made, changed or removed."""
    return sorted(change.path for change in itertools.islice(_changes(files), MAX_LISTED))


def copy_out(files: Files, destination: str, exporter: export.Exporter) -> list[str]:
    """Copy the project files that were made or changed. Returns a line if some could not be."""
    project = files.layout.project if files.layout else ""
    failures = []
    for path, folder in _changes(files):
        if paths.is_within(path, project):
            copy = os.path.join(destination, os.path.relpath(path, project))
            try:
                exporter.copy(folder, os.path.basename(path), copy, deletions=False)
            except OSError as error:
                failures.append(f"could not copy all changes to {destination}: {path}: {error.strerror}")
    return failures[:1]


def disk_bytes(files: Files) -> int:
    """The space that the sandbox's files take, apart from those that it writes straight to the host."""
    seen: set[tuple[int, int]] = set()
    used = sum(_bytes_beneath(storage, ".", seen, _MAX_DEPTH_MEASURED) for storage in files.storages.values())
    return max(0, used - (files.view.copied_bytes if files.view else 0))


def _bytes_beneath(parent: int, name: str, seen: set[tuple[int, int]], depth_left: int) -> int:
    total = 0
    with contextlib.suppress(OSError), export.closing(os.open(name, _FOLDER, dir_fd=parent)) as folder:
        for inner in os.listdir(folder):
            with contextlib.suppress(OSError):  # the run goes on meanwhile
                status = os.stat(inner, dir_fd=folder, follow_symlinks=False)
                if (status.st_dev, status.st_ino) not in seen:
                    seen.add((status.st_dev, status.st_ino))
                    total += status.st_blocks * 512
                if stat.S_ISDIR(status.st_mode) and depth_left:
                    total += _bytes_beneath(folder, inner, seen, depth_left - 1)
    return total


def _changes(files: Files) -> Iterator[_Change]:
    if files.view is None or files.layout is None or not files.storages:
        return
    for place, access in files.view.places.items():
        store = files.view.store(place)
        if store and (access in (Access.LAYER, Access.SPLIT) or place in files.layout.homes):
            with (
                contextlib.suppress(OSError),
                export.closing(export.open_stored_folder(files.storages[store[0]], store[1])) as folder,
            ):
                yield from _stored_changes(files, folder, place, export.MAX_DEPTH)


def _stored_changes(files: Files, folder: int, path: str, depth_left: int) -> Iterator[_Change]:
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
            with (
                contextlib.suppress(OSError),
                export.closing(os.open(entry.name, _FOLDER, dir_fd=folder)) as subfolder,
            ):
                yield from _stored_changes(files, subfolder, inner, depth_left - 1)
