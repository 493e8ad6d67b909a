"""Logging each existing file that a process was not allowed to change or read, so that a hint can name it."""

import contextlib

from pytest_isolate._linux import paths, trees
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol.touch_log import Changing, OpenedMask, RefusedChange, version_of
from pytest_isolate._sandbox.broker.dispatch import Answer, Handler
from pytest_isolate._sandbox.broker.files.operations import Operations
from pytest_isolate._sandbox.broker.files.zones import Zone
from pytest_isolate._sandbox.broker.recorder import TouchRecorder
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.watchers.file_changes import is_bytecode

_SQLITE_HEADER = b"SQLite format 3\0"


class RefusedChanges:
    """A handler that answers as `inner` does."""

    def __init__(self, inner: Handler, operations: Operations, recorder: TouchRecorder, files: Files) -> None:
        assert files.layout is not None
        self._project = files.layout.project
        self._copy_flags = "" if files.copy else "--isolate " * files.layout.is_imported + "--isolate-layer=."
        self._inner, self._operations, self._recorder = inner, operations, recorder
        self.watches = inner.watches

    def answer(self, call: Call) -> Answer:
        try:
            return self._inner.answer(call)
        finally:
            while self._operations.refused:
                self._log(call, self._operations.refused.pop())
            while self._operations.appending:
                path = self._operations.appending.pop()
                copy = self._operations.appended_root + path
                if (owner := self._recorder.owner_if_new(call, copy)) is not None:
                    self._recorder.append(Changing(owner, copy, path, version_of(copy)))
            while self._operations.masked:
                path = self._operations.masked.pop()
                if (owner := self._recorder.owner_if_new(call, (OpenedMask, path))) is not None:
                    self._recorder.append(OpenedMask(owner, path))

    def _log(self, call: Call, path: str) -> None:
        if is_bytecode(path):  # Python goes on without it
            return
        zones = self._operations.zones
        is_layered = (
            zones.of(path) is Zone.PROJECT and not zones.is_pinned(path) and _is_permitted(call, path)
        )
        is_optional = "chown" in call.name or _is_gits_index(path)
        is_needed = is_layered and not is_optional and not _may_only_read(call, path)
        owner = self._recorder.owner_if_new(call, (call.pid, path, is_needed))
        if owner is not None:
            try:
                process = int(call.status_field("Tgid"))  # the caller may be any thread of it
            except OSError:
                process = call.pid
            flags = self._copy_flags if is_layered and paths.is_within(path, self._project) else ""
            self._recorder.append(RefusedChange(owner, path, process, is_needed, flags))


def _is_permitted(call: Call, path: str) -> bool:
    """Whether the modes of the file and its folder allow the call."""
    if call.name.startswith(("unlink", "rmdir", "rename")):
        return os.access(path.rpartition("/")[0], os.W_OK, effective_ids=True)
    if not call.name.startswith(("open", "creat", "truncate")):
        with contextlib.suppress(OSError):
            if os.lstat(path).st_uid == os.geteuid():
                return True
    return "chmod" not in call.name and os.access(path, os.W_OK, effective_ids=True)


def _is_gits_index(path: str) -> bool:
    """`git status` and `git describe` refresh it if they can. A command that needs to says that it failed."""
    return "/.git/" in path and path.endswith("/index")


def _may_only_read(call: Call, path: str) -> bool:
    """SQLite asks to write each database, makes do with reading, and raises an error at a real write."""
    flags = call.integer(1 + (call.name == "openat")) if call.name.startswith("open") else 0
    if flags & (os.O_ACCMODE | os.O_TRUNC) != os.O_RDWR:
        return False
    with contextlib.suppress(OSError), trees.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
        return os.read(file, len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False
