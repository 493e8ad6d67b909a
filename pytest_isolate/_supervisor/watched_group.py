"""A group that the keeper's watchdog limits, behind the interface of a cgroup."""

from collections.abc import Callable

from pytest_isolate._linux import processes
from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import watchdog_messages as messages


class WatchedGroup(ResourceGroup):
    """`ask` gives None once the keeper has gone. `cgroup` holds the limits that the watchdog need not."""

    mechanism = "watchdog"

    def __init__(
        self,
        ask: Callable[[messages.Request], object],
        limits: Limits,
        cgroup: ResourceGroup | None,
    ) -> None:
        self._ask, self._limits, self._cgroup = ask, limits, cgroup
        self._tag = processes.new_tag()
        self._usage = Usage()
        self.folders = cgroup.folders if cgroup else {}

    def has_public_counters(self) -> bool:
        return False

    def _living_after(self, request: messages.Request) -> list[int]:
        reading = self._ask(request)
        if not isinstance(reading, messages.Reading):
            return []
        self._usage = reading.usage
        return reading.pids

    def _watch(self, pid: int) -> None:
        if not self._living_after(messages.Watch(self._tag, pid, self._limits)):
            raise OSError("the watchdog does not answer")

    def admit(self, pid: int) -> list[int]:
        self._watch(pid)
        return self._cgroup.admit(pid) if self._cgroup else []

    def admit_running(self, pid: int) -> None:
        self._watch(pid)
        if self._cgroup:
            self._cgroup.admit_running(pid)

    def usage(self) -> Usage:
        self._living_after(messages.Read(self._tag))
        if self._cgroup is None or self._usage.memory_kills or self._usage.refused_forks:
            return self._usage
        return self._cgroup.usage()._replace(tasks=self._usage.tasks)

    def peak_of_sandbox(self) -> int | None:
        """Of all its groups together."""
        reading = self._ask(messages.ReadPeak())
        return reading.usage.peak_memory_bytes if isinstance(reading, messages.Reading) else None

    def pids(self) -> set[int]:
        return set(self._living_after(messages.Read(self._tag)))

    def kill(self) -> bool:
        return processes.wait_until(lambda: not self._living_after(messages.Kill(self._tag)))

    def remove_if_empty(self) -> bool:
        is_empty = not self._living_after(messages.Forget(self._tag))
        return is_empty and (self._cgroup is None or self._cgroup.remove_if_empty())

    def destroy(self) -> None:
        if self._living_after(messages.Forget(self._tag)):
            self.kill()
            self._living_after(messages.Forget(self._tag))
        if self._cgroup:
            self._cgroup.destroy()
