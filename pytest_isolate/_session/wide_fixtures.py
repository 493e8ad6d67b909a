"""Wide fixtures: watching each as it is built, and building in the session those that a child inherits."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import pytest

from pytest_isolate._child.assignment import Wanted
from pytest_isolate._compat import phases, plugin_table, pytest_private
from pytest_isolate._compat.pytest_private import Node
from pytest_isolate._linux import open_files
from pytest_isolate._protocol.child_messages import InFixture
from pytest_isolate._session import sharing
from pytest_isolate._session.fixture_resources import FixtureResources
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.setup_hooks import SetUpHooks
from pytest_isolate._session.touches import Touches, fixture_name

_Owned = tuple[Wanted, pytest.FixtureDef[Any], Node]


class WideFixtures:
    """`tell` learns when this process starts on a shared fixture, and when it is done."""

    def __init__(
        self, planner: Planner, resources: FixtureResources, touches: Callable[[], Touches | None]
    ) -> None:
        self._planner, self._resources, self._touches = planner, resources, touches
        self._child: Plan | None = None
        self.tell: Callable[[InFixture], None] = lambda _: None
        self.takes_stock = False
        self.built: dict[pytest.FixtureDef[Any], pytest.FixtureRequest] = {}
        self.teardowns = 0

    def enter_child(self, plan: Plan, tell: Callable[[InFixture], None]) -> None:
        """Where a scope was named, the child's limits and deadline cover its fixtures."""
        self._child, self.takes_stock = plan, False
        self.tell = tell if plan.by_rule else lambda _: None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function" or isinstance(request.node, pytest.Item):
            if self._child and self._child.by_rule and (plugin := plugin_table.gathering_through(fixturedef)):
                _refuse(fixturedef, f"the fixture {fixturedef.argname!r} of {plugin}")
            return (yield)
        if not sharing.is_shared(fixturedef, request.node):
            self.built[fixturedef] = request
            fixturedef.addfinalizer(lambda: self._forget(fixturedef))
            return (yield)
        label = fixture_name(request.scope, fixturedef.argname)
        if not self._may_build(sharing.Shared(fixturedef, sharing.outermost(request.node))):
            _refuse(fixturedef, label)
        self.built[fixturedef] = request
        self.tell(InFixture(f"setting up {label}", fixturedef.argname))
        touches = self._touches()
        try:
            with (
                self._resources.attributing(fixturedef) if self.takes_stock else contextlib.nullcontext(),
                touches.setting_up(fixturedef, label) if touches else contextlib.nullcontext(),
            ):
                return (yield)
        finally:
            self.tell(InFixture())
            fixturedef.addfinalizer(lambda: self._forget(fixturedef))
            fixturedef.addfinalizer(lambda: self.tell(InFixture(f"tearing down {label}")))

    def _may_build(self, shared: sharing.Shared) -> bool:
        """Not if that would be a second copy."""
        home = self._planner.home_of(shared)
        if self._child and self._child.by_rule:
            return home is self._child.node
        return home is None or isinstance(home, pytest.Session)

    def _forget(self, fixture: pytest.FixtureDef[Any]) -> None:
        self.built.pop(fixture, None)
        self._resources.owned.pop(fixture, None)
        self.teardowns += 1

    def session_owns(self, plan: Plan, item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> Node | None:
        """The collector that the fixture lives for, if it is the session's to build."""
        node = sharing.node_of(item, fixture)
        if self._planner.child_owns(plan, item, node):
            return None
        return node if plan.inherits or sharing.is_shared(fixture, node) else None

    def _owned(self, plan: Plan, item: pytest.Item) -> Iterator[_Owned]:
        """In the order in which pytest would ask for them."""
        for name in pytest_private.fixture_names(item):
            definitions = pytest_private.definitions(item, name)
            for position in reversed(range(len(definitions))):
                fixture = definitions[position]
                if node := self.session_owns(plan, item, fixture):
                    yield (name, position), fixture, node
                    break
                # A narrow fixture may extend a wide one of the same name.
                if name not in fixture.argnames:
                    break

    def _unbuilt(self, plan: Plan, item: pytest.Item) -> Iterator[_Owned]:
        return (owned for owned in self._owned(plan, item) if not _is_ready_for(item, owned[1]))

    def _collectors(self, plan: Plan, item: pytest.Item) -> list[Node]:
        return [node for node in item.listchain()[:-1] if not self._planner.child_owns(plan, item, node)]

    def needs_set_up(self, plan: Plan, item: pytest.Item) -> bool:
        active = pytest_private.active_nodes(item.session)
        # Most collectors do nothing when set up, and those can be left to the child.
        if any(
            node not in active and self._planner.sharing.has_set_up(node)
            for node in self._collectors(plan, item)
        ):
            return True
        return any(self._unbuilt(plan, item))

    def set_up(
        self, plan: Plan, item: pytest.Item, requested: list[Wanted], hooks: SetUpHooks | None
    ) -> pytest.CallInfo[None]:
        """`requested` are fixtures that a child found it needed only as it ran."""

        def build() -> None:
            __tracebackhide__ = True
            with phases.current_test(item, "setup"):
                pytest_private.set_up_collectors(self._collectors(plan, item)[-1])
                # Built ones count too: one may hold an error, or depend on a parameter that changes.
                for wanted, _, _ in self._owned(plan, item):
                    pytest_private.build_fixture(item, *wanted)
                for wanted in requested:
                    # It is cached with its error, which the child meets where it asks for the fixture.
                    with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                        pytest_private.build_fixture(item, *wanted)

        return phases.set_up(
            item, [*hooks.plain, pytest_private.implementation(hooks.begin_wrappers)] if hooks else [], build
        )

    def _needed_later(self, plan: Plan, item: pytest.Item) -> Iterator[tuple[pytest.Item, Wanted]]:
        for later in self._planner.sharing_after(plan, item):
            if pytest_private.is_skipped(later):
                continue
            for wanted, fixture, node in self._unbuilt(plan, later):
                # Another parameter would end the value that this child is about to use.
                if (
                    fixture.cached_result is None
                    and node in item.listchain()
                    and not _switches(later, self.built)
                ):
                    yield later, wanted

    def needs_set_up_ahead(self, plan: Plan, item: pytest.Item) -> bool:
        return any(self._needed_later(plan, item))

    def set_up_ahead(self, plan: Plan, item: pytest.Item) -> None:
        """A shared child sees only what was built before its fork, so build what its later tests need."""

        def build() -> None:
            pytest_private.set_up_collectors(self._collectors(plan, item)[-1])
            for later, wanted in self._needed_later(plan, item):
                with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                    pytest_private.build_fixture(later, *wanted)

        phases.set_up(item, [], build)

    def forget_errors(self, item: pytest.Item) -> None:
        """As pytest-rerunfailures has done in the child, so that a fixture that failed is tried again."""
        for fixture in [*self.built]:
            if fixture.argname in pytest_private.fixture_names(item) and pytest_private.has_failed(fixture):
                self.built.pop(fixture, None)
                pytest_private.forget_fixture(fixture)

    def drop_busy_connections(self, item: pytest.Item) -> None:
        """A child died, perhaps in mid-query. Their fixtures are built anew for the next test."""

        def drop() -> None:
            for fixture, connections in self._resources.busy_connections().items():
                for descriptor in filter(None, (connection.descriptor() for connection in connections)):
                    open_files.cut_off(descriptor)
                # Its teardown may well fail, with the connection gone.
                with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                    if request := self.built.get(fixture):
                        pytest_private.finalise_fixture(fixture, request)
                for connection in connections:
                    connection.discard()

        phases.tear_down(item, drop)

    def needs_tear_down(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        active = pytest_private.active_nodes(item.session)
        return bool(active) and (nextitem is None or next(reversed(active)) not in nextitem.listchain())


def _refuse(fixture: pytest.FixtureDef[Any], label: str) -> None:
    __tracebackhide__ = True
    pytest_private.forget_fixture(fixture)
    pytest.fail(
        f"pytest-isolate: this test asked for {label} as it ran, but its process was chosen before that, and "
        "a second copy would not be shared. Name the fixture as an argument or in "
        f"@pytest.mark.usefixtures({fixture.argname!r}), or pass --isolate-scope=session",
        pytrace=False,
    )


def _is_ready_for(item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> bool:
    return pytest_private.is_built(fixture, pytest_private.scope_and_parameter(item, fixture)[1])


def _switches(item: pytest.Item, built: Iterable[pytest.FixtureDef[Any]]) -> bool:
    names = pytest_private.fixture_names(item)
    return not all(_is_ready_for(item, fixture) for fixture in built if fixture.argname in names)
