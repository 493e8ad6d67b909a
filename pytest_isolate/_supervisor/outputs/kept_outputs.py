"""Bringing a run's outputs to the host."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Container, Iterator

from pytest_isolate._linux import paths, processes, trees
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._sandbox.files.preparation import Files, version
from pytest_isolate._supervisor.outputs import changes, export
from pytest_isolate._supervisor.outputs.saving import Saver


class KeptOutputs:
    def __init__(self, files: Files) -> None:
        self._files, self._kept = files, [one for one in files.kept if not one.is_dropped]
        layout = files.layout
        protected, writable = ((*layout.protected, files.scratch.path), layout.write) if layout else ((), [])
        self._exporter = export.Exporter(protected, writable)
        self._sharing_exporter = export.Exporter(
            protected, writable, export.Start(files.started_ns, files.originals)
        )
        self._lines: list[str] = []

    def write_report(self, path: str, content: bytes) -> None:
        content = content.replace(os.fsencode(self._files.copy_root), b"")
        if path in self._files.streams:
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            self._exporter.write(path, content)

    def copy_changes(self, folder: str, only: Container[str] | None = None) -> list[str]:
        """Of a file that private workers changed too, the newest version stays."""
        return changes.copy_out(self._files, folder, self._sharing_exporter, only)

    def collect(self, changes_folder: str | None = None, saver: Saver | None = None) -> list[str]:
        """Call this once the sandbox has stopped. Returns the lines that the user should be shown.

        `changes_folder`, a path without symlinks, receives the project files that were made or changed.
        """
        self._leave_copy()
        self._lines = self.copy_changes(changes_folder) if changes_folder else []
        if saver:
            saver.take(self._files)
            self._lines += saver.lines()
        # First, as a test may have left anything on the way to an output.
        self._lines += self._files.settle_placeholders()
        for one in self._kept:
            try:
                self._keep(one)
                if one.guessed_from and os.lstat(one.path).st_ctime_ns > self._files.started_ns:
                    self._lines.append(f"kept {one.typed}, as {one.guessed_from} looks like a report's flag")
            except (FileNotFoundError, NotADirectoryError):
                continue  # the run did not write it
            except OSError as error:
                if one.kind is Kind.CACHE and error.errno in (errno.EROFS, errno.EACCES):
                    continue  # a read-only tree has no cache, and needs none
                self._lines.append(f"could not keep all of {one.path}: {error.strerror}")
        if self._files.requested:
            self._files.requested.note_reports(self._files.started_ns)
        return self._lines

    def _leave_copy(self) -> None:
        """From the project's copy comes what a layer would hold: the changes alone, with our own paths."""
        files = self._files
        if files.copy is None:
            return
        from pytest_isolate._sandbox.files import copy_paths

        copy, written = files.copy, set()
        for path, folder, _ in changes.in_copy(files, unlock=True):
            kinds = {one.kind for one in self._kept if one.covers(path)}
            with contextlib.suppress(OSError):
                if folder is None:
                    if kinds & {Kind.CACHE, Kind.STATE, Kind.COVERAGE}:
                        self._sharing_exporter.remove(path)
                    continue
                written.add(path)
                if Kind.COVERAGE in kinds:
                    copy_paths.move_in_coverage(copy.root + path, copy.root + copy.top, copy.top)
                copy_paths.replace_in_text(folder, os.path.basename(path), copy.root, "")
        unchanged = {path for path, stamp in copy.stamps.items() if stamp} - written
        self._exporter.left_out = self._sharing_exporter.left_out = unchanged

    def _keep(self, one: Output) -> None:
        files = self._files
        store = files.store_of(one)
        if store is None or store[0] not in files.storages or one.path in files.streams:
            return
        if one.path in self._exporter.left_out and one.kind is not Kind.COVERAGE:
            return
        parent, name = os.path.split(store[1])
        with trees.closing(export.open_stored_folder(files.storages[store[0]], parent)) as source:
            if one.kind is Kind.COVERAGE:
                self._keep_coverage(source, name, one.path)
            elif one.kind is Kind.LOG:
                self._keep_log(source, name, one.path)
            elif one.kind is Kind.STATE:
                self._exporter.export(source, name, one.path, deletions=True)
            elif one.kind is Kind.CACHE:
                self._sharing_exporter.export(source, name, one.path, deletions=True)
            else:
                is_emptied = one.kind is Kind.BASETEMP
                self._exporter.export(source, name, one.path, is_emptied, is_emptied and store[0] != "layers")

    def _keep_log(self, source: int, name: str, path: str) -> None:
        from pytest_isolate._supervisor.outputs import log_files

        layout, original = self._files.layout, self._files.originals.get(path)
        if layout and paths.is_within_any(path, layout.protected):
            return
        with _one_run_at_a_time(os.path.dirname(path)):
            is_shared = os.path.lexists(path) and version(os.lstat(path)) != original
            if not log_files.append(source, path, original):
                self._exporter.export(source, name, path, deletions=False)
            elif is_shared:
                self._lines.append(
                    f"another run wrote {path} meanwhile, so this run's lines follow its lines"
                )

    def _keep_coverage(self, source: int, name: str, path: str) -> None:
        with _one_run_at_a_time(os.path.dirname(path)):
            for entry in os.listdir(source):
                if path + entry.removeprefix(name) in self._exporter.left_out:
                    continue
                if entry == name and self._was_written_by_both(source, name, path):
                    self._merge_coverage(source, name, path)
                elif entry == name or entry.startswith(f"{name}."):
                    self._sharing_exporter.export(source, entry, path + entry.removeprefix(name), True)

    def _was_written_by_both(self, source: int, name: str, path: str) -> bool:
        if not os.path.lexists(path):
            return False
        original = self._files.originals.get(path)
        both = os.lstat(path), os.stat(name, dir_fd=source, follow_symlinks=False)
        return all(stat.S_ISREG(status.st_mode) and version(status) != original for status in both)

    def _merge_coverage(self, source: int, name: str, path: str) -> None:
        """Until it is merged, ours has a name that `coverage combine` picks up."""
        from pytest_isolate._supervisor.outputs import coverage_data

        layout, beside = self._files.layout, f"{path}.isolate-{os.urandom(4).hex()}"
        self._exporter.export(source, name, beside, deletions=False)
        untrusted = [os.getcwd(), *([layout.project, *layout.write] if layout else [])]
        if coverage_data.merge(beside, path, untrusted):
            os.unlink(beside)
            self._lines.append(f"another run wrote {path} meanwhile, so it now holds the data of both")
        else:
            self._lines.append(f"another run wrote {path} meanwhile, so this run's data is in {beside}")


@contextlib.contextmanager
def _one_run_at_a_time(folder: str) -> Iterator[None]:
    """The lock is given up on where it cannot be had: a test of another run may be holding it."""

    def lock() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = stack.enter_context(trees.closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)))
            processes.wait_until(lock)
        yield
