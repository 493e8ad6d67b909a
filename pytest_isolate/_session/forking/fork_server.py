"""A process that is forked once after collection, and then does nothing but fork children.

So each child starts from the state after collection, whatever the session has run since. It also spares the
session from faulting its own pages in again after every fork.
"""

import contextlib
import marshal
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from pytest_isolate._linux import processes, rlimits
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.results import Usage
from pytest_isolate._protocol import packets

# Takes a descriptor and a payload, in a new child.
BecomeChild = Callable[[int, tuple[int, bytes, int]], NoReturn]

# A new child's pid, or the negative number of an error. For a poll: a wait status, a peak and a CPU time.
_ANSWER = struct.Struct("=iqd")
_RUNNING, _UNKNOWN = -1, -2
_REQUEST_BYTES = 16384


class ForkServer:
    """The session's end. `prepare` runs once, in the server."""

    def __init__(self, prepare: Callable[[], BecomeChild]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, packets.kind())
        self._socket.settimeout(None)
        self._on_forked: Callable[[int], None] | None = None
        self._finished: list[int] = []
        # By way of a second fork, so that a test in the session finds no child that it did not start.
        if not (between := processes.fork()):
            try:
                self._socket.close()
                if not processes.fork():
                    with contextlib.suppress(ConnectionError):
                        _serve(theirs, prepare)
            except Exception:
                traceback.print_exc()
            finally:
                processes.exit_now(EXIT_FAULT)
        theirs.close()
        processes.reap(between)

    def fork(
        self, descriptor: int, payload: tuple[int, bytes, int], on_forked: Callable[[int], None]
    ) -> None:
        """This does not wait. `settle` calls back with the pid, or with the negative number of an error."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder))]
        self._send((self._finished, payload), rights)
        self._finished, self._on_forked = [], on_forked

    def settle(self) -> None:
        on_forked, self._on_forked = self._on_forked, None
        if on_forked:
            on_forked(self._receive()[0])

    def poll(self, pid: int) -> tuple[int | None, Usage] | None:
        """The wait status, where that is known, and usage of a child that has ended. It is then forgotten."""
        self._send(pid, [])
        status, peak, seconds = self._receive()
        return None if status == _RUNNING else (None if status == _UNKNOWN else status, Usage(peak, seconds))

    def forget(self, pid: int) -> None:
        """Until now the child kept its pid, even if it had ended, so it was safe to signal."""
        self._finished.append(pid)

    def _send(self, request: object, rights: list[tuple[int, int, bytes]]) -> None:
        self.settle()
        with contextlib.suppress(OSError):  # the answer will show it
            self._socket.sendmsg([marshal.dumps(request)], rights, getattr(socket, "MSG_NOSIGNAL", 0))  # type: ignore[arg-type]

    def _receive(self) -> tuple[int, int, float]:
        with contextlib.suppress(OSError, struct.error):
            return _ANSWER.unpack(self._socket.recv(_ANSWER.size))
        # The state after collection has gone with it. The supervisor names the test that was running.
        os.kill(os.getpid(), signal.SIGKILL)
        raise SystemExit(EXIT_FAULT)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of the session may hold a copy
        self._socket.close()


def _serve(connection: socket.socket, prepare: Callable[[], BecomeChild]) -> None:
    """Each page that this touches between two forks costs a fault, so it does little."""
    connection.settimeout(None)
    os.setpgid(0, 0)
    become_child = prepare()
    unblock_signals = processes.block_all_signals()
    has_threads = len(sys._current_frames()) > 1  # from a library's fork handler, and then Python warns
    space = socket.CMSG_SPACE(4)
    finished: list[int] = []
    while True:
        data, rights, _, _ = connection.recvmsg(_REQUEST_BYTES, space)
        if not data:
            return
        if not rights:
            connection.send(_poll(marshal.loads(data)))
            continue
        forgotten, payload = marshal.loads(data)
        descriptor = int.from_bytes(rights[0][2], sys.byteorder)
        try:
            pid = processes.fork() if has_threads else os.fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if not pid:
            connection.close()
            unblock_signals()
            become_child(descriptor, payload)
        connection.send(_ANSWER.pack(pid, 0, 0))
        os.close(descriptor)
        finished = [one for one in (*finished, *forgotten) if _is_running(one)]


def _is_running(pid: int) -> bool:
    try:
        return not os.waitpid(pid, os.WNOHANG)[0]
    except ChildProcessError:
        return False


def _poll(pid: int) -> bytes:
    if (ended := processes.poll(pid)) is None:
        return _ANSWER.pack(_RUNNING, 0, 0)
    status, account = ended
    peak, seconds = rlimits.usage_of(account)[:2] if account else (0, 0)
    return _ANSWER.pack(_UNKNOWN if status is None else status, peak, seconds)
