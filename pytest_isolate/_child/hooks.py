"""The hooks that a child takes over, so that what pytest would log goes to the session instead."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import pytest

from pytest_isolate._child.assignment import Assignment, Wanted
from pytest_isolate._child.sender import Sender
from pytest_isolate._plugins import plugin_table
from pytest_isolate._protocol import channel
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._pytest_api import pytest_private, serialisation, stdlib_repair
from pytest_isolate._pytest_api.pytest_private import Impl

_SHORT_TEXT_CHARACTERS = 2**20


class _SessionMustBuild(BaseException):
    """Unwinds a set-up that has asked for a wide fixture which the session has not built."""


class ChildHooks:
    """`start_over` ends the child, asking the session for a fixture. `item` is the test that is running."""

    item: pytest.Item

    def __init__(
        self, assignment: Assignment, sender: Sender, start_over: Callable[[Wanted], NoReturn]
    ) -> None:
        self._assignment, self._sender, self._start_over = assignment, sender, start_over
        self.reserve: mmap.mmap | None = None
        self._config = config = assignment.session.config
        self._execute = pytest_private.hook_executor(config)
        self._junit = pytest_private.junit_writer(config)
        self._suite_properties_sent = len(pytest_private.suite_properties(config))
        self._set_up = assignment.set_up
        self._is_setting_up = False
        self.used_plugins: set[str] = set()
        self.may_start_over = self._is_start_logged = True
        self._keyword_count = 0
        hook = config.hook
        for caller, replacement in (
            (hook.pytest_runtest_logstart, self._on_start),
            (hook.pytest_runtest_setup, self._on_setup),
            (hook.pytest_fixture_setup, self._on_fixture),
            (hook.pytest_runtest_makereport, self._on_outcome),
            (hook.pytest_runtest_logreport, self._on_report),
            (hook.pytest_runtest_logfinish, self._on_finish),
            (hook.pytest_warning_recorded, self._on_warning),
        ):
            pytest_private.intercept(caller, replacement)
        if hasattr(hook, "pytest_enter_pdb"):
            pytest_private.intercept(hook.pytest_enter_pdb, self._on_debugger)

    def begin(self, item: pytest.Item) -> None:
        self.item, self._is_start_logged, self._keyword_count = item, True, len(item.keywords)

    def release_reserve(self) -> None:
        """Under an rlimit, this is the room in which a MemoryError can still be reported."""
        if self.reserve is not None:
            self.reserve.close()

    def _on_start(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        if not self._is_start_logged:
            self._sender.send(messages.RoundStarted(), wait=self._assignment.is_live)
        self._is_start_logged = False
        return []

    def _on_finish(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        self._sender.queue(messages.RoundFinished())
        return []

    def _on_warning(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        self._sender.queue(serialisation.pack_warning(arguments["warning_message"]))
        return []

    def _on_debugger(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        self._sender.send(messages.Debugging(), wait=True)
        return self._execute(name, impls, arguments, first)

    def _on_setup(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        done, self._set_up = self._set_up, None
        if done:
            impls = [*filter(None, (done.replaced_hooks.get(impl, impl) for impl in impls))]
        if done and done.error:
            impls = [
                pytest_private.implementation(_raiser(done.error)),
                *filter(pytest_private.is_wrapper, impls),
            ]
        self._is_setting_up = True
        try:
            return self._execute(name, impls, arguments, first)
        except _SessionMustBuild as need:
            self._start_over(need.args)
        finally:
            self._is_setting_up = self.may_start_over = False

    def _on_fixture(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        fixture, item = arguments["fixturedef"], self.item
        if plugin := plugin_table.gathering_through(fixture):
            self.used_plugins.add(plugin)
        if self._is_setting_up and self.may_start_over and self._assignment.is_the_sessions(item, fixture):
            definitions = pytest_private.definitions(item, fixture.argname)
            if fixture in definitions:
                wanted = fixture.argname, definitions.index(fixture)
                if wanted not in self._assignment.requested:
                    raise _SessionMustBuild(*wanted)
        return self._execute(name, impls, arguments, first)

    def _on_outcome(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        self._sender.exit_if_a_copy()
        if arguments["call"].excinfo:
            self.release_reserve()
        return stdlib_repair.make_report(
            arguments["call"], lambda: self._execute(name, impls, arguments, first)
        )

    def _on_report(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> list[object]:
        report, item, is_live = arguments["report"], self.item, self._assignment.is_live
        # Fixtures compare this before and after, to learn whether their test has failed.
        item.session.testsfailed += report.failed and not hasattr(report, "wasxfail")
        details = (
            pytest_private.expected_failure(item) if report.when == "setup" else None,
            pytest_private.failed_subtests(item) if report.when == "call" else 0,
            *(self._recorded_for_junit() if self._junit else ()),
        )
        if not is_live and details[0] is None and not any(details) and self._is_usual(report):
            self._sender.hold(messages.Passed(report.when, report.duration, report.start, report.stop))
            return []
        event = messages.Reported(serialisation.pack_report(self._config, report), *details)  # type: ignore[arg-type]
        frame = channel.frame(event)
        if len(frame) > channel.MAX_MESSAGE_BYTES // 4:
            shorter = serialisation.pack_report(self._config, report, _SHORT_TEXT_CHARACTERS)
            frame = channel.frame(event._replace(report=shorter))
        self._sender.queue_frame(frame)
        # Nothing of the test's runs between the teardown's report and our conclusion.
        if is_live or report.when != "teardown":
            self._sender.send(wait=is_live)
        return []

    def _is_usual(self, report: pytest.TestReport) -> bool:
        return (
            serialisation.is_bare(report)
            and not report.user_properties
            and len(report.keywords) == self._keyword_count
            and (report.nodeid, report.location) == (self.item.nodeid, self.item.location)
        )

    def _recorded_for_junit(self) -> tuple[tuple[tuple[str, str], ...], tuple[tuple[str, str], ...]]:
        added = pytest_private.suite_properties(self._config)[self._suite_properties_sent :]
        self._suite_properties_sent += len(added)
        return pytest_private.junit_attributes(self.item), tuple(
            (str(key), str(value)) for key, value in added
        )


def _raiser(error: BaseException) -> Callable[[], None]:
    def raise_again() -> None:
        __tracebackhide__ = True
        raise error

    return raise_again
