"""What a run needs of the host's files."""

from typing import NamedTuple

from pytest_isolate._model.requests import Requests


class Needs(NamedTuple):
    """What a run must be able to see, apart from what its policy says.

    `kept_runs` is the number of runs whose `tmp_path` folders pytest leaves in the temp folder.
    `is_imported` says that the tests were collected before the sandbox was made.
    With a `caller_folder`, that and all else but the system's folders are out of sight unless needed.
    """

    project: str
    readable: tuple[str, ...] = ()
    config_files: tuple[str, ...] = ()
    is_unread: bool = False
    kept_runs: int = 0
    is_imported: bool = False
    caller_folder: str | None = None
    keeps_passed: bool = False  # whether those of a run in which no test failed are left too
    requests: Requests | None = None  # without them, no change to the project is put in place or saved
    fixture_paths: tuple[tuple[str, bool], ...] = ()  # that fixtures use, and whether they made each
