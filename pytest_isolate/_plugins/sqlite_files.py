"""SQLite files on which a child's parent has a write transaction open.

The child's copy of the connection believes that it holds the parent's locks. It would wait for them, or write
over the parent's pages (sqlite.org/howtocorrupt.html, section 2). So it gets files of its own under the same
descriptors, and goes on as with a database in memory. The locked bytes are those of SQLite's os_unix.c.
"""

import atexit
import contextlib
import fcntl
import struct
import sys
import tempfile

from pytest_isolate._linux import host, mappings, open_files, trees
from pytest_isolate._linux.unpatched import os

_RESERVED_BYTE, _SHARED_BYTE, _WAL_WRITE_BYTE = 2**30 + 1, 2**30 + 2, 120
_LOCK = struct.Struct("hhqqi4x")


def copy_busy_ones(session_pid: int) -> None:
    """Call this in a new child."""
    if "_sqlite3" not in sys.modules or not host.is_linux():
        return
    files: dict[str, list[int]] = {}
    for descriptor, target in open_files.targets().items():
        if target.startswith("/"):
            files.setdefault(target.removesuffix(" (deleted)"), []).append(descriptor)
    for path, (descriptor, *_) in files.items():
        wal_index = files.get(f"{path}-shm")
        holder = (
            _lock_holder(wal_index[0], _WAL_WRITE_BYTE)
            if wal_index
            else _lock_holder(descriptor, _RESERVED_BYTE)
        )
        # A process outside our pid namespace has the number 0.
        if holder not in (session_pid, os.getppid(), 0):
            continue
        for name in files.keys() & {path, f"{path}-journal", f"{path}-wal", f"{path}-shm"}:
            _replace_with_copy(name, files[name])
        if wal_index:
            # Another reader keeps a connection that closes from deleting the parent's log by its name.
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, 0, _SHARED_BYTE, 1, 0))
        if f"{path}-journal" in files:
            atexit.register(_leave_journal, f"{path}-journal")


def _lock_holder(descriptor: int, byte: int) -> int | None:
    """A lock on the whole file is none of SQLite's."""
    with contextlib.suppress(OSError):
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _LOCK.pack(fcntl.F_RDLCK, 0, byte, 1, 0))
        kind, _, start, _, pid = _LOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK or start == 0 else int(pid)
    return None


def _replace_with_copy(path: str, descriptors: list[int]) -> None:
    with tempfile.TemporaryFile() as copy:
        trees.copy_data(descriptors[0], copy.fileno())
        for descriptor in descriptors:
            os.dup2(copy.fileno(), descriptor, inheritable=False)
        mappings.redirect(path, copy.fileno())


def _leave_journal(path: str) -> None:
    """Ending the transaction has deleted it by its name, and the parent fails if it finds none to delete."""
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
