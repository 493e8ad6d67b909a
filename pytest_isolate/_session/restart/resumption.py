"""A session that goes on where the last one died. The user sees one run, with one summary."""

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Generator
from typing import TypeGuard

import pluggy
import pytest

from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux.unpatched import os
from pytest_isolate._plugins import coverage, known_plugins, rerunfailures, syrupy
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._pytest_api import pytest_private, serialisation
from pytest_isolate._session.placement.planning import Planner
from pytest_isolate._session.reporting import notices
from pytest_isolate._session.reporting.attempt import Subject
from pytest_isolate._session.restart import dead_tests, progress
from pytest_isolate._session.restart.restarter import RestartState

_MAX_OUTPUT_BYTES = 2**20


class Resumption:
    """`has_seen_them` tells the plugins whose record of the earlier tests has outlived the session."""

    def __init__(
        self,
        config: pytest.Config,
        restart_state: RestartState,
        planner: Planner,
        sandbox_facts: SandboxFacts,
        has_seen_them: Callable[[object], bool],
        touches: Touches,
    ) -> None:
        assert restart_state.death is not None
        self._config, self._restart_state, self._death = config, restart_state, restart_state.death
        self._planner, self._sandbox_facts, self._has_seen_them = planner, sandbox_facts, has_seen_them
        self._touches = touches
        self._entries = progress.read(restart_state.progress)
        self._output = [
            (name, text)
            for name, file in zip(("stdout", "stderr"), restart_state.capture, strict=True)
            if (text := _take_text(file))
        ]
        self._finished: list[pytest.Item] = []
        self._dead: pytest.Item | None = None
        self._is_recognised = False
        self._muting = contextlib.ExitStack()
        config.add_cleanup(self._muting.close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.log_file_mode = "a"
        # pytest would take the earlier failures for errors in collection, which the first session got past.
        config.option.continue_on_collection_errors = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        self._muting.enter_context(pytest_private.terminal_diverted(self._config, io.StringIO()))
        result = yield
        pytest_private.continue_run(self._config, self._restart_state.started)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        """Only now, when --lf and its kind have chosen as they did the first time."""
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
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        session.testscollected += len(self._finished) + 1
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
        measured = coverage.Measurements()
        for entry in self._entries:
            reports: list[pytest.TestReport] = []
            match entry:
                case progress.Passed() if entry.nodeid in items:
                    reports = [*entry.reports(items[entry.nodeid])]
                case progress.SavedRound():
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
                    measured.add_plain(entry.measurements)
            if reports:
                self._call_recorders(
                    hooks.pytest_runtest_logstart, nodeid=reports[0].nodeid, location=reports[0].location
                )
            for report in reports:
                self._call_recorders(hooks.pytest_runtest_logreport, report=report)
        measured.hand_to_coverage()

    def _report_the_death(self, session: pytest.Session) -> None:
        item, hooks = self._dead, self._config.hook
        subject = Subject.of(item) if item else dead_tests.subject_named(self._death.name)
        # The last session has shown that it started.
        self._call_recorders(hooks.pytest_runtest_logstart, nodeid=subject.nodeid, location=subject.location)
        self._muting.close()
        attempt = dead_tests.attempt_that_died(
            subject,
            self._death,
            self._sandbox_facts,
            self._touches,
            self._output,
        )
        notices.attach(attempt.phases["teardown"], [notices.restarted(self._plugins_that_forgot())])
        crashes = 1 + sum(
            isinstance(entry, progress.SavedRound) and entry.nodeid == subject.nodeid
            for entry in self._entries
        )
        if (
            item
            and self._is_recognised
            and rerunfailures.repeats_crash(item, attempt.phases["call"], crashes)
        ):
            attempt.turn_into_rerun()
            session.items.insert(0, item)
            self._dead = None
        for report in attempt.reports:
            (item.ihook if item else hooks).pytest_runtest_logreport(report=report)
        hooks.pytest_runtest_logfinish(nodeid=subject.nodeid, location=subject.location)

    def _plugins_that_forgot(self) -> list[str]:
        sharing = self._planner.sharing
        return sorted(
            {
                name
                for item in self._finished
                for name in (*sharing.plugins_used_by(item), *sharing.owners_of_hooks(item))
            }
        )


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
