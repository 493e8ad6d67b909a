"""What a child is forked with."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pytest

from pytest_isolate._child.inheritance import Inheritance
from pytest_isolate._compat.plugin_state.snapshot import Snapshot
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._compat.stateful_plugins import StatefulPlugins

Wanted = tuple[str, int]  # a fixture's name, and its position among the definitions of that name


class SessionSetUp(NamedTuple):
    """The part of a test's set-up that the session has done, so that its child does not do it again."""

    replaced_hooks: dict[Impl, Impl | None]
    error: BaseException | None
    seconds: float


class Assignment(NamedTuple):
    """`requested` are the wide fixtures that an earlier child of this test has asked the session for."""

    session: pytest.Session
    items: Sequence[pytest.Item]
    protocol: Sequence[Impl]
    memory_bytes: int | None
    env: tuple[str, ...]
    is_live: bool
    times_imports: bool
    set_up: SessionSetUp | None
    requested: Sequence[Wanted]
    wide_fixtures: Collection[pytest.FixtureDef[Any]]
    is_the_sessions: Callable[[pytest.Item, pytest.FixtureDef[Any]], bool]
    inheritance: Inheritance
    stateful_plugins: StatefulPlugins
    snapshot: Snapshot | None
