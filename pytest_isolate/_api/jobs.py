"""Starting a job's supervisor, and waiting for its result."""

import contextlib
import dataclasses
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Unpack

from pytest_isolate._api.arguments import Options, StrPath, request_for
from pytest_isolate._model import run_result
from pytest_isolate._model.run_result import RunResult
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.job_messages import JobRequest
from pytest_isolate._supervisor.result import run_status

if TYPE_CHECKING:
    from concurrent.futures import Future

OUTPUT_BYTES = 64 * 1024
_POLL_SECONDS = 0.05


def run(command: Sequence[StrPath], cwd: StrPath | None = None, **options: Unpack[Options]) -> RunResult:
    """Run `command` in a sandbox, with `cwd` as the project, as `pytest-isolate run` does.

    Only a bad argument raises. Whatever the command or the host does is in the result.
    """
    return Job(request_for(command, cwd, options)).run()


async def run_async(
    command: Sequence[StrPath], cwd: StrPath | None = None, **options: Unpack[Options]
) -> RunResult:
    """The same as `run`, for asyncio. When a cancelled task ends, nothing of its job is left."""
    from concurrent.futures import ThreadPoolExecutor

    job = Job(request_for(command, cwd, options))
    # The loop's own executor has too few threads for many jobs, and other work to do.
    executor = ThreadPoolExecutor(1, "pytest-isolate")
    outcome = executor.submit(job.run)
    executor.shutdown(wait=False)
    return await await_to_the_end(job, outcome)


async def await_to_the_end(job: "Job", in_thread: "Future[RunResult]") -> RunResult:
    import asyncio

    outcome = asyncio.wrap_future(in_thread)
    try:
        return await asyncio.shield(outcome)
    finally:
        job.is_cancelled = True
        in_thread.cancel()  # if it is still waiting for its turn
        while not outcome.done():
            with contextlib.suppress(asyncio.CancelledError):  # the first one is on its way already
                await asyncio.wait([outcome])


class NotTaken(Exception):
    """No supervisor has read the request, so the job can be started again."""


def _start_interpreter(connection: int, output: int) -> subprocess.Popen[bytes]:
    # It starts far from the tree, and with -P, so that it imports none of the tree's files.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "pytest_isolate._cli.job", str(connection)],
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[connection],
        start_new_session=True,
    )


# It takes the supervisor's ends of the socket and the pipe, and returns the process if that is our child.
_Starter = Callable[[int, int], subprocess.Popen[bytes] | None]


class Job:
    """One socket carries the request and the result. Ending our side of it cancels the job."""

    def __init__(self, request: JobRequest) -> None:
        self._request = request
        self._answer, self._output = bytearray(), bytearray()
        self.is_cancelled = False

    def run(self, start: _Starter = _start_interpreter) -> RunResult:
        if self.is_cancelled:
            return _without_a_run("cancelled", "the job was cancelled before it had started")
        try:
            with contextlib.ExitStack() as cleanup:
                supervisor = self._converse(start, cleanup)
        except OSError as error:
            return _without_a_run("not_started", f"cannot start a supervisor: {error}")
        if supervisor is None and not self._answer:
            raise NotTaken
        try:
            result = run_result.from_json(json.loads(self._answer))
        except ValueError:
            code = supervisor.returncode if supervisor else -signal.SIGKILL
            result = _without_a_run(
                "cancelled" if code < 0 else "not_started",
                f"the supervisor ended with status {code} and no result",
            )
        if result.level != "none":
            return result
        # No supervisor has stood between the command and us.
        return dataclasses.replace(result, output=self._output.decode(errors="replace"))

    def _converse(self, start: _Starter, cleanup: contextlib.ExitStack) -> subprocess.Popen[bytes] | None:
        if os.name != "posix":
            raise OSError("pytest_isolate.run needs a Unix")
        with contextlib.ExitStack() as starting:
            connection, theirs = socket.socketpair()
            starting.enter_context(theirs)
            cleanup.enter_context(connection).settimeout(None)
            output, their_output = os.pipe()
            starting.callback(os.close, their_output)
            with contextlib.ExitStack() as reading:
                reading.callback(os.close, output)
                supervisor = start(theirs.fileno(), their_output)
                if supervisor:
                    cleanup.callback(supervisor.wait)
                cleanup.enter_context(reading.pop_all())
        cleanup.callback(_hang_up, connection, socket.SHUT_RDWR)
        with contextlib.suppress(ConnectionError):  # its output will say why
            connection.sendall(codec.encode(self._request) + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))
        self._read_to_the_end(supervisor, connection, output)
        return supervisor

    def _read_to_the_end(
        self, supervisor: subprocess.Popen[bytes] | None, connection: socket.socket, output: int
    ) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ, self._answer)
            selector.register(output, selectors.EVENT_READ, self._output)
            while selector.get_map():
                if self.is_cancelled:
                    _hang_up(connection, socket.SHUT_WR)
                # A fork of the caller's may hold the other ends open, so their end is not enough to wait for.
                has_ended = (
                    supervisor.poll() is not None if supervisor else connection not in selector.get_map()
                )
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
