"""What isolation kept from the project: variables as they are looked up, paths as a failure names them."""

import contextlib
import errno
import functools
import re
import subprocess
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._explain.lookups import variables
from pytest_isolate._explain.lookups.callers import Callers, absolute, text_of
from pytest_isolate._linux import host, owner_tags, paths
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.hidden_requests import HIDDEN_PATH, MISSING_FOLDER, MISSING_PATH, VARIABLE, Request
from pytest_isolate._sandbox.files import scratch

SEMAPHORE = "/dev/shm/sem."
_SHARED_FOLDERS = ("/run", "/tmp", "/var/tmp", "/dev")
_MAX_MENTIONED = 20
_SEARCHED_CHARACTERS = 10_000
_MAX_CHAINED = 20
_SQLITE_READONLY, _SQLITE_CANTOPEN = 8, 14


class FileError(NamedTuple):
    code: int
    path: str


UNNAMED = FileError(errno.EACCES, "")  # the errors of SQLite and os.utime do not say which file


class Hidden:
    def __init__(
        self, project: str, hidden_variables: Iterable[str], hidden_paths: Iterable[str], homes: list[str]
    ) -> None:
        self.callers = Callers(project)
        temp_folder = os.environ.get("TMPDIR", "").rstrip("/") or "/tmp"
        self._own = f"{os.path.realpath(project)}/", f"{temp_folder}/pytest-of-"
        self.variables, self._paths = frozenset(hidden_variables), frozenset(hidden_paths)
        self._beneath_hidden = tuple(f"{path}/" for path in self._paths)
        # Without mounts, HOME names a folder of ours.
        given_home = os.environ.get("HOME", "").rstrip("/")
        self._home = given_home, homes[0] if homes else given_home
        self._has_stand_in = scratch.PREFIX in given_home
        folders = (*homes, *filter(None, [given_home]), *_SHARED_FOLDERS, temp_folder)
        self._private = tuple(f"{folder}/" for folder in folders if homes)
        self._waiting: dict[tuple[str, str], tuple[str, int]] = {}
        # For skips: under the owner that asked, and with a line under the file whose top level or hook did.
        self._asked: dict[int | str, dict[Request, int]] = {}
        self._probed: set[str] = set()
        self._replaced: set[str] = set()

    @functools.cached_property
    def folders(self) -> dict[str, set[str]]:
        """Each hidden one, with the names that a path from the project to it has to spell."""
        shared = self._own[0].split("/")
        found = (path for path in self._paths if os.access(f"{path}/", os.F_OK))
        return {path: {*path.split("/")}.difference(shared) for path in found}

    def watch(self) -> None:
        if self.variables:
            variables.watch(self.variables, self._on_variable)

    def take(self) -> list[Request]:
        """Those that a child has inherited are the session's to report."""
        if not self._waiting:
            return []
        waiting, self._waiting, own = self._waiting, {}, os.getpid()
        return [Request(*key, place) for key, (place, pid) in list(waiting.items()) if pid == own]

    def end_test(self) -> None:
        self._replaced.clear()

    def _add(self, kind: str, name: str, place: str | None) -> None:
        if place:
            earlier = self._waiting.get((kind, name))
            if earlier is None or earlier[1] != os.getpid():
                self._waiting[kind, name] = place, os.getpid()

    def _on_variable(self, name: str) -> None:
        is_needed, is_replaced = variables.use_of(name)
        if is_needed and name not in self._replaced:
            self._probed.add(name)
            if place := self.callers.of_variable(name):
                self._add(VARIABLE, name, place)
                self._keep(Request(VARIABLE, name, place))
        if is_replaced:
            self._replaced.add(name)

    def _keep(self, request: Request) -> None:
        owner, frame = owner_tags.owner_in(owner_tags.tag_of()), self.callers.outermost()
        code = frame.f_code if frame and frame.f_code.co_filename[0] != "<" else None
        is_top_level = code and code.co_name == "<module>"
        if frame and code and (is_top_level or not owner or code.co_name.startswith("pytest_")):
            self._asked.setdefault(code.co_filename, {})[request] = frame.f_lineno
        if not is_top_level:
            self._asked.setdefault(owner, {})[request] = 0

    def asked_by(self, *askers: int | str) -> Iterator[Request]:
        for asker in askers:
            yield from self._asked.get(asker, ())

    def asked_at(self, file: str, lines: range) -> Iterator[Request]:
        return (request for request, line in self._asked.get(file, {}).items() if line in lines)

    def asked_outside_tests(self) -> Iterator[Request]:
        return self.asked_by(*(asker for asker in self._asked if isinstance(asker, str)))

    def named_by(self, errors: list[BaseException]) -> list[Request]:
        """What the errors behind a skip name. That is worth no line unless the skip is an error."""
        waiting, self._waiting = self._waiting, {}
        self.on_failure(errors[0])
        named, self._waiting = self.take(), waiting
        return named

    def missed(self, path: str) -> str | None:
        """The host's name for this path, if the sandbox shows nothing of the host's there."""
        with contextlib.suppress(OSError, ValueError):
            return (found := self._classify(absolute(path))) and found[1]
        return None

    def _classify(self, path: str) -> tuple[str, str] | None:
        """For a path that was missed. MISSING_FOLDER says that its folder is missing too."""
        on_host = self._on_host(path)
        if on_host in self._paths or on_host.startswith(self._beneath_hidden):
            return HIDDEN_PATH, on_host
        if not path.startswith(self._private) or path.startswith(self._own):
            return None
        if os.access(path, os.F_OK):
            return (MISSING_PATH, path) if self._has_stand_in and _is_closed(path) else None
        return MISSING_PATH if os.access(path.rpartition("/")[0], os.F_OK) else MISSING_FOLDER, on_host

    def _on_host(self, path: str) -> str:
        given, real = self._home
        return real + path.removeprefix(given) if given and paths.is_within(path, given) else path

    def on_failure(self, raised: BaseException) -> list[FileError]:
        """What an exception names was needed, whoever looked for it. Returns the files that were refused."""
        refused = []
        for error in chain(raised):
            with contextlib.suppress(Exception):
                steps = list(traceback.walk_tb(error.__traceback__))
                own = [self.callers.place(*step) for step in steps if self.callers.is_projects(step[0])]
                place = own[-1] if own else "a library"
                self._note_variables(error, place)
                self._note_mentioned_paths(error, place)
                for one in _file_errors(error):
                    found = self._classify(one.path) if one.path else None
                    if found and one.code == (errno.EACCES if os.access(one.path, os.F_OK) else errno.ENOENT):
                        self._add(*found, place)
                    else:
                        refused.append(one)
        return refused

    def _note_variables(self, error: BaseException, place: str) -> None:
        texts = _texts(error)
        if isinstance(error, KeyError):
            named = self.variables.intersection(texts)
        elif isinstance(error, subprocess.CalledProcessError):
            named = self.variables.intersection(variables.named_in(" ".join(texts)))
        else:
            named = frozenset(self._probed.intersection(re.findall(r"\w+", " ".join(texts))))
        for name in named:
            # monkeypatch.delenv raises for a variable that is not there.
            if name not in self._replaced or _module_that_raised(error) == "_pytest.monkeypatch":
                self._add(VARIABLE, name, place)

    def _note_mentioned_paths(self, error: BaseException, place: str) -> None:
        """As in a failed assertion that one exists, or the command of a program that failed."""
        # pytest shows `folder / "name"` in its two parts.
        text = " ".join(_texts(error)).replace("') / '", "/")
        mentions = re.findall(r"""['"](/[^'"\n]+)['"]|(?<![\w./])(/[^\s'",;:()]+)""", text)
        for path in [*dict.fromkeys(map("".join, mentions))][:_MAX_MENTIONED]:
            with contextlib.suppress(OSError, ValueError):
                if (found := self._classify(absolute(path))) and found[0] != HIDDEN_PATH:
                    self._add(MISSING_PATH, found[1], place)


def _texts(error: BaseException) -> list[str]:
    values = list(error.args)
    if isinstance(error, subprocess.CalledProcessError):
        values = error.cmd if type(error.cmd) is list else [error.cmd]
    return [text_of(value)[:_SEARCHED_CHARACTERS] for value in values]


def _file_errors(error: BaseException) -> Iterator[FileError]:
    if isinstance(error, OSError) and error.errno:
        raised_at = traceback.extract_tb(error.__traceback__, limit=-1)
        is_removal = bool(error.filename2) or any(
            re.search(r"\b(remove|unlink)\(", one.line or "") for one in raised_at
        )
        for name in filter(None, map(text_of, (error.filename, error.filename2))):
            yield from _blame(error.errno, absolute(name), is_removal)
        if any(one.filename.endswith("multiprocessing/synchronize.py") for one in raised_at):
            yield FileError(error.errno, SEMAPHORE)
        elif error.errno == errno.EACCES and not text_of(error.filename):
            yield UNNAMED
    elif getattr(error, "sqlite_errorcode", 0) & 0xFF in (_SQLITE_READONLY, _SQLITE_CANTOPEN):
        yield UNNAMED


def _blame(code: int, path: str, is_removal: bool) -> Iterator[FileError]:
    """A file that is a mount cannot be replaced or removed. If it is read-only, EROFS follows EBUSY."""
    if code == errno.EBUSY and not os.path.isdir(path):
        if _is_mounted_file(path):
            yield FileError(code, path)
            if _is_read_only(path):
                yield FileError(errno.EROFS, path)
    elif code != errno.EROFS:
        yield FileError(code, path)
    elif is_removal and _is_read_only(folder := path.rpartition("/")[0] or path):
        yield FileError(code, folder)
    elif _is_read_only(path):  # a rename names two paths, and one may be innocent
        yield FileError(code, path)


def _is_read_only(path: str) -> bool:
    existing = next(place for place in (path, *paths.ancestors(path)) if os.access(place, os.F_OK))
    return bool(os.statvfs(existing).f_flag & os.ST_RDONLY)


def chain(raised: BaseException) -> list[BaseException]:
    found = [raised]
    for error in found:
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for one in (error.__cause__, error.__context__, *inner):
            if one is not None and len(found) < _MAX_CHAINED and all(one is not seen for seen in found):
                found.append(one)
    return found


def _module_that_raised(error: BaseException) -> object:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals.get("__name__")


def _is_mounted_file(path: str) -> bool:
    """ismount() misses a file that comes from its folder's own file system."""
    if not host.is_linux():
        return False
    return os.access(path, os.F_OK) and _mount_of(path) != _mount_of(path.rpartition("/")[0] or "/")


def _mount_of(path: str) -> list[bytes]:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_PATH))
        details = os.open(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY)
        stack.callback(os.close, details)
        return re.findall(rb"mnt_id:\s*(\d+)", os.read(details, 4096))


def _is_closed(path: str) -> bool:
    """access() knows nothing of Landlock, so it tells whether the file's own mode is to blame."""
    if path.startswith("/dev/") or os.stat(path).st_mode & 0o170000 != 0o100000:
        return False  # opening a device or a pipe has effects
    try:
        os.close(os.open(path, os.O_RDONLY))
    except PermissionError:
        return os.access(path, os.R_OK)
    return False
