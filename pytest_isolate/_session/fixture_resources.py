"""What the imports and each wide fixture have opened that a fork loses or shares."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, log_handlers, pytest_private, rerunfailures
from pytest_isolate._compat.databases import Connection, Databases
from pytest_isolate._linux import open_files, processes
from pytest_isolate._session import threads
from pytest_isolate._session.threads import SessionThreads

Fixture = pytest.FixtureDef[Any]


@dataclasses.dataclass(frozen=True)
class Resources:
    """`descriptors` maps each number to what it is open on. `transactions` holds the ids of busy drivers."""

    threads: frozenset[int] = frozenset()
    descriptors: frozenset[tuple[int, str]] = frozenset()
    processes: frozenset[int] = frozenset()
    pools: frozenset[object] = frozenset()
    transactions: frozenset[int] = frozenset()

    def since(self, earlier: "Resources") -> "Resources":
        return Resources(*(vars(self)[name] - before for name, before in vars(earlier).items()))


class FixtureResources:
    """The owner None stands for the imports."""

    def __init__(self, config: pytest.Config, databases: Databases, own: SessionThreads) -> None:
        self._config, self._databases, self._threads = config, databases, own
        self._known_sockets: set[tuple[int, str]] = set()
        self._at_start = self._take_stock(finds_pools=False)
        self.owned: dict[Fixture | None, Resources] = {}

    def _take_stock(self, finds_pools: bool = True) -> Resources:
        descriptors = frozenset(open_files.targets().items())
        sockets = {entry for entry in descriptors if entry[1].startswith("socket:")}
        if finds_pools:
            if sockets - self._known_sockets:
                self._databases.look_for_pools()
            self._known_sockets = sockets
        return Resources(
            frozenset(threads.native_ids()),
            descriptors,
            frozenset(processes.children()),
            frozenset(getattr(sys.modules.get("multiprocessing.process"), "_children", ())),
            frozenset(id(one.driver) for one in self._databases.connections() if one.is_busy),
        )

    def left_by_imports(self) -> str:
        """In words, the first thing that a fork would lose or share. It is empty if there is none."""
        left = self.owned[None] = self._take_stock(finds_pools=False).since(self._at_start)
        return self._describe(left, counts_streams=True)

    def held_by_fixtures_of(self, item: pytest.Item) -> Iterator[tuple[str, str]]:
        """Each wide fixture that holds a thread, a process or a file open for writing, and which."""
        for fixture, resources in self.used_by(item).items():
            if held := self._describe(resources, counts_streams=False):
                yield label(fixture), held

    def _describe(self, resources: Resources, counts_streams: bool) -> str:
        if resources.threads and (lost := self._threads.lost_in_a_fork(resources.threads)):
            return f"the thread {threads.names(lost[:1])}"
        if resources.processes and resources.processes.intersection(processes.children()):
            return "a running process"
        config, still_open = self._config, open_files.targets()
        ours = known_plugins.own_descriptors(config) | pytest_private.capture_descriptors(config) | {0, 1, 2}
        # By target, as a copy of such a descriptor is harmless too.
        spared = {*map(still_open.get, ours), os.path.abspath(config.option.debug or "/")}
        spared.update(target for _, target in self._at_start.descriptors if counts_streams)
        for descriptor, target in sorted(resources.descriptors & still_open.items()):
            if target in spared:
                continue
            if target.startswith(("socket:", "pipe:")):
                if counts_streams:
                    return f"an open {target.partition(':')[0]}"
            elif open_files.is_written(descriptor) and descriptor not in log_handlers.descriptors():
                return f"the file {target.removeprefix(f'{config.rootpath}/')}, open for writing"
        return ""

    def refresh(self) -> None:
        """An import, or a test that ran in the session, may have opened a connection too."""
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

    def with_threads(self, item: pytest.Item, lost: Sequence[threads.Thread]) -> list[str]:
        """The wide fixtures of this test that started some of these."""
        ids = {thread.native_id for thread in lost}
        return [label(fixture) for fixture, own in self.used_by(item).items() if own.threads & ids]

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
            if resources.pools & getattr(sys.modules.get("multiprocessing.process"), "_children", set()):
                yield f"the process pool that {label(owner)} started"

    def busy_connections(self) -> dict[Fixture, list[Connection]]:
        busy = {id(one.driver): one for one in self._databases.connections() if one.is_busy}
        return {
            fixture: [busy[driver] for driver in resources.transactions & busy.keys()]
            for fixture, resources in self.owned.items()
            if fixture and resources.transactions & busy.keys()
        }


def label(owner: Fixture | None) -> str:
    return f"the {owner.scope} fixture {owner.argname!r}" if owner else "an import"
