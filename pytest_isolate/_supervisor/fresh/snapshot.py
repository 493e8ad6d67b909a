"""A sandbox's files as they were after collection, and putting them back. No symlink is followed."""

import contextlib
import errno
import heapq
import os
import stat
import tempfile
import time
from collections.abc import Container
from typing import NamedTuple

from pytest_isolate._linux import libc, paths, trees
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.made_files import Gone, Made, NotMade
from pytest_isolate._sandbox.files.preparation import Files, version
from pytest_isolate._supervisor.fresh.scan import BYTECODE, IN_PLACE, MAX_DEPTH, Area, Found, names_in

_CLOCK_TICK_SECONDS = 0.02
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK
_SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")


class _Original(NamedTuple):
    """`source` is a file with its content, or a symlink's target."""

    area: Area
    status: os.stat_result | None = None
    source: str = ""


def _stamp(status: os.stat_result | None) -> tuple[int, ...]:
    if status is None or stat.S_ISDIR(status.st_mode):
        return (status.st_mode,) if status else ()
    return status.st_mode, *version(status), status.st_ctime_ns


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


class Snapshot:
    """Only what collection wrote is copied. Any other file is restored from the host."""

    def __init__(self, files: Files, root: int | None, found: dict[str, Found]) -> None:
        self._files, self._journal = files, files.scratch.journal
        self._originals: dict[str, _Original] = {}
        for path, (area, status) in found.items():
            original = _Original(area, status)
            if status and not stat.S_ISDIR(status.st_mode):
                original = self._keep(root, path, original)
            self._originals[path] = original
        time.sleep(_CLOCK_TICK_SECONDS)  # so that the next write gives a file another time

    def _keep(self, root: int | None, path: str, original: _Original) -> _Original:
        (area, status, _), name = original, os.path.basename(path)
        assert status is not None
        hosts = self._of_host(area, path)
        if hosts.status and area is not IN_PLACE and _stamp(hosts.status)[:3] == _stamp(status)[:3]:
            return original._replace(source=hosts.source)
        with trees.closing(trees.open_parent(root, path)) as parent:
            if stat.S_ISLNK(status.st_mode):
                return original._replace(source=os.readlink(name, dir_fd=parent))
            if not stat.S_ISREG(status.st_mode):
                return original
            backup, source = tempfile.mkstemp(dir=self._files.scratch.folder("snapshot"))
            with trees.closing(backup), trees.closing(os.open(name, _SAFELY, dir_fd=parent)) as file:
                trees.copy_data(file, backup)
        return original._replace(source=source)

    def _of_host(self, area: Area, path: str) -> _Original:
        """Never a file that is hidden from tests."""
        assert self._files.layout is not None
        on_host, name = area.host_path(path), os.path.basename(path)
        if self._files.layout.access(on_host) is Access.LAYER:
            with contextlib.suppress(OSError), trees.closing(trees.open_parent(None, on_host)) as parent:
                status = os.lstat(name, dir_fd=parent)
                is_link = stat.S_ISLNK(status.st_mode)
                return _Original(area, status, os.readlink(name, dir_fd=parent) if is_link else on_host)
        return _Original(area)

    def _original(self, area: Area, path: str) -> _Original:
        if path in self._originals:
            return self._originals[path]
        above = self._originals.get(paths.nearest(path, self._originals) or "")
        is_hosts = area.starts_as_host and (above is None or _is_folder(above.status))
        return self._of_host(area, path) if is_hosts else _Original(area)

    def differences(self, found: dict[str, Found], left_out: Container[str]) -> dict[str, Found]:
        gone = {path: Found(one.area, None) for path, one in self._originals.items() if path not in found}
        requested, differing = self._files.requested, {}
        for path, now in (found | gone).items():
            if _stamp(now.status) != _stamp(self._original(now.area, path).status):
                database = next(
                    (path.removesuffix(end) for end in _SQLITE_SUFFIXES if path.endswith(end)), path
                )
                is_requested = requested and requested.includes(now.area.host_path(path))
                if not is_requested and paths.nearest(database, left_out) is None:
                    differing[path] = now
        return differing

    def restore(self, root: int | None, differing: dict[str, Found], modes: dict[str, int]) -> bool:
        """`modes` gets the mode that each folder is to have. Returns whether there is more to watch now."""
        for path in sorted(differing, reverse=True):
            area, status = differing[path]
            if status and not self._stays(status, self._original(area, path).status):
                with contextlib.suppress(FileNotFoundError):
                    self._remove(root, path, area, status)
                    modes.pop(path, None)
        areas, has_made = {path: now.area for path, now in differing.items()}, False
        waiting = sorted(areas)  # a heap, so that each folder comes before what is in it
        while waiting:
            path = heapq.heappop(waiting)
            original = self._original(area := areas[path], path)
            if original.status is None:
                continue
            with trees.closing(trees.open_parent(root, path)) as parent:
                is_new = self._put_back(parent, path, original)
            has_made |= is_new and (area is IN_PLACE or _is_folder(original.status))
            if _is_folder(original.status):
                modes[path] = original.status.st_mode
                for name in names_in(path) - {BYTECODE} if is_new and area.upper else ():
                    if (inner := f"{path}/{name}") not in areas:
                        areas[inner] = area
                        heapq.heappush(waiting, inner)
        return has_made

    @staticmethod
    def _stays(present: os.stat_result, original: os.stat_result | None) -> bool:
        """A file is rewritten in place if it is the same one, as a log handler may have it open."""
        if original is None or stat.S_IFMT(present.st_mode) != stat.S_IFMT(original.st_mode):
            return False
        return _is_folder(present) or (stat.S_ISREG(present.st_mode) and os.path.samestat(present, original))

    def _remove(self, root: int | None, path: str, area: Area, status: os.stat_result) -> None:
        name = os.path.basename(path)
        with trees.closing(trees.open_parent(root, path)) as parent:
            made = libc.file_status(name, parent)
            if not _is_folder(status):
                os.unlink(name, dir_fd=parent)
                _drop_bytecode(parent, name)
            elif path.count("/") >= MAX_DEPTH and area is not IN_PLACE:
                trees.remove(parent, name)
            else:
                with trees.closing(os.open(name, trees.PASSAGE, dir_fd=parent)) as folder:
                    trees.remove(folder, BYTECODE)
                try:
                    os.rmdir(name, dir_fd=parent)
                except OSError as error:
                    if error.errno == errno.ENOTEMPTY:
                        return  # it holds what is kept
                    raise
        if self._journal and area is IN_PLACE and (made.links == 1 or _is_folder(status)):
            self._journal.note(NotMade(path), Gone(made.identity))

    def _put_back(self, parent: int, path: str, original: _Original) -> bool:
        """Returns whether it had to be made anew."""
        (area, status, source), name = original, os.path.basename(path)
        assert status is not None
        present, journal = trees.status_of(parent, name), self._journal if area is IN_PLACE else None
        if present and not self._stays(present, status):
            raise OSError(errno.EEXIST, "something else has taken its place", path)
        if not present:
            if journal:
                journal.note_making(path)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=parent)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(source, name, dir_fd=parent)
            else:
                os.mknod(name, stat.S_IFMT(status.st_mode) | 0o600, dir_fd=parent)
            with contextlib.suppress(PermissionError):  # or root would open up another user's file
                os.chown(name, status.st_uid, status.st_gid, dir_fd=parent, follow_symlinks=False)
        if journal:
            journal.note(Made(path, libc.file_status(name, parent).identity, is_restored=True))
        if stat.S_ISREG(status.st_mode):
            _rewrite(parent, name, source, status.st_mode)
            _drop_bytecode(parent, name)
        elif not (stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            set_mode(parent, name, status.st_mode)
        if not stat.S_ISDIR(status.st_mode):
            trees.copy_times(status, parent, name)
            original = original._replace(status=os.lstat(name, dir_fd=parent))
        self._originals[path] = original
        return not present


def set_mode(parent: int, name: str, mode: int) -> None:
    with trees.closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as file:
        if stat.S_IFMT(os.fstat(file).st_mode) == stat.S_IFMT(mode):
            os.chmod(f"/proc/self/fd/{file}", mode & (0o3777 if stat.S_ISDIR(mode) else 0o777))


def _rewrite(parent: int, name: str, source: str, mode: int) -> None:
    set_mode(parent, name, stat.S_IFREG | 0o600)
    with (
        trees.closing(os.open(source, _SAFELY)) as original,
        trees.closing(os.open(name, os.O_WRONLY | os.O_TRUNC | _SAFELY, dir_fd=parent)) as file,
    ):
        trees.copy_data(original, file)
        os.fchmod(file, mode & 0o777)


def _drop_bytecode(parent: int, name: str) -> None:
    """Python would take it for that of any source with the same size and second."""
    if name.endswith(".py"):
        flags = os.O_DIRECTORY | os.O_NOFOLLOW
        with contextlib.suppress(OSError), trees.closing(os.open(BYTECODE, flags, dir_fd=parent)) as cache:
            for compiled in os.listdir(cache):
                if compiled.startswith(name.removesuffix("py")) and compiled.endswith(".pyc"):
                    os.unlink(compiled, dir_fd=cache)
