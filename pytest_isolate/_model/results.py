"""A child's limits, and how it ended."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import Level

MIN_CORES = 0.01  # the kernel's shortest quota is 1 ms in each 100
MAX_NUMBER = 2**62


@dataclass(frozen=True)
class Limits:
    """What one child may use. None means no limit but the session's ceiling."""

    memory_bytes: int | None = None
    pids: int | None = None
    cpu_cores: float | None = None
    timeout_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, whole, least in (
            ("memory_bytes", True, 1),
            ("pids", True, 1),
            ("cpu_cores", False, MIN_CORES),
            ("timeout_seconds", False, 0),
        ):
            value = getattr(self, name)
            if value is None:
                continue
            if type(value) not in (int, float) or not least <= value <= MAX_NUMBER:
                raise BadValue(f"Limits.{name} must be None or a number from {least} up, not {value!r}")
            if whole:
                object.__setattr__(self, name, math.ceil(value))


class Ending(StrEnum):
    """How a test's process ended. All but COMPLETED are failures."""

    COMPLETED = "completed"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    PIDS = "pids"
    SIGNAL = "signal"
    EXIT = "exit"
    DISK = "disk"  # this and the next end only a whole run
    OUTPUT = "output"


@dataclass(frozen=True)
class Result:
    """The isolation that one test had, how it ended and what it used."""

    level: Level
    ending: Ending
    peak_memory_bytes: int
    cpu_seconds: float


class Verdict(NamedTuple):
    """The explanation follows "the test" or "the session" in a sentence."""

    ending: Ending
    explanation: str = ""


COMPLETED = Verdict(Ending.COMPLETED)


class Usage(NamedTuple):
    """A group's counters. None stands where the host has no such counter.

    The watchdog cannot refuse a fork. It kills the group, counts one refusal, and sets `killed_at_tasks`.
    """

    peak_memory_bytes: int | None = None
    cpu_seconds: float | None = None
    tasks: int | None = None
    memory_kills: int = 0
    refused_forks: int = 0
    killed_at_tasks: int = 0


def within(limits: Limits, ceilings: Limits) -> Limits:
    """Clamp a child's limits to the session's ceilings."""
    memory, pids, cpu = limits.memory_bytes, limits.pids, limits.cpu_cores
    if memory and ceilings.memory_bytes:
        memory = min(memory, ceilings.memory_bytes)
    if cpu and ceilings.cpu_cores:
        cpu = min(cpu, ceilings.cpu_cores)
    if ceilings.pids:
        # Some tasks are held back, so that a fork bomb hits its own limit and the session can still fork.
        share = max(1, ceilings.pids - max(4, ceilings.pids // 16))
        pids = min(pids or share, share)
    return Limits(memory, pids, cpu, limits.timeout_seconds)
