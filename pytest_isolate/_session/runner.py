"""The session's side of each isolated test: wide fixtures, a child, then the reports."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pytest

from pytest_isolate._compat import coverage, neighbours, pytest_private, serialisation
from pytest_isolate._compat.pytest_private import Impl
from pytest_isolate._model import display
from pytest_isolate._model.errors import BadValue, Fault, Unavailable
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Ending
from pytest_isolate._session.attempt import Attempt
from pytest_isolate._session.child_handle import Spawner
from pytest_isolate._session.child_monitor import ChildMonitor
from pytest_isolate._session.child_pool import ChildPool, ForkedChild
from pytest_isolate._session.planning import Plan, Planner
from pytest_isolate._session.prefork import Prefork
from pytest_isolate._session.supervision import NoSupervisor
from pytest_isolate._session.wide_fixtures import SessionSetUp, Wanted, WideFixtures

_PROTOCOL = "pytest_runtest_protocol"
_MAX_RESTARTS = 100


class Runner:
    def __init__(
        self, config: pytest.Config, policy: Policy, planner: Planner, spawner: Spawner, watcher: NoSupervisor
    ) -> None:
        self._config, self._policy, self._planner, self._watcher = config, policy, planner, watcher
        self._execute = pytest_private.hook_executor(config)
        self._wide = WideFixtures(planner, watcher.on_fixture)
        self._children = ChildPool(spawner, planner, self._wide)
        self._spares = Prefork(self._children, spawner, planner, self._wide)
        self._coverage = coverage.Measurements()
        self._is_prepared = False
        self._live = self._forks_ahead = False
        self._discarded: list[str] = []
        config.pluginmanager.register(self._wide)
        pytest_private.intercept(config.hook.pytest_runtest_protocol, self._on_protocol)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._planner.enrol(session.items if hasattr(session, "items") else [])
        try:
            return (yield)
        finally:
            # Before pytest-cov reports, and before pytest finalises what the children depend on.
            self._spares.drop()
            self._children.dismiss_all()
            self._coverage.hand_to_coverage()

    def _prepare(self) -> None:
        config, option = self._config, self._config.getoption
        self._is_prepared = True
        self._children.bystanders |= neighbours.own_threads()
        if not config.option.basetemp:
            pytest_private.base_temp(config)  # children have to agree on it
        pytest_private.limit_capture(
            config, serialisation.MAX_TEXT_CHARACTERS, serialisation.truncation_notice
        )
        prints_as_it_goes = option("capture", "no") in ("no", "tee-sys") or pytest_private.logs_live(config)
        is_followed = any(option(name, False) for name in ("usepdb", "trace", "setupshow"))
        self._live = prints_as_it_goes or is_followed or neighbours.has_unknown_observers(config)
        self._forks_ahead = not self._live

    def _on_protocol(self, name: str, impls: Sequence[Impl], arguments: Any, first: bool) -> object:
        __tracebackhide__ = True
        item, nextitem = arguments["item"], arguments["nextitem"]
        if unknown := [test for test in (item, nextitem) if test and self._planner.position(test) is None]:
            self._planner.enrol(unknown)
            self._spares.drop()
        plan = self._planner.plan(item)
        if plan is None or plan.in_session:
            self._spares.make_way()
            if plan:
                self._watcher.on_own_test(item, plan)
            result = self._execute(name, impls, arguments, first)
            self._watcher.on_test_end()
            return result
        if not self._is_prepared:
            self._prepare()
        # Another plugin's wrapper runs once, here, where what it gathers can be reported.
        outer = [
            impl for impl in impls if pytest_private.is_wrapper(impl) and not neighbours.is_understood(impl)
        ]
        outer = outer if plan.node is item else []
        protocol = [
            impl for impl in impls if impl not in outer and pytest_private.package_of(impl) != "pytest_forked"
        ]
        if not outer:
            return self._run(item, nextitem, plan, protocol, self._forks_ahead)
        run = pytest_private.implementation(
            lambda: self._run(item, nextitem, plan, protocol, forks_ahead=False)
        )
        return self._execute(name, [run, *outer], arguments, first)

    def _run(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        protocol: list[Impl],
        forks_ahead: bool,
    ) -> bool:
        __tracebackhide__ = True
        transcript = Attempt(item, self._live)
        transcript.add("start")
        transcript.log_so_far()
        monitor = None
        notes: dict[str, object] = {}
        try:
            if plan.error:
                raise BadValue(plan.error)
            monitor = self._run_to_a_result(transcript, nextitem, plan, protocol, forks_ahead)
        except (BadValue, Unavailable) as error:
            transcript.replace_with("failed", str(error))
        except _Refusal as refusal:
            transcript.replace_with("skipped", "pytest-isolate cannot isolate this test as required")
            item.session.shouldstop = "cannot isolate as required"
            notes = refusal.notes
        if monitor:
            result = monitor.result()
            transcript.stamp(result)
            notes = self._watcher.notes(monitor.achieved, self._discarded)
            if forks_ahead and nextitem and not transcript.has_failed:
                self._start_next_early(transcript, nextitem, protocol)
        if transcript.has_failed:
            self._spares.drop()  # they were forked from a session that had not seen this failure
        if transcript.was_rerun:
            self._wide.forget_errors(item)
        transcript.log_up_to_teardown()
        self._tear_down(transcript, nextitem, protocol)
        if monitor:
            item.ihook.pytest_isolate_result(item=item, result=result)
        transcript.log_the_rest(**notes)
        pytest_private.forget_request(item)
        return True

    def _run_to_a_result(
        self,
        transcript: Attempt,
        nextitem: pytest.Item | None,
        plan: Plan,
        protocol: list[Impl],
        forks_ahead: bool,
    ) -> ChildMonitor:
        __tracebackhide__ = True
        item, children = transcript.item, self._children
        requested: list[Wanted] = []
        head: SessionSetUp | None = None
        reruns = 0
        while True:
            if children.working is None or children.working.assignment.item is not item:
                hired, head = self._find_child(transcript, plan, protocol, requested, head)
                self._order(hired, item, nextitem, plan)
            if forks_ahead:
                self._spares.top_up(item, nextitem, protocol)
            monitor = self._attend(transcript, plan)
            name, *fields = monitor.last_words or ["died"]
            if name in ("exit", "interrupted"):
                transcript.log_so_far()
                if name == "exit":
                    pytest.exit(str(fields[0]), fields[1] if isinstance(fields[1], int) else None)
                raise KeyboardInterrupt
            if name == "need" and monitor.verdict.ending is Ending.COMPLETED:
                if len(requested) == _MAX_RESTARTS:
                    raise Fault(f"{item.nodeid} keeps asking for wide fixtures")
                requested.append((str(fields[0]), int(fields[1])))
                transcript.discard_attempt()
            elif name == "died" and transcript.has_failed and reruns < neighbours.reruns_allowed(item):
                reruns += 1
                transcript.turn_into_rerun()
            else:
                return monitor

    def _find_child(
        self,
        transcript: Attempt,
        plan: Plan,
        protocol: list[Impl],
        requested: list[Wanted],
        head: SessionSetUp | None,
    ) -> tuple[ForkedChild, SessionSetUp | None]:
        __tracebackhide__ = True
        item, children, wide = transcript.item, self._children, self._wide
        if children.working:
            raise Fault(f"a plugin ran {item.nodeid} out of turn")
        if not requested and (spare := self._spares.take(item)):
            return spare, None
        self._spares.drop()
        needs_set_up = bool(requested) or wide.needs_set_up(plan, item)
        if (shared := children.shared) and plan.node is not item:
            is_fresh = not needs_set_up and shared.teardowns == wide.teardowns
            is_its_test = plan.can_share_with(shared.assignment.plan)
            if is_fresh and is_its_test:
                return shared, None
            # One test with limits of its own can run beside it, but there is only one shared child at a time.
            if is_its_test or self._planner.sharing_after(plan, item, most=1):
                self._retire_shared(transcript)
        if needs_set_up:
            done = self._in_session(item, protocol, lambda: wide.set_up(plan, item, requested, head is None))
            head = done._replace(hooks=head.hooks) if head else done
            transcript.set_up_seconds += done.seconds
        if wide.needs_set_up_ahead(plan, item):
            self._in_session(item, protocol, lambda: wide.set_up_ahead(plan, item))
        hired = children.hire(item, plan, protocol, self._live, head, requested)
        pytest_private.take_sections(item)
        return hired, head

    def _in_session(self, item: pytest.Item, protocol: list[Impl], action: Callable[[], Any]) -> Any:
        """Run project code here, under the warning filters and timers that the test itself has."""
        __tracebackhide__ = True
        self._spares.make_way()
        self._watcher.on_session_work(item, self._planner.plan(item))
        wrappers = [
            impl for impl in protocol if pytest_private.is_wrapper(impl) and neighbours.is_understood(impl)
        ]
        step = pytest_private.implementation(lambda: [action()])
        return self._execute(_PROTOCOL, [step, *wrappers], {"item": item, "nextitem": None}, True)[0]

    def _order(self, hired: ForkedChild, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan) -> None:
        achieved = hired.process.surroundings.achieved
        if required := self._watcher.unmet(self._policy, achieved):
            hired.process.close()
            raise _Refusal(self._watcher.refuse(display.refusal(required, achieved, item.nodeid), achieved))
        is_last = nextitem is None or plan.node not in nextitem.listchain() or plan.node is item
        is_last = is_last or not self._planner.sharing_after(plan, item, most=1)
        if hired is self._children.shared or not is_last:
            self._children.shared = None if is_last else hired
        # First, as the test might end the session at once and has to be the one that is blamed.
        self._watcher.on_test(item, plan)
        self._children.order(hired, item, nextitem, is_last)

    def _attend(self, transcript: Attempt, plan: Plan, closing: bool = False) -> ChildMonitor:
        __tracebackhide__ = True
        children = self._children
        assert children.working is not None
        hired = children.working
        threads = hired.assignment.inheritance.threads
        monitor = ChildMonitor(
            hired.process, transcript, plan.limits, self._live, threads, self._watcher.on_debugger
        )
        monitor.attend(closing)
        children.working = None
        if monitor.last_words:
            self._take_news(transcript.item.session, monitor.last_words[-1])
        is_well = monitor.verdict.ending is Ending.COMPLETED and monitor.last_words is not None
        if hired is children.shared and (monitor.last_words or [""])[0] == "done":
            if not is_well:
                # Its counters would condemn the next test too.
                self._retire_shared(transcript)
            return monitor
        if hired is children.shared:
            children.shared = None
        self._discarded = hired.process.close(is_alone=is_well and monitor.usage.tasks == 1)
        return monitor

    def _take_news(self, session: pytest.Session, news: dict[str, Any]) -> None:
        self._children.dice.users += bool(news.get("drew"))
        for flag in ("shouldstop", "shouldfail"):
            if news.get(flag):
                setattr(session, flag, str(news[flag]))
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if "coverage" in news:
                self._coverage.add_plain(news["coverage"])
            if "pages" in news:
                self._children.pattern.learn(list(news["pages"]))
            if "sources" in news:
                self._watcher.on_sources(dict(news["sources"]))

    def _retire_shared(self, transcript: Attempt) -> None:
        """Have the shared child finalise its fixtures, as a part of this test's teardown."""
        children = self._children
        hired, children.shared = children.shared, None
        if hired:
            children.working = hired
            with contextlib.suppress(OSError):
                hired.process.channel.send("close")
            farewell = Attempt(transcript.item, live=False)
            self._attend(farewell, hired.assignment.plan, closing=True)
            transcript.absorb(farewell)

    def _start_next_early(self, transcript: Attempt, nextitem: pytest.Item, protocol: list[Impl]) -> None:
        """This test has passed and its child is gone, so the next can run while its reports are logged."""
        item, session = transcript.item, transcript.item.session
        # An xdist worker does not know yet which test follows the next.
        if hasattr(self._config, "workerinput") or session.shouldstop or session.shouldfail:
            return
        if self._planner.after(item) is nextitem and (spare := self._spares.take(nextitem, after=item)):
            self._watcher.before_logging(transcript.phases.values())
            self._order(spare, nextitem, self._planner.after(nextitem), spare.assignment.plan)

    def _tear_down(self, transcript: Attempt, nextitem: pytest.Item | None, protocol: list[Impl]) -> None:
        __tracebackhide__ = True
        item, shared = transcript.item, self._children.shared
        if self._children.working:
            return
        if item.session.shouldstop or item.session.shouldfail:
            nextitem = None
        if shared and (nextitem is None or shared.assignment.plan.node not in nextitem.listchain()):
            self._retire_shared(transcript)
        if self._wide.needs_tear_down(item, nextitem):
            transcript.add_to_teardown(
                self._in_session(item, protocol, lambda: self._wide.tear_down(item, nextitem))
            )
        self._watcher.on_test_end()


class _Refusal(Exception):
    """A child came out below the required level, so its test was not run."""

    def __init__(self, notes: dict[str, object]) -> None:
        self.notes = notes
