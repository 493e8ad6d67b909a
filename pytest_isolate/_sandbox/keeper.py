"""The keeper: init's parent, outside the walls.

It runs the watchdog where one is needed, ends the sandbox when asked, and cleans up for a dead supervisor.
"""

import contextlib
import selectors
import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

from pytest_isolate._linux import descriptors, host, libc, namespaces, processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import launch_messages as messages
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._sandbox import handshake

_PARENT_CHECK_SECONDS = 0.5


class Watchdog(Protocol):
    def answer(self, request: object) -> tuple[object, ...]: ...

    def patrol(self) -> float: ...


class Duty(NamedTuple):
    """`locks` show other runs that the sandbox's folders are in use, until `clean_up` has removed them.

    `watching_keeper` is the pid of another keeper, whose watchdog has to see into this sandbox.
    """

    supervisor: int
    lifeline: PacketSocket
    locks: list[int]
    clean_up: Callable[[], None]
    remove_scratch: Callable[[], None]
    watchdog: Watchdog | None
    watching_keeper: int | None = None


def run(duty: Duty, uses_namespaces: bool, control: PacketSocket) -> None:
    """Returns only in init."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if uses_namespaces and duty.watching_keeper:
        with handshake.trying_walls():
            namespaces.enter_outer_beside(duty.watching_keeper)
    elif uses_namespaces:
        with handshake.trying_walls():
            namespaces.enter_outer()
        handshake.exchange(control, messages.Unshared())
    elif host.is_linux():
        libc.adopt_orphans()
    if init := processes.fork():
        _keep(duty, init, has_pid_namespace=uses_namespaces)
    duty.lifeline.close()
    descriptors.disconnect(duty.locks)


def _keep(duty: Duty, init: int, has_pid_namespace: bool) -> NoReturn:
    try:
        descriptors.close_all_but([duty.lifeline.fileno(), *duty.locks])
        stop = _serve_until_stop(duty)
        if not has_pid_namespace:
            processes.kill_until_gone(lambda: set(processes.descendants(os.getpid())) - {init})
        processes.send(init, signal.SIGKILL)
        # In a pid namespace this returns only when every other process in it has gone.
        processes.reap(init)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if stop and stop.is_last:
            duty.remove_scratch()
            processes.exit_now(0)
        if stop:
            with contextlib.suppress(OSError):
                duty.lifeline.send(messages.Stopped())
            _serve_until_stop(duty)
        duty.clean_up()
    finally:
        processes.exit_now(0)


def _serve_until_stop(duty: Duty) -> messages.Stop | None:
    """Returns None if the supervisor has gone instead."""
    with selectors.PollSelector() as selector:
        selector.register(duty.lifeline, selectors.EVENT_READ)
        # A process that pytest forked may hold the supervisor's end open.
        while os.getppid() == duty.supervisor:
            pause = duty.watchdog.patrol() if duty.watchdog else _PARENT_CHECK_SECONDS
            if duty.lifeline.has_more() or selector.select(pause):
                request = duty.lifeline.next()
                if request is None:
                    return None
                if isinstance(request.message, messages.Stop):
                    return request.message
                if duty.watchdog is None:
                    return messages.Stop()
                answer = duty.watchdog.answer(request.message)
                with contextlib.suppress(OSError):
                    duty.lifeline.send(answer)
    return None
