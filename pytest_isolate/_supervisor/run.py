"""A run in progress: what the parts of the supervisor share, and how any of them ends it."""

from collections.abc import Callable
from typing import NamedTuple

from pytest_isolate._model.results import Verdict
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.control.server import ControlServer
from pytest_isolate._supervisor.loop import EventLoop
from pytest_isolate._supervisor.outputs.saving import Saver
from pytest_isolate._supervisor.sandbox import Sandbox


class Intervention(NamedTuple):
    """Why the supervisor ended the run, and the client or the signal that gave it cause."""

    verdict: Verdict
    client: Client | None = None
    signal_number: int = 0


class Run:
    """Whatever is added to `refused_connections` appears in the run's result."""

    def __init__(self, sandbox: Sandbox, server: ControlServer, loop: EventLoop) -> None:
        self.sandbox, self.server, self.loop = sandbox, server, loop
        self.intervention: Intervention | None = None
        self.interrupted_tests: list[str] = []
        self.refused_connections: set[str] = set()
        self.lines: list[str] = []  # for the user, at the end
        self.last_lines: Callable[[], list[str]] = list
        self.saver = Saver()
        self.workers_cpu_seconds = 0.0
        self.end_workers: Callable[[], None] = lambda: None

    def end(self, intervention: Intervention, grace_seconds: float = 0) -> None:
        """Everything inside is killed after the grace, if it has not ended. The first cause counts."""
        if self.intervention is None:
            self.intervention = intervention
            self.loop.after(grace_seconds, self.loop.stop)
