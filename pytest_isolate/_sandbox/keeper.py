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


class WatchdogProtocol(Protocol):
    def answer(self, request: object) -> tuple[object, ...]: ...

    def patrol(self) -> float: ...


class KeeperConfig(NamedTuple):
    """`locks` show other runs that the sandbox's folders are in use, until `clean_up` has removed them.

    `watching_keeper` is the pid of another keeper, whose watchdog has to see into this sandbox.
    """

    supervisor: int
    lifeline: PacketSocket
    locks: list[int]
    clean_up: Callable[[], None]
    remove_scratch: Callable[[], None]
    watchdog: WatchdogProtocol | None
    watching_keeper: int | None = None


def run(config: KeeperConfig, uses_namespaces: bool, control: PacketSocket) -> None:
    """Returns only in init."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if uses_namespaces and config.watching_keeper:
        with handshake.trying_walls():
            namespaces.enter_outer_beside(config.watching_keeper)
    elif uses_namespaces:
        with handshake.trying_walls():
            namespaces.enter_outer()
        handshake.exchange(control, messages.Unshared())
    elif host.is_linux():
        libc.adopt_orphans()
    if init := processes.fork():
        _keep(config, init, has_pid_namespace=uses_namespaces)
    config.lifeline.close()
    descriptors.disconnect(config.locks)


def _keep(config: KeeperConfig, init: int, has_pid_namespace: bool) -> NoReturn:
    try:
        descriptors.close_all_but([config.lifeline.fileno(), *config.locks])
        stop = _serve_until_stop(config)
        if not has_pid_namespace:
            processes.kill_until_gone(lambda: set(processes.descendants(os.getpid())) - {init})
        processes.send(init, signal.SIGKILL)
        # In a pid namespace this returns only when every other process in it has gone.
        processes.reap(init)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if stop and stop.is_last:
            config.remove_scratch()
            processes.exit_now(0)
        if stop:
            with contextlib.suppress(OSError):
                config.lifeline.send(messages.Stopped())
            _serve_until_stop(config)
        config.clean_up()
    finally:
        processes.exit_now(0)


def _serve_until_stop(config: KeeperConfig) -> messages.Stop | None:
    """Returns None if the supervisor has gone instead."""
    with selectors.PollSelector() as selector:
        selector.register(config.lifeline, selectors.EVENT_READ)
        # A process that pytest forked may hold the supervisor's end open.
        while os.getppid() == config.supervisor:
            pause = config.watchdog.patrol() if config.watchdog else _PARENT_CHECK_SECONDS
            if config.lifeline.has_more() or selector.select(pause):
                request = config.lifeline.next()
                if request is None:
                    return None
                if isinstance(request.message, messages.Stop):
                    return request.message
                if config.watchdog is None:
                    return messages.Stop()
                answer = config.watchdog.answer(request.message)
                with contextlib.suppress(OSError):
                    config.lifeline.send(answer)
    return None
