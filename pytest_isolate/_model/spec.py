"""What a sandbox is to be. One type serves a session, a worker and a marked test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pytest_isolate._model.needs import Needs
from pytest_isolate._model.options import Policy
from pytest_isolate._model.outputs import Output
from pytest_isolate._model.results import Limits


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    policy: Policy
    needs: Needs
    kept: tuple[Output, ...]
    inherited: Mapping[str, str]  # the variables that the caller was started with
    keeps_descriptor: Callable[[int], bool]
    limits: Limits | None = None  # given where the process inside is one test's child, and not a session
    joinable: bool = False  # whether a pytest that starts inside can connect to the supervisor
    first_pid: int | None = None  # where the numbering starts, in a pid namespace
