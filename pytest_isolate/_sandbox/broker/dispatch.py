"""The broker: init answers the system calls that a filter cannot judge by their arguments alone.

A process can have one listener only, so all handlers share it. Init is the place, as it ends with the
sandbox, and Yama lets only an ancestor read a caller's memory.
"""

import _thread
import array
import contextlib
import errno
import gc
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pytest_isolate._linux import notifications, seccomp
from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import WatchedCall
from pytest_isolate._linux.unpatched import os, select, socket
from pytest_isolate._sandbox.broker.lost_answers import LostAnswers

# The listener travels by sendmsg, which cannot wait for an answer yet. These flags, which mean nothing
# to a Unix socket, exempt that one message, and are refused from then on.
_HANDOVER_FLAGS = 0x800 | 0x80 | 0x4  # MSG_CONFIRM, MSG_EOR, MSG_DONTROUTE


class Descriptor(NamedTuple):
    """The call returns a copy of this descriptor. The broker closes the original."""

    number: int
    close_on_exec: bool


class Later(NamedTuple):
    """For work that may block. It runs in a thread."""

    work: Callable[[], "Answer"]


Answer = int | Descriptor | Later | None


class Handler(Protocol):
    @property
    def watches(self) -> Sequence[WatchedCall]: ...

    def answer(self, call: Call) -> Answer:
        """None passes the call to the next handler, and then to the kernel. An OSError fails it.

        A call may have met only the condition of another handler's watch. This must not block.
        """


class Broker:
    """Made by the supervisor. `open` runs in init, `attach` in its child, and `serve` in init again."""

    def __init__(self) -> None:
        self._watches: list[WatchedCall] = []
        self._handlers: dict[str, list[Handler]] = {}
        self._kept_open = [2]  # for a fault in a handler
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._lost: LostAnswers[int | Descriptor] = LostAnswers(_discard)

    def add(self, handler: Handler) -> None:
        self._watches += handler.watches
        for name in {watch.name for watch in handler.watches}:
            self._handlers.setdefault(name, []).append(handler)

    def keep_open(self, *descriptors: int) -> None:
        self._kept_open += descriptors

    def when_readable(self, descriptor: int, read: Callable[[], None]) -> None:
        """`read` must not block, and may be called when there is nothing to read."""
        self._readers[descriptor] = read
        self._poller.register(descriptor, select.POLLIN)

    def stop_reading(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._poller.unregister(descriptor)

    def open(self) -> None:
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ours.settimeout(None)

    def descriptors(self) -> list[int]:
        """Those that init must keep open."""
        return [self._ours.fileno(), *self._kept_open]

    def _filtered_calls(self) -> tuple[WatchedCall, ...]:
        watches = self._watches.copy()
        if WatchedCall("sendmsg") in watches:
            watches = [watch for watch in watches if watch.name != "sendmsg"]
            watches.append(WatchedCall("sendmsg", seccomp.differs(2, _HANDOVER_FLAGS)))
        if self._handlers.keys() & {"bind", "connect"}:
            watches.append(WatchedCall("socketcall"))
        return tuple(watches)

    def prepare(self) -> None:
        """In the supervisor, so that one sandbox after another gets the same compiled filter."""
        with contextlib.suppress(OSError):  # `attach` will tell of it
            seccomp.compiled(self._filtered_calls())

    def attach(self, next_filter: seccomp.Filter | None) -> None:
        """From here on, this process and its descendants are served.

        `next_filter` closes the ways round the broker, and the caller enforces it. Mere watching needs none.
        """
        self._ours.close()
        listener = seccomp.listen(self._filtered_calls())
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener]))]
        self._theirs.sendmsg([b"."], rights, _HANDOVER_FLAGS)
        self._theirs.close()
        os.close(listener)
        if next_filter is None:
            return
        next_filter.deny("sendmsg", seccomp.bits(2, seccomp.INT_MASK, _HANDOVER_FLAGS))
        next_filter.deny_io_uring()
        next_filter.keep_memory_readable()

    def serve(self, reap: Callable[[], None]) -> None:
        """Calls `reap` whenever a child may have ended, until that raises."""
        # Objects of the supervisor's still hold the numbers of descriptors that we closed and will reuse.
        gc.freeze()
        sys.settrace(None)
        sys.setprofile(None)
        socket.setdefaulttimeout(None)
        poller, wakeup, listener = self._poller, _wake_when_a_child_ends(), -1
        poller.register(wakeup, select.POLLIN)
        for _, _, rights in self._ours.recvmsg(1, socket.CMSG_SPACE(4))[1]:
            listener = array.array("i", rights)[0]
            notifications.switch_directly(listener)
            poller.register(listener, select.POLLIN)
        reap()
        while True:
            for source, events in poller.poll():
                if source == wakeup:
                    os.read(wakeup, 4096)
                    reap()
                elif source != listener:
                    if read := self._readers.get(source):
                        read()
                elif not events & select.POLLIN:
                    poller.unregister(source)
                elif call := notifications.receive(source):
                    self._settle(call, self._ask_handlers)

    def _ask_handlers(self, call: Call) -> Answer:
        if call.name == "socketcall":
            call.unwrap_socketcall()
        if (kept := self._lost.take(call)) is not None:
            return kept
        for handler in self._handlers.get(call.name, ()):
            if (answer := handler.answer(call)) is not None:
                return answer
        return None

    def _settle(self, call: Call, decide: Callable[[Call], Answer]) -> None:
        try:
            answer = decide(call)
            if answer is None:
                call.proceed()
            elif isinstance(answer, Later):
                self._start_thread(call, answer)
            else:
                self._deliver(call, answer)
        except OSError as error:
            call.fail(error.errno or errno.EIO)
        except Exception:
            # One call fails, rather than all that follow.
            call.fail(errno.EIO)
            _report_fault(call)

    def _deliver(self, call: Call, answer: int | Descriptor) -> None:
        if isinstance(answer, Descriptor):
            # Ours is closed before the caller goes on. Otherwise a lock would outlive the caller's close,
            # and a program that it has written would be "Text file busy".
            try:
                number = call.add_descriptor(*answer)
            except OSError:
                _discard(answer)
                raise
            if number is None:
                return self._lost.keep(call, answer)
            _discard(answer)
            answer = number
        return None if call.finish(answer) else self._lost.keep(call, answer)

    def _start_thread(self, call: Call, later: Later) -> None:
        # A thread inherits the mask, and a signal would interrupt its work.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            _thread.start_new_thread(self._settle, (call, lambda _: later.work()))
        except RuntimeError:
            raise OSError(errno.EAGAIN, "no thread to spare") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _discard(answer: int | Descriptor) -> None:
    if isinstance(answer, Descriptor):
        os.close(answer.number)


def _report_fault(call: Call) -> None:
    text = f"pytest-isolate: the broker could not answer {call.name}:\n{traceback.format_exc()}"
    poller = select.poll()
    poller.register(2, select.POLLOUT)
    if poller.poll(0) == [(2, select.POLLOUT)]:
        os.write(2, text.encode(errors="replace")[-select.PIPE_BUF :])


def _wake_when_a_child_ends() -> int:
    wakeup, alarm = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return wakeup
