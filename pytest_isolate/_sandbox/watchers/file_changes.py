"""Logging each file that a call is about to change, where that change will be thrown away.

This makes the call wait. It is for where there is no layer, or where that cannot tell whose change it was.
"""

import contextlib
import itertools
import stat
from collections.abc import Iterator

from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall, bits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.touch_log import Changing
from pytest_isolate._sandbox.broker.files import lookup
from pytest_isolate._sandbox.broker.recorder import TouchRecorder
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.preparation import Files

_WRITING = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
_ANY_WRITING = sum(_WRITING)
_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_EMPTY_PATH = 0x100, 0x200, 0x1000
_MAX_MOVED_FILES = 100_000
# For each call, the positions of the folder's descriptor and of the path of each name that it changes.
_NAMES: dict[str, tuple[tuple[int | None, int | None], ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "truncate64", "chmod", "mknod", "unlink"), ((None, 0),)),
    **dict.fromkeys(("openat", "openat2", "fchmodat", "fchmodat2", "mknodat", "unlinkat"), ((0, 1),)),
    **dict.fromkeys(("link", "symlink"), ((None, 1),)),
    **dict.fromkeys(("renameat", "renameat2"), ((0, 1), (2, 3))),
    "rename": ((None, 0), (None, 1)),
    "fchmod": ((0, None),),
    "linkat": ((2, 3),),
    "symlinkat": ((1, 2),),
}
_OPENING = ("open", "openat", "openat2", "creat")
_FOLLOWING = (*_OPENING, "truncate", "truncate64", "chmod", "fchmodat", "fchmodat2")


class FileChanges:
    """A handler that passes every call on."""

    watches = (
        *(WatchedCall(name) for name in _NAMES if name not in ("open", "openat", "unlinkat")),
        *(
            WatchedCall(name, bits(at, flag, flag))
            for name, at in (("open", 1), ("openat", 2))
            for flag in _WRITING
        ),
        WatchedCall("unlinkat", bits(2, _AT_REMOVEDIR, 0)),
    )

    def __init__(self, files: Files, recorder: TouchRecorder) -> None:
        assert files.layout is not None
        self._files, self._layout, self._recorder = files, files.layout, recorder
        self._stand_in_for_home = f"{files.scratch.path}/shared/home/"

    def answer(self, call: Call) -> None:
        try:
            flags = _open_flags(call)
            if not flags & _ANY_WRITING:
                return
            names = [_real_path(call, *positions) for positions in _NAMES[call.name]]
            if not any(map(self._on_host, names)):
                return
            is_move = call.name.startswith("rename")
            for end in itertools.islice(_ends_of_moved(names[0]), _MAX_MOVED_FILES) if is_move else [""]:
                for name in names:
                    self._note(call, name + end, rewrites=bool(flags & os.O_TRUNC))
        except OSError:
            pass  # the kernel has the right error for the caller

    def _note(self, call: Call, path: str, rewrites: bool) -> None:
        on_host = self._on_host(path)
        owner = self._recorder.owner_if_new(call, path) if on_host else None
        if on_host is None or owner is None:
            return
        before = touch_log.version_of(path)
        # What is written to a pipe or a device only passes through it.
        if before and (stat.S_ISDIR(before[0]) or (call.name in _OPENING and not stat.S_ISREG(before[0]))):
            return
        self._recorder.append(
            Changing(owner, path, on_host, before, rewrites and touch_log.is_recent(before))
        )

    def _on_host(self, path: str) -> str | None:
        """None for temp folders, byte code, kept outputs and what is written straight to the host."""
        layout = self._layout
        path = path.removeprefix(self._files.copy_root)
        if path.startswith(self._stand_in_for_home) and layout.homes:
            path = f"{layout.homes[0]}/{path.removeprefix(self._stand_in_for_home)}"
        else:
            place = path
            while place and place not in layout.places:
                place = place.rpartition("/")[0]
            access = layout.places.get(place)
            if access is not Access.LAYER and not (access is Access.PRIVATE and place in layout.homes):
                return None
        return path if is_listed(path, self._files) else None


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"{path}/" or path.endswith((".pyc", ".pyo"))


def is_listed(path: str, files: Files) -> bool:
    """Byte code and kept outputs are not."""
    return not is_bytecode(path) and not any(one.covers(path) for one in files.kept)


def _open_flags(call: Call) -> int:
    """Any other call counts as an opening for writing."""
    if call.name == "openat2":
        return memoryview(call.read(call.arguments[2], 8)).cast("Q")[0]
    if call.name in ("open", "openat"):
        return call.arguments[1 if call.name == "open" else 2]
    return os.O_WRONLY


def _real_path(call: Call, folder_position: int | None, position: int | None) -> str:
    flags = call.integer(3) if call.name == "fchmodat2" else 0
    if position is None or (flags & _AT_EMPTY_PATH and not call.read_path(call.arguments[position])):
        with lookup.File(lookup.as_seen_by(call, call.integer(0), "")) as file:
            return file.path
    path = lookup.path_argument(call, folder_position, position)
    if call.name in _FOLLOWING and not flags & _AT_SYMLINK_NOFOLLOW:
        try:
            with lookup.File(path) as file:
                return file.path
        except FileNotFoundError:
            path = lookup.end_of_symlinks(call, path)
    with lookup.FolderEntry(path) as entry:
        return entry.path


def _ends_of_moved(top: str) -> Iterator[str]:
    """What follows `top` in the path of each file that moves with it."""
    waiting = [""]
    while waiting:
        end = waiting.pop()
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(top + end).st_mode):
                waiting += [f"{end}/{name}" for name in os.listdir(top + end)]
            else:
                yield end
