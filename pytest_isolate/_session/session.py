"""A pytest inside the walls: the session that the supervisor forked, or one that joins it later."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from pytest_isolate import _configuration
from pytest_isolate._child import interrupted_calls
from pytest_isolate._child.after_fork import process_exit
from pytest_isolate._child.shutdown import Garbage
from pytest_isolate._explain.hints import Hints
from pytest_isolate._explain.skips import Skips
from pytest_isolate._explain.touches import Imports, Touches
from pytest_isolate._linux import owner_tags, processes
from pytest_isolate._model import display, options
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, WITH_FILES, flag
from pytest_isolate._model.errors import EXIT_FAULT, EXIT_SESSION_ENDED
from pytest_isolate._model.network import has_loopback
from pytest_isolate._model.options import Policy, Setting
from pytest_isolate._plugins import coverage, requested_writes, rerunfailures, xdist
from pytest_isolate._protocol import codec, control_messages
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.forking.fork_spawner import ForkSpawner
from pytest_isolate._session.placement import planning
from pytest_isolate._session.reporting.summary import Summary
from pytest_isolate._session.restart import restarter
from pytest_isolate._session.restart.dead_tests import WorkerDeaths
from pytest_isolate._session.restart.restarter import RestartState
from pytest_isolate._session.restart.resumption import Resumption
from pytest_isolate._session.runner import Runner
from pytest_isolate._session.supervision import Supervision


class Session:
    """`foreign` descriptors belong to xdist, and are closed to children."""

    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        link: ControlClient,
        foreign: set[int],
        notices: list[str],
        restart_state: RestartState | None,
    ) -> None:
        self._config, self._policy, self._link = config, policy, link
        self._control_folder = os.environ.get(SUPERVISOR_VARIABLE)
        sandbox_facts = link.sandbox_facts
        worker = os.environ.get("PYTEST_XDIST_WORKER", "")  # the config has no workerinput yet
        owner_tags.join_run(os.fstat(link.touch_log.descriptor).st_ino, worker)
        link.send(
            control_messages.Chose(scope=policy.scope, junit=policy.junit, require=str(policy.required))
        )
        if prefix := getattr(config.known_args_namespace, "junitprefix", None):
            link.send(control_messages.JUnitPrefix(prefix))
        child_handle.trace_into(link.trace)
        self._supervision = Supervision(config, policy, link, restart_state)
        has_network = sandbox_facts.achieved.mechanisms["network"].name == "none"
        vet = functools.partial(
            planning.vet_against_session, policy, sandbox_facts.hidden_variables, has_network
        )
        self._planner = planning.Planner(config, policy, vet, is_unread=link.default_scope == "session")
        notices = [*notices, *sandbox_facts.notices]
        project = os.path.realpath(config.rootpath).removeprefix(sandbox_facts.copy_root)
        accepted = Accepted(policy.accept, project, *sandbox_facts.homes[:1])
        self._summary = Summary(config, policy, sandbox_facts.achieved, notices, accepted)
        self._summary.ask_discarded, self._summary.copy_root = link.discarded, sandbox_facts.copy_root
        touches = Touches(link.touch_log, project, sandbox_facts.homes, accepted)
        if not sandbox_facts.unwatched:
            interrupted_calls.repeat_once_signals_are_handled()
            touches.log_failed_lookups()
        self._summary.touched.ask_others = touches.of_others
        self._summary.touched.note = lambda entry: os.write(link.journal, b"\n%b\n" % codec.encode(entry))
        self._summary.touched.is_log_full = lambda: link.touch_log.is_full
        runner = Runner(config, policy, self._planner, ForkSpawner(link, foreign, touches), self._supervision)
        for plugin in (self, self._supervision, self._summary, runner, Imports(config, touches)):
            config.pluginmanager.register(plugin)
        requested_writes.register(config, sandbox_facts, link.touch_log)
        hints = Hints(config, link.is_on_host, accepted)
        config.pluginmanager.register(hints)
        hidden = hints.watch_session(sandbox_facts)
        if link.is_on_host("/"):  # a tree under `run` must not learn what the host has
            config.pluginmanager.register(Skips(hidden, touches, link.is_on_host))
        if restart_state and restart_state.death:
            has_seen = self._supervision.has_seen_earlier_tests
            runner.resumption = Resumption(config, restart_state, self._planner, link, has_seen, touches)
            config.pluginmanager.register(runner.resumption)
        if xdist.has_workers(config):
            if policy.workers == "private" and not pytest_private.is_xdist_worker():
                from pytest_isolate._session.private_workers import PrivateWorkers

                config.pluginmanager.register(PrivateWorkers(config, sandbox_facts))
            config.pluginmanager.register(WorkerDeaths(config, link, touches))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        is_remote = "isolate_sends_record" in getattr(config, "workerinput", ())
        self._summary.has_own_sandbox = is_remote or "isolate_private" in getattr(config, "workerinput", ())
        if is_remote:
            config.option.basetemp = None  # the controller's is outside our walls
        if is_remote or not has_loopback(self._link.sandbox_facts.achieved.mechanisms["network"]):
            rerunfailures.do_without_loopback(config)
        given = config.option.basetemp and os.path.realpath(config.option.basetemp)
        config.option.basetemp = self._link.sandbox_facts.redirects.get(given, config.option.basetemp)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self) -> None:
        self._check_fresh_files()
        # pytest has just pointed faulthandler at the terminal.
        child_handle.trace_into(self._link.trace)
        if root := self._link.sandbox_facts.copy_root:
            self._show_paths_without(root)

    def _check_fresh_files(self) -> None:
        policy, config = self._policy, self._config
        if not policy.fresh_files or hasattr(config, "workerinput"):
            return
        if policy.scope == "session":
            raise pytest.UsageError(
                "pytest-isolate: --isolate-files=fresh needs children, and --isolate-scope=session has none; "
                "pass --isolate-scope=auto"
            )
        if xdist.has_workers(config) and policy.workers != "private":
            raise pytest.UsageError(
                "pytest-isolate: --isolate-files=fresh cannot hold for xdist workers that share their files; "
                "pass --isolate-workers=private, which needs namespaces, or -n 0"
            )

    def _show_paths_without(self, copy_root: str) -> None:
        """The copy will be gone when someone follows a path."""
        if self._config.pluginmanager.has_plugin("terminalreporter"):
            writer: Any = self._config.get_terminal_writer()
            write = writer.write
            writer.write = lambda text, **markup: write(text.replace(copy_root, ""), **markup)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        # Only workers may join. A pytest that a test starts is that test's own business.
        if not self._config.pluginmanager.has_plugin("dsession"):
            os.environ.pop(SUPERVISOR_VARIABLE, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Run nothing if it is known already that a test would fall short."""
        achieved, required = self._link.sandbox_facts.achieved, self._policy.required
        limited = achieved._replace(cpu_limited=True)
        if hasattr(self._config, "workerinput") or not required.unmet(limited):
            return None
        short = "this run" if required.unmet(achieved) else None
        for item in () if short else session.items:
            if (plan := self._planner.plans.get(item)) and plan.limits.cpu_cores:
                short, achieved = item.nodeid, limited
                break
        if short:
            self._summary.refusal = display.refusal(required, achieved, short)
            self._supervision.refuse(self._summary.refusal, achieved)
        return True if short else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        result = yield
        # Some suites leave by os._exit from here on, to get past threads that never end.
        self._link.send(control_messages.Finished())
        return result

    def part(self) -> None:
        """For a pytest that joined, and whose process goes on."""
        if not isinstance(sys.exc_info()[1], SystemExit):
            self._supervision.send_sources()
            self._link.send(control_messages.Finished())
        child_handle.stop_tracing()
        self._link.close()
        if self._control_folder:
            os.environ[SUPERVISOR_VARIABLE] = self._control_folder


class ForkedSession(Session):
    """A caller of pytest.main() gets its one return in the supervisor, so this must never return."""

    def __init__(self, config: pytest.Config, policy: Policy, link: ControlClient) -> None:
        process_exit.disown_handlers()
        restart_state = None if xdist.has_workers(config) else restarter.fork_sessions(link)
        self._coverage, self._garbage = coverage.Diversion(), Garbage()
        self._has_started = False
        config.add_cleanup(self._leave_if_start_failed)
        super().__init__(config, policy, link, set(), [], restart_state)

    def _leave_if_start_failed(self) -> None:
        if not self._has_started:
            self._leave(sys.exc_info()[1] or 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._has_started = True
        outcome: object
        try:
            try:
                outcome = yield from super().pytest_cmdline_main(config)
            finally:
                pytest_private.unconfigure(config)
        except BaseException as error:
            outcome = error
        self._leave(outcome)

    def _leave(self, outcome: object) -> NoReturn:
        status = EXIT_FAULT
        try:
            if isinstance(outcome, SystemExit):
                status = outcome.code if isinstance(outcome.code, int) else int(outcome.code is not None)
            else:
                status = _status_of(outcome)
                self._supervision.on_exit()
                with contextlib.suppress(KeyboardInterrupt):
                    process_exit.end_session()
                    self._garbage.close_files()
                self._coverage.save(self._link.coverage)
                self._supervision.send_sources()
                self._link.send(control_messages.Finished())
        finally:
            with contextlib.suppress(BaseException):
                processes.flush_streams()
            processes.exit_now(status & 0xFF)


def _status_of(outcome: object) -> int:
    if not isinstance(outcome, BaseException):
        return outcome if isinstance(outcome, int) else 0
    try:
        return pytest_private.status_for(outcome)
    except BaseException:
        traceback.print_exception(outcome)
        return EXIT_SESSION_ENDED if isinstance(outcome, KeyboardInterrupt) else 1


def join(config: pytest.Config, control_folder: str, is_worker: bool, foreign: set[int]) -> None:
    """The walls and ceilings are the supervisor's. This pytest chooses only what happens within them."""
    link = ControlClient.join(
        control_folder, is_worker, None if is_worker else _configuration.report_names(config)
    )
    try:
        project, caller = _configuration.from_project(config), _configuration.from_caller(config)
        # An @FILE has no effect here, and may be hidden.
        own = options.resolve(one for one in (*project, *caller) if one.name not in WITH_FILES)
        operator = options.resolve(link.settings)

        def per_child(settings: list[Setting]) -> list[Setting]:
            return [setting for setting in settings if setting.name in options.PER_CHILD]

        # A worker has the controller's command line, whose place in the order the supervisor has settled.
        later = [] if is_worker else per_child(caller)
        policy = options.resolve([*per_child(project), *link.settings, *later])
        is_settled = is_worker or operator.waives_requirement()
        required = operator.required if is_settled else operator.required.together_with(own.required)
    except BaseException:
        link.send(control_messages.Finished())
        link.close()
        raise
    ignored = {
        flag(setting.name)
        for setting in (*project, *caller)
        if setting.name not in (*options.PER_CHILD, "mode", "require")
    }
    notices = (
        [f"{', '.join(sorted(ignored))}: ignored here, give it to `pytest-isolate run`"] if ignored else []
    )
    # A program that calls pytest.main() would lose its threads in a fork, and must get only one return.
    can_restart = pytest_private.is_whole_program() and not xdist.has_workers(config)
    restart_state = restarter.fork_sessions(link) if can_restart else None
    policy = policy._replace(required=required, mode=policy.mode or "auto", accept=link.accepted)
    policy = policy._replace(fail_on=(*policy.fail_on, *operator.fail_on))  # a later `none` is the tree's
    if not policy.gives("scope"):
        policy = policy._replace(scope=link.default_scope)
    session = Session(config, policy, link, foreign, notices, restart_state)
    config.add_cleanup(session.part)
