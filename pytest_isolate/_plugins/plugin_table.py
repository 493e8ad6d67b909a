"""The plugins that we know, and what tests share through each. Any other may gather from every test."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pytest

from pytest_isolate._plugins import snapshot_guard
from pytest_isolate._pytest_api import pytest_private

Fixture = pytest.FixtureDef[Any]
ANY_FIXTURE = "*"


class KnownPlugin(NamedTuple):
    """A test needs the session if it has one of the `fixtures` or `markers`, or under one of the `options`.

    `unshared` are the wide fixtures that each child may build for itself. `asks_for` gives the fixtures
    that the plugin requests by name while a test runs. With `has_threads`, its threads serve no test.
    """

    name: str
    package: str
    fixtures: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    also_if: Callable[[pytest.Item], bool] | None = None
    unshared: tuple[str, ...] = ()
    asks_for: Callable[[pytest.Item], Iterable[str]] | None = None
    has_threads: bool = False

    def is_used_by(self, item: pytest.Item) -> bool:
        names = pytest_private.fixture_names(item)
        return (
            any(
                package_of(fixture.func) == self.package
                for name in self.fixtures
                if name in names
                for fixture in pytest_private.definitions(item, name)
            )
            or any(item.get_closest_marker(name) for name in self.markers)
            or any(item.config.getoption(name, None) for name in self.options)
            or bool(self.also_if and self.also_if(item))
        )


def package_of(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _may_use_inline_snapshot(item: pytest.Item) -> bool:
    if snapshot_guard.inline_snapshot_trims():  # as its config file may ask
        return True
    members = getattr(getattr(item, "module", None), "__dict__", {}).values()
    # The type's module first, as asking a lazy proxy for its own would wake it.
    kinds = ("builtins", "inline_snapshot")
    return any(package_of(type(one)) in kinds and package_of(one) == "inline_snapshot" for one in members)


def _is_decorated_as_flaky(item: pytest.Item) -> bool:
    return any(hasattr(getattr(item, name, None), "_flaky_max_runs") for name in ("function", "cls"))


def _marks_every_dependency(item: pytest.Item) -> bool:
    return str(item.config.getini("automark_dependency")).lower() in ("true", "1", "yes", "y", "t", "on")


def _step_fixtures(item: pytest.Item) -> Iterable[str]:
    return [ANY_FIXTURE] if "_pytest_bdd_example" in pytest_private.fixture_names(item) else ()


def _is_a_reported_scenario(item: pytest.Item) -> bool:
    options = ("cucumber_json_path", "gherkin_terminal_reporter")
    return bool(_step_fixtures(item)) and any(item.config.getoption(name, None) for name in options)


def _is_a_step(item: pytest.Item) -> bool:
    return not {"________step_name_", "test_step", "steps_data"}.isdisjoint(
        pytest_private.fixture_names(item)
    )


def _django_database(item: pytest.Item) -> Iterable[str]:
    bases = getattr(getattr(item, "cls", None), "__mro__", ())
    is_djangos = any(base.__module__ == "django.test.testcases" for base in bases)
    return ["django_db_setup"] if is_djangos or item.get_closest_marker("django_db") else ()


def _event_loops(item: pytest.Item) -> Iterator[str]:
    config, scopes = item.config, []
    if marker := item.get_closest_marker("asyncio"):
        given = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")
        scopes.append(given or pytest_private.raw_ini(config, "asyncio_default_test_loop_scope"))
    for name in pytest_private.fixture_names(item):
        for fixture in pytest_private.definitions(item, name):
            if inspect.iscoroutinefunction(fixture.func) or inspect.isasyncgenfunction(fixture.func):
                default = pytest_private.raw_ini(config, "asyncio_default_fixture_loop_scope")
                scopes += (getattr(fixture.func, "_loop_scope", None) or default, fixture.scope)
    return (f"_{scope}_scoped_runner" for scope in scopes if scope)


_ROWS = (
    KnownPlugin("pytest", "_pytest"),
    KnownPlugin("pytest-isolate", "pytest_isolate"),
    KnownPlugin("allure-pytest", "allure_pytest", options=("allure_report_dir",)),
    KnownPlugin(
        "anyio", "anyio", unshared=("anyio_backend", "free_tcp_port_factory", "free_udp_port_factory")
    ),
    KnownPlugin("Faker", "faker", unshared=("_session_faker",)),
    KnownPlugin(
        "flaky", "flaky", markers=("flaky",), options=("force_flaky",), also_if=_is_decorated_as_flaky
    ),
    KnownPlugin("hypothesis", "_hypothesis_pytestplugin"),
    KnownPlugin(
        "inline-snapshot", "inline_snapshot", options=("inline_snapshot",), also_if=_may_use_inline_snapshot
    ),
    KnownPlugin("pyfakefs", "pyfakefs"),
    KnownPlugin(
        "pytest-asyncio",
        "pytest_asyncio",
        unshared=(
            "event_loop_policy",
            "_asyncio_loop_factory",
            "unused_tcp_port_factory",
            "unused_udp_port_factory",
        ),
        asks_for=_event_loops,
    ),
    KnownPlugin("pytest-bdd", "pytest_bdd", also_if=_is_a_reported_scenario, asks_for=_step_fixtures),
    KnownPlugin("pytest-benchmark", "pytest_benchmark", fixtures=("benchmark", "benchmark_weave")),
    KnownPlugin("pytest-codspeed", "pytest_codspeed", options=("codspeed",)),
    KnownPlugin("pytest-cov", "pytest_cov"),
    KnownPlugin(
        "pytest-dependency", "pytest_dependency", markers=("dependency",), also_if=_marks_every_dependency
    ),
    KnownPlugin(
        "pytest-django",
        "pytest_django",
        fixtures=("live_server",),
        unshared=(
            "django_test_environment",
            "django_db_blocker",
            "_django_setup_unittest",
            "_fail_for_invalid_template_variable",
        ),
        asks_for=_django_database,
    ),
    KnownPlugin("pytest-forked", "pytest_forked"),
    KnownPlugin("pytest-harvest", "pytest_harvest", fixtures=("fixture_store",)),
    KnownPlugin("pytest-html", "pytest_html"),
    KnownPlugin(
        "pytest-httpserver",
        "pytest_httpserver",
        fixtures=("httpserver", "httpserver_ipv4", "httpserver_ipv6", "make_httpserver"),
    ),
    KnownPlugin("pytest-metadata", "pytest_metadata"),
    KnownPlugin("pytest-mock", "pytest_mock"),
    KnownPlugin("pytest-playwright", "pytest_playwright", fixtures=("playwright",)),
    KnownPlugin("pytest-profiling", "pytest_profiling", options=("profile", "profile_svg")),
    KnownPlugin("pytest-randomly", "pytest_randomly"),
    KnownPlugin("pytest-reportlog", "pytest_reportlog"),
    KnownPlugin("pytest-rerunfailures", "pytest_rerunfailures", has_threads=True),
    KnownPlugin("pytest-socket", "pytest_socket"),
    KnownPlugin("pytest-steps", "pytest_steps", also_if=_is_a_step),
    KnownPlugin("pytest-subtests", "pytest_subtests"),
    KnownPlugin("pytest-timeout", "pytest_timeout", has_threads=True),
    KnownPlugin("pytest-xdist", "xdist", unshared=("worker_id", "testrun_uid")),
    KnownPlugin("pytest-xdist", "__channelexec__"),
    KnownPlugin("snapshottest", "snapshottest", fixtures=("snapshot",)),
    KnownPlugin("syrupy", "syrupy", fixtures=("snapshot",), unshared=("_syrupy_apply_ide_patches",)),
    KnownPlugin("typeguard", "typeguard"),
)
BY_PACKAGE = {row.package: row for row in _ROWS}


def loaded(config: pytest.Config) -> list[KnownPlugin]:
    packages = {package_of(plugin) for plugin in config.pluginmanager.get_plugins()}
    return [row for row in _ROWS if row.package in packages]


def gathering_through(fixture: Fixture) -> str | None:
    """The name of the plugin that needs this fixture's tests in the session, if one does."""
    row = BY_PACKAGE.get(package_of(fixture.func))
    return row.name if row and fixture.argname in row.fixtures else None
