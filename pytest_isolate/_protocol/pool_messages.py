"""What a pool and its warm process say before the first job.

After that the pool sends one byte for each job, with the job's connection and the pipe for its output.
"""

from typing import NamedTuple

# A job's supervisor begins its answer with this, so a job that got no answer at all has not run.
TAKEN = b" "


class WarmUp(NamedTuple):
    """`program` is the script that starts pytest. `lent` are the folders of our dependencies."""

    caller: int
    tree: str
    imports_pytest: bool
    program: str | None
    preload: list[str]
    python_path: list[str]
    lent: list[str]


class Ready(NamedTuple):
    """`import_roots` are the folders whose code a new warm process could run."""

    import_roots: list[str]


class BadPreload(NamedTuple):
    why: str
