"""Opening, making, moving and removing files for a test. None leaves a call to Landlock."""

import collections
import contextlib
import errno
import stat
from collections.abc import Callable, Iterator
from fcntl import F_GETFL, fcntl
from typing import TypeVar

from pytest_isolate._linux import host, libc, trees
from pytest_isolate._linux.libc import FileStatus, Identity
from pytest_isolate._linux.unpatched import os
from pytest_isolate._sandbox.broker.dispatch import Answer, Descriptor, Later
from pytest_isolate._sandbox.broker.files.edits import Edits
from pytest_isolate._sandbox.broker.files.lookup import File, FolderEntry
from pytest_isolate._sandbox.broker.files.zones import KEPT, THROWAWAY, Zone, Zones
from pytest_isolate._sandbox.files.made_files import Gone, Made, MadeFilesJournal, NotMade
from pytest_isolate._sandbox.files.requested import RequestedFiles

_Result = TypeVar("_Result")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_ABOUT_THE_NAME = os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_NO_REPLACE, _EXCHANGE = 1, 2
_MAX_PATH_BYTES = 4095  # a longer path could not be removed by name
_REMEMBERED_REMOVALS = 4096


def refusal(code: int = errno.EACCES) -> OSError:
    return OSError(code, os.strerror(code))


def _is_outsiders_command(path: str) -> bool:
    """It may hold a password. Landlock leaves it open, but closes the links of a process outside."""
    if not (path.startswith("/proc/") and path.endswith("/cmdline")) or path == "/proc/cmdline":
        return False
    try:
        os.readlink(f"{path.removesuffix('/cmdline')}/root")
    except OSError:
        return True
    return False


def _program_name_only(command_file: str) -> int:
    """Libraries that look for the shell among their ancestors fail on an empty command line."""
    mask = libc.memory_file("hidden")
    if host.read_or(command_file, ""):
        name = host.read_or(f"{command_file.removesuffix('/cmdline')}/comm", "")
        os.pwrite(mask, os.fsencode(name) + b"\0", 0)
    return mask


class Operations:
    def __init__(
        self,
        zones: Zones,
        journal: MadeFilesJournal,
        edits: Edits,
        appended_root: str,
        requested: RequestedFiles | None,
    ) -> None:
        self.zones, self._journal, self.edits = zones, journal, edits
        self.appended_root, self._requested = appended_root, requested
        self._appended: set[str] = set()
        # A test may still hold these open, and reach them through /proc.
        self._removed: collections.deque[Identity] = collections.deque(maxlen=_REMEMBERED_REMOVALS)
        self.refused: list[str] = []  # in the call at hand, as no test made them
        self.masked: list[str] = []  # likewise, the hidden files that it opened
        self.appending: list[str] = []  # and the old files that it opened to append to their copies

    def may_change(self, path: str, status: FileStatus) -> bool:
        zone = self.zones.of(path)
        if zone in THROWAWAY:
            if self._journal.owns(path, status) or (not status.links and status.identity in self._removed):
                return True
            if self._requested and stat.S_ISREG(status.mode) and self._requested.includes(path):
                zone = self.zones.places[path] = Zone.OUTPUT
        return zone in KEPT or zone is Zone.PRIVATE

    def admits_change(self, path: str, status: FileStatus) -> bool:
        """The same, for a change that the caller has asked for."""
        is_allowed = self.may_change(path, status)
        if not is_allowed and self.zones.of(path) in THROWAWAY:
            self.refused.append(path)
        return is_allowed

    def _serves(self, path: str) -> bool:
        return self.zones.of(path) not in (Zone.CLOSED, Zone.HIDDEN) and not self.zones.landlock_writes(path)

    def open(self, file: File, flags: int) -> Answer:
        self.edits.look_again()
        zone, writes, copy = self.zones.of(file.path), flags & _WRITING, self.zones.copy
        if copy and copy.stamps.get(file.path) and file.path not in copy.shared:
            # Such as `python -I` with an editable install, which knows only the project's own path.
            return self._open_in_copy(copy.root, file.path, flags)
        if not writes and file.path in self._appended:
            return self._open_in_copy(self.appended_root, file.path, flags)
        if not writes and _is_outsiders_command(file.path):
            return Descriptor(_program_name_only(file.path), bool(flags & os.O_CLOEXEC))
        if not writes and (zone is Zone.CLOSED or self.zones.landlock_reads(file.path)):
            return None
        if self.zones.landlock_writes(file.path):
            return None
        status = file.status()
        is_regular, close_on_exec = stat.S_ISREG(status.mode), bool(flags & os.O_CLOEXEC)
        if zone is Zone.HIDDEN and is_regular and not writes and file.path in self.zones.places:
            mask, text = libc.memory_file("hidden"), self.zones.stand_ins.get(file.path)
            if text is None:
                self.masked.append(file.path)
            else:
                os.pwrite(mask, os.fsencode(text), 0)
            return Descriptor(mask, close_on_exec)
        only_appends = (
            is_regular and flags & os.O_ACCMODE and flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND
        )
        if only_appends and zone is Zone.PROJECT and status.links and not self.may_change(file.path, status):
            return self._append_to_copy(file, flags)
        is_allowed = self.admits_change if writes and is_regular else self.may_change
        if not is_allowed(file.path, status) and (writes or zone is not Zone.PROJECT):
            # Before ABI 3, Landlock lets whoever may read a file empty it.
            if is_regular and flags & os.O_TRUNC and status.links:
                raise refusal()
            return None
        if is_regular:
            opened = _reopen(file, flags)
            if writes:
                (self.edits.note_writer if flags & os.O_ACCMODE else self.edits.note_change)(status.identity)
            return opened
        if stat.S_ISFIFO(status.mode):
            pipe = os.dup(file.descriptor)
            return Later(lambda: Descriptor(_open_and_close(pipe, flags & ~_ABOUT_THE_NAME), close_on_exec))
        return None

    def _append_to_copy(self, file: File, flags: int) -> Answer:
        """From now on, whoever reads the file gets the copy too."""
        if not os.access(file.handle, os.W_OK, effective_ids=True):
            return None
        if file.path not in self._appended:
            os.umask(0o022)  # the last caller's may shut us out
            with (
                trees.closing(os.open(file.handle, os.O_RDONLY | os.O_NONBLOCK)) as original,
                trees.closing(trees.open_parent(None, self.appended_root + file.path, create=True)) as folder,
            ):
                mode, name = stat.S_IMODE(file.status().mode), file.path.rpartition("/")[2]
                trees.replace(folder, name, mode | 0o600, lambda copy: trees.copy_data(original, copy))
            self._appended.add(file.path)
        self.appending.append(file.path)
        return self._open_in_copy(self.appended_root, file.path, flags)

    def _open_in_copy(self, root: str, path: str, flags: int) -> Answer:
        if "/__pycache__/" in path:  # it would be checked against the time of the wrong source
            raise refusal(errno.ENOENT)
        with File(root + path, follow=not flags & os.O_NOFOLLOW) as file:
            is_refused = flags & _WRITING and self.zones.of(file.path) is not Zone.PRIVATE
            if is_refused or not file.path.startswith(f"{root}/") or not stat.S_ISREG(file.status().mode):
                raise refusal()
            return _reopen(file, flags)

    def make(
        self, entry: FolderEntry, make: Callable[[], _Result], is_symlink: bool = False
    ) -> _Result | None:
        """`make` has to fail if the name is taken."""
        if not self._serves(entry.path):
            return None
        if entry.status():
            raise refusal(errno.EEXIST)
        if self.zones.of(entry.path) not in THROWAWAY:
            if is_symlink and self._takes_no_symlink(entry.path):
                raise refusal()
            return self._in_folder(make, entry)
        _check_length(entry.path)
        self._journal.note_making(entry.path)
        try:
            result = self._in_folder(make, entry)
        except OSError:
            self._journal.note(NotMade(entry.path))
            raise
        status = libc.file_status("", result.number) if isinstance(result, Descriptor) else entry.status()
        try:
            self._journal.note(Made(entry.path, status.identity) if status else NotMade(entry.path))
        except OSError:
            # It stays empty, so the first note is enough to have it removed.
            if isinstance(result, Descriptor):
                os.close(result.number)
            raise
        if status and stat.S_ISREG(status.mode):
            is_open = isinstance(result, Descriptor) and fcntl(result.number, F_GETFL) & os.O_ACCMODE
            self.edits.watch(entry.handle, status.identity, bool(is_open))
        return result

    def _takes_no_symlink(self, path: str) -> bool:
        """The supervisor, or the next run, would follow it."""
        return path in self.zones.places or self.zones.of(path) is Zone.OUTPUT

    def _in_folder(self, change: Callable[[], _Result], *entries: FolderEntry) -> _Result:
        """Root can add to a project that another user owns, as it can with a layer."""
        try:
            return change()
        except PermissionError:
            foreign = [entry for entry in entries if os.stat(entry.folder.handle).st_uid != os.geteuid()]
            if not foreign or any(self.zones.of(entry.path) is Zone.TEMP for entry in foreign):
                raise
        with libc.overriding_file_permissions():
            return change()

    def expect_socket(self, entry: FolderEntry) -> None:
        """Only the caller can bind its socket, so Landlock allows that wherever we could make a file."""
        zone = self.zones.of(entry.path)
        if entry.status():
            return
        if zone in (Zone.CLOSED, Zone.HIDDEN):
            raise refusal()
        if zone in THROWAWAY:
            self._journal.note_making(entry.path, is_socket=True)

    def remove(self, entry: FolderEntry, is_folder: bool) -> Answer:
        status = entry.status() if self._serves(entry.path) else None
        # Landlock would refuse first, and hide from the caller that no layer would have helped.
        if status and is_folder != stat.S_ISDIR(status.mode):
            raise refusal(errno.ENOTDIR if is_folder else errno.EISDIR)
        if status and is_folder and not self.may_change(entry.path, status) and os.listdir(entry.handle):
            raise refusal(errno.ENOTEMPTY)
        if status is None or not self._may_move(entry.path, status):
            return None
        self._in_folder(lambda: (os.rmdir if is_folder else os.unlink)(entry.handle), entry)
        self._note_removal(entry.path, status)
        return 0

    def _may_move(self, path: str, status: FileStatus) -> bool:
        return self.admits_change(path, status) and not self.zones.is_pinned(path)

    def _note_removal(self, path: str, status: FileStatus) -> None:
        self.zones.forget_rule(path)
        if self.zones.of(path) in THROWAWAY and (status.links == 1 or stat.S_ISDIR(status.mode)):
            self._removed.append(status.identity)
            self._journal.note(NotMade(path), Gone(status.identity))

    def link(self, file: File, entry: FolderEntry) -> Answer:
        source, destination = self.zones.of(file.path), self.zones.of(entry.path)
        if destination in (Zone.CLOSED, Zone.HIDDEN) or entry.status():
            return None
        status = file.status()
        # Whoever gets this error copies the file instead.
        if not self.may_change(file.path, status) or (source in KEPT and destination in THROWAWAY):
            raise refusal(errno.EXDEV)
        if stat.S_ISLNK(status.mode) and self._takes_no_symlink(entry.path):
            raise refusal()
        if destination in THROWAWAY and not stat.S_ISDIR(status.mode):
            _check_length(entry.path)
            self._journal.note(Made(entry.path, status.identity))
        if destination not in THROWAWAY:
            self.edits.stop_watching(status.identity)
        folder = entry.folder.descriptor
        self._in_folder(lambda: os.link(file.handle, entry.name, dst_dir_fd=folder), entry)
        return 0

    def rename(self, old: FolderEntry, new: FolderEntry, flags: int) -> Answer:
        if not (self._serves(old.path) or self._serves(new.path)) or flags & ~(_NO_REPLACE | _EXCHANGE):
            return None
        moved, replaced = old.status(), new.status()
        if moved is None or self.zones.of(new.path) in (Zone.CLOSED, Zone.HIDDEN):
            return None
        if replaced and flags == _NO_REPLACE:
            return None  # it fails anyway, which is how mv learns that its destination is a folder
        if not self._may_move(old.path, moved) or (replaced and not self._may_move(new.path, replaced)):
            return None
        before, after = self._notes_for_move(old.path, new.path, moved)
        if replaced and flags & _EXCHANGE:
            back = self._notes_for_move(new.path, old.path, replaced)
            before, after = before + back[0], after + back[1]
        self._journal.note(*before)
        try:
            self._in_folder(lambda: _rename(old, new, flags, is_free=replaced is None), old, new)
        except OSError:
            if self.zones.of(old.path) is Zone.PRIVATE and not flags & _EXCHANGE:
                self._journal.note(*(Gone(made.identity) for made in before))
            raise
        self._journal.note(*after)
        self._follow_move(old.path, new.path, moved)
        if replaced and flags & _EXCHANGE:
            self._follow_move(new.path, old.path, replaced)
        if replaced and not flags & _EXCHANGE and replaced.identity != moved.identity:
            self._note_removal(new.path, replaced)
        self.zones.forget_rule(old.path)
        self.zones.forget_rule(new.path)
        return 0

    def _follow_move(self, old: str, new: str, status: FileStatus) -> None:
        comes, goes = self.zones.of(new) in THROWAWAY, self.zones.of(old) in THROWAWAY
        with contextlib.suppress(OSError):
            for path, inner in _tree(new, status) if comes != goes else ():
                if goes:
                    self.edits.stop_watching(inner.identity)
                elif stat.S_ISREG(inner.mode) and inner.links == 1:
                    self.edits.watch(path, inner.identity)

    def _notes_for_move(self, old: str, new: str, status: FileStatus) -> tuple[list[Made], list[Gone]]:
        """What to note before and after. Raises if the move would lose or expose something."""
        source, destination = self.zones.of(old), self.zones.of(new)
        if source in KEPT and destination in THROWAWAY:
            raise refusal(errno.EXDEV)
        if stat.S_ISLNK(status.mode) and self._takes_no_symlink(new):
            raise refusal()
        before, after = [], []
        if source in THROWAWAY or destination in (*THROWAWAY, Zone.OUTPUT):
            for path, inner in _tree(old, status):
                if not self.may_change(path, inner):
                    raise refusal()  # a person or another run has put it there
                if destination is Zone.OUTPUT and stat.S_ISLNK(inner.mode):
                    raise refusal(errno.EXDEV)
                if destination in THROWAWAY:
                    before.append(Made(_check_length(new + path.removeprefix(old)), inner.identity))
                elif inner.links == 1 or stat.S_ISDIR(inner.mode):
                    after.append(Gone(inner.identity))
        return before, after


def _tree(top: str, status: FileStatus) -> Iterator[tuple[str, FileStatus]]:
    waiting = [(top, status)]
    while waiting:
        path, status = waiting.pop()
        yield path, status
        if stat.S_ISDIR(status.mode):
            waiting += [(f"{path}/{name}", libc.file_status(f"{path}/{name}")) for name in os.listdir(path)]


def _rename(old: FolderEntry, new: FolderEntry, flags: int, is_free: bool) -> None:
    if flags:
        return libc.rename(old.handle, new.handle, flags)
    if is_free:
        try:
            # Someone else may have taken the name since we looked.
            return libc.rename(old.handle, new.handle, _NO_REPLACE)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
    return os.rename(old.handle, new.handle)


def _reopen(file: File, flags: int) -> Descriptor:
    # A lease on the file must not hold up the broker.
    opened = os.open(file.handle, flags & ~_ABOUT_THE_NAME | os.O_NONBLOCK)
    os.set_blocking(opened, not flags & os.O_NONBLOCK)
    return Descriptor(opened, bool(flags & os.O_CLOEXEC))


def _open_and_close(handle: int, flags: int) -> int:
    try:
        return os.open(f"/proc/self/fd/{handle}", flags)
    finally:
        os.close(handle)


def _check_length(path: str) -> str:
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise refusal(errno.ENAMETOOLONG)
    return path
