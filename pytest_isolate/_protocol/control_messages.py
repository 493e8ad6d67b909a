"""What a pytest inside the walls says to the supervisor, and the answers."""

from typing import NamedTuple

from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.options import Setting
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol.activity import Activity


class Surroundings(NamedTuple):
    """What a process inside the walls may know of them. It holds names and paths, never a hidden value."""

    achieved: Achieved
    ceilings: Limits
    hidden_variables: list[str]
    hidden_paths: list[str]
    protected_paths: list[str]
    homes: list[str]
    redirects: dict[str, str]
    notices: list[str]


class Hello(NamedTuple):
    """`report` is the JUnit file's real path, and its path as typed."""

    pid: int
    is_worker: bool
    report: tuple[str, str] | None


class Welcome(NamedTuple):
    """The answer to Hello. The descriptors of SharedFiles come with it."""

    surroundings: Surroundings
    settings: list[Setting]
    has_cgroups: bool
    keeps_report: bool


class SharedFiles(NamedTuple):
    """Descriptors of nameless files that a pytest writes and the supervisor reads."""

    trace: int
    journal: int
    report: int
    coverage: int
    activity: int


class Chose(NamedTuple):
    """What a pytest may choose for itself, and the report has to record."""

    scope: str
    junit: str
    require: str


class Admit(NamedTuple):
    """Put the sender in a new cgroup. A socket for the answer comes with it."""

    ticket: int
    limits: Limits
    nodeid: str


class Granted(NamedTuple):
    """The answer to Admit. Descriptors through which to enter the cgroup come with it."""

    mechanism: str
    folders: dict[str, str]
    ticket: int
    has_public_counters: bool


class ReadUsage(NamedTuple):
    """Read the counters of a group that has no public ones. A socket for the answer comes with it."""

    ticket: int


class Counted(NamedTuple):
    usage: Usage


class Denied(NamedTuple):
    why: str


class Retire(NamedTuple):
    """Remove these children's cgroups, in your own time."""

    tickets: list[int]


class Dismiss(NamedTuple):
    """Empty and remove this child's cgroup, and answer when that is done."""

    ticket: int


class Dismissed(NamedTuple):
    pass


class ListDiscarded(NamedTuple):
    pass


class Discarded(NamedTuple):
    """The first few of the `total` files whose changes will be thrown away."""

    paths: list[str]
    total: int


class Sources(NamedTuple):
    """Installed modules that had no byte code, and whether pytest rewrites their asserts."""

    paths: list[str]
    rewritten: bool


class Refusing(NamedTuple):
    """A test would get less isolation than is required."""

    cpu_limited: bool


class Starved(NamedTuple):
    """The sender ran out of memory under an rlimit, which has no counter for the supervisor to read."""

    activity: Activity


class Finished(NamedTuple):
    pass


Request = (
    Hello
    | Chose
    | Admit
    | ReadUsage
    | Retire
    | Dismiss
    | ListDiscarded
    | Sources
    | Refusing
    | Starved
    | Finished
)
Answer = Welcome | Granted | Counted | Denied | Dismissed | Discarded
