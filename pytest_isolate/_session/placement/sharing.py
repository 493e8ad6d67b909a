"""What a test shares with others: wide fixtures, and hooks and plugins that may gather from it."""

import functools
import inspect
import re
import sys
import unittest
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

import pytest

from pytest_isolate._plugins import known_plugins, plugin_table
from pytest_isolate._plugins.plugin_usage import ANY_FIXTURE, Fixture, package_of_code
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.pytest_private import Impl, Node

# A nested conftest has these called only for the tests beneath it.
_AROUND_A_TEST = """
    pytest_runtest_setup pytest_runtest_call pytest_runtest_teardown pytest_runtest_makereport
    pytest_pyfunc_call pytest_exception_interact pytest_assertion_pass
    pytest_fixture_setup pytest_fixture_post_finalizer
"""
_FOR_ALL_TESTS = "pytest_runtest_protocol pytest_sessionfinish pytest_terminal_summary pytest_unconfigure"
_MODULE_METHODS = ("setUpModule", "setup_module", "tearDownModule", "teardown_module")
_CLASS_METHODS = ("setUpClass", "tearDownClass")


class Shared(NamedTuple):
    """One life of a wide fixture, which lasts as long as `node`. With no fixture, it is the node's set-up."""

    fixture: Fixture | None
    node: Node

    def __str__(self) -> str:
        if self.fixture is None or plugin_table.package_of(self.fixture.func) == "_pytest":
            return f"the set-up of {self.node.nodeid or self.node.name}"
        return f"the {self.fixture.scope} fixture {self.fixture.argname!r}"


def is_shared(fixture: Fixture, node: Node) -> bool:
    """For a wide fixture that lives as long as `node`. Otherwise each child may build its own."""
    package = plugin_table.package_of(fixture.func)
    if package != "_pytest":
        row = plugin_table.BY_PACKAGE.get(package)
        return row is None or fixture.argname not in row.unshared
    if fixture.argname.startswith("_unittest_setUpClass_"):
        bases = (base for base in node.obj.__mro__ if base is not unittest.TestCase)
        return any(name in vars(base) for base in bases for name in _CLASS_METHODS)
    return fixture.argname.startswith("_xunit_")


def outermost(node: Node) -> Node:
    """A nested class finds the fixtures of the class around it still built."""
    while isinstance(node, pytest.Class) and isinstance(node.parent, pytest.Class):
        node = node.parent
    return node


def node_of(item: pytest.Item, fixture: Fixture) -> Node:
    """What the fixture lives as long as."""
    scope, _ = pytest_private.scope_and_parameter(item, fixture)
    if scope == "package":
        return pytest_private.package_node(item, fixture)
    return item if scope == "function" else scope_node(item, scope)


def scope_node(item: pytest.Item, scope: str) -> Node:
    kinds: dict[str, Node] = {"class": pytest.Class, "module": pytest.File, "session": pytest.Session}
    return (scope in kinds and item.getparent(kinds[scope])) or item


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _asks_by_name(function: object) -> bool:
    inner = getattr(getattr(function, "hypothesis", None), "inner_test", function)
    layers = (function, inspect.unwrap(inner)) if callable(inner) else ()
    # For a known plugin's wrapper, the table says what it asks for.
    unknown = (one for one in layers if package_of_code(one) not in plugin_table.BY_PACKAGE)
    codes = (getattr(one, "__code__", None) for one in unknown)
    return any("getfixturevalue" in _names_in(code) for code in codes if isinstance(code, CodeType))


class Sharing:
    """Make it once collection has ended, as a conftest may load a plugin."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        rows = plugin_table.loaded(config)
        self._asking = [row.asks_for for row in rows if row.asks_for]
        self._gathering = [row for row in rows if row.fixtures or row.markers or row.options or row.also_if]
        self._used: dict[tuple[object, ...], list[Fixture]] = {}
        self._gatherers: dict[Node, list[Impl]] = {}
        self._visible = functools.cache(self._find_visible)
        self.has_set_up = functools.cache(self._has_set_up)
        self._asks_by_name = functools.cache(
            lambda fixture: (
                plugin_table.package_of(fixture.func) not in plugin_table.BY_PACKAGE
                and _asks_by_name(fixture.func)
            )
        )

    def of(self, item: pytest.Item) -> list[Shared]:
        """The widest comes first."""
        found = [Shared(None, outermost(node)) for node in item.listchain()[:-1] if self.has_set_up(node)]
        for fixture in self._fixtures(item):
            if (node := node_of(item, fixture)) is not item and is_shared(fixture, node):
                found.append(Shared(fixture, outermost(node)))
        return sorted(found, key=lambda one: len(one.node.listchain()))

    def _fixtures(self, item: pytest.Item) -> list[Fixture]:
        if (closure := pytest_private.fixture_closure(item)) is None:
            return []
        asked = [name for asks_for in self._asking for name in asks_for(item)]
        key = (id(closure), item.parent, *asked)
        if key not in self._used:
            asked += [ANY_FIXTURE] * _asks_by_name(getattr(item, "function", None))
            self._used[key] = self._reached(item, [*pytest_private.fixture_names(item), *asked])
        return self._used[key]

    def _reached(self, item: pytest.Item, names: list[str]) -> list[Fixture]:
        fixtures: list[Fixture] = []
        seen = set()
        for name in names:  # which grows
            if name in seen:
                continue
            seen.add(name)
            if name == ANY_FIXTURE:
                fixtures += self._visible(item.parent)
                continue
            for fixture in reversed(pytest_private.definitions(item, name)):
                fixtures.append(fixture)
                names += (*fixture.argnames, *[ANY_FIXTURE] * self._asks_by_name(fixture))
                if name not in fixture.argnames:  # or else it extends the fixture that it overrides
                    break
        return fixtures

    @staticmethod
    def _find_visible(parent: Node) -> list[Fixture]:
        return [
            fixture
            for fixture in pytest_private.visible_fixtures(parent)
            if fixture.scope != "function" or plugin_table.gathering_through(fixture)
        ]

    def _has_set_up(self, node: Node) -> bool:
        kind = type(node)
        if kind.setup is pytest.Package.setup:
            return self._has_module_methods(node.path / "__init__.py")
        return kind.setup is not pytest.Collector.setup or kind.teardown is not pytest.Collector.teardown

    def _has_module_methods(self, path: Node) -> bool:
        if (members := self._modules.get(str(path))) is not None:
            return any(name in members for name in _MODULE_METHODS)
        # pytest imports it only as the first test starts.
        return path.is_file() and bool(
            re.search("|".join([*_MODULE_METHODS, r"import \*"]).encode(), path.read_bytes())
        )

    @functools.cached_property
    def _modules(self) -> dict[object, dict[str, object]]:
        namespaces = (vars(one) for one in list(sys.modules.values()) if type(one) is type(sys))
        return {members.get("__file__"): members for members in namespaces}

    def plugins_used_by(self, item: pytest.Item) -> list[str]:
        """The known ones that gather from this test."""
        names = [row.name for row in self._gathering if row.is_used_by(item)]
        if self._gathering:
            names += filter(None, map(plugin_table.gathering_through, self._fixtures(item)))
        return [*dict.fromkeys(names)]

    def why_gathered(self, item: pytest.Item) -> str:
        """In words, the first plugin or hook that may gather from this test. It is empty if none may."""
        if plugins := self.plugins_used_by(item):
            return f"the plugin {plugins[0]}"
        for impl in self._hooks(item):
            return f"the hook {getattr(impl.function, '__name__', '')} of {self._owner(impl)}"
        return ""

    def owners_of_hooks(self, item: pytest.Item) -> list[str]:
        """The names of the conftests and unknown plugins that may gather from this test."""
        return [*dict.fromkeys(map(self._owner, self._hooks(item)))]

    def _hooks(self, item: pytest.Item) -> list[Impl]:
        if item.parent not in self._gatherers:
            hooks = item.ihook
            impls = [
                *_implementations(hooks, _AROUND_A_TEST),
                *_implementations(self._config.hook, _FOR_ALL_TESTS),
            ]
            impls += filter(_is_in_conftest, hooks.pytest_runtest_logreport.get_hookimpls())
            self._gatherers[item.parent] = [
                impl for impl in impls if _is_in_conftest(impl) or not known_plugins.is_known(impl)
            ]
        return self._gatherers[item.parent]

    def _owner(self, impl: Impl) -> str:
        if impl.plugin_name.endswith("conftest.py"):
            return impl.plugin_name.removeprefix(f"{self._config.rootpath}/")
        return plugin_table.package_of(impl.plugin) or impl.plugin_name


def _implementations(hooks: object, names: str) -> Iterable[Impl]:
    return (impl for name in names.split() for impl in getattr(hooks, name).get_hookimpls())


def _is_in_conftest(impl: Impl) -> bool:
    """A conftest may also register an object of its own as a plugin."""
    module = str(getattr(impl.function, "__module__", ""))
    return impl.plugin_name.endswith("conftest.py") or module.rpartition(".")[2] == "conftest"
