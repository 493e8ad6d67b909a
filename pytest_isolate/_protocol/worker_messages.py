"""What a private worker's launcher, in the controller's sandbox, and the supervisor say to each other."""

from typing import NamedTuple


class Command(NamedTuple):
    """It travels in a file, as variables may not fit in a packet, and is read only inside the new walls."""

    arguments: list[str]
    variables: dict[str, str]
    folder: str
    umask: int


class StartWorker(NamedTuple):
    """With it come the standard streams, a file with the Command, and perhaps a connection.

    The controller needs the `coverage_files` that the worker writes, whether or not the run keeps them.
    """

    coverage_files: list[str]


class Content(NamedTuple):
    modified_ns: int
    size: int
    digest: str


class FirstContents(NamedTuple):
    """The kept files that a worker starts with. It leaves this in a file for the supervisor."""

    by_path: dict[str, Content]


class WorkerEnded(NamedTuple):
    wait_status: int


class WorkerRefused(NamedTuple):
    why: str


WorkerAnswer = WorkerEnded | WorkerRefused
