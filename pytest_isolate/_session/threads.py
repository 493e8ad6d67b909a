"""The session's other threads, as the kernel counts them. A fork keeps none of them."""

import contextlib
import signal
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from pytest_isolate._compat import known_plugins
from pytest_isolate._linux import host, processes
from pytest_isolate._linux.unpatched import os

_MAX_NAMED = 3
_EXIT_PATIENCE_SECONDS = 0.05  # the kernel lists a thread for a moment after it has been joined


class Thread(NamedTuple):
    native_id: int
    name: str
    is_python: bool


def names(threads: Collection[Thread]) -> str:
    distinct = list(dict.fromkeys(thread.name for thread in threads))
    return ", ".join(distinct[:_MAX_NAMED]) + (", ..." if len(distinct) > _MAX_NAMED else "")


def native_ids() -> set[int]:
    if host.is_linux():
        return set(map(int, os.listdir("/proc/self/task")))
    return {thread.native_id for thread in threading.enumerate() if thread.native_id}


class SessionThreads:
    """Each fork is made within `forking`."""

    def __init__(
        self, is_worker: bool, forking: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._forking = forking
        # Those that an xdist worker has this early talk to the controller.
        self._bystanders = native_ids() if is_worker else {threading.get_native_id()}

    def lost_in_a_fork(self, among: Collection[int]) -> list[Thread]:
        """A library may end its threads in a fork handler, as OpenBLAS does, so this forks once."""

        def remaining() -> list[Thread]:
            return [thread for thread in self.of_the_project() if thread.native_id in among]

        if remaining():
            with self._forking():
                if not (pid := processes.fork()):
                    processes.exit_now(0)
                processes.send(pid, signal.SIGKILL)
                processes.reap(pid)
                processes.wait_until(lambda: not remaining(), _EXIT_PATIENCE_SECONDS)
                return remaining()
        return []

    def of_the_project(self) -> list[Thread]:
        """All but those that serve pytest's own plugins."""
        others = native_ids() - self._bystanders
        if not others:
            return []
        in_python = {thread.native_id: thread for thread in threading.enumerate()}
        found = []
        for native_id in sorted(others):
            if thread := in_python.get(native_id):
                if not known_plugins.owns_thread(thread):
                    found.append(Thread(native_id, thread.name, is_python=True))
            elif name := host.read_or(f"/proc/self/task/{native_id}/comm", ""):
                found.append(Thread(native_id, f"{name} (native)", is_python=False))
        return found
