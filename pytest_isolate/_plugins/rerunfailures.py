"""pytest-rerunfailures. It repeats a test within its child, and so never sees one that died."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import pytest

from pytest_isolate._linux.unpatched import os, socket, time
from pytest_isolate._pytest_api import pytest_private


def _plugin(config: pytest.Config) -> Any:
    plugin = sys.modules.get("pytest_rerunfailures")
    return plugin if plugin and config.pluginmanager.is_registered(plugin) else None


def do_without_loopback(config: pytest.Config) -> None:
    """Beside xdist, it opens a server to track lost workers."""
    if plugin := _plugin(config):
        plugin.HAS_PYTEST_HANDLECRASHITEM = False


def server_port(config: pytest.Config) -> int | None:
    """In an xdist controller."""
    return getattr(getattr(config, "failures_db", None), "sock_port", None)


class _Connected(socket.socket):
    def connect(self, address: object) -> None:
        pass


class ControllersConnection:
    """In a private worker, whose own loopback does not lead to that server."""

    def __init__(self, descriptor: int) -> None:
        self._connection = _Connected(fileno=descriptor)
        os.set_inheritable(descriptor, False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.add_cleanup(self._connection.close)
        if plugin := _plugin(config):
            original = plugin.SocketDB.__init__

            def initialise_once(database: Any) -> None:
                plugin.SocketDB.__init__ = original
                original(database)
                database.sock.close()
                database.sock = self._connection

            plugin.SocketDB.__init__ = initialise_once


def own_sockets(config: pytest.Config) -> set[int]:
    """Under xdist, it asks the controller about each test."""
    connection = getattr(getattr(config, "failures_db", None), "sock", None)
    return {connection.fileno()} if connection else set()


def is_repeated(config: pytest.Config, reports: Sequence[pytest.TestReport]) -> bool:
    """Whether another round follows these reports. The flaky plugin shows that by logging no result."""
    if any(str(report.outcome) == "rerun" for report in reports):
        return True
    if "flaky.flaky_pytest_plugin" not in sys.modules or config.getoption("setuponly", False):
        return False
    return not any(
        not pytest_private.is_subtest(report) if report.when == "call" else not report.passed
        for report in reports
        if report.when != "teardown"
    )


def repeats_crash(item: pytest.Item, report: pytest.TestReport, crashes: int) -> bool:
    """Whether the plugin would repeat the test, had the crash been an exception with that headline."""
    plugin, config = _plugin(item.config), item.config
    if plugin is None or not report.failed or crashes > (plugin.get_reruns_count(item) or 0):
        return False
    excluded = config.getoption("rerun_exclude_path", None) or ()
    if any(item.path.is_relative_to(config.rootpath / path) for path in excluded):
        return False
    headline = pytest_private.failure_headline(report)
    only, never = _filter(item, "only_rerun"), _filter(item, "rerun_except")
    if (
        (only and not _matches(only, headline))
        or _matches(never, headline)
        or not plugin.get_reruns_condition(item)
    ):
        return False
    most = config.getoption("max_suite_reruns", None)
    if most is not None and not vars(config)["failures_db"].try_increment_suite_reruns(most):
        return False
    time.sleep(plugin.get_reruns_delay(item))
    return True


def _filter(item: pytest.Item, name: str) -> list[object]:
    marker = item.get_closest_marker("flaky")
    if marker and name in marker.kwargs:
        given = marker.kwargs[name]
        return [given] if isinstance(given, str | type) else list(given or ())
    try:
        return list(item.config.getoption(name, None) or item.config.getini(name))
    except ValueError:  # an older release has no such key
        return []


def _matches(patterns: list[object], headline: str) -> bool:
    return any(isinstance(pattern, str | re.Pattern) and re.search(pattern, headline) for pattern in patterns)


def count_reruns(item: pytest.Item, reports: Iterable[pytest.TestReport], crashes: int) -> int:
    """Keep in the session the counts that the plugin kept in the child. Returns the number of reruns."""
    if _plugin(item.config) is None:
        return 0
    reruns = max(
        (rerun for report in reports if type(rerun := getattr(report, "rerun", 0)) is int), default=0
    )
    if reruns + crashes:
        vars(item)["execution_count"] = reruns + crashes + 1
    most = item.config.getoption("max_suite_reruns", None)
    # Over a socket, the child has counted them itself.
    for _ in range(min(reruns, most) if most and not own_sockets(item.config) else 0):
        vars(item.config)["failures_db"].try_increment_suite_reruns(most)
    return reruns
