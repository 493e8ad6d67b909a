"""The plugins that we know, and what tests share through each. Any other may gather from every test.

A plugin needs no row if it has no hook around a test or at the end, and no fixture that gets in the way.
That is so of pytest-env, pytest-httpx, pytest-order, requests-mock, respx, time-machine and many more.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import pytest

from pytest_isolate._plugins import plugin_usage as usage
from pytest_isolate._plugins.plugin_usage import Fixture
from pytest_isolate._plugins.plugin_usage import package_of as package_of
from pytest_isolate._pytest_api import pytest_private


class KnownPlugin(NamedTuple):
    """A test needs the session if it has one of the `fixtures` or `markers`, or under one of the `options`.

    An option may be an ini key of the same name. `variables` are those that switch the plugin on.
    `unshared` are the wide fixtures that each child may build for itself. `asks_for` gives the fixtures
    that the plugin requests by name while a test runs. With `has_threads`, its threads serve no test.
    """

    name: str
    package: str
    fixtures: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    also_if: Callable[[pytest.Item], bool] | None = None
    unshared: tuple[str, ...] = ()
    asks_for: Callable[[pytest.Item], Iterable[str]] | None = None
    has_threads: bool = False

    def is_used_by(self, item: pytest.Item) -> bool:
        config, names = item.config, pytest_private.fixture_names(item)
        return (
            any(
                package_of(fixture.func) == self.package
                for name in self.fixtures
                if name in names
                for fixture in pytest_private.definitions(item, name)
            )
            or any(item.get_closest_marker(name) for name in self.markers)
            or any(
                config.getoption(name, None) or pytest_private.raw_ini(config, name) for name in self.options
            )
            or any(name in os.environ for name in self.variables)
            or bool(self.also_if and self.also_if(item))
        )


# Whatever their hooks learn from a test is used up within it, or travels in its report.
_KEEP_NOTHING = """
    __channelexec__ _hypothesis_pytestplugin _pytest dash pyfakefs pytest_cases pytest_check pytest_cov
    pytest_custom_exit_code pytest_flakefinder pytest_flask pytest_forked
    pytest_github_actions_annotate_failures pytest_html pytest_instafail pytest_isolate pytest_metadata
    pytest_mock pytest_pretty pytest_randomly pytest_reportlog pytest_socket pytest_split pytest_subtests
    pytest_sugar pytest_trio pytestqt teamcity typeguard
"""
# VS Code's adapter has no row: its protocol wrapper notes each test's path for a hook in the session.
_ROWS = (
    *(KnownPlugin(package, package) for package in _KEEP_NOTHING.split()),
    KnownPlugin("allure-pytest", "allure_pytest", options=("allure_report_dir",)),
    KnownPlugin(
        "anyio", "anyio", unshared=("anyio_backend", "free_tcp_port_factory", "free_udp_port_factory")
    ),
    KnownPlugin("ddtrace", "ddtrace", options=("ddtrace", "ddtrace-patch-all")),
    KnownPlugin("Faker", "faker", unshared=("_session_faker",)),
    KnownPlugin(
        "flaky", "flaky", markers=("flaky",), options=("force_flaky",), also_if=usage.is_decorated_as_flaky
    ),
    KnownPlugin(
        "inline-snapshot",
        "inline_snapshot",
        options=("inline_snapshot",),
        also_if=usage.may_use_inline_snapshot,
    ),
    KnownPlugin(
        "langsmith",
        "langsmith",
        markers=("langsmith",),
        options=("langsmith_output",),
        also_if=usage.is_decorated_by_langsmith,
        asks_for=usage.if_marked("langsmith", "langsmith_experiment_metadata"),
    ),
    KnownPlugin("logfire", "logfire", options=("logfire",), variables=("LOGFIRE_TOKEN",)),
    KnownPlugin(
        "pytest-asyncio",
        "pytest_asyncio",
        unshared=(
            "event_loop_policy",
            "_asyncio_loop_factory",
            "unused_tcp_port_factory",
            "unused_udp_port_factory",
        ),
        asks_for=usage.event_loops,
    ),
    KnownPlugin(
        "pytest-base-url",
        "pytest_base_url",
        options=("verify_base_url",),
        unshared=("base_url", "_verify_url"),
    ),
    KnownPlugin(
        "pytest-bdd", "pytest_bdd", also_if=usage.is_a_reported_scenario, asks_for=usage.step_fixtures
    ),
    KnownPlugin("pytest-benchmark", "pytest_benchmark", fixtures=("benchmark", "benchmark_weave")),
    KnownPlugin("pytest-codspeed", "pytest_codspeed", options=("codspeed",), variables=("CODSPEED_ENV",)),
    KnownPlugin("pytest-datadir", "pytest_datadir", unshared=("original_datadir",)),
    KnownPlugin(
        "pytest-dependency",
        "pytest_dependency",
        markers=("dependency",),
        also_if=usage.marks_every_dependency,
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
        asks_for=usage.django_database,
    ),
    KnownPlugin("pytest-factoryboy", "pytest_factoryboy", asks_for=usage.factory_fixtures),
    KnownPlugin("pytest-harvest", "pytest_harvest", fixtures=("fixture_store",)),
    KnownPlugin(
        "pytest-httpserver",
        "pytest_httpserver",
        fixtures=("httpserver", "httpserver_ipv4", "httpserver_ipv6", "make_httpserver"),
    ),
    KnownPlugin("pytest-json-report", "pytest_jsonreport", options=("json_report",)),
    KnownPlugin("pytest-lazy-fixture", "pytest_lazyfixture", asks_for=usage.lazy_fixtures),
    KnownPlugin("pytest-lazy-fixtures", "pytest_lazy_fixtures", asks_for=usage.lazy_fixtures),
    KnownPlugin(
        "pytest-memray",
        "pytest_memray",
        markers=("limit_memory", "limit_leaks", "limit_leaked_objects"),
        options=("memray",),
    ),
    # Its autouse `delete_output_dir` stays shared, or each child would delete what earlier tests saved.
    KnownPlugin("pytest-playwright", "pytest_playwright", fixtures=("playwright",)),
    KnownPlugin("pytest-profiling", "pytest_profiling", options=("profile", "profile_svg")),
    KnownPlugin(
        "pytest-recording",
        "pytest_recording",
        unshared=("record_mode", "disable_recording", "vcr_cassette_dir"),
        asks_for=usage.recording_settings,
    ),
    KnownPlugin("pytest-regressions", "pytest_regressions", options=("regression_artifacts",)),
    KnownPlugin("pytest-repeat", "pytest_repeat", unshared=("__pytest_repeat_step_number",)),
    KnownPlugin("pytest-rerunfailures", "pytest_rerunfailures", has_threads=True),
    KnownPlugin("pytest-retry", "pytest_retry", markers=("flaky",)),
    KnownPlugin("pytest-steps", "pytest_steps", also_if=usage.is_a_step),
    KnownPlugin("pytest-testmon", "testmon", also_if=usage.is_under_testmon),
    KnownPlugin("pytest-timeout", "pytest_timeout", has_threads=True),
    KnownPlugin("pytest-tornasync", "pytest_tornasync", asks_for=usage.tornado_application),
    KnownPlugin("pytest-vcr", "pytest_vcr", asks_for=usage.if_marked("vcr", "vcr_cassette")),
    # Not `testrun_uid`: without workers, each child would draw its own.
    KnownPlugin("pytest-xdist", "xdist", unshared=("worker_id",)),
    KnownPlugin("pytest-xprocess", "xprocess", fixtures=("xprocess",)),
    KnownPlugin("snapshottest", "snapshottest", fixtures=("snapshot",)),
    KnownPlugin("syrupy", "syrupy", fixtures=("snapshot",), unshared=("_syrupy_apply_ide_patches",)),
)
BY_PACKAGE = {row.package: row for row in _ROWS}


def loaded(config: pytest.Config) -> list[KnownPlugin]:
    packages = {package_of(plugin) for plugin in config.pluginmanager.get_plugins()}
    return [row for row in _ROWS if row.package in packages]


def gathering_through(fixture: Fixture) -> str | None:
    """The name of the plugin that needs this fixture's tests in the session, if one does."""
    row = BY_PACKAGE.get(package_of(fixture.func))
    return row.name if row and fixture.argname in row.fixtures else None
