"""The session's other threads, as the kernel counts them. A fork keeps none of them."""

import threading
from typing import NamedTuple

from pytest_isolate._compat import known_plugins
from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os


class Thread(NamedTuple):
    native_id: int
    name: str
    is_python: bool


def native_ids() -> set[int]:
    if host.is_linux():
        return set(map(int, os.listdir("/proc/self/task")))
    return {thread.native_id for thread in threading.enumerate() if thread.native_id}


class SessionThreads:
    def __init__(self, is_worker: bool) -> None:
        # Those that an xdist worker has this early talk to the controller.
        self._bystanders = native_ids() if is_worker else {threading.get_native_id()}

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
