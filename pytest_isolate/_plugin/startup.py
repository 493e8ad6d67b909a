"""Deciding what this pytest is: a supervisor, a client of one, or a host to marked tests.

Each role's modules are imported only once it is chosen. That saves time, and most of them need a Unix.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

import pytest

from pytest_isolate import _configuration, _unrewritten
from pytest_isolate._model import display, levels, options
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, flag
from pytest_isolate._model.errors import EXIT_FAULT, BadValue, Fault
from pytest_isolate._model.options import Policy
from pytest_isolate._plugins import ides, known_plugins, xdist
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.reporting.summary import Summary
from pytest_isolate._supervisor.result.result_file import ResultFile

_mode = pytest.StashKey[str | None]()
_summary = pytest.StashKey[Summary]()
_UNDER_DEBUGGER = levels.Achieved(levels.nothing("a debugger started pytest", "run it without the debugger"))


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise pytest.UsageError(display.printable(f"pytest-isolate: {error}")) from None


def _policy_of(config: pytest.Config, result_file: ResultFile) -> Policy:
    settings = [*_configuration.from_project(config), *_configuration.from_caller(config)]
    known = config.known_args_namespace
    if not (
        pytest_private.is_xdist_worker() or hasattr(config, "workerinput") or known.help or known.version
    ):
        result_file.claim(settings, str(config.rootpath))
    policy = options.resolve(settings)
    if policy.has_candidate and not (known.help or known.version):
        raise BadValue(
            "--isolate-patch and --isolate-trusted must take effect before pytest reads its config, "
            "so give them to `pytest-isolate run`"
        )
    config.stash[_mode] = policy.mode
    return policy if policy.mode == "off" or not levels.can_fork() else ides.with_test_panel(config, policy)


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


def before_conftests(
    config: pytest.Config,
    arguments: list[str],
    inherited: Mapping[str, str],
    allow_interrupts: Callable[[], None],
) -> int | None:
    """Returns an exit status if the whole run has taken place, and None if this pytest is to go on."""
    can_fork = levels.can_fork()
    result_file = ResultFile()
    try:
        with _as_usage_error(), result_file.covering_failures():
            if can_fork and (control_folder := os.environ.get(SUPERVISOR_VARIABLE)):
                with _unrewritten():
                    from pytest_isolate._plugin import joining
                _refuse_misfits()
                _configuration.give_back_path(config, arguments)
                config.stash[_mode] = "auto"
                joining.join(config, control_folder)
                return None
            policy = _policy_of(config, result_file)
            if can_fork and policy.mode not in (None, "off"):
                with _unrewritten():  # before interrupts are allowed, as an import can swallow one
                    from pytest_isolate._plugin import supervision
            allow_interrupts()
            _configuration.give_back_path(config, arguments)
            if policy.mode == "off":
                _record_only(config, policy, result_file)
                return None
            if policy.mode is None or _obstacle() or pytest_private.is_xdist_worker():
                _stay_on_host(config, policy, inherited, result_file)
                return None
            _refuse_misfits()
            known_plugins.refuse_marker_rival(config)
            if xdist.has_remote_workers(config):
                _control_remote_workers(config, policy, result_file)
                return None
            return supervision.supervise(config, arguments, policy, result_file)
    except Fault as fault:
        display.say(str(fault))
        return EXIT_FAULT


def without_supervisor(config: pytest.Config, inherited: Mapping[str, str]) -> None:
    try:
        result_file = ResultFile()
        with _as_usage_error(), result_file.covering_failures():
            policy = _policy_of(config, result_file)
            if policy.mode == "off":
                _record_only(config, policy, result_file)
            else:
                _stay_on_host(config, policy, inherited, result_file)
    except Fault as fault:
        pytest.exit(f"pytest-isolate: {fault}", EXIT_FAULT)


def _recorder(
    config: pytest.Config,
    policy: Policy,
    summary: Summary,
    result_file: ResultFile,
    can_isolate: bool = True,
) -> object:
    with _unrewritten():
        from pytest_isolate._session.reporting.unsupervised import Recorder
    return Recorder(config, policy, summary, result_file, can_isolate)


def _record_only(config: pytest.Config, policy: Policy, result_file: ResultFile) -> None:
    """Isolation is off, but a result was asked for all the same."""
    if result_file.is_wanted or policy.expect:
        waived = policy._replace(mode=None, required=levels.Requirement())
        config.pluginmanager.register(
            _recorder(config, waived, Summary(config, waived, None, []), result_file)
        )


def _refuse_changes(policy: Policy) -> None:
    if policy.changes:
        raise BadValue(
            "--isolate-changes needs the whole run in one sandbox: pass --isolate, with no remote workers"
        )


def _obstacle() -> levels.Achieved | None:
    """Why no test can be isolated. A fork would lose a debugger's threads, and the walls cut its socket."""
    if not levels.can_fork():
        return levels.WITHOUT_FORK
    return _UNDER_DEBUGGER if ides.is_debugged() else None


def _stay_on_host(
    config: pytest.Config, policy: Policy, inherited: Mapping[str, str], result_file: ResultFile
) -> None:
    _refuse_changes(policy)
    is_controller = xdist.has_workers(config) and not pytest_private.is_xdist_worker()
    obstacle = _obstacle()
    wants_private = policy.workers == "private" and obstacle is not _UNDER_DEBUGGER
    if wants_private and is_controller and not hasattr(config, "workerinput"):
        raise BadValue(
            "--isolate-workers=private needs the whole run in namespaces: pass --isolate, on Linux"
        )
    _refuse_misfits()
    known_plugins.refuse_marker_rival(config)
    # The summary says that these apply to marked tests. The recorder names those that apply to none.
    applied = tuple(one for one in policy.settings if one.name not in options.OF_SUPERVISOR)
    summary = config.stash[_summary] = Summary(config, policy._replace(settings=applied), obstacle, [])
    config.pluginmanager.register(summary)
    config.pluginmanager.register(_recorder(config, policy, summary, result_file, can_isolate=not obstacle))
    if not obstacle:
        with _unrewritten():
            from pytest_isolate._plugin import marked_tests
        marked_tests.sandbox_each_child(config, policy, inherited)


def _control_remote_workers(config: pytest.Config, policy: Policy, result_file: ResultFile) -> None:
    from pytest_isolate._plugin.remote_workers import RemoteWorkers

    _refuse_changes(policy)
    if "socket" in xdist.gateway_kinds(config):
        raise BadValue(
            "a --tx socket= worker is running already, so it cannot be started inside a sandbox. "
            "Use --tx ssh=HOST, or -n for local workers"
        )
    summary = Summary(config, policy, None, [])
    for plugin in (
        summary,
        _recorder(config, policy, summary, result_file),
        RemoteWorkers(config, policy, summary),
    ):
        config.pluginmanager.register(plugin)


def catch_up(config: pytest.Config, reports: list[pytest.TestReport]) -> None:
    """Show the summary the reports that came before it existed."""
    for report in reports if _summary in config.stash else ():
        config.stash[_summary].pytest_runtest_logreport(report)
