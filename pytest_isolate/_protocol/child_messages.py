"""What a session orders a child to do, and the events that the child sends back."""

from typing import Any, Literal, NamedTuple

from pytest_isolate._model.results import Usage


class RunTest(NamedTuple):
    """Positions are among the session's items. `random_users` is explained in RandomState."""

    position: int
    next_position: int | None
    is_last: bool
    random_users: dict[str, int]


class TearDown(NamedTuple):
    """Another process has run the test at `position`. Finalise what does not last into the next."""

    position: int
    next_position: int | None
    is_last: bool


class Logged(NamedTuple):
    """The session has shown the event that the child is waiting on."""


class Ready(NamedTuple):
    """Sent before any test code has run, with the supervisor's answer to the request for a cgroup."""

    grant: str | None


class RoundStarted(NamedTuple):
    """A plugin is running the test again."""


class RoundFinished(NamedTuple):
    pass


class Passed(NamedTuple):
    """Stands for the usual report, which holds nothing that the session does not know."""

    when: Literal["setup", "call", "teardown"]
    duration: float
    start: float
    stop: float


class InFixture(NamedTuple):
    """The process has started on a wide fixture, or without `words` is done. A set-up has a `name`."""

    words: str = ""
    name: str = ""


class Reported(NamedTuple):
    """A serialised report, and what pytest keeps beside its reports."""

    report: Any
    xfail_reason: str | None = None
    failed_subtests: int = 0
    junit_attributes: tuple[tuple[str, str], ...] = ()
    suite_properties: tuple[tuple[str, str], ...] = ()


class Warned(NamedTuple):
    """`lineage` holds the module and name of the category and of each of its bases."""

    text: str
    lineage: list[tuple[str, str]]
    filename: str
    line_number: int
    line: str | None
    has_source: bool


class Printed(NamedTuple):
    """A piece of a large captured output. Reports hold `placeholder` in place of the whole."""

    placeholder: str
    text: str


class Finalised(NamedTuple):
    """A teardown report that belongs in the test's own."""

    report: Any


class Debugging(NamedTuple):
    pass


class OutOfMemory(NamedTuple):
    """Our own code met a MemoryError."""


class ChildBroke(NamedTuple):
    """pytest, a plugin or our own code raised an error that no report holds."""

    traceback: str


class ImportTime(NamedTuple):
    """`seconds` leaves out the modules that name this one as their `importer`, which is empty for a test."""

    seconds: float
    importer: str


class Effects(NamedTuple):
    """What a child has used, and what it has changed that the session needs."""

    usage: Usage
    coverage: Any = None
    uncompiled_sources: dict[str, bool] | None = None
    used_generators: tuple[str, ...] = ()
    stop_reason: str = ""
    fail_reason: str = ""
    stateful_plugins: tuple[str, ...] = ()
    import_seconds: dict[str, ImportTime] | None = None
    has_new_mappings: bool = True


class Done(NamedTuple):
    effects: Effects


class NeedsFixture(NamedTuple):
    """The set-up asked for a wide fixture that the session has not built, and was undone."""

    effects: Effects
    name: str
    position: int


class Exited(NamedTuple):
    """The test called pytest.exit."""

    effects: Effects
    reason: str
    status: int | None


class Interrupted(NamedTuple):
    effects: Effects


Order = RunTest | TearDown | Logged
Conclusion = Done | NeedsFixture | Exited | Interrupted
ChildEvent = (
    Ready
    | RoundStarted
    | RoundFinished
    | Passed
    | Reported
    | InFixture
    | Warned
    | Printed
    | Finalised
    | Debugging
    | OutOfMemory
    | ChildBroke
    | Conclusion
)
