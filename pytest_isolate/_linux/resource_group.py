"""Processes that are limited and counted together, by a cgroup or by the watchdog."""

from abc import ABC, abstractmethod

from pytest_isolate._model.results import Usage


class ResourceGroup(ABC):
    """`folders` maps each cgroup controller that we have to this group's folder for it."""

    mechanism: str
    folders: dict[str, str]

    def has_public_counters(self) -> bool:
        """Whether a process inside the walls learns all of `usage` by reading `folders`."""
        return True

    @abstractmethod
    def admit(self, pid: int) -> list[int]:
        """Move `pid` in, or return descriptors with which it must call `enter` itself."""

    def admit_running(self, pid: int) -> None:
        """Move in a process that may have threads, and may be in another of our groups. Its children stay."""
        self.admit(pid)

    @abstractmethod
    def usage(self) -> Usage: ...

    def events(self) -> str:
        """Quicker to read than `usage`, and changes at each hit of a limit. It may be empty."""
        return ""

    @abstractmethod
    def pids(self) -> set[int]: ...

    @abstractmethod
    def kill(self) -> bool:
        """End every process in it, and wait until they are gone."""

    @abstractmethod
    def remove_if_empty(self) -> bool: ...

    @abstractmethod
    def destroy(self) -> None:
        """Kill and remove it."""
