"""What a child is forked with."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pytest

from pytest_isolate._child.after_fork.inheritance import Inheritance
from pytest_isolate._protocol.child_messages import InFixture
from pytest_isolate._protocol.outbox import Outbox
from pytest_isolate._pytest_api.pytest_private import Impl

Wanted = tuple[str, int]  # a fixture's name, and its position among the definitions of that name


class SessionSetUp(NamedTuple):
    """The part of a test's set-up that the session has done, so that its child does not do it again."""

    replaced_hooks: dict[Impl, Impl | None]
    error: BaseException | None
    seconds: float


class Task(NamedTuple):
    """What a child needs of one test's plan. `rlimits` holds what no cgroup or watchdog does."""

    protocol: Sequence[Impl]
    memory_bytes: int | None
    env: tuple[str, ...]
    by_rule: bool
    is_shared: bool
    rlimits: AbstractContextManager[None] | None


class Assignment(NamedTuple):
    """`begin` is called in the child as each test starts, with what tells the session of a wide fixture.

    `requested` are the wide fixtures that an earlier child of this test has asked the session for.
    """

    session: pytest.Session
    items: Sequence[pytest.Item]
    begin: Callable[[pytest.Item, Callable[[InFixture], None]], Task]
    is_the_sessions: Callable[[pytest.Item, pytest.FixtureDef[Any]], bool]
    is_live: bool
    times_imports: bool
    wide_fixtures: Collection[pytest.FixtureDef[Any]]
    inheritance: Inheritance
    outbox: Outbox
    set_up: SessionSetUp | None = None
    requested: Sequence[Wanted] = ()
