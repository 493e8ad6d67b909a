"""Keeping the supervisor told of what a session is doing, so that it can end a runaway and name it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import pytest

from pytest_isolate._linux import owner_tags
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model import display
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.levels import Achieved, Requirement
from pytest_isolate._model.options import DEFAULT_TIMEOUT_SECONDS, Policy
from pytest_isolate._plugins.coverage import SessionCoverage
from pytest_isolate._protocol import codec, control_messages, touch_log
from pytest_isolate._protocol.activity import MAX_NAME_CHARACTERS, Activity, OwnTest
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.layer_link import LAYER
from pytest_isolate._pytest_api import pytest_private, uncompiled
from pytest_isolate._session.deadline import OwnDeadline
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._session.reporting.results import Results
from pytest_isolate._session.restart.progress import Covered, Progress
from pytest_isolate._session.restart.restarter import RestartState

# A worker or controller may wait any time for the others.
_WAITING_FOR_XDIST = Activity("session", "waiting for xdist", None)
_SOURCES_PER_MESSAGE = 50
_CONFTEST_HOOKS = """
    pytest_configure pytest_sessionstart pytest_report_header pytest_collection_modifyitems
    pytest_collection_finish pytest_sessionfinish pytest_terminal_summary pytest_unconfigure
"""


class NoSupervisor:
    """What the runner needs of a supervisor, for a pytest that has none. Its reports carry the record."""

    descriptor: int | None = None

    def __init__(self) -> None:
        self._deadline = OwnDeadline()

    def on_test(self, item: pytest.Item, plan: Plan) -> None:
        self._deadline.start(plan.limits.timeout_seconds)

    def has_passed(self) -> bool:
        return self._deadline.has_passed()

    def on_test_end(self) -> None: ...

    def on_session_work(self, item: pytest.Item, plan: Plan) -> None: ...

    def before_own_tests(self) -> None: ...

    def after_tests(self) -> None: ...

    def pass_files(self, writer: int, living: Iterable[int]) -> None:
        """Without a supervisor, each child has a sandbox of its own."""

    def on_fixture(self, words: str) -> None: ...

    def on_debugger(self) -> None:
        self._deadline.start(None)

    def on_sources(self, sources: dict[str, bool]) -> None: ...

    def save_coverage(self, measured: SessionCoverage) -> None:
        measured.take_unsaved()

    def unmet(self, policy: Policy, achieved: Achieved) -> Requirement | None:
        return policy.unmet(achieved)

    def notes(self, achieved: Achieved, discarded: list[str]) -> dict[str, object]:
        """Attributes for a test's last report, which is all that reaches an xdist controller."""
        return {"isolation": {"achieved": codec.to_plain(achieved), "discarded": discarded}}

    def refuse(self, text: str, achieved: Achieved) -> dict[str, object]:
        return {"isolation": {"achieved": codec.to_plain(achieved), "discarded": [], "refusal": text}}


class Supervision(NoSupervisor):
    """Without a `restart_state`, only xdist can replace this pytest when a test ends it."""

    def __init__(
        self, config: pytest.Config, policy: Policy, link: ControlClient, restart_state: RestartState | None
    ) -> None:
        module_count = len(sys.modules)
        self._config, self.link, self._module_count = config, link, module_count
        self._seconds, self.descriptor = policy.limits.timeout_seconds, link.fileno()
        # Plugins may take long over their own reports, and a short timeout is not meant for them.
        self._between = Activity(
            "session",
            "in a hook of pytest's or a plugin's",
            self._seconds and max(self._seconds, DEFAULT_TIMEOUT_SECONDS),
        )
        self._current = self._between
        self._unmet: dict[bool, Requirement | None] = {}
        self._sources: dict[str, bool] = {}
        self._restart_state = restart_state
        self._progress = Progress(config, restart_state.progress) if restart_state else None
        self._has_run_own_test = False
        self._has_fresh_files, self._writer = policy.fresh_files, -1
        self._results = (
            Results(config, link, bool(restart_state and restart_state.death)) if link.keeps_report else None
        )
        if self._progress:
            config.pluginmanager.register(self._progress)
        if self._results:
            config.pluginmanager.register(self._results)
        self._sends_record = self._is_distributed = False
        pytest_private.around_conftest_imports(config, self._importing_conftest)
        link.announce(self._between)

    def pass_files(self, writer: int, living: Iterable[int]) -> None:
        """Call before a child or the session works. `living` are the children that have more to do."""
        if not self._has_fresh_files or writer == self._writer:
            return
        self._writer, own = writer, owner_tags.owner_in(owner_tags.tag_of())
        LAYER.put_down_to(own)
        if failure := self.link.pass_files(writer, [*living]):
            pytest.exit(display.printable(f"pytest-isolate: --isolate-files=fresh: {failure}"), EXIT_FAULT)
        LAYER.put_down_to(touch_log.RESTORER)
        LAYER.begin_turn(own)

    def after_tests(self) -> None:
        """So that the supervisor can name what the session's last tests shared."""
        if self._writer == control_messages.SESSION:
            self.link.pass_files(self._writer, [])

    def _relative(self, path: Path) -> str:
        return str(
            path.relative_to(self._config.rootpath) if path.is_relative_to(self._config.rootpath) else path
        )

    def _importing(self, path: Path) -> contextlib.AbstractContextManager[None]:
        name = self._relative(path)
        return self.link.doing(Activity(name, f"importing {name}", self._seconds))

    @contextlib.contextmanager
    def _importing_conftest(self, path: Path) -> Iterator[None]:
        """pytest writes no report at all if one of the first conftests fails."""
        __tracebackhide__ = True
        with self._importing(path):
            try:
                yield
            except Exception as error:
                if isinstance(error.__cause__, MemoryError):
                    self.link.tell_of_starvation()
                elif self._results:
                    self._results.note_conftest_error(self._relative(path), error)
                raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        with (
            self._importing(collector.path)
            if isinstance(collector, pytest.File)
            else contextlib.nullcontext()
        ):
            return (yield)

    def pytest_plugin_registered(self, plugin: object, plugin_name: str) -> None:
        if not plugin_name.endswith("conftest.py"):
            return
        name = self._relative(Path(plugin_name))
        for hook in _CONFTEST_HOOKS.split():
            for impl in getattr(self._config.pluginmanager.hook, hook).get_hookimpls():
                if impl.plugin is plugin and not pytest_private.is_wrapper(impl):
                    activity = Activity(name, f"in {hook} of {name}", self._seconds)
                    pytest_private.decorate(impl, functools.partial(self._announcing, activity))

    def _announcing(self, activity: Activity, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def announced(*arguments: object) -> object:
            __tracebackhide__ = True
            with self.link.doing(activity):
                return function(*arguments)

        return announced

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._sends_record = "isolate_sends_record" in getattr(self._config, "workerinput", ())
        self._is_distributed = hasattr(self._config, "workerinput") or self._config.pluginmanager.has_plugin(
            "dsession"
        )
        self.on_test_end()
        try:
            return (yield)
        finally:
            self._announce(self._between)

    def _announce(self, activity: Activity) -> None:
        self._current = activity
        self.link.announce(activity)

    def on_test(self, item: pytest.Item, plan: Plan) -> None:
        seconds = plan.limits.timeout_seconds
        self._announce(Activity(item.nodeid, f"running {item.nodeid}", seconds, in_child=True, is_test=True))

    def has_passed(self) -> bool:
        return self.link.is_overdue()

    def before_own_tests(self) -> None:
        """And before the fork server is made, as its children print into the same files."""
        if self._restart_state and not self._has_run_own_test:
            self._has_run_own_test = True
            pytest_private.capture_into(self._config, self._restart_state.capture)
            if self._progress:
                self._progress.start_writing()

    def on_own_test(self, item: pytest.Item, plan: Plan) -> None:
        test = None
        if self._restart_state or hasattr(self._config, "workerinput"):
            xfail_reason = pytest_private.expected_failure(item)
            test = OwnTest(plan.limits, xfail_reason and xfail_reason[:MAX_NAME_CHARACTERS], time.time())
        seconds = plan.limits.timeout_seconds or None
        self._announce(Activity(item.nodeid, f"running {item.nodeid}", seconds, test, is_test=True))

    def has_seen_earlier_tests(self, plugin: object) -> bool:
        return plugin is self._results or plugin is self._progress

    def save_coverage(self, measured: SessionCoverage) -> None:
        for plain in measured.take_unsaved():
            if self._progress:
                self._progress.save(Covered(plain))

    def on_test_end(self) -> None:
        """A death from here on is not the test's own."""
        self._announce(_WAITING_FOR_XDIST if self._is_distributed else self._between)

    def _seconds_for_fixtures(self, own: float | None) -> float | None:
        """A marker that gives its test longer means the test's fixtures too."""
        return own and self._seconds and max(own, self._seconds)

    def on_session_work(self, item: pytest.Item, plan: Plan) -> None:
        seconds = self._seconds_for_fixtures(plan.limits.timeout_seconds)
        self._announce(Activity(item.nodeid, f"preparing or finalising {item.nodeid}", seconds))

    def on_fixture(self, words: str) -> None:
        """Without `words`, the work on a wide fixture is over."""
        current = self._current
        seconds = self._seconds_for_fixtures(current.timeout_seconds)
        in_fixture = current._replace(words=words, timeout_seconds=seconds, test=None, is_test=False)
        self.link.announce(in_fixture if words else current)

    def on_exit(self) -> None:
        self._announce(self._between._replace(words="waiting for its threads and exit handlers"))

    def on_debugger(self) -> None:
        self.link.suspend_deadline()

    def pytest_enter_pdb(self) -> None:
        self.on_debugger()

    def on_sources(self, sources: dict[str, bool]) -> None:
        self._sources |= sources

    def send_sources(self) -> None:
        sources = self._sources | uncompiled.since(self._module_count)
        for rewritten in (False, True):
            paths = [
                str(path) for path, kind in sources.items() if kind == rewritten and len(str(path)) < 400
            ]
            for start in range(0, len(paths), _SOURCES_PER_MESSAGE):
                self.link.send(
                    control_messages.Sources(paths[start : start + _SOURCES_PER_MESSAGE], rewritten)
                )

    def unmet(self, policy: Policy, achieved: Achieved) -> Requirement | None:
        if achieved.cpu_limited not in self._unmet:
            self._unmet[achieved.cpu_limited] = policy.unmet(achieved)
        return self._unmet[achieved.cpu_limited]

    def notes(self, achieved: Achieved, discarded: list[str]) -> dict[str, object]:
        return super().notes(achieved, discarded) if self._sends_record else {}

    def refuse(self, text: str, achieved: Achieved) -> dict[str, object]:
        self.link.send(control_messages.Refusing(cpu_limited=achieved.cpu_limited))
        return super().refuse(text, achieved)
