"""What a stopped sandbox changed in the project: requested files go in place, and the rest is saved aside."""

import contextlib
import os
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

from pytest_isolate._linux import paths, trees
from pytest_isolate._model import display
from pytest_isolate._sandbox.files import saved_changes
from pytest_isolate._sandbox.files.layout import OURS
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.files.requested import RequestedFiles
from pytest_isolate._sandbox.files.saved_changes import EDITED, MAX_BYTES, MAX_FILES, Saved, SavedRun
from pytest_isolate._supervisor.outputs import changes, export

_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_PAST_LIMIT = f"past the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES} files"


class _Content(NamedTuple):
    """The run's version of a file, under the same name in `folder`."""

    folder: int
    name: str
    status: os.stat_result

    def open(self) -> contextlib.AbstractContextManager[int]:
        if not self.status.st_mode & stat.S_IRUSR:
            os.chmod(self.name, 0o600, dir_fd=self.folder)
        return trees.closing(os.open(self.name, _READING, dir_fd=self.folder))


def put(original: int, path: str, mode: int) -> None:
    """No symlink on the way to `path` is followed. The file gets the present time, for build tools."""
    with trees.closing(trees.open_parent(None, path, create=True)) as folder:

        def fill(copy: int) -> None:
            trees.copy_data(original, copy)
            with contextlib.suppress(PermissionError):  # only its owner may
                os.fchmod(copy, mode & 0o777)
                os.utime(copy)

        trees.replace(folder, os.path.basename(path), mode & 0o777, fill)


def remove(path: str) -> None:
    """A folder goes only if it is empty."""
    with trees.closing(trees.open_parent(None, path)) as folder:
        name = os.path.basename(path)
        is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)


def status_on_host(path: str) -> os.stat_result | None:
    """None also where a symlink or a file is on the way."""
    with contextlib.suppress(OSError), trees.closing(trees.open_parent(None, path)) as folder:
        return trees.status_of(folder, os.path.basename(path))
    return None


def _is_same(content: _Content, path: str, present: os.stat_result) -> bool:
    """A layer also holds a file that was only opened for writing."""
    if (present.st_mode, present.st_size) != (content.status.st_mode, content.status.st_size):
        return False
    with (
        contextlib.suppress(OSError),
        content.open() as ours,
        trees.closing(os.open(path, _READING)) as theirs,
    ):
        return changes.have_same_content(ours, theirs)
    return False


def _beneath(folder: str) -> Iterator[str]:
    for inner, folders, names in os.walk(folder):
        yield from (f"{inner}/{name}" for name in (*folders, *names))


class Saver:
    """The sandboxes of one run share `run_name`, even where each has a supervisor of its own."""

    def __init__(self, run_name: str = "") -> None:
        self._run_name = run_name or os.urandom(8).hex()
        self._unsaved: dict[str, list[str]] = {}
        self._undelivered: dict[str, list[str]] = {}

    def take(self, files: Files, only: Container[str] | None = None) -> None:
        """Call this once the sandbox has stopped, and before the files that tests made are removed.

        `only` names the paths that are about to be restored in one that runs on.
        """
        if files.requested and files.layout and files.storages:
            with contextlib.ExitStack() as cleanup:
                _Saving(self, self._run_name, files, files.requested, cleanup).carry_out(only)

    def note_unsaved(self, path: str, why: str) -> None:
        self._unsaved.setdefault(why, []).append(path)

    def note_undelivered(self, path: str, why: str) -> None:
        self._undelivered.setdefault(why, []).append(path)

    def lines(self) -> list[str]:
        return [
            f"did not save {display.file_names([*dict.fromkeys(found)], os.getcwd())}: {why}"
            for why, found in self._unsaved.items()
        ]

    def fault(self) -> str:
        """The run must not pass, as a plugin has told the user that these were written."""
        told = (
            f"could not update {display.file_names(found, os.getcwd())}: {why}"
            for why, found in self._undelivered.items()
        )
        return "; ".join(told)


class _Saving:
    """Of one sandbox. The store is opened only if there is something for it."""

    def __init__(
        self,
        saver: Saver,
        run_name: str,
        files: Files,
        requested: RequestedFiles,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._saver, self._files, self._requested, self._cleanup = saver, files, requested, cleanup
        self._store, self._is_locked = requested.store, False
        self._run = SavedRun(run_name, requested.roots, os.getcwd())
        self._saved: list[Saved] = []

    def carry_out(self, only: Container[str] | None) -> None:
        for path, folder, is_gone in changes.with_content(self._files, only):
            if paths.is_within_any(path, self._requested.roots):
                try:
                    self._take(path, folder, is_gone)
                except OSError as error:
                    self._saver.note_unsaved(path, error.strerror or str(error))
        for path in self._requested.named if only is None else ():
            with contextlib.suppress(OSError):  # the run did not write it
                self._take_named(path)
        try:
            if self._saved:
                self._store.add(self._run, self._saved)
        except OSError as error:
            for one in self._saved:
                self._saver.note_unsaved(one.path, error.strerror or str(error))

    def _take(self, path: str, folder: int | None, is_gone: bool) -> None:
        content, name = None, os.path.basename(path)
        with contextlib.ExitStack() as closing:
            if not is_gone:
                source = (
                    closing.enter_context(trees.closing(trees.open_parent(None, path)))
                    if folder is None
                    else folder
                )
                status = os.lstat(name, dir_fd=source)
                content = None if export.is_deletion(status) else _Content(source, name, status)
            if content and (stat.S_ISLNK(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                why = "symlinks are not copied" if stat.S_ISLNK(status.st_mode) else "nested too deeply"
                self._saver.note_unsaved(path, why)
            elif content is None or (stat.S_ISREG(status.st_mode) and not export.is_pid_file(name)):
                is_in_place = folder is None and not is_gone
                present = None if is_in_place else status_on_host(path)
                for inner in _beneath(path) if present and stat.S_ISDIR(present.st_mode) else ():
                    self._settle(inner, None, status_on_host(inner))
                self._settle(path, content, present, is_in_place)

    def _take_named(self, path: str) -> None:
        """One outside the project, such as in the temp folder."""
        files, view = self._files, self._files.view
        if paths.is_within_any(path, self._requested.roots) or any(one.covers(path) for one in files.kept):
            return
        if view is None or (store := view.store(path)) is None:
            return
        parent, name = os.path.split(store[1])
        with trees.closing(export.open_stored_folder(files.storages[store[0]], parent)) as folder:
            content, present = _Content(folder, name, os.lstat(name, dir_fd=folder)), status_on_host(path)
            if not stat.S_ISREG(content.status.st_mode) or content.status.st_mtime_ns < files.started_ns:
                return  # such as the copy of an earlier report that the run was given
            reason = self._requested.reason_for(path)
            was_unseen = present and view.access(path) in OURS and path not in self._requested.reports
            if reason == "log" and was_unseen:
                from pytest_isolate._supervisor.outputs import log_files

                log_files.append(folder, path, None)
            elif reason:
                self._deliver(path, content)
            elif path not in view.places:
                self._saver.note_unsaved(path, "it was there before; name it with --isolate-write")

    def _settle(
        self, path: str, content: _Content | None, present: os.stat_result | None, is_in_place: bool = False
    ) -> None:
        requested = self._requested
        if content is None and present is None:
            return
        if content and present and _is_same(content, path, present):
            return
        if requested.is_guarded(path):
            self._saver.note_unsaved(path, "protected")
            return
        is_wanted = content is None or requested.is_of_its_kind(path, content.name, content.folder)
        reason = requested.reason_for(path) if is_wanted else None
        if reason == "update" and path.endswith(".lock") and not present:
            return  # syrupy's, which only the controller of a shared folder would remove
        is_edited = bool(present and present.st_ctime_ns > self._files.started_ns)
        if reason in ("update", "inline") and is_edited:
            self._saver.note_undelivered(path, "an editor or another worker changed it during the run")
        elif reason and (content or reason in ("update", "inline", "database")):
            if not is_in_place:
                self._deliver(path, content)
            return
        self._save(path, content, EDITED if is_edited else present and saved_changes.stamp_of(present))

    def _deliver(self, path: str, content: _Content | None) -> None:
        try:
            if content is None:
                remove(path)
            else:
                with content.open() as original:
                    put(original, path, content.status.st_mode)
        except OSError as error:
            self._saver.note_undelivered(path, error.strerror or str(error))

    def _save(self, path: str, content: _Content | None, base: saved_changes.Stamp | None) -> None:
        if not self._is_locked:
            with contextlib.ExitStack() as locking:
                locking.enter_context(self._store.locked())
                self._run, self._is_locked = self._store.start(self._run), True
                self._cleanup.push(locking.pop_all())
        copy, size = self._store.copy_of(path), content.status.st_size if content else 0
        earlier = status_on_host(copy)
        total_bytes = self._run.total_bytes + size - (earlier.st_size if earlier else 0)
        total_files = self._run.total_files + (earlier is None)
        if total_bytes > MAX_BYTES or total_files > MAX_FILES:
            self._saver.note_unsaved(path, _PAST_LIMIT)
            return
        if content:
            with content.open() as original:
                put(original, copy, 0o600)
        self._run = self._run._replace(total_bytes=total_bytes, total_files=total_files)
        self._saved.append(Saved(path, base, content.status.st_mode & 0o777 if content else None))
