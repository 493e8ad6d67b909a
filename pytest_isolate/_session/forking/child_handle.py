"""A session's hold on one child, however that child was made."""

import contextlib
import faulthandler
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

import pytest

from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux import processes, rlimits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.results import Limits, Usage, within
from pytest_isolate._protocol import traces
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import ChildEvent, Order
from pytest_isolate._protocol.control_client import Counters, SandboxFacts
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._session.shared_limits import SharedLimits

Main = Callable[[Channel[Order], mmap.mmap | None], NoReturn]
_RESERVE_BYTES = 48 * 2**20


def trace_into(descriptor: int) -> None:
    faulthandler.enable(descriptor)
    faulthandler.register(traces.TRACE_SIGNAL, descriptor, chain=True)


def stop_tracing() -> None:
    faulthandler.disable()
    faulthandler.unregister(traces.TRACE_SIGNAL)


def room_for_spares(ceilings: Limits) -> int:
    """They count toward the ceilings, and must not be what makes a test pass a tight one."""
    return min((ceilings.pids or 0) // 256, (ceilings.memory_bytes or 0) // (256 * 2**20))


def by_rlimit(achieved: Achieved) -> list[str]:
    return [guarantee for guarantee, held in achieved.mechanisms.items() if held.name == "rlimit"]


def reserve(achieved: Achieved) -> mmap.mmap | None:
    """Never touched, so it costs nothing but counts toward RLIMIT_DATA until it is released."""
    return mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE) if "memory" in by_rlimit(achieved) else None


def explicit(limits: Limits, ceilings: Limits) -> Limits:
    """A child's own memory and task limits, clamped. As rlimits, the ceilings are inherited anyway."""
    granted = within(limits, ceilings)
    return Limits(granted.memory_bytes, limits.pids and granted.pids)


def with_limits(sandbox_facts: SandboxFacts, limits: Limits) -> SandboxFacts:
    if not limits.cpu_cores:
        return sandbox_facts
    return sandbox_facts._replace(achieved=sandbox_facts.achieved._replace(cpu_limited=True))


def soft_rlimits(
    limits: Limits, sandbox_facts: SandboxFacts, only_cpu: bool = False
) -> contextlib.AbstractContextManager[None]:
    """For one test. With `only_cpu`, its process has had the other limits from the start."""
    fallbacks, ceilings = by_rlimit(sandbox_facts.achieved), sandbox_facts.ceilings
    cores = limits.cpu_cores or ceilings.cpu_cores
    cpu_seconds = cores * (limits.timeout_seconds or 0) if cores and "cpu" in fallbacks else 0
    guarantees = [] if only_cpu else [name for name in fallbacks if name != "cpu"]
    if not (cpu_seconds or guarantees):
        return contextlib.nullcontext()
    return rlimits.holding(explicit(limits, ceilings), guarantees, cpu_seconds)


def patiently(spawn: Callable[[], "ChildHandle"]) -> "ChildHandle":
    """Another worker's test may be holding all the tasks that the session is allowed."""
    spawned: list[ChildHandle] = []

    def attempt() -> bool:
        with contextlib.suppress(BlockingIOError):
            spawned.append(spawn())
        return bool(spawned)

    if not processes.wait_until(attempt):
        raise Fault("cannot fork a child, as the session has run out of tasks; raise --isolate-session-pids")
    return spawned[0]


class ChildHandle(ABC):
    """`status` is its wait status, where that is known."""

    channel: Channel[ChildEvent]
    sandbox_facts: SandboxFacts
    pid: int
    trace: int
    touches: Touches
    has_own_sandbox = False
    cgroup: Counters | None = None
    status: int | None = None
    is_ready = False
    final_usage = Usage()

    def on_ready(self, grant: str | None) -> None:
        """Take the first message, which the child sends before any test code has run."""
        self.is_ready = True

    def shared_limits(self) -> SharedLimits:
        """For a child that runs several tests, once it is ready."""
        return SharedLimits(self.cgroup)

    def usage(self) -> Usage:
        return self.cgroup.usage() if self.cgroup else Usage()

    def take_trace(self) -> str:
        text = traces.read_trace(self.trace)
        os.ftruncate(self.trace, 0)
        os.lseek(self.trace, 0, os.SEEK_SET)
        return text

    @abstractmethod
    def is_alone(self, tasks: int | None) -> bool:
        """Whether a count just taken proves that it left nothing. A reaped child is not counted."""

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def kill(self) -> None:
        """End the child itself and learn its status, but leave its counters to be read."""

    @abstractmethod
    def close(self, is_alone: bool = False) -> list[str]:
        """End its whole tree. Returns the files that were discarded with it."""


class Spawner(ABC):
    """`touches` and `inside` are of the sandbox that this process is in."""

    inside: SandboxFacts

    def __init__(self, touches: Touches | None = None) -> None:
        self.touches = touches

    @abstractmethod
    def spawn(self, plan: Plan, item: pytest.Item, main: Main) -> ChildHandle: ...

    @abstractmethod
    def settle(self) -> None:
        """Wait until no earlier child holds a copy of any of our descriptors."""

    @abstractmethod
    def close(self) -> None: ...
