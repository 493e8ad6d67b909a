"""The warm process. It reads no job's request: the supervisor that it forks for the job does."""

import contextlib
import functools
import gc
import os
import selectors
import signal
import socket
import sys
import tempfile
import time
import traceback
from typing import NamedTuple, NoReturn

from pytest_isolate._cli import job
from pytest_isolate._cli.main import with_errors_reported
from pytest_isolate._cli.run import Interpreter
from pytest_isolate._linux import descriptors, host, libc, processes
from pytest_isolate._model.errors import EXIT_FAULT, BadValue
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.pool_messages import TAKEN, BadPreload, Ready, WarmUp
from pytest_isolate._supervisor.outputs import bytecode
from pytest_isolate._warm import imports, rehearsal
from pytest_isolate._warm.fingerprint import Fingerprint
from pytest_isolate._warm.start import WarmStart

_CALLER_CHECK_SECONDS = 0.5


def main(descriptor: int) -> NoReturn:
    # The thread that started us may have had signals blocked or ignored.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pool = socket.socket(fileno=descriptor)
    pool.setblocking(True)
    pool.set_inheritable(False)
    with pool.makefile("rb") as reader:
        order = codec.Decoder[WarmUp](WarmUp).decode(reader.readline())
    try:
        server = _warm_up(pool, order)
    except BadValue as error:
        print(error, flush=True)
        processes.exit_now(EXIT_FAULT)
    rehearsal.rehearse_supervisor(order.tree, dict(os.environ))
    pool.sendall(codec.encode(Ready([*sys.path, sys.prefix])) + b"\n")
    processes.flush_streams()
    descriptors.disconnect([1, 2])
    gc.collect()
    gc.freeze()  # or the first collection in each job would copy every page
    server.serve()
    processes.exit_now(0)


def _warm_up(pool: socket.socket, order: WarmUp) -> "_Server":
    tree, own_path = imports.Tree(order.tree), sys.path[:]
    if not order.imports_pytest:
        imports.load_supervisor(tree, order.lent)
        return _Server(pool, order.caller, Fingerprint(tree, None), None)
    sys.path[:0] = [
        folder for folder in order.python_path if os.path.isabs(folder) and not tree.holds(folder)
    ]
    imports.load_pytest(tree)
    try:
        for name in order.preload:
            imports.preload(name, tree)
    except BadValue as error:
        pool.sendall(codec.encode(BadPreload(str(error))) + b"\n")
        raise
    borrowed = imports.load_supervisor(tree, order.lent)
    if "pytest_isolate" not in borrowed:
        imports.load_our_plugin()
    imports.exempt_plugins_from_rewriting()
    fingerprint = Fingerprint(tree, order.program)
    return _Server(
        pool, order.caller, fingerprint, WarmStart(tree, order.program, own_path, borrowed, fingerprint)
    )


class _Job(NamedTuple):
    connection: socket.socket
    notes: int


class _Server:
    def __init__(
        self, pool: socket.socket, caller: int, fingerprint: Fingerprint, start: WarmStart | None
    ) -> None:
        self._pool, self._caller, self._fingerprint, self._start = pool, caller, fingerprint, start
        self._jobs: dict[int, _Job] = {}
        self._selector = selectors.PollSelector()
        self._pid, self._wake_up = os.getpid(), os.pipe()

    def serve(self) -> None:
        """Until no more jobs can come and the last has ended, or the caller has died."""
        os.set_blocking(self._wake_up[1], False)
        signal.set_wakeup_fd(self._wake_up[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._wake_up[0], selectors.EVENT_READ, self._reap)
        self._selector.register(self._pool, selectors.EVENT_READ, self._take_job)
        # A fork of the caller's may hold the socket open.
        while os.getppid() == self._caller and (self._jobs or self._pool.fileno() >= 0):
            for key, _ in self._selector.select(_CALLER_CHECK_SECONDS):
                key.data()

    def _take_job(self) -> None:
        given: list[int] = []
        with contextlib.suppress(ConnectionError):
            given = socket.recv_fds(self._pool, 1, 2)[1]
        if len(given) < 2 or not self._fingerprint.holds():
            # The pool hands a job that we drop to a new warm process.
            self._selector.unregister(self._pool)
            self._pool.close()
            for descriptor in given:
                os.close(descriptor)
            return
        connection, output = given
        notes = _nameless_file()
        if not (pid := processes.fork()):
            self._supervise(connection, output, notes)
        os.close(output)
        self._jobs[pid] = _Job(socket.socket(fileno=connection), notes)

    def _supervise(self, connection: int, output: int, notes: int) -> NoReturn:
        status = EXIT_FAULT
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for stream in (1, 2):
                os.dup2(output, stream)
            # Their objects are never collected here, so they will not close the numbers a second time.
            descriptors.close_all_but([0, 1, 2, connection, notes])
            os.write(connection, TAKEN)
            bytecode.STARTED = time.time()
            interpreter = None
            if self._start:
                interpreter = Interpreter(functools.partial(self._start.become, notes=notes), notes)
            status = with_errors_reported(lambda: job.serve(connection, self._pid, interpreter))
        except BaseException:
            traceback.print_exc()
        finally:
            processes.flush_streams()
            processes.exit_now(status)

    def _reap(self) -> None:
        os.read(self._wake_up[0], 4096)
        for pid in [pid for pid in self._jobs if processes.poll(pid)]:
            ended = self._jobs.pop(pid)
            # This tells the pool that the job is over, whoever else holds the socket.
            with ended.connection, contextlib.suppress(OSError):
                ended.connection.shutdown(socket.SHUT_RDWR)
            if self._start:
                self._start.bytecode.learn(ended.notes)
            os.close(ended.notes)


def _nameless_file() -> int:
    if host.is_linux():
        return libc.memory_file("compiled")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
