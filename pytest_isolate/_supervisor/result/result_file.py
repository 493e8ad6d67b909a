"""Where a run's result goes as JSON, however the run ends."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._model import errors, options, run_result
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Setting
from pytest_isolate._model.run_result import RunResult, Status
from pytest_isolate._sandbox.files import outputs
from pytest_isolate._supervisor.result import run_status

Writer = Callable[[str, bytes], None]


class Caller(NamedTuple):
    """The process that called `pytest_isolate.run`, and the one that started us: it, or its pool's."""

    pid: int
    connection: socket.socket
    folder: str
    first_parent: int

    def is_alive(self) -> bool:
        from pytest_isolate._linux import processes

        parent = os.getppid()
        # A pool's warm process ends when the caller does.
        return parent == self.first_parent or (
            self.first_parent != self.pid and processes.is_running(self.pid)
        )


def _is_stream(path: str) -> bool:
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.islink(path)


def replace_file(path: str, content: bytes) -> None:
    """A reader sees all of the content or none of it. A pipe or a device is written to instead."""
    if _is_stream(path):
        with open(path, "ab") as stream:
            stream.write(content)
        return
    draft = f"{path}.{os.urandom(6).hex()}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(draft, "xb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


class ResultFile:
    """`caller` gets the same bytes as the file of --isolate-json. There may be either, both or neither."""

    def __init__(self, caller: Caller | None = None) -> None:
        self.caller = caller
        self._path: str | None = None
        self._is_written = False
        self._pid = os.getpid()

    @property
    def is_wanted(self) -> bool:
        return bool(self._path or self.caller)

    def claim(self, settings: Iterable[Setting], project: str, is_unread: bool = False) -> None:
        """Remove an older result now, so that it cannot stand for this run even if we are killed."""
        path = options.resolve(setting for setting in settings if setting.name == "json").json
        if path is None:
            return
        named = outputs.junit(path, project)
        if is_unread:
            outputs.refuse_links_of_the_tree([named], (), project)
        path = named.path
        if os.path.isdir(path) and not os.path.islink(path):
            raise BadValue(f"--isolate-json must be a file name, but {path} is a folder")
        if path.endswith(".py"):
            raise BadValue(
                f"--isolate-json would replace {path}; give it a file of its own, as in =result.json"
            )
        if not _is_stream(path):
            try:
                replace_file(path, b"")  # shows now, rather than after the run, that it can be written
                os.unlink(path)
            except OSError as error:
                raise BadValue(f"cannot write --isolate-json={path}: {error.strerror}") from None
        self._path = path

    def write(self, result: RunResult, writer: Writer = replace_file) -> str:
        """Returns a line if the file could not be written."""
        self._is_written = True
        if not self.is_wanted:
            return ""
        # Indenting is several times slower, and only a file is read by people.
        content = json.dumps(run_result.to_json(result), indent=1 if self._path else None).encode() + b"\n"
        # A dead caller's fork may hold the connection open, and would never read from it.
        if self.caller and self.caller.is_alive():
            with contextlib.suppress(OSError):
                self.caller.connection.sendall(content)
        try:
            if self._path:
                (replace_file if _is_stream(self._path) else writer)(self._path, content)
        except OSError as error:
            return f"cannot write the result {self._path}: {error.strerror}"
        return ""

    @contextlib.contextmanager
    def covering_failures(self) -> Iterator[None]:
        """Leave a result even if an exception ends the run."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not self._is_written and os.getpid() == self._pid:
                self.write(run_status.without_a_run(*_described(error)).result)
            raise


def _described(error: BaseException) -> tuple[Status, str]:
    if isinstance(error, KeyboardInterrupt):
        return "cancelled", "the run was interrupted before it had started"
    if isinstance(error, errors.BadTree):
        return "failed", str(error)
    is_ours = isinstance(error, BadValue | errors.Fault)
    return "not_started", str(error) if is_ours else f"pytest-isolate broke: {error!r}"
