"""What the supervisor, the keeper, init and the session say to each other while a sandbox starts and ends."""

from typing import NamedTuple

from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.results import Usage
from pytest_isolate._protocol import watchdog_messages


class Unshared(NamedTuple):
    """From the keeper: its user namespace exists, and needs its ids mapped."""


class InitStarted(NamedTuple):
    """From init, which waits to be put in the cgroup. `pid` serves where the kernel names no sender."""

    pid: int


class Built(NamedTuple):
    """From init. A descriptor for each of `storages` comes with it."""

    storages: list[str]


class SessionReady(NamedTuple):
    """From the session, which is inside the walls and waits to be released."""

    pid: int
    mechanisms: dict[str, Mechanism]


class Ended(NamedTuple):
    """From init: the session's wait status."""

    status: int
    usage: Usage


class NotOffered(NamedTuple):
    """The host refused these walls, and weaker ones may do."""

    reason: str
    remedy: str


class LaunchBroke(NamedTuple):
    why: str


class Go(NamedTuple):
    """From the supervisor: take the next step. Entrances to a cgroup may come with it."""


class Stop(NamedTuple):
    """To the keeper: end every process inside. If it `is_last`, remove the scratch folder and exit."""

    is_last: bool = False


class Stopped(NamedTuple):
    """The keeper's answer."""


Handshake = Unshared | InitStarted | Built | SessionReady | Ended | NotOffered | LaunchBroke | Go
ToKeeper = Stop | watchdog_messages.Request
FromKeeper = Stopped | watchdog_messages.Reading
