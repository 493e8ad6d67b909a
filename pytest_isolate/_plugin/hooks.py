"""The plugin's hooks and wiring. Every pytest run loads this, so the rest is imported on demand."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from pytest_isolate import _unrewritten
from pytest_isolate._model.catalogue import (
    LISTS,
    OPTIONS,
    SUPERVISOR_VARIABLE,
    WITH_FILES,
    flag,
    ini_key,
    respelt_ini_keys,
    variable,
)

if TYPE_CHECKING:
    from pytest_isolate import Limits, Result

_VARIABLE_PREFIXES = variable("mode"), SUPERVISOR_VARIABLE
_inherited = pytest.StashKey[dict[str, str]]()
_supervised_status = pytest.StashKey[int]()
_early_flags = pytest.StashKey[dict[str, object]]()
_is_set_up = pytest.StashKey[bool]()


class HookSpecs:
    @pytest.hookspec(firstresult=True)
    def pytest_isolate_limits(self, item: pytest.Item, limits: Limits) -> Limits | None:
        """Return new limits for a test, or None to leave them. The session's ceilings still apply."""

    @pytest.hookspec(firstresult=True)
    def pytest_isolate_scope(self, item: pytest.Item) -> str | None:
        """Return where a test runs, or None to leave that to us. A named scope or a marker comes first."""

    @pytest.hookspec
    def pytest_isolate_result(self, item: pytest.Item, result: Result) -> None:
        """Observe the level, ending and usage of an isolated test."""


class _Supervised(Exception):
    """Carries the supervisor past the loading of conftests."""


def _startup() -> ModuleType:
    with _unrewritten():
        from pytest_isolate._plugin import startup
    return startup


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(HookSpecs)
    group = parser.getgroup("isolate", "isolation of tests in a sandbox")
    for name, (metavar, description) in OPTIONS.items():
        shape = (
            {"nargs": "?", "const": "auto"}
            if name == "mode"
            else {"action": "append"}
            if name in LISTS
            else {}
        )
        group.addoption(flag(name), metavar=metavar, help=description, **shape)
        parser.addini(ini_key(name), f"default for {flag(name)}")


def _is_mentioned(config: pytest.Config, parsed: object) -> bool:
    if any(name.startswith(_VARIABLE_PREFIXES) for name in config.stash.get(_inherited, os.environ)):
        return True
    if respelt_ini_keys(config.inipath, config.known_args_namespace.override_ini or []):
        return True
    try:
        return any(
            getattr(parsed, key) is not None or config.getini(key) != "" for key in map(ini_key, OPTIONS)
        )
    except (TypeError, pytest.UsageError):
        return True  # a native TOML value, which we read ourselves


def _flags_in(parsed: object) -> dict[str, object]:
    values = {name: getattr(parsed, ini_key(name), None) for name in OPTIONS}
    return {name: set(value) if isinstance(value, list) else value for name, value in values.items() if value}


def _refuse_late_flags(config: pytest.Config) -> None:
    """The sandbox is built before any conftest, and most plugins, can change pytest's options."""
    early = config.stash.get(_early_flags, {})
    late = {name: value for name, value in _flags_in(config.option).items() if value != early.get(name)}
    for name in early.keys() & WITH_FILES:
        late.pop(name, None)  # the first time, pytest took `--isolate-expect @FILE` for its own @FILE
    if late and not hasattr(config, "workerinput"):
        _startup().refuse_late_flags(config, late)


def _before_conftests(config: pytest.Config, args: list[str]) -> int | None:
    try:
        with contextlib.ExitStack() as holding_interrupts:
            # An import can swallow an interrupt, and until an older result is removed we cannot stop.
            if hasattr(signal, "pthread_sigmask"):
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                holding_interrupts.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            status: int | None = _startup().before_conftests(
                config, args, config.stash[_inherited], holding_interrupts.close
            )
            return status
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED


# Both precede capture, pytest-cov and conftests. pluggy calls this one first, as its name sorts last.
@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_load_initial_conftests")
def pytest_load_initial_conftests_outer(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, object, object]:
    early_config.stash[_inherited] = dict(os.environ)
    early_config.stash[_early_flags] = _flags_in(early_config.known_args_namespace)
    why = early_config.pluginmanager.get_plugin("pytest_isolate._why.command")
    if why or _is_mentioned(early_config, early_config.known_args_namespace):
        early_config.stash[_is_set_up] = True
        status = getattr(why, "take_over", _before_conftests)(early_config, args)
        if status is not None:
            early_config.stash[_supervised_status] = status
            # This makes pytest stop parsing, as options that conftests define are unknown here.
            args[:] = ["--help"]
    try:
        return (yield)
    except _Supervised:
        return []


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    if _supervised_status in early_config.stash:
        raise _Supervised
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return config.stash.get(_supervised_status, None)


def _set_up_late(config: pytest.Config) -> None:
    if _is_set_up not in config.stash:
        config.stash[_is_set_up] = True
        _startup().without_supervisor(config, config.stash.get(_inherited, dict(os.environ)))


class _WorkersMarkers:
    """An xdist controller collects nothing, so it learns of markers from the first isolated report."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._earlier: list[pytest.TestReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            self._earlier.append(report)
        if hasattr(report, "isolation"):
            self._config.pluginmanager.unregister(self)
            _set_up_late(self._config)
            _startup().catch_up(self._config, self._earlier)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "isolated(mem=, timeout=, cpu=, pids=, env=, network=, scope=): run in a sandboxed child",
    )
    # Loaded by a conftest's pytest_plugins, we were too late for the hooks above.
    if _inherited not in config.stash and _is_mentioned(config, config.option):
        config.stash[_early_flags] = _flags_in(config.option)
        _set_up_late(config)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    _refuse_late_flags(config)
    if _is_set_up not in config.stash and config.pluginmanager.has_plugin("dsession"):
        config.pluginmanager.register(_WorkersMarkers(config))


def pytest_collection_finish(session: pytest.Session) -> None:
    _refuse_late_flags(session.config)
    if _is_set_up not in session.config.stash and any("isolated" in item.keywords for item in session.items):
        _set_up_late(session.config)
