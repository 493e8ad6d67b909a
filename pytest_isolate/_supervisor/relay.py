"""The relay carries connections from listeners in the sandbox's network namespace to the real services.

It is a process of its own, so that no amount of traffic delays a deadline. It waits by epoll, since a
selector cannot watch a socket for a reset alone.
"""

import array
import contextlib
import errno
import gc
import resource
import signal
import struct
import sys
from collections.abc import Callable
from select import EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT

from pytest_isolate._linux import descriptors, libc, processes
from pytest_isolate._linux.addresses import Internet
from pytest_isolate._linux.unpatched import os, select, socket, time
from pytest_isolate._sandbox.network import services
from pytest_isolate._sandbox.network.service_mounts import BACKLOG, MAX_LISTENERS_PER_MESSAGE

_CHUNK_BYTES = 64 * 1024
_RETRY_SECONDS, _REMOTE_RETRY_SECONDS = 0.05, 0.5
_LAST_WRITES_SECONDS = 2.0
_DOWN = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    """The handle on the process. `source` is the socket from which the listeners can be received."""

    def __init__(self, source: int) -> None:
        self._lifeline, theirs = socket.socketpair()
        parent = os.getpid()
        with contextlib.ExitStack() as forking:
            forking.callback(os.close, source)
            forking.callback(theirs.close)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            forking.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self.pid = processes.fork()
            if self.pid == 0:
                try:
                    libc.set_parent_death_signal(signal.SIGKILL)
                    if os.getppid() == parent:
                        _run(source, theirs.fileno())
                finally:
                    processes.exit_now(0)

    def close(self) -> None:
        """Once the sandbox is empty. What its processes wrote last is still delivered."""
        with contextlib.closing(self._lifeline), contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.settimeout(_LAST_WRITES_SECONDS)
            self._lifeline.recv(1)
        processes.send(self.pid, signal.SIGKILL)
        processes.reap(self.pid)


def _run(source: int, lifeline: int) -> None:
    # Objects of the supervisor's still hold the numbers of descriptors that we close and will reuse.
    gc.freeze()
    sys.settrace(None)
    socket.setdefaulttimeout(None)
    descriptors.close_all_but([source, lifeline])
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, sender = _Loop(), socket.socket(fileno=source)
    listeners: list[_Listener] = []
    while extras := sender.recvmsg(1, socket.CMSG_SPACE(4 * MAX_LISTENERS_PER_MESSAGE))[1]:
        listeners += [_Listener(loop, number) for number in array.array("i", extras[0][2])]
    loop.watch(lifeline, EPOLLIN, lambda _: loop.forget(lifeline))
    while loop.is_watching(lifeline):
        for listener in loop.down.copy():
            listener.retry()
        loop.step(_RETRY_SECONDS if loop.down else None)
    while loop.step(0) or loop.unfinished:
        loop.step(_RETRY_SECONDS if loop.unfinished else 0)


class _Loop:
    """`unfinished` holds the clients whose writes have yet to be passed on to their end."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}
        self._closing: list[socket.socket] = []
        self.down: set[_Listener] = set()
        self.unfinished: set[_End] = set()

    def is_watching(self, descriptor: int) -> bool:
        return descriptor in self._callbacks

    def watch(self, descriptor: int, events: int, callback: Callable[[int], None]) -> None:
        (self._epoll.modify if descriptor in self._callbacks else self._epoll.register)(descriptor, events)
        self._callbacks[descriptor] = callback

    def forget(self, descriptor: int) -> None:
        if self._callbacks.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def close(self, connection: socket.socket) -> None:
        """After this step, or a new socket could take its number and the events that are still due."""
        self.forget(connection.fileno())
        self._closing.append(connection)

    def step(self, seconds: float | None) -> bool:
        ready = self._epoll.poll(seconds, 64)
        for descriptor, events in ready:
            if callback := self._callbacks.get(descriptor):
                callback(events)
        while self._closing:
            self._closing.pop().close()
        return bool(ready)


class _Listener:
    """It listens only while its service is up, so that a client is refused just as it would be outside."""

    def __init__(self, loop: _Loop, descriptor: int) -> None:
        self._loop, self._socket = loop, socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._address = Internet.of(*self._socket.getsockname()[:2])
        self._next_retry = 0.0
        self._is_dialling = False
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._listen()
        else:
            loop.down.add(self)

    def _listen(self) -> None:
        self._socket.listen(BACKLOG)
        self._loop.watch(self._socket.fileno(), EPOLLIN, self._accept)
        self._loop.down.discard(self)

    def _note_failure(self, code: int | None) -> None:
        if code in _DOWN and self not in self._loop.down:
            self._loop.forget(self._socket.fileno())
            self._loop.down.add(self)
            self._socket.shutdown(socket.SHUT_RD)

    def retry(self) -> None:
        if self._is_dialling or time.monotonic() < self._next_retry:
            return
        pause = _RETRY_SECONDS if self._address.is_loopback else _REMOTE_RETRY_SECONDS
        self._next_retry = time.monotonic() + pause
        with contextlib.suppress(OSError):
            if services.is_seen_listening(self._address):
                self._listen()
            else:
                self._dial(self._end_retry)
                self._is_dialling = True

    def _end_retry(self, server: socket.socket, code: int) -> None:
        self._is_dialling = False
        self._loop.close(server)
        with contextlib.suppress(OSError):  # a test may have taken the port
            if not code:
                self._listen()

    def _dial(self, then: Callable[[socket.socket, int], None]) -> None:
        server = services.dial(self._address)

        def conclude(_: int) -> None:
            then(server, server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

        self._loop.watch(server.fileno(), EPOLLOUT, conclude)

    def _accept(self, _: int) -> None:
        try:
            descriptor = self._socket._accept()[0]  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0.001)  # the client waits in the backlog until another has closed
            return
        client = _End(self._loop, socket.socket(fileno=descriptor))
        self._loop.unfinished.add(client)

        def join(server: socket.socket, code: int) -> None:
            # A service may answer and reset before we look. Its answer still has to arrive.
            self._note_failure(code)
            client.join(_End(self._loop, server), is_broken=bool(code))

        try:
            self._dial(join)
        except OSError as error:
            self._note_failure(error.errno)
            client.close(reset=True)


class _End:
    """One socket of a relayed connection. It is read only once the other has taken the last read."""

    other: "_End"

    def __init__(self, loop: _Loop, connection: socket.socket) -> None:
        self._loop, self._socket = loop, connection
        self._unsent = b""
        self._has_ended = False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def join(self, other: "_End", is_broken: bool) -> None:
        self.other, other.other = other, self
        if is_broken:
            other._pass_on_reset()
        else:
            self._watch_both()

    def close(self, reset: bool) -> None:
        if reset:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._loop.unfinished.discard(self)
        self._loop.close(self._socket)

    def _watch_both(self) -> None:
        for end in (self, self.other):
            events = 0 if end._has_ended or end.other._unsent else EPOLLIN
            self._loop.watch(end._socket.fileno(), events | (EPOLLOUT if end._unsent else 0), end._on_events)

    def _on_events(self, events: int) -> None:
        if events & EPOLLERR:
            self._pass_on_reset()
        elif events & EPOLLOUT and self._unsent:
            self._send(self._unsent)
        elif not (self._has_ended or self.other._unsent):
            self._receive()
        elif events & EPOLLHUP:  # which epoll would repeat until the other end has caught up
            self._loop.forget(self._socket.fileno())

    def _receive(self) -> None:
        try:
            data = self._socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            self._pass_on_reset()
            return
        if data:
            self.other._send(data)
            return
        self._has_ended = True
        self._loop.unfinished.discard(self)
        if self.other._has_ended:
            self.close(reset=False)
            self.other.close(reset=False)
            return
        with contextlib.suppress(OSError):  # a reset, which epoll reports next
            self.other._socket.shutdown(socket.SHUT_WR)
        self._watch_both()

    def _send(self, data: bytes) -> None:
        try:
            unsent = data[self._socket.send(data) :]
        except BlockingIOError:
            unsent = data
        except OSError:
            self._pass_on_reset()
            return
        has_changed, self._unsent = bool(unsent) != bool(self._unsent), unsent
        if has_changed:
            self._watch_both()

    def _pass_on_reset(self) -> None:
        """What arrived before it, such as a server's last error message, goes first if there is room."""
        with contextlib.suppress(OSError):
            data = self.other._unsent or self._socket.recv(_CHUNK_BYTES)
            while data and self.other._socket.send(data) == len(data):
                data = self._socket.recv(_CHUNK_BYTES)
        self.close(reset=True)
        self.other.close(reset=True)
