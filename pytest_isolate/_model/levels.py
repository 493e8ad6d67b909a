"""Guarantees, the mechanisms that hold them, and the level that follows."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from enum import StrEnum
from typing import Literal, NamedTuple

WALLS = ("environment", "network", "filesystem", "processes")
RESOURCES = ("memory", "pids", "cpu")
GUARANTEES = WALLS + RESOURCES
CGROUPS = ("cgroup2", "cgroup1")
_BEST_FIRST = (
    "allowlist",
    "namespace",
    "overlay",
    *CGROUPS,
    "seccomp",
    "landlock",
    "watchdog",
    "rlimit",
    "none",
)


class Level(StrEnum):
    """How well a test was isolated. Each level includes the ones before it."""

    NONE = "none"
    PROCESS = "process"
    SANDBOX = "sandbox"
    STRICT = "strict"


_RANKS = {level: position for position, level in enumerate(Level)}


def rank(level: Level) -> int:
    return _RANKS[level]


def lowest(*levels: Level) -> Level:
    return min(levels, key=rank)


# What tests cannot do behind a weaker mechanism.
Loss = Literal["loopback", "new_files", "moves"]


class Mechanism(NamedTuple):
    """What holds a guarantee and, unless it is the best there is, why and how to do better.

    `allowed` names the exceptions to it, which for the network are endpoints.
    """

    name: str
    reason: str = ""
    remedy: str = ""
    allowed: tuple[str, ...] = ()
    losses: tuple[Loss, ...] = ()


Mechanisms = Mapping[str, Mechanism]


def nothing(reason: str, remedy: str = "") -> dict[str, Mechanism]:
    return dict.fromkeys(GUARANTEES, Mechanism("none", reason, remedy))


def weakest(first: Mechanisms, second: Mechanisms) -> dict[str, Mechanism]:
    return {guarantee: _weaker(first[guarantee], second[guarantee]) for guarantee in GUARANTEES}


def _weaker(first: Mechanism, second: Mechanism) -> Mechanism:
    weaker = max(first, second, key=lambda held: _BEST_FIRST.index(held.name))
    if first.allowed == second.allowed:
        return weaker
    return weaker._replace(allowed=tuple(dict.fromkeys(first.allowed + second.allowed)))


def lacking(level: Level, mechanisms: Mechanisms, cpu_limited: bool) -> list[str]:
    """The guarantees that keep `mechanisms` below `level`."""
    walls = {Level.NONE: (), Level.PROCESS: WALLS[:1]}.get(level, WALLS)
    short = [guarantee for guarantee in walls if mechanisms[guarantee].name == "none"]
    if level is Level.STRICT:
        resources = RESOURCES if cpu_limited else RESOURCES[:2]
        short += [guarantee for guarantee in resources if mechanisms[guarantee].name not in CGROUPS]
    return short


class Achieved(NamedTuple):
    """The isolation of one child, or of a whole run."""

    mechanisms: Mechanisms
    cpu_limited: bool = False

    @property
    def level(self) -> Level:
        return next(level for level in reversed(Level) if not lacking(level, *self))

    def together_with(self, other: Achieved) -> Achieved:
        return Achieved(weakest(self.mechanisms, other.mechanisms), self.cpu_limited or other.cpu_limited)

    def shortfalls(self) -> dict[Mechanism, list[str]]:
        """Guarantees that are not at their best, grouped by cause."""
        groups: dict[Mechanism, list[str]] = {}
        for guarantee in GUARANTEES:
            if self.mechanisms[guarantee].reason:
                groups.setdefault(self.mechanisms[guarantee], []).append(guarantee)
        return groups

    @classmethod
    def from_plain(cls, plain: list[object]) -> Achieved:
        mechanisms, cpu_limited = plain
        if not isinstance(mechanisms, dict):
            raise ValueError("mechanisms must be a mapping")
        held = {name: Mechanism(*mechanisms[name]) for name in GUARANTEES}
        # JSON has no tuples.
        return cls(
            {
                name: one._replace(allowed=(*one.allowed,), losses=(*one.losses,))
                for name, one in held.items()
            },
            bool(cpu_limited),
        )


WITHOUT_FORK = Achieved(nothing("this platform has no fork", "run on Linux, or in WSL2"))


def can_fork() -> bool:
    return sys.platform != "win32" and hasattr(os, "fork")


class Requirement(NamedTuple):
    """The floor: a level, single guarantees, or both."""

    level: Level = Level.NONE
    guarantees: tuple[str, ...] = ()

    def __str__(self) -> str:
        named_level = [] if self.guarantees and self.level is Level.NONE else [self.level.value]
        return ",".join([*named_level, *self.guarantees])

    def unmet(self, achieved: Achieved) -> list[str]:
        short = lacking(self.level, *achieved)
        short += [name for name in self.guarantees if achieved.mechanisms[name].name == "none"]
        return [guarantee for guarantee in GUARANTEES if guarantee in short]

    def together_with(self, other: Requirement) -> Requirement:
        guarantees = tuple(dict.fromkeys(self.guarantees + other.guarantees))
        return Requirement(max(self.level, other.level, key=rank), guarantees)
