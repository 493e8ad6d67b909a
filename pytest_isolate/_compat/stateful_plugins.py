"""Plugins whose results a fork is known to get wrong. Their tests run in the session."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pytest

from pytest_isolate._compat import pytest_private, snapshot_guard


class StatefulPlugin(NamedTuple):
    """A test uses it through its `fixtures` or `markers`. Under one of its `options`, every test does."""

    name: str
    package: str
    fixtures: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    also_if: Callable[[pytest.Item], bool] | None = None

    def is_used_by(self, item: pytest.Item) -> bool:
        names = pytest_private.fixture_names(item)
        return (
            any(
                self.defines(fixture)
                for name in self.fixtures
                if name in names
                for fixture in pytest_private.definitions(item, name)
            )
            or any(item.get_closest_marker(name) for name in self.markers)
            or any(item.config.getoption(name, None) for name in self.options)
            or bool(self.also_if and self.also_if(item))
        )

    def defines(self, fixture: pytest.FixtureDef[Any]) -> bool:
        return fixture.argname in self.fixtures and _package_of(fixture.func) == self.package


def _package_of(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _may_use_inline_snapshot(item: pytest.Item) -> bool:
    if snapshot_guard.inline_snapshot_trims():  # as its config file may ask
        return True
    members = getattr(getattr(item, "module", None), "__dict__", {}).values()
    # The type's module first, as asking a lazy proxy for its own would wake it.
    kinds = ("builtins", "inline_snapshot")
    return any(_package_of(type(one)) in kinds and _package_of(one) == "inline_snapshot" for one in members)


def _is_decorated_as_flaky(item: pytest.Item) -> bool:
    return any(hasattr(getattr(item, name, None), "_flaky_max_runs") for name in ("function", "cls"))


def _marks_every_dependency(item: pytest.Item) -> bool:
    return str(item.config.getini("automark_dependency")).lower() in ("true", "1", "yes", "y", "t", "on")


def _is_a_reported_scenario(item: pytest.Item) -> bool:
    options = ("cucumber_json_path", "gherkin_terminal_reporter")
    is_scenario = "_pytest_bdd_example" in pytest_private.fixture_names(item)
    return is_scenario and any(item.config.getoption(name, None) for name in options)


def _is_a_step(item: pytest.Item) -> bool:
    return not {"________step_name_", "test_step", "steps_data"}.isdisjoint(
        pytest_private.fixture_names(item)
    )


def _has_wide_anyio_fixture(item: pytest.Item) -> bool:
    """Its task lives in an event loop that a fork copies, but whose descriptors it shares."""
    names = pytest_private.fixture_names(item)
    return "anyio_backend" in names and any(
        fixture.scope != "function"
        and (inspect.isasyncgenfunction(fixture.func) or inspect.iscoroutinefunction(fixture.func))
        for name in names
        if name != "request"
        for fixture in pytest_private.definitions(item, name)
    )


_PLUGINS = (
    StatefulPlugin("syrupy", "syrupy", fixtures=("snapshot",)),
    StatefulPlugin("snapshottest", "snapshottest", fixtures=("snapshot",)),
    StatefulPlugin(
        "inline-snapshot", "inline_snapshot", options=("inline_snapshot",), also_if=_may_use_inline_snapshot
    ),
    StatefulPlugin("pytest-benchmark", "pytest_benchmark", fixtures=("benchmark", "benchmark_weave")),
    StatefulPlugin(
        "pytest-dependency", "pytest_dependency", markers=("dependency",), also_if=_marks_every_dependency
    ),
    StatefulPlugin("pytest-codspeed", "pytest_codspeed", options=("codspeed",)),
    StatefulPlugin("pytest-profiling", "pytest_profiling", options=("profile", "profile_svg")),
    StatefulPlugin("pytest-bdd", "pytest_bdd", also_if=_is_a_reported_scenario),
    StatefulPlugin("pytest-steps", "pytest_steps", also_if=_is_a_step),
    StatefulPlugin("pytest-harvest", "pytest_harvest", fixtures=("fixture_store",)),
    StatefulPlugin("pytest-playwright", "pytest_playwright", fixtures=("playwright",)),
    StatefulPlugin("allure-pytest", "allure_pytest", options=("allure_report_dir",)),
    StatefulPlugin(
        "flaky", "flaky", markers=("flaky",), options=("force_flaky",), also_if=_is_decorated_as_flaky
    ),
    StatefulPlugin(
        "pytest-httpserver",
        "pytest_httpserver",
        fixtures=("httpserver", "httpserver_ipv4", "httpserver_ipv6", "make_httpserver"),
    ),
    StatefulPlugin("pytest-django's live_server", "pytest_django", fixtures=("live_server",)),
    StatefulPlugin("anyio's wide fixtures", "anyio", also_if=_has_wide_anyio_fixture),
)


def reason(names: Iterable[str]) -> str:
    return f"a fork loses the state of {' and '.join(sorted(names))}"


class StatefulPlugins:
    """Those that are active in this run."""

    def __init__(self, config: pytest.Config) -> None:
        packages = {_package_of(plugin) for plugin in config.pluginmanager.get_plugins()}
        self.active = [plugin for plugin in _PLUGINS if plugin.package in packages]

    def used_by(self, item: pytest.Item) -> list[str]:
        return [plugin.name for plugin in self.active if plugin.is_used_by(item)]

    def defining(self, fixture: pytest.FixtureDef[Any]) -> Iterable[str]:
        return (plugin.name for plugin in self.active if plugin.defines(fixture))

    @pytest.hookimpl(trylast=True)
    def pytest_isolate_scope(self, item: pytest.Item) -> str | None:
        return "session" if self.used_by(item) else None
