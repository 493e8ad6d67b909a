"""What a supervisor is asked to run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_isolate._model.outputs import Output
from pytest_isolate._sandbox.files.layout import Needs
from pytest_isolate._supervisor.result.run_status import Facts


class Job(NamedTuple):
    """A pytest that continues inside the walls or, with `is_command`, any program.

    `is_whole_program` says that this process ends when the run does. `review` may change the facts once the
    sandbox has gone. It can ask whether we have been told to stop.
    """

    needs: Needs
    kept: tuple[Output, ...]
    joinable: bool
    is_command: bool = False
    command: Sequence[str] = ()
    starts_pytest: bool = True
    is_remote_worker: bool = False
    is_whole_program: bool = False
    collection: str = "sandbox"
    open_descriptors: tuple[int, ...] = ()
    rewrite: Callable[[str], None] | None = None
    take_coverage: Callable[[int], None] | None = None
    review: Callable[[Facts, Callable[[], bool]], Facts] | None = None
