"""What the project asked for in this process, and isolation kept from it."""

import contextlib
import errno
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._child.lookups import files, removals, variables
from pytest_isolate._child.lookups.callers import Callers
from pytest_isolate._child.lookups.removals import Purpose
from pytest_isolate._linux import paths
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.hidden_requests import HIDDEN_PATH as HIDDEN_PATH
from pytest_isolate._model.hidden_requests import MISSING_FOLDER as MISSING_FOLDER
from pytest_isolate._model.hidden_requests import MISSING_PATH as MISSING_PATH
from pytest_isolate._model.hidden_requests import VARIABLE as VARIABLE
from pytest_isolate._model.hidden_requests import Request as Request
from pytest_isolate._sandbox import scratch, secrets

SEMAPHORE = "/dev/shm/sem."
_SHARED_FOLDERS = ("/run", "/tmp", "/var/tmp", "/dev")
_MAX_WAITING = 100
_MAX_CHAINED = 20
_SQLITE_READONLY, _SQLITE_CANTOPEN = 8, 14


class FileError(NamedTuple):
    code: int
    path: str


class Hidden:
    def __init__(
        self, project: str, hidden_variables: Iterable[str], hidden_paths: Iterable[str], homes: list[str]
    ) -> None:
        self._callers = Callers(project)
        temp_folder = os.environ.get("TMPDIR", "").rstrip("/") or "/tmp"
        self._own = f"{os.path.realpath(project)}/", f"{temp_folder}/pytest-of-"
        self._variables, self._paths = frozenset(hidden_variables), frozenset(hidden_paths)
        self._beneath_hidden = tuple(f"{path}/" for path in self._paths)
        # Without mounts, HOME names a folder of ours.
        given_home = os.environ.get("HOME", "").rstrip("/")
        self._home = given_home, homes[0] if homes else given_home
        self._has_stand_in = scratch.PREFIX in given_home
        folders = (*homes, *filter(None, [given_home]), *_SHARED_FOLDERS, temp_folder)
        self._private = tuple(f"{folder}/" for folder in folders)
        self._waiting: dict[tuple[str, str], tuple[str, int]] = {}
        self._probed: set[str] = set()
        self._replaced: set[str] = set()
        self._database = self._removed = ""

    def watch(self, watches_files: bool) -> None:
        if self._variables:
            variables.watch(self._variables, self._on_variable)
        if watches_files:
            files.watch(self._on_path)

    def take(self) -> list[Request]:
        """Those that a child has inherited are the session's to report."""
        if not self._waiting:
            return []
        waiting, self._waiting, own = self._waiting, {}, os.getpid()
        return [Request(*key, place) for key, (place, pid) in list(waiting.items()) if pid == own]

    def end_test(self) -> None:
        self._replaced.clear()

    def _add(self, kind: str, name: str, place: str | None) -> None:
        is_certain = kind in (VARIABLE, HIDDEN_PATH)
        if place and (is_certain or len(self._waiting) < _MAX_WAITING):
            earlier = self._waiting.get((kind, name))
            if earlier is None or earlier[1] != os.getpid():
                self._waiting[kind, name] = place, os.getpid()

    def _on_variable(self, name: str) -> None:
        purpose = removals.purpose_of_lookup(name)
        if purpose is not Purpose.DISCARD and name not in self._replaced:
            self._probed.add(name)
            self._add(VARIABLE, name, self._callers.of_variable(name))
        if purpose is not Purpose.READ:
            self._replaced.add(name)

    def _on_path(self, given: str, use: files.Use) -> None:
        if use == "argument":
            for name in self._variables.intersection(variables.named_in(given)) - self._replaced:
                self._add(VARIABLE, name, self._callers.of_path(given))
        elif given.endswith(".pyc"):
            return
        path = files.absolute(given)
        if use == "write":
            self._database = path
        if use == "mkdir":
            self._waiting.pop((MISSING_PATH, self._on_host(path)), None)  # it needed no more than a folder
        elif use == "remove":
            self._removed = path
        elif found := (use == "rename" and self._folder_to_open(path)) or self._classify(path, use):
            self._add(*found, self._callers.of_path(given))
            if found[0] == MISSING_FOLDER and found in self._waiting:
                self._drop_files_in(found[1])

    def _folder_to_open(self, replaced: str) -> tuple[str, str] | None:
        """If a file that was missed is now replaced, showing it alone would end in EBUSY."""
        path = self._on_host(replaced)
        folder = path.rpartition("/")[0]
        if self._has_stand_in or f"{folder}/" in self._private or (MISSING_PATH, path) not in self._waiting:
            return None
        return MISSING_FOLDER, folder

    def _drop_files_in(self, folder: str) -> None:
        """Opening the folder shows them too."""
        for kind, name in list(self._waiting):
            if kind == MISSING_PATH and name.startswith(f"{folder}/"):
                self._waiting.pop((kind, name), None)

    def _classify(self, path: str, use: files.Use) -> tuple[str, str] | None:
        if self._paths:
            real = _resolved(path) if secrets.is_dotenv(path.rpartition("/")[2]) else self._on_host(path)
            if real in self._paths or real.startswith(self._beneath_hidden):
                return None if use == "test" and os.access(path, os.F_OK) else (HIDDEN_PATH, real)
        if not path.startswith(self._private) or path.startswith(self._own):
            return None
        if os.access(path, os.F_OK):
            is_closed = self._has_stand_in and use in ("read", "argument") and _is_closed(path)
            return (MISSING_PATH, path) if is_closed else None
        if use in ("write", "replace", "rename"):
            folder = path.rpartition("/")[0]
            return None if os.access(folder, os.F_OK) else (MISSING_FOLDER, self._on_host(folder))
        return MISSING_PATH, self._on_host(path)

    def _on_host(self, path: str) -> str:
        given, real = self._home
        return real + path.removeprefix(given) if given and paths.is_within(path, given) else path

    def on_failure(self, raised: BaseException) -> list[FileError]:
        """What an exception names was needed, whoever looked for it. Returns the files that were refused."""
        refused = []
        for error in _chain(raised):
            with contextlib.suppress(Exception):
                steps = list(traceback.walk_tb(error.__traceback__))
                own = [self._callers.place(*step) for step in steps if self._callers.is_projects(step[0])]
                place = own[-1] if own else "a library"
                self._note_variables(error, place)
                for one in self._file_errors(error, steps[-1][0].f_code.co_filename if steps else ""):
                    is_writing = (MISSING_FOLDER, self._on_host(one.path.rpartition("/")[0])) in self._waiting
                    found = None if is_writing else self._classify(one.path, "read")
                    if found and one.code == (errno.EACCES if os.access(one.path, os.F_OK) else errno.ENOENT):
                        self._add(*found, place)
                    else:
                        refused.append(one)
        return refused

    def _note_variables(self, error: BaseException, place: str) -> None:
        texts = [text[:10_000] for text in error.args if type(text) is str]
        if isinstance(error, KeyError):
            named = self._variables.intersection(texts)
        else:
            named = frozenset(self._probed.intersection(re.findall(r"\w+", " ".join(texts))))
        for name in named:
            # monkeypatch.delenv raises for a variable that is not there.
            if name not in self._replaced or _module_that_raised(error) == "_pytest.monkeypatch":
                self._add(VARIABLE, name, place)

    def _file_errors(self, error: BaseException, raised_in: str) -> Iterator[FileError]:
        if isinstance(error, OSError) and error.errno:
            for name in filter(None, map(files.text_of, (error.filename, error.filename2))):
                yield from self._blame(error.errno, files.absolute(name))
            if raised_in.endswith("multiprocessing/synchronize.py"):
                yield FileError(error.errno, SEMAPHORE)
        elif getattr(error, "sqlite_errorcode", 0) & 0xFF in (_SQLITE_READONLY, _SQLITE_CANTOPEN):
            folder = self._database.rpartition("/")[0]
            if folder and os.statvfs(folder).f_flag & os.ST_RDONLY:
                yield FileError(errno.EROFS, folder)
            elif self._has_stand_in and os.access(self._database, os.W_OK):
                yield FileError(errno.EACCES, self._database)

    def _blame(self, code: int, path: str) -> Iterator[FileError]:
        """A file that is a mount cannot be replaced or removed. If it is read-only, EROFS follows EBUSY."""
        if code == errno.EBUSY and not os.path.isdir(path):
            if _is_mounted_file(path):
                yield FileError(code, path)
                if os.statvfs(path).f_flag & os.ST_RDONLY:
                    yield FileError(errno.EROFS, path)
        elif code == errno.EROFS and path == self._removed and path not in self._paths:
            yield FileError(code, path.rpartition("/")[0] or path)
        else:
            yield FileError(code, path)


def _chain(raised: BaseException) -> list[BaseException]:
    found = [raised]
    for error in found:
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for one in (error.__cause__, error.__context__, *inner):
            if one is not None and len(found) < _MAX_CHAINED and all(one is not seen for seen in found):
                found.append(one)
    return found


def _module_that_raised(error: BaseException) -> object:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals.get("__name__")


def _resolved(path: str) -> str:
    try:
        descriptor = os.open(files.Unwatched(path), os.O_PATH)
    except OSError:
        return path
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _is_mounted_file(path: str) -> bool:
    """ismount() misses a file that comes from its folder's own file system."""
    return os.access(path, os.F_OK) and _mount_of(path) != _mount_of(path.rpartition("/")[0] or "/")


def _mount_of(path: str) -> list[bytes]:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(files.Unwatched(path), os.O_PATH))
        details = os.open(files.Unwatched(f"/proc/self/fdinfo/{descriptor}"), os.O_RDONLY)
        stack.callback(os.close, details)
        return re.findall(rb"mnt_id:\s*(\d+)", os.read(details, 4096))


def _is_closed(path: str) -> bool:
    """access() knows nothing of Landlock, so it tells whether the file's own mode is to blame."""
    if path.startswith("/dev/") or os.stat(path).st_mode & 0o170000 != 0o100000:
        return False  # opening a device or a pipe has effects
    try:
        os.close(os.open(files.Unwatched(path), os.O_RDONLY))
    except PermissionError:
        return os.access(path, os.R_OK)
    return False
