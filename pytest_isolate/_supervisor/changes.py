"""What a run has written to the project and the home folder, and will not keep."""

import contextlib
import os
from collections.abc import Iterator

from pytest_isolate._sandbox.files import Files
from pytest_isolate._sandbox.layout import Access
from pytest_isolate._supervisor import export

MAX_LISTED = 10_000
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def changed_files(files: Files) -> list[str]:
    """The first `MAX_LISTED` paths that were made, changed or removed, sorted."""
    return sorted(path for _, path in zip(range(MAX_LISTED), _changes(files), strict=False))


def _changes(files: Files) -> Iterator[str]:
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


def _stored_changes(files: Files, folder: int, path: str, depth_left: int) -> Iterator[str]:
    with os.scandir(folder) as listing:
        for entry in listing:
            inner = f"{path}/{entry.name}"
            if export.is_bytecode(entry.name) or (files.view and files.view.made(inner, entry)):
                continue
            if any(one.covers(inner) for one in files.kept):
                continue
            if not entry.is_dir(follow_symlinks=False) or not depth_left:
                yield inner
                continue
            with (
                contextlib.suppress(OSError),
                export.closing(os.open(entry.name, _FOLDER, dir_fd=folder)) as subfolder,
            ):
                yield from _stored_changes(files, subfolder, inner, depth_left - 1)
