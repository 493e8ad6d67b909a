"""What the session gathers during one forked test's turn."""

import dataclasses
import warnings

import pytest

from pytest_isolate._child.assignment import SessionSetUp, Wanted
from pytest_isolate._compat.plugin_state.snapshot import Snapshot
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.results import Result
from pytest_isolate._model.touched import Touched
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._session import notices
from pytest_isolate._session.moves import Move
from pytest_isolate._session.planning import Plan


@dataclasses.dataclass
class Turn:
    """One test's turn. `protocol` is what its child runs of pytest_runtest_protocol."""

    item: pytest.Item
    nextitem: pytest.Item | None
    plan: Plan
    protocol: list[Impl]
    set_up: SessionSetUp | None = None
    requested: list[Wanted] = dataclasses.field(default_factory=list)
    late_teardowns: list[pytest.TestReport] = dataclasses.field(default_factory=list)
    caught_warnings: list[warnings.WarningMessage] = dataclasses.field(default_factory=list)
    state_changes: list[tuple[Snapshot, messages.StateChanges]] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    touched_by_others: dict[str, Touched] = dataclasses.field(default_factory=dict)
    move: Move | None = None
    keeps_snapshots: bool = False
    result: Result | None = None
    notes: dict[str, object] = dataclasses.field(default_factory=dict)

    def apply_state_changes(self) -> None:
        for snapshot, changes in self.state_changes:
            snapshot.apply(changes)
            self.notices += map(notices.lost_state, changes.lost)
        self.state_changes.clear()
