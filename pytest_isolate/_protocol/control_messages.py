"""What a pytest inside the walls says to the supervisor, and the answers."""

from typing import NamedTuple

from pytest_isolate._model.levels import Achieved, Level
from pytest_isolate._model.options import Setting
from pytest_isolate._model.requests import Requests
from pytest_isolate._model.results import Limits, Usage, Verdict
from pytest_isolate._protocol.activity import Activity, OwnTest

OWN_TICKET = 0  # of the group in which a pytest runs tests itself
SESSION = 0  # among writers, which are otherwise children's process ids


class SandboxFacts(NamedTuple):
    """What a process inside the walls may know of them. It holds names and paths, never a hidden value."""

    achieved: Achieved
    ceilings: Limits
    hidden_variables: list[str]
    hidden_paths: list[str]
    protected_paths: list[str]
    homes: list[str]
    redirects: dict[str, str]
    notices: list[str]
    unwatched: str = ""  # why changes and refusals cannot be seen
    copy_root: str = ""  # what precedes the project's paths, if the run has a copy of it
    requests: Requests | None = None
    cpu_time: float | None = None
    judges_expected: bool = False


class Hello(NamedTuple):
    """`report` is the JUnit file's real path, and its path as typed."""

    pid: int
    is_worker: bool
    report: tuple[str, str] | None


class Welcome(NamedTuple):
    """The answer to Hello. The descriptors of SharedFiles come with it, and then that of the touch log.

    Accepted entries need not fit in a message. If there are any, a last descriptor is a file of them.
    """

    sandbox_facts: SandboxFacts
    settings: list[Setting]
    has_cgroups: bool
    takes_report: bool
    lists_tests: bool
    default_scope: str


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


class JUnitPrefix(NamedTuple):
    """What --junit-prefix puts before each class name in the report."""

    text: str


class Admit(NamedTuple):
    """Put the sender in a new cgroup. A socket for the answer comes with it.

    From a session, a ticket that is in use moves its holder to a new one. What the holder has started stays
    in the last, under that one's limits.
    """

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


class Overdue(NamedTuple):
    """Sent unasked: the child in the activity with this serial has passed its deadline."""

    serial: int


class PassFiles(NamedTuple):
    """`writer` is about to work. Undo what the last one wrote, unless that is the session or `living`."""

    writer: int
    living: list[int]


class FilesPassed(NamedTuple):
    failure: str


class ListDiscarded(NamedTuple):
    pass


class Discarded(NamedTuple):
    """The first few of the `total` files whose changes the run will not put in place."""

    paths: list[str]
    total: int
    are_saved: bool


class LookOnHost(NamedTuple):
    """Whether the host has a path that was missing inside. A socket for the answer comes with it.

    With `variables`, the path is a hidden file such as .env, and the question is whether it sets one of them.
    """

    path: str
    variables: tuple[str, ...] = ()


class OnHost(NamedTuple):
    """None under `run`, where the tree must not learn what the host has."""

    exists: bool | None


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


class TakeOver(NamedTuple):
    """The sender is a session that the restarter has forked, and runs the tests from now on."""

    pid: int


class AskAboutDeath(NamedTuple):
    """Of the sender's own session, or else of the xdist worker that was running `nodeid`."""

    nodeid: str | None
    wait_status: int | None
    stderr: str


class DeathFacts(NamedTuple):
    name: str
    test: OwnTest
    verdict: Verdict
    usage: Usage
    trace: str


class DeathAnswer(NamedTuple):
    """There are no facts if it died outside a test, which ends the run."""

    facts: DeathFacts | None


class Finished(NamedTuple):
    pass


class NotLaid(NamedTuple):
    """From our own code inside the walls, in place of Hello: the candidate does not fit its base."""

    why: str


class Laid(NamedTuple):
    """From the same code, before the command starts: the candidate's paths. Long lists take several."""

    edited: list[str]
    ignored: list[str]


class NotStarted(NamedTuple):
    """From our own code inside the walls, in place of Hello: the command could not be executed."""

    why: str
    exit_status: int


# `_standalone/plugin.py` writes and reads these by position, and Hello, Admit, TakeOver, Finished and
# the messages about a death.


class Standalone(NamedTuple):
    """The sender has only `_standalone`, and leaves the judging of its tests to the supervisor."""


class Terms(NamedTuple):
    """The answer to Standalone."""

    limits: Limits
    level: Level
    has_cgroups: bool
    takes_report: bool
    fatal_signals: tuple[int, int]
    judges_expected: bool


class AskAboutPhase(NamedTuple):
    """A phase of a test has ended, and its process lives."""

    is_last: bool


class PhaseAnswer(NamedTuple):
    verdict: Verdict
    usage: Usage


Request = (
    Hello
    | Chose
    | JUnitPrefix
    | Admit
    | ReadUsage
    | Retire
    | Dismiss
    | PassFiles
    | ListDiscarded
    | Sources
    | Refusing
    | Starved
    | TakeOver
    | AskAboutDeath
    | Finished
    | NotStarted
    | NotLaid
    | Laid
    | Standalone
    | AskAboutPhase
    | LookOnHost
)
Answer = (
    Welcome
    | Granted
    | Counted
    | Denied
    | Dismissed
    | FilesPassed
    | Discarded
    | DeathAnswer
    | Terms
    | PhaseAnswer
    | OnHost
    | Overdue
)
