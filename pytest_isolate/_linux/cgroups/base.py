"""What a cgroup of either version can do."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from pytest_isolate._linux import host, processes
from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.results import Limits

RUN_PREFIX = "pytest-isolate-run-"
SESSION_ROLE, CHILD_ROLE = "session", "child"  # how the names of a run's cgroups start
CPU_PERIOD_MICROSECONDS = 100_000


class Cgroup(ResourceGroup):
    """Its processes include those of the cgroups beneath it."""

    _memory_events: str

    event_files: tuple[tuple[str, str], ...]

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    @abstractmethod
    def make_child(self, name: str, limits: Limits) -> Cgroup:
        """A new cgroup beneath this one, for processes to live in."""

    @abstractmethod
    def set_limits(self, limits: Limits) -> None: ...

    @abstractmethod
    def _halt(self) -> None:
        """Do what can be done at once to stop the tree from growing while it is killed."""

    def events(self) -> str:
        files = (
            f"{self.folders[controller]}/{file}"
            for controller, file in self.event_files
            if controller in self.folders
        )
        return "".join(host.read_or(file, "") for file in files)

    def swap_gap(self) -> tuple[str, ...]:
        """A reason and a remedy if the memory limit leaves swap out, else nothing."""
        return ()

    def counts_overruns(self) -> bool:
        """Whether each limit has its counter, without which a test could pass it unnoticed."""
        counters = (("memory", self._memory_events, "oom_kill"), ("pids", "pids.events", "max"))
        return all(self._counter(*counter) is not None for counter in counters if counter[0] in self.folders)

    def _distinct_folders(self) -> list[str]:
        return list(dict.fromkeys(self.folders.values()))

    def _subtree(self) -> list[str]:
        return [path for top in self._distinct_folders() for path in _deepest_first(top)]

    def pids(self) -> set[int]:
        listings = (host.read_or(f"{folder}/cgroup.procs", "") for folder in self._subtree())
        # A process outside our pid namespace is listed as 0, which kill() takes for our own group.
        return {int(pid) for listing in listings for pid in listing.split()} - {0}

    def kill(self) -> bool:
        if not self.pids():
            return True
        self._halt()
        return processes.kill_until_gone(self.pids)

    def remove_if_empty(self) -> bool:
        for folder in self._distinct_folders():
            try:
                os.rmdir(folder)
            except FileNotFoundError:
                pass
            except OSError:
                return False
        return True

    def destroy(self) -> None:
        def removed() -> bool:
            for folder in self._subtree():
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            return not any(map(os.path.isdir, self._distinct_folders()))

        if not self.remove_if_empty() and self.kill():
            # An exiting process keeps a cgroup busy for a moment after it leaves the listing.
            processes.wait_until(removed)

    def _counter(self, controller: str, file: str, key: str = "") -> int | None:
        try:
            words = host.read(f"{self.folders[controller]}/{file}").split()
            return int(words[words.index(key) + 1 if key else 0])
        except (OSError, LookupError, ValueError):
            return None

    def _write_if_possible(self, controller: str, file: str, value: object) -> None:
        with contextlib.suppress(OSError, KeyError):
            host.write(f"{self.folders[controller]}/{file}", value)


def _deepest_first(top: str) -> list[str]:
    with contextlib.suppress(OSError):
        if os.stat(top).st_nlink == 2:  # it has no subfolder, so its dozens of files need no listing
            return [top]
    return [path for path, _, _ in os.walk(top, topdown=False)]


def from_plain(mechanism: str, folders: dict[str, str]) -> Cgroup:
    return next(kind for kind in Cgroup.__subclasses__() if kind.mechanism == mechanism)(folders)


def enter(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.write(descriptor, b"0")
        os.close(descriptor)


class Tree(NamedTuple):
    """One run's cgroup, which carries the ceilings. `missing` explains each controller that it lacks."""

    root: Cgroup
    missing: dict[str, Unavailable]
    locks: list[int]
    restore: Callable[[], None] = lambda: None
    notice: str = ""

    def close(self) -> None:
        self.root.destroy()
        for lock in self.locks:
            os.close(lock)
        self.restore()
