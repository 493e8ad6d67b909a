"""The system calls that open files and change folders. Landlock covers all of them."""

import contextlib
import errno
import stat
from collections.abc import Callable, Sequence

from pytest_isolate._linux import addresses
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall, bits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._sandbox.broker.dispatch import Answer, Descriptor
from pytest_isolate._sandbox.broker.files import lookup
from pytest_isolate._sandbox.broker.files.lookup import File, FolderEntry, path_argument
from pytest_isolate._sandbox.broker.files.operations import Operations, refusal
from pytest_isolate._sandbox.broker.files.zones import Zone

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x200, 0x400, 0x1000
_NAMELESS = os.O_TMPFILE & ~os.O_DIRECTORY
_NEEDS_NO_HELP = os.O_PATH | os.O_DIRECTORY  # every folder may be listed
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_MAX_TRIES = 3


class _LeftToKernel(Exception):
    """We could not follow the path. The kernel has the right error for it, or needs no help."""


class Entries:
    """A handler. A call whose name ends in `at` has a folder's descriptor before each path."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._answers: dict[str, Callable[[Call, bool], Answer]] = {
            **dict.fromkeys(("open", "openat", "creat"), self._open),
            **dict.fromkeys(("mkdir", "mkdirat", "mknod", "mknodat"), self._make),
            **dict.fromkeys(("symlink", "symlinkat"), self._symlink),
            **dict.fromkeys(("link", "linkat"), self._link),
            **dict.fromkeys(("unlink", "unlinkat", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "renameat", "renameat2"), self._rename),
            "bind": self._bind,
            "openat2": _as_on_an_older_kernel,
        }
        self.watches: Sequence[WatchedCall] = [
            *(WatchedCall(name) for name in self._answers if name not in ("open", "openat")),
            *(
                WatchedCall(name, condition)
                for name, flags in (("open", 1), ("openat", 2))
                for condition in (bits(flags, _NEEDS_NO_HELP, 0), bits(flags, _NAMELESS, _NAMELESS))
            ),
        ]

    def answer(self, call: Call) -> Answer:
        try:
            return self._answers[call.name](call, call.name != "creat" and call.name.endswith(("at", "at2")))
        except _LeftToKernel:
            return None

    def _open(self, call: Call, at: bool) -> Answer:
        if call.name == "creat":
            flags, mode = os.O_CREAT | os.O_WRONLY | os.O_TRUNC, call.arguments[1]
        else:
            flags, mode = call.integer(at + 1), call.arguments[at + 2]
        if flags & _NEEDS_NO_HELP and not flags & _NAMELESS:
            return None
        path = _path(call, at, 0)
        if not flags & _CHANGING and self._operations.zones.is_library(path):
            return None
        if flags & _NAMELESS:
            return self._open_nameless(path)
        # Another process may make the file between our two looks.
        for _ in range(_MAX_TRIES):
            if flags & _EXCLUSIVE != _EXCLUSIVE:
                try:
                    file = File(path, follow=not flags & os.O_NOFOLLOW)
                except OSError as error:
                    if error.errno != errno.ENOENT or not flags & os.O_CREAT:
                        return None
                    path = lookup.end_of_symlinks(call, path)
                else:
                    with file:
                        return self._operations.open(file, flags)
            try:
                return self._create(call, path, flags, mode & 0o7777)
            except FileExistsError:
                if flags & os.O_EXCL:
                    raise
        return None

    def _create(self, call: Call, path: str, flags: int, mode: int) -> Answer:
        def create() -> Descriptor:
            _take_umask(call)
            return Descriptor(os.open(entry.handle, flags | _EXCLUSIVE, mode), bool(flags & os.O_CLOEXEC))

        with _entry(path) as entry:
            return self._operations.make(entry, create)

    def _open_nameless(self, folder: str) -> Answer:
        zones = self._operations.zones
        with _entry(f"{folder}/new") as entry:
            if zones.landlock_writes(entry.path) or zones.of(entry.path) in (Zone.CLOSED, Zone.HIDDEN):
                return None
        # Not every file system has O_TMPFILE, so callers know to make a file and remove it.
        raise refusal(errno.EOPNOTSUPP)

    def _make(self, call: Call, at: bool) -> Answer:
        mode = call.arguments[at + 1] & 0xFFFF

        def make() -> int:
            _take_umask(call)
            if call.name.startswith("mkdir"):
                os.mkdir(entry.handle, mode)
            elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                raise refusal(errno.EPERM)
            else:
                os.mknod(entry.handle, mode)
            return 0

        with _entry(_path(call, at, 0)) as entry:
            return self._operations.make(entry, make)

    def _symlink(self, call: Call, at: bool) -> Answer:
        def make() -> int:
            os.symlink(call.read_path(call.arguments[0]), entry.handle)
            return 0

        with _entry(_path(call, at, 1)) as entry:
            return self._operations.make(entry, make, is_symlink=True)

    def _link(self, call: Call, at: bool) -> Answer:
        flags = call.integer(4) if at else 0
        if flags & _AT_EMPTY_PATH:
            return None
        try:
            file = File(_path(call, at, 0), follow=bool(flags & _AT_SYMLINK_FOLLOW))
        except OSError:
            return None
        with file, _entry(_path(call, at, at + 1)) as entry:
            return self._operations.link(file, entry)

    def _remove(self, call: Call, at: bool) -> Answer:
        is_folder = bool(call.integer(2) & _AT_REMOVEDIR) if at else call.name == "rmdir"
        with _entry(_path(call, at, 0)) as entry:
            return self._operations.remove(entry, is_folder)

    def _rename(self, call: Call, at: bool) -> Answer:
        with _entry(_path(call, at, 0)) as old, _entry(_path(call, at, at + 1)) as new:
            return self._operations.rename(old, new, call.integer(4) if call.name == "renameat2" else 0)

    def _bind(self, call: Call, at: bool) -> Answer:
        address = addresses.read(call, call.arguments[1], call.arguments[2])
        if isinstance(address, addresses.SocketFile):
            with _entry(lookup.as_seen_by(call, lookup.WORKING_FOLDER, address.path)) as entry:
                self._operations.expect_socket(entry)
        return None


def _as_on_an_older_kernel(call: Call, at: bool) -> Answer:
    raise refusal(errno.ENOSYS)


def _path(call: Call, at: bool, position: int) -> str:
    """The path at `position`, or the folder there and the path after it."""
    try:
        return path_argument(call, position if at else None, position + at)
    except OSError:
        raise _LeftToKernel from None


def _entry(path: str) -> FolderEntry:
    with contextlib.suppress(OSError):
        return FolderEntry(path)
    raise _LeftToKernel


def _take_umask(call: Call) -> None:
    os.umask(int(call.status_field("Umask"), 8))
