"""Init: the first process inside the walls. It builds them, reaps orphans and tells how the session ended.

Python cannot be pid 1 itself, as that ignores signals such as the one from abort().
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

from pytest_isolate._linux import descriptors, host, libc, namespaces, processes, rlimits
from pytest_isolate._linux.cgroups import base as cgroups
from pytest_isolate._linux.unpatched import os
from pytest_isolate._protocol import launch_messages as messages
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._sandbox import environment, handshake
from pytest_isolate._sandbox.walls import Walls


class StartingState(NamedTuple):
    """What changes in the variables and descriptors that a sandbox gets from its caller."""

    hidden_variables: list[str]
    set_variables: Mapping[str, str]
    keeps_descriptor: Callable[[int], bool]
    first_pid: int | None = None


def run(walls: Walls, inheritance: StartingState, control: PacketSocket) -> None:
    """Returns only in the session, once the supervisor has released it."""
    if host.is_linux():
        libc.set_parent_death_signal(signal.SIGKILL)
    cgroups.enter(handshake.exchange(control, messages.InitStarted(os.getpid())))
    environment.scrub(inheritance.hidden_variables, inheritance.set_variables)
    sys.dont_write_bytecode |= "PYTHONDONTWRITEBYTECODE" in walls.variables
    unwanted = {number for number in descriptors.listing() if not inheritance.keeps_descriptor(number)}
    descriptors.disconnect(unwanted - {control.fileno()})
    if inheritance.first_pid and walls.uses_namespaces:
        namespaces.set_next_pid(inheritance.first_pid)
    with handshake.trying_walls():
        storages = walls.build()
    control.send(messages.Built(list(storages)), list(storages.values()))
    for storage in storages.values():
        os.close(storage)
    if session := processes.fork():
        _serve(walls, session, control)

    # Otherwise killpg(0) would reach the caller, and the caller's terminal could be typed into.
    os.setsid()
    with handshake.trying_walls():
        mechanisms = walls.enter()
    entrances = handshake.exchange(control, messages.SessionReady(os.getpid(), mechanisms))
    control.close()
    cgroups.enter(entrances)


def _serve(walls: Walls, session: int, control: PacketSocket) -> NoReturn:
    def reap(options: int) -> None:
        """Raises ChildProcessError when no child is left."""
        while True:
            pid, status, usage = os.wait3(options)
            if pid == session:
                if walls.layer_watcher:  # for a test that died before it could ask
                    with contextlib.suppress(OSError):
                        walls.layer_watcher.look()
                control.send(messages.Ended(status, rlimits.usage_of(usage)))
            elif not pid:
                return

    try:
        if host.is_linux():
            libc.forbid_inspection()
        broker = walls.broker
        descriptors.close_all_but([control.fileno(), *(broker.descriptors() if broker else ())])
        with contextlib.suppress(ChildProcessError):
            if broker:
                broker.serve(lambda: reap(os.WNOHANG))
            else:
                reap(0)
        control.next()
    finally:
        processes.exit_now(0)
