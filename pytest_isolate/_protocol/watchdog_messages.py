"""What the supervisor asks of the watchdog, which runs in the keeper. Groups go by their tags."""

from typing import NamedTuple

from pytest_isolate._model.results import Limits, Usage


class Watch(NamedTuple):
    """Move a process, and what it starts from now on, into a group. The first group is init's."""

    tag: int
    pid: int
    limits: Limits


class Read(NamedTuple):
    """Count a group now."""

    tag: int


class ReadPeak(NamedTuple):
    """The most memory that all the groups were seen to hold together."""


class Kill(NamedTuple):
    """Kill a group's processes, and any that turn up in it later."""

    tag: int


class Forget(NamedTuple):
    """Drop a group if it has no living process."""

    tag: int


class Reading(NamedTuple):
    """The answer to each request. `pids` holds living processes, up to a number that fits in a message."""

    usage: Usage
    pids: list[int]


Request = Watch | Read | ReadPeak | Kill | Forget
