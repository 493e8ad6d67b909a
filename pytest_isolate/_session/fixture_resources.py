"""What the imports and each wide fixture have opened that a fork loses or shares."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private, rerunfailures
from pytest_isolate._compat.databases import Connection, Databases
from pytest_isolate._linux import open_files
from pytest_isolate._session import threads

Fixture = pytest.FixtureDef[Any]


@dataclasses.dataclass(frozen=True)
class Resources:
    """`descriptors` maps each number to what it is open on. `transactions` holds the ids of busy drivers."""

    threads: frozenset[int] = frozenset()
    descriptors: frozenset[tuple[int, str]] = frozenset()
    processes: frozenset[object] = frozenset()
    transactions: frozenset[int] = frozenset()

    def since(self, earlier: "Resources") -> "Resources":
        return Resources(*(vars(self)[name] - before for name, before in vars(earlier).items()))

    def has_event_loop(self) -> bool:
        return any(target == "anon_inode:[eventpoll]" for _, target in self.descriptors)


class FixtureResources:
    """The owner None stands for the imports."""

    def __init__(self, config: pytest.Config, databases: Databases) -> None:
        self._config, self._databases = config, databases
        self._known_sockets: set[tuple[int, str]] = set()
        self._at_start = self._take_stock()
        self.owned: dict[Fixture | None, Resources] = {}

    def _take_stock(self) -> Resources:
        descriptors = frozenset(open_files.targets().items())
        sockets = {entry for entry in descriptors if entry[1].startswith("socket:")}
        if sockets - self._known_sockets:
            self._databases.look_for_pools()
        self._known_sockets = sockets
        return Resources(
            frozenset(threads.native_ids()),
            descriptors,
            frozenset(getattr(sys.modules.get("multiprocessing.process"), "_children", ())),
            frozenset(id(one.driver) for one in self._databases.connections() if one.is_busy),
        )

    def note_imports(self) -> None:
        self.owned[None] = self._take_stock().since(self._at_start)

    def refresh(self) -> None:
        """A test that ran in the session may have opened a connection too."""
        self._take_stock()

    @contextlib.contextmanager
    def attributing(self, fixture: Fixture) -> Iterator[None]:
        before = self._take_stock()
        try:
            yield
        finally:
            if (opened := self._take_stock().since(before)) != Resources():
                self.owned[fixture] = opened

    def used_by(self, item: pytest.Item) -> dict[Fixture, Resources]:
        names = pytest_private.fixture_names(item)
        return {
            fixture: resources
            for fixture, resources in self.owned.items()
            if fixture
            and fixture.argname in names
            and fixture in pytest_private.definitions(item, fixture.argname)
        }

    def shared_with(self, item: pytest.Item) -> Iterator[str]:
        """In words, the connections and process pools that a child of this test has in common with others."""
        still_open = open_files.targets().items()
        not_shared = {one.descriptor() for one in self._databases.connections() if not one.is_busy}
        not_shared |= rerunfailures.own_sockets(self._config)
        for owner, resources in (*self.used_by(item).items(), (None, self.owned.get(None, Resources()))):
            for descriptor, target in sorted(resources.descriptors & still_open):
                if (
                    descriptor not in not_shared
                    and target.startswith("socket:")
                    and (peer := open_files.peer(descriptor))
                ):
                    yield f"the connection to {peer} that {label(owner)} opened"
            if resources.processes & getattr(sys.modules.get("multiprocessing.process"), "_children", set()):
                yield f"the process pool that {label(owner)} started"

    def with_encrypted_connections(self, item: pytest.Item) -> list[Fixture]:
        """The test's fixtures that hold one which a child cannot renew."""
        if not any(resources.transactions for resources in self.owned.values()):
            return []
        used = self.used_by(item)
        return [
            fixture
            for fixture, connections in self.busy_connections().items()
            if fixture in used and any(connection.is_encrypted() for connection in connections)
        ]

    def busy_connections(self) -> dict[Fixture, list[Connection]]:
        busy = {id(one.driver): one for one in self._databases.connections() if one.is_busy}
        return {
            fixture: [busy[driver] for driver in resources.transactions & busy.keys()]
            for fixture, resources in self.owned.items()
            if fixture and resources.transactions & busy.keys()
        }


def label(owner: Fixture | None) -> str:
    return f"the {owner.scope} fixture {owner.argname!r}" if owner else "an import"
