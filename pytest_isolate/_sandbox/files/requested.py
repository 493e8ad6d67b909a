"""Which of a sandbox's writes the user asked for. What a process inside says of a file is only a claim."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from pytest_isolate._linux import paths, trees
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._model.requests import SOURCE_SUFFIXES, Reason, Requests
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.files import saved_changes
from pytest_isolate._sandbox.files.layout import Access, Layout
from pytest_isolate._sandbox.files.saved_changes import SavedChanges

_HEAD_BYTES = 2**20
_MARKS = {
    ("junit", ".xml"): b"<testsuite",
    ("html", ".html"): b">pytest-html</a>",
    ("html", ".htm"): b">pytest-html</a>",
    ("html", ".css"): b"#results-table",
}


def _holds(file: str, mark: bytes | None, folder: int | None = None) -> bool:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), trees.closing(os.open(file, flags, dir_fd=folder)) as head:
        return mark is not None and mark in os.read(head, _HEAD_BYTES)
    return False


def _mark_of(reason: Reason, path: str) -> bytes | None:
    return _MARKS.get((reason, os.path.splitext(path)[1].lower()))


class RequestedFiles:
    """`reports` are the named files that are new, or still as an earlier run left them."""

    def __init__(self, requests: Requests, store: SavedChanges, kept: tuple[Output, ...]) -> None:
        self._requests, self.store = requests, store
        self.log: TouchLog | None = None
        self.named = [path for path in requests.named if not any(one.covers(path) for one in kept)]
        present = {path: os.lstat(path) for path in self.named if os.path.lexists(path)}
        earlier = store.reports() if present else {}
        self.reports = {
            path
            for path in self.named
            if path not in present or earlier.get(path) == saved_changes.stamp_of(present[path])
        }
        self.roots: list[str] = []
        self.refused: set[str] = set()  # as what the run left there is not of the kind that was claimed
        self._layout: Layout | None = None
        self._accepted: dict[tuple[str, Reason], bool] = {}

    def outputs_beyond(self, throwaway: list[str]) -> Iterator[Output]:
        """Outside the `throwaway` folders, tests can make no file unless room is made for it."""
        folders = {os.path.realpath(os.path.expanduser("~")), *throwaway}
        for path in sorted(self.reports):
            folder = os.path.dirname(path)
            is_possible = os.path.splitext(path)[1] and folder != "/" and os.access(folder, os.W_OK)
            if is_possible and paths.nearest(path, folders) not in throwaway:
                yield Output(path, Kind.FILE, path, path)

    def learn(self, layout: Layout) -> None:
        here = os.getcwd()
        holds_project = paths.is_within(layout.project, here) and layout.places.get(here) is Access.LAYER
        self.roots = [here if holds_project else layout.project]
        self._layout = layout

    def is_guarded(self, path: str) -> bool:
        """A repository that a test made is as able to run code as the project's."""
        assert self._layout is not None
        is_hidden = self._layout.access(path) is Access.HIDE
        is_gits = ".git" in path.removeprefix(self.roots[0]).split("/")
        return is_hidden or is_gits or paths.is_within_any(path, self._layout.protected)

    def private_folders(self, layout: Layout) -> list[str]:
        """Those of named files that the host has, and the sandbox would lack."""
        folders = {os.path.dirname(path) for path in self.named}
        return [
            one
            for one in folders
            if layout.access(one) in (Access.PRIVATE, Access.MEMORY) and os.path.isdir(one)
        ]

    def includes(self, path: str) -> bool:
        return self.reason_for(path) is not None

    def reason_for(self, path: str) -> Reason | None:
        if self.log:
            with contextlib.suppress(OSError):  # the keeper has closed it
                self.log.catch_up()
        claimed = self.log.requested.get(path, ()) if self.log else ()
        if (not claimed and path not in self.reports) or path in self.refused or self.is_guarded(path):
            return None
        for reason in sorted(claimed):
            if (path, reason) not in self._accepted:  # judged once, as the file may be changed in place
                self._accepted[path, reason] = self._accepts(path, reason)
        accepted = (reason for reason in sorted(claimed) if self._accepted[path, reason])
        return next(accepted, "report" if path in self.reports else None)

    def is_of_its_kind(self, path: str, file: str, folder: int | None = None) -> bool:
        """`file` in `folder` holds what the run wrote to `path`."""
        reason = self.reason_for(path)
        if reason in ("junit", "html") and not _holds(file, _mark_of(reason, path), folder):
            self.refused.add(path)
        return self.reason_for(path) is not None

    def _accepts(self, path: str, reason: Reason) -> bool:
        if reason not in self._requests.reasons or "/__pycache__/" in path:
            return False
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            mode = 0
        if mode and not stat.S_ISREG(mode):
            return False
        if reason in ("report", "log"):
            return path in self.named
        if not paths.is_within_any(path, self.roots):
            return False
        if reason in ("junit", "html"):
            mark = _mark_of(reason, path)
            return mark is not None and (not mode or _holds(path, mark))
        is_source = path.endswith(SOURCE_SUFFIXES)
        if reason == "database":
            database = path.removesuffix("-journal").removesuffix("-wal").removesuffix("-shm")
            is_empty = not mode or database != path or not os.path.getsize(path)
            return not is_source and (is_empty or _holds(path, b"SQLite format 3"))
        is_among_snapshots = "snapshot" in os.path.dirname(path).removeprefix(self.roots[0])
        if reason == "inline" and is_source:
            return _holds(path, b"snapshot")
        return is_among_snapshots or (not is_source and "update" in self._requests.reasons)

    def _written(self, candidates: Iterable[str], since_ns: int) -> Iterator[tuple[str, os.stat_result]]:
        for path in candidates:
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= since_ns and self.includes(path):
                    yield path, status

    def junit_reports(self, since_ns: int) -> list[str]:
        """Those whose path was set inside, once they are on the host."""
        claimed = [*self.log.requested] if self.log else []
        return [path for path, _ in self._written(claimed, since_ns) if self.reason_for(path) == "junit"]

    def note_reports(self, since_ns: int) -> None:
        """Once they are on the host, so that the next run may replace them."""
        if written := dict(self._written(self.named, since_ns)):
            with contextlib.suppress(OSError), self.store.locked():
                self.store.note_reports({path: saved_changes.stamp_of(one) for path, one in written.items()})
