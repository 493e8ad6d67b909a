"""What `pytest_isolate.run` sends to the supervisor that it starts. The answer is the result, as JSON."""

from typing import NamedTuple

from pytest_isolate._model.options import Setting


class JobRequest(NamedTuple):
    """It does not go on the command line, which is short and which every user can read.

    A pool's supervisor is no child of the caller's, and so is sent its `variables`.
    """

    caller: int
    caller_folder: str
    folder: str
    program: list[str]
    settings: list[Setting]
    variables: dict[str, str] | None = None
    may_start_warm: bool = False
