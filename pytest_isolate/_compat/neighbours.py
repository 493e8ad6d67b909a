"""Other plugins and tools that we have to make room for, or cannot run beside."""

import contextlib
import sys
import threading
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.errors import BadValue

# Their hooks neither print in step with a test nor keep anything that the next test reads.
_UNDERSTOOD = frozenset(
    {
        *("_pytest", "pytest_isolate", "xdist", "__channelexec__", "pytest_cov", "pytest_timeout"),
        *("pytest_rerunfailures", "pytest_subtests", "pytest_forked", "_hypothesis_pytestplugin"),
    }
)
_OBSERVING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_report_teststatus",
    "pytest_warning_recorded",
    "pytest_isolate_result",
)
_SOCKET_REPORTERS = {
    "vscode_pytest": "VS Code's test runner",
    "pydevd": "an IDE's debugger",
    "debugpy": "an IDE's debugger",
}


def is_understood(impl: Impl) -> bool:
    return pytest_private.package_of(impl) in _UNDERSTOOD


def has_unknown_observers(config: pytest.Config) -> bool:
    hooks = (getattr(config.hook, name) for name in _OBSERVING_HOOKS)
    return not all(is_understood(impl) for hook in hooks for impl in hook.get_hookimpls())


def refuse_marker_rival(config: pytest.Config) -> None:
    for plugin in config.pluginmanager.get_plugins():
        if str(getattr(plugin, "__name__", "")).partition(".")[0] == "pytest_isolated":
            raise BadValue(
                "pytest-isolated is active too. It claims the same `isolated` marker and ignores its limits. "
                f"Uninstall one of the two, or pass -p no:{config.pluginmanager.get_name(plugin)}"
            )


def ide_problem() -> str | None:
    for module, tool in _SOCKET_REPORTERS.items():
        if module in sys.modules:
            return f"{tool} reports over a socket, which the sandbox cuts; pass --isolate=off in the IDE"
    return None


def ide_notice() -> str | None:
    if "_jb_runner_tools" in sys.modules:
        return "under PyCharm's runner; if results or breakpoints go missing, pass --isolate=off"
    return ide_problem()


def _rerunfailures(config: pytest.Config) -> Any:
    plugin = sys.modules.get("pytest_rerunfailures")
    return plugin if plugin and config.pluginmanager.is_registered(plugin) else None


def do_without_loopback(config: pytest.Config) -> None:
    """Beside xdist, pytest-rerunfailures opens a server to track lost workers, of which we have none."""
    if plugin := _rerunfailures(config):
        plugin.HAS_PYTEST_HANDLECRASHITEM = False


def reruns_allowed(item: pytest.Item) -> int:
    """How often pytest-rerunfailures would retry a crash, had it lived to see one."""
    plugin = _rerunfailures(item.config)
    marker = item.get_closest_marker("flaky")
    if plugin is None or item.config.getoption("only_rerun", None):
        return 0
    if marker and marker.kwargs.keys() & {"only_rerun", "rerun_except", "condition"}:
        return 0
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return int(plugin.get_reruns_count(item) or 0)
    return 0


def own_sockets(config: pytest.Config) -> set[int]:
    """Under xdist, pytest-rerunfailures asks the controller about each test."""
    connection = getattr(getattr(config, "failures_db", None), "sock", None)
    return {connection.fileno()} if connection else set()


def own_threads() -> set[threading.Thread]:
    """Those that serve a plugin rather than the tests."""
    targets = {thread: getattr(thread, "_target", None) for thread in threading.enumerate()}
    return {
        thread
        for thread, target in targets.items()
        if getattr(target, "__module__", "") in _UNDERSTOOD or type(thread).__name__ == "_DummyThread"
    }
