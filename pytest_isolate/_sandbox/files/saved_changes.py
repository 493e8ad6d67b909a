"""The folder, out of every test's reach, in which a project's changes wait for `pytest-isolate apply`."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._linux import locked_folders, trees
from pytest_isolate._protocol import codec

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000
Stamp = tuple[int, int, int]  # a file's size, and its times of modification and of any change
EDITED: Stamp = (-1, -1, -1)  # which no file has


class SavedRun(NamedTuple):
    """`roots` hold every change, and `here` is where pytest was started."""

    name: str
    roots: list[str]
    here: str
    total_bytes: int = 0
    total_files: int = 0


class Saved(NamedTuple):
    """`base` is the stamp of what the host had, if anything. Without `mode`, the run removed the file."""

    path: str
    base: Stamp | None
    mode: int | None


class _Report(NamedTuple):
    path: str
    stamp: Stamp


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def top_folder(temp_folder: str) -> str:
    return f"{temp_folder}/pytest-saved-of-{os.geteuid()}"


def _digest(path: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def _check_ownership(top: str) -> None:
    """Anyone can take a name in the temp folder first."""
    status = os.lstat(top)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, f"{top} is not a folder of yours alone")


class SavedChanges:
    """One project's. Several supervisors may share it, so all that writes is called while it is `locked`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._copies = folder, f"{folder}/changes"

    @classmethod
    def of(cls, project: str, temp_folder: str) -> "SavedChanges":
        return cls(f"{top_folder(temp_folder)}/{_digest(project)}")

    @classmethod
    def newest_first(cls, temp_folder: str) -> list["SavedChanges"]:
        times = {}
        with contextlib.suppress(FileNotFoundError):
            _check_ownership(top := top_folder(temp_folder))
            for name in os.listdir(top):
                with contextlib.suppress(OSError):
                    times[f"{top}/{name}"] = os.stat(f"{top}/{name}/changes/run").st_mtime_ns
        return [cls(folder) for folder in sorted(times, key=times.__getitem__, reverse=True)]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        os.makedirs(top := os.path.dirname(self._folder), 0o700, exist_ok=True)
        _check_ownership(top)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        with trees.closing(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _read(self, name: str) -> list[bytes]:
        with contextlib.suppress(OSError):
            _check_ownership(os.path.dirname(self._folder))
            with open(f"{self._folder}/{name}", "rb") as file:
                return file.readlines()
        return []

    def _write(self, name: str, records: Iterable[tuple[object, ...]], mode: str = "wb") -> None:
        with open(f"{self._folder}/{name}", mode) as file:
            file.writelines(codec.encode(record) + b"\n" for record in records)

    def run(self) -> SavedRun | None:
        return codec.Decoder[SavedRun](SavedRun).decode_or_none(b"".join(self._read("changes/run")))

    def start(self, run: SavedRun) -> SavedRun:
        """Drop what another run saved. Returns the record with what this one has saved so far."""
        if (earlier := self.run()) and earlier.name == run.name:
            return earlier
        self.clear()
        os.mkdir(self._copies)
        self.add(run, [])
        return run

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            locked_folders.remove_tree(self._copies)

    def copy_of(self, path: str) -> str:
        return f"{self._copies}/{_digest(path)}"

    def add(self, run: SavedRun, changes: Iterable[Saved]) -> None:
        self._write("changes/list", changes, "ab")
        self._write("changes/run", [run])

    def changes(self) -> list[Saved]:
        """Of a path that several sandboxes changed, the last counts."""
        found = map(codec.Decoder[Saved](Saved).decode_or_none, self._read("changes/list"))
        return sorted({one.path: one for one in found if one}.values())

    def keep_only(self, changes: list[Saved]) -> None:
        if changes:
            self._write("changes/list", changes)
        else:
            self.clear()

    def reports(self) -> dict[str, Stamp]:
        """The named files that earlier runs kept, as they left them."""
        return dict(filter(None, map(codec.Decoder[_Report](_Report).decode_or_none, self._read("reports"))))

    def note_reports(self, stamps: dict[str, Stamp]) -> None:
        self._write("reports", [_Report(*one) for one in (self.reports() | stamps).items()][-MAX_FILES:])
