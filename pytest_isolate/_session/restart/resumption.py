"""A session that goes on where the last one died. The user sees one run, with one summary."""

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Generator
from typing import TypeGuard

import pluggy
import pytest

from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._plugins import coverage, known_plugins, rerunfailures, syrupy
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.control_messages import DeathFacts
from pytest_isolate._pytest_api import pytest_private, serialisation
from pytest_isolate._session.placement.planning import Planner
from pytest_isolate._session.reporting import notices
from pytest_isolate._session.reporting.attempt import Subject
from pytest_isolate._session.restart import dead_tests, progress, restarter
from pytest_isolate._session.restart.restarter import RestartState

_MAX_OUTPUT_BYTES = 2**20


class Resumption:
    """`has_seen_them` tells the plugins whose record of the earlier tests has outlived the session.

    Once it has collected and caught up, it stands by and lets a fork run the tests. A further death then
    costs neither a collection nor the replay of all that came before.
    """

    def __init__(
        self,
        config: pytest.Config,
        restart_state: RestartState,
        planner: Planner,
        link: ControlClient,
        has_seen_them: Callable[[object], bool],
        touches: Touches,
    ) -> None:
        assert restart_state.death is not None
        self._config, self._restart_state, self._link = config, restart_state, link
        self._planner, self._has_seen_them, self._touches = planner, has_seen_them, touches
        self._measured = coverage.Measurements()
        self._rounds: Counter[str] = Counter()
        self._plugins_that_forgot: set[str] = set()
        self._muting = contextlib.ExitStack()
        config.add_cleanup(self._muting.close)
        self._learn_of(restart_state.death, progress_read=0)

    def _learn_of(self, death: DeathFacts, progress_read: int) -> None:
        self._death = death
        self._entries = progress.read(self._restart_state.progress, progress_read)
        self._output = [
            (name, text)
            for name, file in zip(("stdout", "stderr"), self._restart_state.capture, strict=True)
            if (text := _take_text(file))
        ]
        self._finished: list[pytest.Item] = []
        self._dead: pytest.Item | None = None
        self._is_recognised = False

    def _mute(self) -> None:
        self._muting.enter_context(pytest_private.terminal_diverted(self._config, io.StringIO()))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.log_file_mode = "a"
        # pytest would take the earlier failures for errors in collection, which the first session got past.
        config.option.continue_on_collection_errors = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        self._mute()
        result = yield
        pytest_private.continue_run(self._config, self._restart_state.started)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        """Only now, when --lf and its kind have chosen as they did the first time."""
        self._pass_over_earlier_tests(session)
        return (yield)

    def _pass_over_earlier_tests(self, session: pytest.Session) -> None:
        waiting = Counter(entry.nodeid for entry in self._entries if _ends_a_test(entry))
        remaining = []
        for item in session.items:
            if waiting[item.nodeid] > 0:
                waiting[item.nodeid] -= 1
                self._finished.append(item)
            elif self._dead is None and dead_tests.is_named(item.nodeid, self._death):
                self._dead = item
            else:
                remaining.append(item)
        # Were the tests named anew each time, there would be no end to the restarts.
        self._is_recognised = self._dead is not None and not waiting.total()
        session.items[:] = remaining
        passed_over = [*self._finished, *filter(None, [self._dead])]
        hook = self._config.hook.pytest_deselected
        impls = [impl for impl in hook.get_hookimpls() if impl.plugin_name != "terminalreporter"]
        pytest_private.hook_executor(self._config)(hook.name, impls, {"items": passed_over}, False)

    def resume(self, session: pytest.Session, may_stand_by: bool) -> None:
        """Returns in the process that is to run the remaining tests."""
        session.testscollected += len(self._finished) + 1
        identity = processes.identity()
        try:
            self._catch_up(session)
            while may_stand_by and session.items:
                pytest_private.flush_terminal(self._config)
                progress_read = os.fstat(self._restart_state.progress).st_size
                if (death := restarter.fork_session(self._link, self._restart_state)) is None:
                    processes.take_place_of(identity)
                    return
                self._link.take_over()
                self._learn_of(death, progress_read)
                self._mute()
                self._pass_over_earlier_tests(session)
                self._catch_up(session)
        finally:
            self._measured.hand_to_coverage()

    def _catch_up(self, session: pytest.Session) -> None:
        self._replay()
        self._report_the_death(session)
        syrupy.keep_snapshots_of(self._config, [*self._finished, *filter(None, [self._dead])])
        if not self._is_recognised:
            raise session.Interrupted("the tests were collected under other names, so the run cannot go on")
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)

    def _call_recorders(self, hook: pluggy.HookCaller, **arguments: object) -> None:
        """Any other plugin would take the earlier tests for ones that ran and did nothing."""
        impls = [
            impl
            for impl in hook.get_hookimpls()
            if pytest_private.package_of(impl) == "_pytest" or known_plugins.is_recorder(impl)
            if not self._has_seen_them(impl.plugin)
        ]
        pytest_private.hook_executor(self._config)(hook.name, impls, arguments, False)

    def _replay(self) -> None:
        config, hooks = self._config, self._config.hook
        items = {item.nodeid: item for item in self._finished}
        for entry in self._entries:
            reports: list[pytest.TestReport] = []
            match entry:
                case progress.Passed() if entry.nodeid in items:
                    reports = [*entry.reports(items[entry.nodeid])]
                case progress.SavedRound():
                    self._rounds[entry.nodeid] += 1
                    reports = [serialisation.unpack_report(config, one) for one in entry.serialised_reports]
                case progress.CaughtWarning():
                    message = serialisation.unpack_warning(entry.warned)
                    self._call_recorders(
                        hooks.pytest_warning_recorded,
                        warning_message=message,
                        when="runtest",
                        nodeid=entry.nodeid,
                        location=None,
                    )
                case progress.Covered():
                    self._measured.add_plain(entry.measurements)
            if reports:
                self._call_recorders(
                    hooks.pytest_runtest_logstart, nodeid=reports[0].nodeid, location=reports[0].location
                )
            for report in reports:
                self._call_recorders(hooks.pytest_runtest_logreport, report=report)

    def _report_the_death(self, session: pytest.Session) -> None:
        item, hooks = self._dead, self._config.hook
        subject = Subject.of(item) if item else dead_tests.subject_named(self._death.name)
        # The last session has shown that it started.
        self._call_recorders(hooks.pytest_runtest_logstart, nodeid=subject.nodeid, location=subject.location)
        self._muting.close()
        attempt = dead_tests.attempt_that_died(
            subject,
            self._death,
            self._link.sandbox_facts,
            self._touches,
            self._output,
        )
        sharing = self._planner.sharing
        for one in self._finished:
            self._plugins_that_forgot.update(sharing.plugins_used_by(one), sharing.owners_of_hooks(one))
        notices.attach(attempt.phases["teardown"], [notices.restarted(sorted(self._plugins_that_forgot))])
        self._rounds[subject.nodeid] += 1
        if (
            item
            and self._is_recognised
            and rerunfailures.repeats_crash(item, attempt.phases["call"], self._rounds[subject.nodeid])
        ):
            attempt.turn_into_rerun()
            session.items.insert(0, item)
            self._dead = None
        for report in attempt.reports:
            (item.ihook if item else hooks).pytest_runtest_logreport(report=report)
        hooks.pytest_runtest_logfinish(nodeid=subject.nodeid, location=subject.location)


def _ends_a_test(entry: progress.Entry) -> TypeGuard[progress.Passed | progress.SavedRound]:
    return isinstance(entry, progress.Passed) or (
        isinstance(entry, progress.SavedRound) and not entry.is_repeated
    )


def _take_text(descriptor: int) -> str:
    """The end of what the dead test had printed."""
    size = os.fstat(descriptor).st_size
    start = max(0, size - _MAX_OUTPUT_BYTES)
    text = os.pread(descriptor, size - start, start).decode(errors="replace")
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return serialisation.truncation_notice(start) + text if start else text
