"""Deciding what this pytest is: a supervisor, a client of one, or a host to marked tests."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private
from pytest_isolate._model import display, levels, options
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, flag
from pytest_isolate._model.errors import EXIT_FAULT, BadValue, Fault
from pytest_isolate._model.options import Policy
from pytest_isolate._session import configuration
from pytest_isolate._session.summary import Summary
from pytest_isolate._session.unsupervised import Recorder

_mode = pytest.StashKey[str | None]()
_summary = pytest.StashKey[Summary]()


def import_what_this_platform_runs() -> Any:
    """Everything beyond this module needs a Unix."""
    return importlib.import_module("pytest_isolate._plugin.supervision") if levels.can_fork() else None


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise pytest.UsageError(display.printable(f"pytest-isolate: {error}")) from None


def _policy_of(config: pytest.Config) -> Policy:
    policy = options.resolve([*configuration.from_project(config), *configuration.from_caller(config)])
    config.stash[_mode] = policy.mode
    return policy


def refuse_late_flags(config: pytest.Config, late: dict[str, object]) -> None:
    """`late` holds the values that have appeared in pytest's options since we read them."""
    mode = config.stash.get(_mode, None)
    if late.get("mode") == "off" or (mode and late.get("mode") in ("auto", True, mode)):
        del late["mode"]
    if late and mode != "off":
        raise pytest.UsageError(
            f"pytest-isolate: a plugin or a conftest set {', '.join(map(flag, late))} "
            "too late to take effect. Give it on the command line, in the config file or in PYTEST_ADDOPTS"
        )


def _refuse_misfits() -> None:
    if missing := pytest_private.misfits():
        raise Fault(
            f"this release does not work with pytest {pytest.__version__}, which lacks {', '.join(missing)}. "
            "Upgrade pytest-isolate, install an older pytest, or pass --isolate=off"
        )


def before_conftests(config: pytest.Config, arguments: list[str], inherited: Mapping[str, str]) -> int | None:
    """Returns an exit status if the whole run has taken place, and None if this pytest is to go on."""
    launching = import_what_this_platform_runs()
    try:
        with _as_usage_error():
            configuration.give_back_path(config, arguments)
            if launching and (control_folder := os.environ.get(SUPERVISOR_VARIABLE)):
                _refuse_misfits()
                config.stash[_mode] = "auto"
                launching.join(config, control_folder)
                return None
            policy = _policy_of(config)
            if policy.mode == "off":
                return None
            is_informational = config.known_args_namespace.help or config.known_args_namespace.version
            if policy.mode is None or not launching or pytest_private.is_xdist_worker():
                _stay_on_host(config, policy, inherited)
                return None
            _refuse_misfits()
            known_plugins.refuse_marker_rival(config)
            if configuration.has_remote_workers(config):
                _control_remote_workers(config, policy)
                return None
            if (problem := known_plugins.ide_problem()) and not is_informational:
                raise BadValue(problem)
            status: int | None = launching.supervise(config, arguments, policy)
            return status
    except Fault as fault:
        display.say(str(fault))
        return EXIT_FAULT


def without_supervisor(config: pytest.Config, inherited: Mapping[str, str]) -> None:
    try:
        with _as_usage_error():
            policy = _policy_of(config)
            if policy.mode != "off":
                _stay_on_host(config, policy, inherited)
    except Fault as fault:
        pytest.exit(f"pytest-isolate: {fault}", EXIT_FAULT)


def _stay_on_host(config: pytest.Config, policy: Policy, inherited: Mapping[str, str]) -> None:
    launching = import_what_this_platform_runs()
    _refuse_misfits()
    known_plugins.refuse_marker_rival(config)
    notices = [*filter(None, [known_plugins.ide_notice()])]
    summary = config.stash[_summary] = Summary(
        config, policy, None if launching else levels.WITHOUT_FORK, notices
    )
    config.pluginmanager.register(summary)
    config.pluginmanager.register(Recorder(config, policy, summary, can_isolate=launching is not None))
    if launching:
        launching.sandbox_each_child(config, policy, inherited)


def _control_remote_workers(config: pytest.Config, policy: Policy) -> None:
    from pytest_isolate._plugin.remote_workers import RemoteWorkers

    if "socket" in configuration.gateway_kinds(config):
        raise BadValue(
            "a --tx socket= worker is running already, so it cannot be started inside a sandbox. "
            "Use --tx ssh=HOST, or -n for local workers"
        )
    summary = Summary(config, policy, None, [])
    for plugin in (summary, Recorder(config, policy, summary), RemoteWorkers(config, policy, summary)):
        config.pluginmanager.register(plugin)


def catch_up(config: pytest.Config, reports: list[pytest.TestReport]) -> None:
    """Show the summary the reports that came before it existed."""
    for report in reports if _summary in config.stash else ():
        config.stash[_summary].pytest_runtest_logreport(report)
