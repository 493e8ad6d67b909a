"""The journal of the files that the broker has made on the host for tests, and their removal.

A file is known by its identity, not by its name, so one that a person or another run has put at the same
name is left alone, as is one that they have edited. Each step is noted before it is taken, as the broker
may be killed at any moment.
"""

import contextlib
import errno
import functools
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pytest_isolate._linux import libc
from pytest_isolate._linux.libc import FileStatus, Identity
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._protocol import codec

_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which no new file's time is behind


class Making(NamedTuple):
    """Something is about to be made at `path`. A socket is made by the kernel, so no `Made` follows."""

    path: str
    since_ns: int
    is_socket: bool

    def explains(self, status: FileStatus) -> bool:
        if (status.identity[2] or status.changed_ns) < self.since_ns:
            return False
        if self.is_socket:
            return stat.S_ISSOCK(status.mode)
        return not (stat.S_ISREG(status.mode) and status.size)


class NotMade(NamedTuple):
    path: str


class Made(NamedTuple):
    """The file has this name, or is about to get it. The supervisor writes one that `is_restored`."""

    path: str
    identity: Identity
    is_restored: bool = False


class Gone(NamedTuple):
    """The file is no longer ours to remove. Its inode number may now be given to anyone's."""

    identity: Identity


class Written(NamedTuple):
    """The time and size with which tests have left the file. None while they are writing it."""

    identity: Identity
    version: tuple[int, int] | None


class Edited(NamedTuple):
    """Someone outside the sandbox has written the file."""

    identity: Identity


Record = Making | NotMade | Made | Gone | Written | Edited
_DECODER: codec.Decoder[Record] = codec.Decoder(Record)


class MadeFilesJournal:
    """The broker writes it. The supervisor, the keeper or a later run reads it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._read_bytes = 0
        self._names: dict[Identity, set[str]] = {}
        self._pending: dict[str, Making] = {}
        self._versions: dict[Identity, tuple[int, int] | None] = {}
        self._edited: set[Identity] = set()
        self._restored: set[Identity] = set()
        self._removed: dict[str, FileStatus] = {}
        self.has_two_writers = False  # as the supervisor restores files
        self.hears_of_edits = False  # as the broker does

    def note(self, *records: Record) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        _append(self._descriptor, records)
        for record in records:
            self._apply(record)

    def note_making(self, path: str, is_socket: bool = False) -> None:
        self.note(Making(path, time.clock_gettime_ns(_COARSE_CLOCK), is_socket))

    def _apply(self, record: Record) -> None:
        if isinstance(record, Gone):
            self._names.pop(record.identity, None)
            self._versions.pop(record.identity, None)
            self._edited.discard(record.identity)
            self._restored.discard(record.identity)
        elif isinstance(record, Written):
            self._versions[record.identity] = record.version
        elif isinstance(record, Edited):
            self._edited.add(record.identity)
        elif isinstance(record, Making):
            self._pending[record.path] = record
        elif isinstance(record, NotMade):
            self._pending.pop(record.path, None)
        else:
            self._names.setdefault(record.identity, set()).add(record.path)
            if record.is_restored:
                self._restored.add(record.identity)
            # A socket has no other note, and the move onto its name may yet fail.
            if record.path in self._pending and not self._pending[record.path].is_socket:
                del self._pending[record.path]

    def owns(self, path: str, status: FileStatus) -> bool:
        if self.has_two_writers and not self._owns(path, status):
            self._catch_up()
        return self._owns(path, status)

    def _owns(self, path: str, status: FileStatus) -> bool:
        if status.identity in self._names:
            return status.identity in self._restored or not self._was_edited(status)
        return path in self._pending and self._pending[path].explains(status)

    def _was_edited(self, status: FileStatus) -> bool:
        left_as = self._versions.get(status.identity)
        # On overlayfs, a write through a mapping can move the time after the file's last close.
        if left_as and self.hears_of_edits:
            left_as = status.modified_ns, left_as[1]
        return status.identity in self._edited or left_as not in (None, status.version)

    def path_of(self, identity: Identity) -> str | None:
        for path in self._names.get(identity, ()):
            with contextlib.suppress(OSError):
                if libc.file_status(path).identity == identity:
                    return path
        return None

    def files(self, unlock: bool = False) -> dict[str, FileStatus]:
        """What the tests have left, folders before their content. `remove_all` does not change the answer.

        With `unlock`, folders whose mode keeps us out are opened, which tests would notice.
        """
        return self._removed or self._find(unlock)

    def _find(self, unlock: bool) -> dict[str, FileStatus]:
        self._catch_up()
        found = {}
        # A folder of an earlier name may have become a symlink that leads anywhere.
        is_real = functools.cache(lambda folder: os.path.realpath(folder) == folder)
        for path in sorted(set(self._pending).union(*self._names.values())):
            with contextlib.suppress(OSError):
                status = libc.file_status(path)
                if self._owns(path, status) and is_real(os.path.dirname(path)):
                    found[path] = status
                    if unlock and stat.S_ISDIR(status.mode) and status.mode & 0o700 != 0o700:
                        os.chmod(path, stat.S_IMODE(status.mode) | 0o700)
        return found

    def _catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                unread = os.pread(descriptor, os.fstat(descriptor).st_size, self._read_bytes)
            finally:
                os.close(descriptor)
            whole_lines = unread[: unread.rfind(b"\n") + 1]
            self._read_bytes += len(whole_lines)
            for line in filter(None, whole_lines.split(b"\n")):
                if (record := _DECODER.decode_or_none(line)) is not None:
                    self._apply(record)

    def remove_all(self, other_journals: Iterable[str], is_kept: Callable[[str], bool]) -> list[str]:
        """Returns a line if something had to stay. Folders still in use pass to the runs that go on."""
        found, failures, in_use = self._find(unlock=True), [], []
        self._removed = self._removed or found
        for path in filter(None, map(self.path_of, self._versions)):
            if path not in found and not is_kept(path):
                failures.append(f"left {path}, which a test made, as it was then edited from outside the run")
        for path, status in reversed(found.items()):
            if stat.S_ISREG(status.mode) and is_kept(path):
                continue
            try:
                if libc.file_status(path).identity == status.identity:
                    (os.rmdir if stat.S_ISDIR(status.mode) else os.unlink)(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    in_use.append(Made(path, status.identity))
                else:
                    failures.append(f"could not remove {path}, which a test made: {error.strerror}")
        for journal in other_journals if in_use else ():
            with contextlib.suppress(OSError):
                descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    if os.fstat(descriptor).st_uid == os.geteuid():
                        _append(descriptor, in_use)
                finally:
                    os.close(descriptor)
        # Once removed, their inode numbers are free for anyone's files.
        self._names, self._pending, self._versions = {}, {}, {}
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        return failures[:1]


def note_placeholders(journal: str, paths: Iterable[str]) -> None:
    """Have these removed if they are made now and stay empty. Tests do not own them."""
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND)
    try:
        _append(descriptor, [Making(path, time.clock_gettime_ns(_COARSE_CLOCK), False) for path in paths])
    finally:
        os.close(descriptor)


def _append(descriptor: int, records: Iterable[Record]) -> None:
    # The first line break ends a line that a full disk cut short.
    lines = b"\n".join([b"", *map(codec.encode, records), b""])
    if os.write(descriptor, lines) < len(lines):
        raise OSError(errno.ENOSPC, "the journal is full")
