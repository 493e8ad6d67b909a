"""Other plugins and tools that we have to make room for, or cannot run beside."""

import _io
import _socket
import contextlib
import threading

import pytest

from pytest_isolate._model.errors import BadValue
from pytest_isolate._plugins import idle_executors, plugin_table, rerunfailures
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.pytest_private import Impl

# They write each report that they are given into a record of the run, and do nothing else with it.
_RECORDERS = frozenset({"pytest_isolate", "xdist", "__channelexec__", "pytest_html", "pytest_reportlog"})
_OBSERVING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_report_teststatus",
    "pytest_warning_recorded",
    "pytest_isolate_result",
)


def is_known(impl: Impl) -> bool:
    return pytest_private.package_of(impl) in plugin_table.BY_PACKAGE


def is_unknown_wrapper(impl: Impl) -> bool:
    return pytest_private.is_wrapper(impl) and not is_known(impl)


def is_recorder(impl: Impl) -> bool:
    """For an implementation of pytest_runtest_logreport."""
    is_known = pytest_private.package_of(impl) in _RECORDERS or pytest_private.is_junit_writer(impl.plugin)
    return is_known and not pytest_private.is_wrapper(impl)


def has_unknown_observers(config: pytest.Config) -> bool:
    hooks = (getattr(config.hook, name) for name in _OBSERVING_HOOKS)
    return not all(is_known(impl) for hook in hooks for impl in hook.get_hookimpls())


def refuse_marker_rival(config: pytest.Config) -> None:
    for plugin in config.pluginmanager.get_plugins():
        if str(getattr(plugin, "__name__", "")).partition(".")[0] == "pytest_isolated":
            raise BadValue(
                "pytest-isolated is active too. It claims the same `isolated` marker and ignores its limits. "
                f"Uninstall one of the two, or pass -p no:{config.pluginmanager.get_name(plugin)}"
            )


def owns_thread(thread: threading.Thread) -> bool:
    """Whether it serves a plugin rather than the tests, or a child can do without it."""
    target = getattr(thread, "function", None) or getattr(thread, "_target", None)
    row = plugin_table.BY_PACKAGE.get(plugin_table.package_of(target))
    return bool(row and row.has_threads) or idle_executors.executor_of(thread) is not None


def own_descriptors(config: pytest.Config) -> set[int]:
    """The files and sockets that the plugins which we know hold for themselves."""
    found = rerunfailures.own_sockets(config)
    with_descriptor = (_io._IOBase, _socket.socket)
    for plugin in config.pluginmanager.get_plugins():
        if plugin_table.package_of(plugin) in plugin_table.BY_PACKAGE:
            for value in getattr(plugin, "__dict__", {}).values():
                if issubclass(type(value), with_descriptor):
                    with contextlib.suppress(OSError, ValueError):
                        found.add(value.fileno())
    return found


def forks_by_itself(impl: Impl) -> bool:
    return pytest_private.package_of(impl) == "pytest_forked"


def is_forked_on_purpose(item: pytest.Item) -> bool:
    return item.config.pluginmanager.has_plugin("pytest_forked") and bool(
        item.config.getoption("forked", False) or item.get_closest_marker("forked")
    )
