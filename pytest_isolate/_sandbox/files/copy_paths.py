"""Putting the project's own paths into what a run wrote in its copy, and the reverse."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from pytest_isolate._linux import trees

_MAX_TEXT_BYTES = 256 * 2**20
_SNIFFED_BYTES = 8192


def without_root(chunks: Iterable[bytes], root: bytes) -> Iterator[bytes]:
    """A chunk may end in the middle of a path."""
    held = b""
    for chunk in chunks:
        text = (held + chunk).replace(root, b"")
        held = next((root[:size] for size in range(len(root) - 1, 0, -1) if text.endswith(root[:size])), b"")
        yield text.removesuffix(held)
    yield held


def replace_in_text(folder: int, name: str, old: str, new: str) -> None:
    """A binary file is left alone, as it may hold lengths and offsets."""
    status = os.lstat(name, dir_fd=folder)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_TEXT_BYTES:
        return
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
        content = file.read(_SNIFFED_BYTES)
        content += b"" if b"\0" in content else file.read()
    if b"\0" in content or os.fsencode(old) not in content:
        return

    def fill(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content.replace(os.fsencode(old), os.fsencode(new)))

    trees.replace(folder, name, status.st_mode & 0o777, fill)


def move_in_coverage(data_file: str, old: str, new: str) -> None:
    """Measured files beneath `old` come to lie beneath `new`. The data file may be anything."""
    import sqlite3

    def vet(action: int, _: object, __: object, ___: object, trigger_or_view: str | None) -> int:
        return sqlite3.SQLITE_DENY if trigger_or_view else sqlite3.SQLITE_OK

    if os.path.realpath(data_file) != data_file or not os.path.isfile(data_file):
        return
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(data_file)) as database:
        database.set_authorizer(vet)
        database.execute("PRAGMA journal_mode = MEMORY")
        with database:
            database.execute(
                "UPDATE OR IGNORE file SET path = :new || substr(path, length(:old) + 1)"
                " WHERE substr(path, 1, length(:old)) = :old",
                {"old": f"{old}/", "new": f"{new}/"},
            )
