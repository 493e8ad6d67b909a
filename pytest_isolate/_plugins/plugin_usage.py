"""For the table of plugins: which tests use a plugin, and which fixtures it requests while they run."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from pytest_isolate._plugins import snapshot_guard
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.pytest_private import Node

Fixture = pytest.FixtureDef[Any]
ANY_FIXTURE = "*"


def package_of(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def package_of_code(function: object) -> str:
    """Where it was written, as a wrapper takes on the `__module__` of what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _fixtures(item: pytest.Item) -> Iterator[Fixture]:
    for name in pytest_private.fixture_names(item):
        yield from pytest_private.definitions(item, name)


def may_use_inline_snapshot(item: pytest.Item) -> bool:
    if snapshot_guard.inline_snapshot_trims():  # as its config file may ask
        return True
    members = getattr(getattr(item, "module", None), "__dict__", {}).values()
    # The type's module first, as asking a lazy proxy for its own would wake it.
    kinds = ("builtins", "inline_snapshot")
    return any(package_of(type(one)) in kinds and package_of(one) == "inline_snapshot" for one in members)


def is_decorated_as_flaky(item: pytest.Item) -> bool:
    return any(hasattr(getattr(item, name, None), "_flaky_max_runs") for name in ("function", "cls"))


def is_decorated_by_langsmith(item: pytest.Item) -> bool:
    function = inspect.unwrap(
        getattr(item, "function", item.runtest), stop=lambda one: package_of_code(one) == "langsmith"
    )
    return package_of_code(function) == "langsmith"


def marks_every_dependency(item: pytest.Item) -> bool:
    return str(item.config.getini("automark_dependency")).lower() in ("true", "1", "yes", "y", "t", "on")


def is_under_testmon(item: pytest.Item) -> bool:
    settings = getattr(item.config, "testmon_config", None)
    return any(getattr(settings, name, True) for name in ("collect", "select"))


def is_a_reported_scenario(item: pytest.Item) -> bool:
    options = ("cucumber_json_path", "gherkin_terminal_reporter")
    return bool(step_fixtures(item)) and any(item.config.getoption(name, None) for name in options)


def is_a_step(item: pytest.Item) -> bool:
    return not {"________step_name_", "test_step", "steps_data"}.isdisjoint(
        pytest_private.fixture_names(item)
    )


def if_marked(marker: str, fixture: str) -> Callable[[pytest.Item], Iterable[str]]:
    return lambda item: [fixture] if item.get_closest_marker(marker) else ()


def step_fixtures(item: pytest.Item) -> Iterable[str]:
    return [ANY_FIXTURE] if "_pytest_bdd_example" in pytest_private.fixture_names(item) else ()


def django_database(item: pytest.Item) -> Iterator[str]:
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    if item.get_closest_marker("django_db") or any(
        one.__module__ == "django.test.testcases" for one in bases
    ):
        yield "django_db_setup"
    if "live_server" in pytest_private.fixture_names(item):
        yield "transactional_db"


def event_loops(item: pytest.Item) -> Iterator[str]:
    config, scopes = item.config, []
    if marker := item.get_closest_marker("asyncio"):
        given = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")
        default = pytest_private.raw_ini(config, "asyncio_default_test_loop_scope")
        scopes.append(given or default or "function")
    for fixture in _fixtures(item):
        # Before 1.0, pytest-asyncio wraps the function during collection.
        functions = (fixture.func, inspect.unwrap(fixture.func))
        if any(inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in functions):
            default = pytest_private.raw_ini(config, "asyncio_default_fixture_loop_scope")
            scopes.append(getattr(fixture.func, "_loop_scope", None) or default or fixture.scope)
    is_before_1_0 = hasattr(sys.modules.get("pytest_asyncio.plugin"), "event_loop")
    for scope in scopes:
        yield _older_event_loop(item, str(scope)) if is_before_1_0 else f"_{scope}_scoped_runner"


def _older_event_loop(item: pytest.Item, scope: str) -> str:
    kinds: dict[str, Node] = {"class": pytest.Class, "module": pytest.Module, "package": pytest.Package}
    if scope in kinds and (node := item.getparent(kinds[scope])):
        return f"{node.nodeid}::<event_loop>"
    return "event_loop" if scope == "function" else "_session_event_loop"


def lazy_fixtures(item: pytest.Item) -> Iterator[str]:
    values = list(getattr(getattr(item, "callspec", None), "params", {}).values())
    seen = set()
    for value in values:  # which grows
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if package_of(kind) in ("pytest_lazy_fixtures", "pytest_lazyfixture"):
            is_a_name = kind.__name__ in ("LazyFixtureWrapper", "LazyFixture")
            yield value.name.partition(".")[0] if is_a_name else ANY_FIXTURE
        elif issubclass(kind, dict):
            values += (*value, *value.values())
        elif issubclass(kind, list | tuple | set):
            values += value


def factory_fixtures(item: pytest.Item) -> Iterable[str]:
    """A model's fixture requests its factory and its attributes, each of which a project may override."""
    uses_a_model = any(package_of_code(one.func) == "pytest_factoryboy" for one in _fixtures(item))
    return _factories_and_attributes(item.parent) if uses_a_model else ()


@functools.lru_cache(maxsize=1)
def _factories_and_attributes(parent: Node) -> list[str]:
    names = (fixture.argname for fixture in pytest_private.visible_fixtures(parent))
    return [name for name in names if name.endswith("_factory") or "__" in name.strip("_")]


def recording_settings(item: pytest.Item) -> Iterable[str]:
    settings = ("vcr_config", "allowed_hosts", "allow_private_ips", "default_cassette_name")
    is_used = (
        any(item.get_closest_marker(name) for name in ("vcr", "block_network"))
        or item.config.getoption("block_network", None)
        or not set(settings).isdisjoint(pytest_private.fixture_names(item))
    )
    return settings if is_used else ()


def tornado_application(item: pytest.Item) -> Iterable[str]:
    return [item.config.option.app_fixture] if "http_server" in pytest_private.fixture_names(item) else ()
