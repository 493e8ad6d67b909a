"""What a trial is asked to run, and what it reports from inside its sandbox."""

from typing import Literal, NamedTuple

Outcome = Literal["passed", "failed", "skipped", "xfailed"]


class Step(NamedTuple):
    """Importing `file`, a path from the working folder, and running the test `nodeid` if there is one."""

    file: str
    nodeid: str = ""

    @property
    def argument(self) -> str:
        """As pytest takes it, and never as an option."""
        _, separator, name = self.nodeid.partition("::")
        return "./" * self.file.startswith(("-", "@")) + self.file + separator + name


class Request(NamedTuple):
    """Without `steps`, all that the arguments give is collected, and run as far as the target.

    With `repeats`, the target runs that many more times in the same process.
    With `loads_all_conftests`, pytest starts with those of all its arguments, and not only of the steps.
    """

    steps: tuple[Step, ...] | None = None
    repeats: int = 0
    loads_all_conftests: bool = False


class Collected(NamedTuple):
    """`matches` are the tests that the typed id covers, and `paths` the arguments that are no options.

    `options` are those in force that a command of two tests must undo. `seed` is pytest-randomly's.
    `lasting` counts the target's collectors that the next test has too.
    """

    matches: list[Step]
    earlier: list[Step]
    files: list[str]
    paths: list[str]
    options: list[str]
    seed: int | None
    has_namespaces: bool
    lasting: int


class Found(NamedTuple):
    """What the target found as it started: a value for each name of each kind.

    `order` is what hooks made of the trial's tests before we sorted them back, as the place of each.
    """

    state: dict[str, dict[str, str]]
    order: list[int]


class Ended(NamedTuple):
    outcome: Outcome
    headline: str = ""


Message = Collected | Found | Ended
