"""Starting a job's supervisor, and waiting for its result."""

import contextlib
import dataclasses
import json
import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Unpack

from pytest_isolate._api.arguments import Options, StrPath, request_for
from pytest_isolate._model import run_result
from pytest_isolate._model.run_result import RunResult
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.job_messages import JobRequest
from pytest_isolate._supervisor.result import run_status

OUTPUT_BYTES = 64 * 1024
_POLL_SECONDS = 0.05


def run(command: Sequence[StrPath], cwd: StrPath | None = None, **options: Unpack[Options]) -> RunResult:
    """Run `command` in a sandbox, with `cwd` as the project, as `pytest-isolate run` does.

    Only a bad argument raises. Whatever the command or the host does is in the result.
    """
    return _Job(request_for(command, cwd, options)).run()


async def run_async(
    command: Sequence[StrPath], cwd: StrPath | None = None, **options: Unpack[Options]
) -> RunResult:
    """The same as `run`, for asyncio. When a cancelled task ends, nothing of its job is left."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    job = _Job(request_for(command, cwd, options))
    # The loop's own executor has too few threads for many jobs, and other work to do.
    executor = ThreadPoolExecutor(1, "pytest-isolate")
    outcome = asyncio.get_running_loop().run_in_executor(executor, job.run)
    executor.shutdown(wait=False)
    try:
        return await asyncio.shield(outcome)
    finally:
        job.is_cancelled = True
        while not outcome.done():
            with contextlib.suppress(asyncio.CancelledError):  # the first one is on its way already
                await asyncio.wait([outcome])


class _Job:
    """One socket carries the request and the result. Ending our side of it cancels the job."""

    def __init__(self, request: JobRequest) -> None:
        self._request = request
        self._answer, self._output = bytearray(), bytearray()
        self.is_cancelled = False

    def run(self) -> RunResult:
        try:
            with contextlib.ExitStack() as cleanup:
                supervisor, connection = self._start(cleanup)
                self._read_to_the_end(supervisor, connection)
        except OSError as error:
            return _without_a_run("not_started", f"cannot start a supervisor: {error}")
        try:
            result = run_result.from_json(json.loads(self._answer))
        except ValueError:
            status: run_result.Status = "cancelled" if supervisor.returncode < 0 else "not_started"
            result = _without_a_run(
                status, f"the supervisor ended with status {supervisor.returncode} and no result"
            )
        return dataclasses.replace(result, output=self._output.decode(errors="replace"))

    def _start(self, cleanup: contextlib.ExitStack) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if os.name != "posix":
            raise OSError("pytest_isolate.run needs a Unix")
        connection, theirs = socket.socketpair()
        with theirs:
            cleanup.enter_context(connection).settimeout(None)
            # It starts far from the tree, and with -P, so that it imports none of the tree's files.
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "pytest_isolate._cli.job", str(theirs.fileno())],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        cleanup.enter_context(supervisor)
        cleanup.callback(supervisor.wait)
        cleanup.callback(_hang_up, connection, socket.SHUT_RDWR)
        with contextlib.suppress(ConnectionError):  # its output will say why
            connection.sendall(codec.encode(self._request) + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))
        return supervisor, connection

    def _read_to_the_end(self, supervisor: subprocess.Popen[bytes], connection: socket.socket) -> None:
        assert supervisor.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ, self._answer)
            selector.register(supervisor.stdout, selectors.EVENT_READ, self._output)
            while selector.get_map():
                if self.is_cancelled:
                    _hang_up(connection, socket.SHUT_WR)
                # A fork of the caller's may hold the other ends open, so their end is not enough to wait for.
                has_ended = supervisor.poll() is not None
                ready = selector.select(0 if has_ended else _POLL_SECONDS)
                if has_ended and not ready:
                    return
                for key, _ in ready:
                    try:
                        data = os.read(key.fd, OUTPUT_BYTES)
                    except ConnectionError:
                        data = b""
                    key.data.extend(data)
                    if not data:
                        selector.unregister(key.fileobj)
                del self._output[:-OUTPUT_BYTES]


def _hang_up(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _without_a_run(status: run_result.Status, reason: str) -> RunResult:
    return run_status.without_a_run(status, reason).result
