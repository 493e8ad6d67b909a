"""Other plugins and tools that we have to make room for, or cannot run beside."""

import sys
import threading

import pytest

from pytest_isolate._compat import idle_executors, pytest_private
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model.errors import BadValue

# Their hooks neither print in step with a test nor keep anything that the next test reads.
_UNDERSTOOD = frozenset(
    {
        *("_pytest", "pytest_isolate", "xdist", "__channelexec__", "pytest_cov", "pytest_timeout"),
        *("pytest_rerunfailures", "pytest_subtests", "pytest_forked", "_hypothesis_pytestplugin"),
    }
)
# Their hooks gather nothing in a child that a later test, or the summary, needs.
_KEEP_NOTHING = _UNDERSTOOD | {
    *("pytest", "pluggy", "pytest_asyncio", "anyio", "pytest_django", "pytest_mock", "pytest_socket"),
    *("pytest_randomly", "pyfakefs", "typeguard", "faker", "pytest_html", "pytest_metadata", "syrupy"),
}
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
_SOCKET_REPORTERS = {
    "vscode_pytest": "VS Code's test runner",
    "pydevd": "an IDE's debugger",
    "debugpy": "an IDE's debugger",
}


def is_understood(impl: Impl) -> bool:
    return pytest_private.package_of(impl) in _UNDERSTOOD


def keeps_nothing(module_name: str) -> bool:
    return module_name.partition(".")[0] in _KEEP_NOTHING


def is_unknown_wrapper(impl: Impl) -> bool:
    return pytest_private.is_wrapper(impl) and not is_understood(impl)


def is_recorder(impl: Impl) -> bool:
    """For an implementation of pytest_runtest_logreport."""
    is_known = pytest_private.package_of(impl) in _RECORDERS or pytest_private.is_junit_writer(impl.plugin)
    return is_known and not pytest_private.is_wrapper(impl)


def has_unknown_protocol_wrappers(config: pytest.Config) -> bool:
    return any(map(is_unknown_wrapper, config.hook.pytest_runtest_protocol.get_hookimpls()))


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


def owns_thread(thread: threading.Thread) -> bool:
    """Whether it serves a plugin rather than the tests, or a child can do without it."""
    target = getattr(thread, "function", None) or getattr(thread, "_target", None)
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    return package in _UNDERSTOOD or idle_executors.executor_of(thread) is not None


def forks_by_itself(impl: Impl) -> bool:
    return pytest_private.package_of(impl) == "pytest_forked"


def is_forked_on_purpose(item: pytest.Item) -> bool:
    return item.config.pluginmanager.has_plugin("pytest_forked") and bool(
        item.config.getoption("forked", False) or item.get_closest_marker("forked")
    )
