"""What a supervisor is asked to run."""

from collections.abc import Callable
from typing import NamedTuple

from pytest_isolate._model.outputs import Output
from pytest_isolate._sandbox.files.layout import Needs


class Job(NamedTuple):
    """A pytest that continues inside the walls or, with `is_command`, any program.

    `is_whole_program` says that this process ends when the run does.
    """

    needs: Needs
    kept: tuple[Output, ...]
    joinable: bool
    is_command: bool = False
    starts_pytest: bool = True
    is_remote_worker: bool = False
    is_whole_program: bool = False
    collection: str = "sandbox"
    open_descriptors: tuple[int, ...] = ()
    rewrite: Callable[[str], None] | None = None
    take_coverage: Callable[[int], None] | None = None
