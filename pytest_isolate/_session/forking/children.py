"""A session's children: starting each, giving it its orders, and closing it."""

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Sequence
from selectors import EVENT_READ, PollSelector
from typing import Any

import pytest

from pytest_isolate._child import main
from pytest_isolate._child.after_fork import fixture_files
from pytest_isolate._child.after_fork.inheritance import Inheritance
from pytest_isolate._child.after_fork.random_state import RandomState
from pytest_isolate._child.assignment import Assignment, SessionSetUp, Task, Wanted
from pytest_isolate._linux import processes
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model import display
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.results import Limits
from pytest_isolate._plugins import known_plugins
from pytest_isolate._plugins.coverage import SessionCoverage
from pytest_isolate._protocol import child_messages as messages
from pytest_isolate._protocol.control_messages import SESSION
from pytest_isolate._protocol.outbox import Outbox
from pytest_isolate._pytest_api import large_output, pytest_private
from pytest_isolate._pytest_api.pytest_private import Node
from pytest_isolate._session import repeated_imports
from pytest_isolate._session.fixtures.resources import FixtureResources
from pytest_isolate._session.fixtures.threads import SessionThreads, Thread
from pytest_isolate._session.fixtures.wide_fixtures import WideFixtures
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.forking.child_handle import ChildHandle, Spawner
from pytest_isolate._session.forking.child_monitor import ChildMonitor
from pytest_isolate._session.forking.fork_spawner import ForkSpawner
from pytest_isolate._session.placement.planning import Plan, Planner
from pytest_isolate._session.reporting.attempt import Attempt, Subject
from pytest_isolate._session.shared_limits import SharedLimits
from pytest_isolate._session.supervision import NoSupervisor

_INTERRUPT_PATIENCE_SECONDS = 60


@dataclasses.dataclass
class Child:
    """`teardowns` counts those of the session's fixtures before its fork. It has set up as far as `depth`."""

    handle: ChildHandle
    plan: Plan
    random_state: RandomState
    teardowns: int | None = None  # None if it came from the fork server
    lost_threads: Sequence[Thread] = ()
    limits: SharedLimits | None = None  # if it runs several tests
    depth: Node = None


class Children:
    """With `is_live`, a child waits until each of its reports has been shown."""

    def __init__(
        self,
        config: pytest.Config,
        planner: Planner,
        spawner: Spawner,
        supervisor: NoSupervisor,
        measured: SessionCoverage,
    ) -> None:
        self._config, self._planner, self._spawner = config, planner, spawner
        self._supervisor, self._coverage = supervisor, measured
        self._inheritance = inheritance = Inheritance(config)
        is_worker = pytest_private.is_xdist_worker() or hasattr(config, "workerinput")
        self._threads = SessionThreads(is_worker, inheritance.forking)
        self.resources = FixtureResources(config, inheritance.databases, self._threads)
        self.wide = WideFixtures(planner, self.resources, lambda: spawner.touches)
        config.pluginmanager.register(self.wide)
        self._outbox = Outbox()
        self._server: ForkSpawner | None = None
        self._servers_random_state = RandomState()
        self._working: Child | None = None
        self._shared: dict[object, Child] = {}
        self._broken: dict[tuple[Node, str, int | None], str] = {}
        self._has_run_a_test = self.is_live = False
        self._needs_stock = True

    def prepare(self, session: pytest.Session) -> None:
        """Once the tests are planned, and before any has run."""
        config, option, spawner = self._config, self._config.getoption, self._spawner
        forked = {item: plan for item, plan in self._planner.plans.items() if plan and not plan.in_session}
        if not forked:
            return
        # Children have to agree on it. pytest empties one that the user named, so that is made only for use.
        if not config.option.basetemp or any(map(_uses_temp_folders, self._planner.items)):
            pytest_private.base_temp(config)
        large_output.truncate_floods(config)
        prints_as_it_goes = option("capture", "no") != "fd" or pytest_private.logs_live(config)
        is_followed = any(option(name, False) for name in ("usepdb", "trace", "setupshow"))
        self.is_live = prints_as_it_goes or is_followed or known_plugins.has_unknown_observers(config)
        fresh = [item for item, plan in forked.items() if not plan.inherits]
        self.wide.takes_stock = len(fresh) < len(forked) or not self._planner.follows_rule
        if fresh and isinstance(spawner, ForkSpawner) and (self._planner.follows_rule or self._is_at_rest()):
            for item in fresh:
                if type(item) is pytest.Function:
                    _ = item.location  # cached, so that its child need not work it out
            pytest_private.flush_terminal(config)
            with self._inheritance.handing_over(is_for_server=True):
                spawner.start_server(
                    self._planner, lambda: main.ChildProgram(self._assignment(session)).serve
                )
            self._server, self._servers_random_state = spawner, self._inheritance.random_state.copy()

    def _is_at_rest(self) -> bool:
        """Under a named scope a child sees the session as it is, so a server helps until that changes."""
        handlers = (str(getattr(handler, "__module__", "")) for handler in processes.signal_handlers())
        return (
            all(module.startswith("pytest_isolate.") for module in handlers)
            and not known_plugins.has_unknown_observers(self._config)
            and not any(
                map(
                    known_plugins.is_unknown_wrapper,
                    self._config.hook.pytest_runtest_protocol.get_hookimpls(),
                )
            )
        )

    def make_way(self, is_for_a_test: bool = False) -> None:
        """Call before the session runs project code."""
        self._spawner.settle()
        self.pass_files(SESSION)
        self._inheritance.note_session_work()
        if self._server and not self._planner.follows_rule:
            self._server.drop_spare()
            self._server = None
        if is_for_a_test:
            self._has_run_a_test = self._needs_stock = True
            self._servers_random_state.vary_if_drawn_from()

    def pass_files(self, writer: int) -> None:
        self._supervisor.pass_files(writer, (child.handle.pid for child in self._shared.values()))

    # Starting a child

    def shared_by(self, plan: Plan) -> Child | None:
        return self._shared.get(plan.child) if self._shared else None

    def is_served(self, plan: Plan) -> bool:
        return self._server is not None and not (plan.inherits or plan.in_session or plan.error)

    def fork_from_server(self, item: pytest.Item, plan: Plan) -> Child:
        server, random_state = self._server, self._servers_random_state
        assert server is not None
        if self._has_run_a_test:
            self._has_run_a_test = False
            random_state.count_users(random_state.used_since_fork())
        return Child(child_handle.patiently(lambda: server.spawn_from_server(plan, item)), plan, random_state)

    def fork_from_session(
        self, item: pytest.Item, plan: Plan, set_up: SessionSetUp | None, requested: Sequence[Wanted]
    ) -> Child:
        if self._needs_stock:
            self._needs_stock = False
            self.resources.refresh()
        if any(one.argname == "tmp_path_factory" for one in self.wide.built):
            pytest_private.base_temp(self._config)
        pytest_private.flush_terminal(self._config)
        fixture_files.flush(self.wide.built)
        assignment = self._assignment(item.session)._replace(set_up=set_up, requested=requested)
        with self._inheritance.handing_over():
            handle = child_handle.patiently(
                lambda: self._spawner.spawn(
                    plan, item, lambda *given: main.ChildProgram(assignment).serve(*given)
                )
            )
            # Only now, as a library may stop its threads in a fork handler.
            lost_threads = self._threads.of_the_project()
        return Child(handle, plan, self._inheritance.random_state, self.wide.teardowns, lost_threads)

    def _assignment(self, session: pytest.Session) -> Assignment:
        planner, spawner = self._planner, self._spawner
        hook = self._config.hook.pytest_runtest_protocol
        protocol = [impl for impl in hook.get_hookimpls() if not known_plugins.forks_by_itself(impl)]
        # Around a test with a child of its own, the session runs those wrappers.
        own_protocol = [impl for impl in protocol if not known_plugins.is_unknown_wrapper(impl)]
        may_need_rlimits = not planner.has_session or child_handle.by_rlimit(spawner.inside.achieved)

        def begin(item: pytest.Item, tell: Callable[[messages.InFixture], None]) -> Task:
            plan = planner.plans[item]
            assert plan is not None
            self.wide.enter_child(plan, tell)
            is_shared = plan.node is not item
            return Task(
                protocol if is_shared else own_protocol,
                plan.limits.memory_bytes,
                plan.env,
                plan.by_rule,
                is_shared,
                child_handle.soft_rlimits(
                    plan.limits, spawner.inside, only_cpu=not (is_shared and plan.by_rule)
                )
                if may_need_rlimits
                else None,
            )

        def is_the_sessions(item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> bool:
            plan = planner.plans[item]
            return plan is not None and self.wide.session_owns(plan, item, fixture) is not None

        times_imports = repeated_imports.are_timed(self._config)
        return Assignment(
            session,
            planner.items,
            begin,
            is_the_sessions,
            self.is_live,
            times_imports,
            self.wide.built,
            self._inheritance,
            self._outbox,
        )

    # Orders

    def run(
        self,
        child: Child,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        attempt: Attempt,
        show: Callable[[], None] | None,
    ) -> ChildMonitor:
        """Returns once the child has concluded this test, or is dead."""
        planner, plan = self._planner, self._planner.plans[item]
        assert plan is not None
        is_last = planner.is_last_in_child(plan, item, nextitem)
        if plan.node is not item:
            child.limits = child.limits or _limits_once_ready(child.handle)
            child.limits.hold(plan.limits, item.nodeid)
            self._keep(child, item, None if is_last else nextitem)
        order = messages.RunTest(
            planner.positions[item], self._position(nextitem), is_last, child.random_state.users
        )
        self._send(child, order)
        following = nextitem and planner.plans[nextitem]
        if (
            nextitem
            and following
            and self._server
            and self.is_served(following)
            and not self.shared_by(following)
        ):
            self._server.fork_ahead(following, nextitem)
        return self._follow(child, item, plan, attempt, show)

    def _position(self, item: pytest.Item | None) -> int | None:
        return None if item is None else self._planner.positions[item]

    def _keep(self, child: Child, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """For `nextitem` and those after it. Without one, its next conclusion is its last."""
        if nextitem is None:
            self._shared.pop(child.plan.child, None)
            return
        self._shared[child.plan.child], following = child, nextitem.listchain()
        child.depth = next(node for node in reversed(item.listchain()[:-1]) if node in following)

    def _send(self, child: Child, order: messages.Order) -> None:
        self._working = child
        if self.is_live:
            pytest_private.flush_terminal(self._config)
        # If it has died, following it will find out why.
        with contextlib.suppress(OSError):
            child.handle.channel.send(order)

    def _follow(
        self, child: Child, item: pytest.Item, plan: Plan, attempt: Attempt, show: Callable[[], None] | None
    ) -> ChildMonitor:
        def on_fixture(event: messages.InFixture) -> None:
            self._supervisor.on_fixture(event.words)
            if child.limits:
                child.limits.hold(Limits() if event.words else plan.limits, item.nodeid)

        monitor = ChildMonitor(child.handle, item, attempt, self._supervisor, self._outbox, on_fixture, show)
        monitor.follow()
        self._working = None
        if monitor.conclusion is not None:
            effects, session = monitor.conclusion.effects, item.session
            child.random_state.count_users(effects.used_generators)
            session.shouldstop = effects.stop_reason or session.shouldstop
            session.shouldfail = effects.fail_reason or session.shouldfail
            if effects.coverage:
                self._coverage.add_plain(effects.coverage)
            if effects.uncompiled_sources:
                self._supervisor.on_sources(effects.uncompiled_sources)
        return monitor

    def note_broken_fixture(
        self, item: pytest.Item, plan: Plan, fixture: messages.InFixture, failure: pytest.TestReport
    ) -> None:
        """As pytest does with an error, so that each of its tests does not hang or crash again."""
        headline = pytest_private.failure_headline(failure)
        pytest_private.append_to_failure(failure, display.printable(f"This happened while {fixture.words}."))
        if fixture.name:
            self._broken[plan.node, fixture.name, _parameter(item, fixture.name)] = display.printable(
                f"pytest-isolate: {item.nodeid} ended its process while {fixture.words}. {headline}"
            )

    def broken_fixture_of(self, item: pytest.Item, plan: Plan) -> str:
        names = pytest_private.fixture_names(item) if self._broken else ()
        return next(
            filter(None, (self._broken.get((plan.node, one, _parameter(item, one))) for one in names)), ""
        )

    # Closing

    def is_kept(self, child: Child, monitor: ChildMonitor) -> bool:
        """Whether it lives on for more tests."""
        return isinstance(monitor.conclusion, messages.Done) and self.shared_by(child.plan) is child

    def close(self, child: Child, monitor: ChildMonitor, is_alone: bool = False) -> list[str]:
        """With `is_alone`, it is known to have left no process. Returns the files discarded with it."""
        if self.shared_by(child.plan) is child:
            del self._shared[child.plan.child]
        if is_alone and monitor.conclusion and monitor.conclusion.effects.has_new_mappings:
            child.handle.kill()  # a mapping holds its memory, and its file's lock, until the exit is over
        discarded = child.handle.close(is_alone)
        if child.teardowns is not None and not child.lost_threads:  # which may be using the files
            self._inheritance.rewind_files()
        return discarded

    def take_back_exceptions(self) -> None:
        self._inheritance.take_back()

    def due_for_teardown(self, nextitem: pytest.Item | None) -> list[Child]:
        """The shared children that have set up what does not last into that test, innermost first."""
        following = nextitem.listchain() if nextitem and self._shared else ()
        due = [child for child in self._shared.values() if child.depth not in following]
        return sorted(due, key=lambda child: -len(child.plan.node.listchain()))

    def tear_down(self, child: Child, item: pytest.Item, nextitem: pytest.Item | None) -> ChildMonitor:
        """As a part of this test's teardown. If the child has nothing that lasts, it ends."""
        self.pass_files(child.handle.pid)
        is_last = nextitem is None or child.plan.node not in nextitem.listchain()
        self._keep(child, item, None if is_last else nextitem)
        self._supervisor.on_test(item, child.plan)
        self._send(child, messages.TearDown(self._planner.positions[item], self._position(nextitem), is_last))
        attempt = Attempt(Subject.of(item), child.plan.limits, child.handle.sandbox_facts, time.time())
        monitor = self._follow(child, item, child.plan, attempt, None)
        if attempt.has_died:
            attempt.conclude(time.time())
            monitor.late_teardowns.append(attempt.phases["call"])
        return monitor

    def interrupt_all(self) -> None:
        """The run is ending early. A child gets the interrupt that plain pytest's test would have got."""
        working = [self._working] if self._working else []
        remaining = {id(child): child.handle for child in (*working, *self.due_for_teardown(None))}
        self._working, self._shared = None, {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._spawner.close)
            for handle in remaining.values():
                stack.callback(handle.close)
            for handle in remaining.values():
                processes.send(-handle.pid, signal.SIGINT)
                _drain_until_it_ends(handle)


def _parameter(item: pytest.Item, name: str) -> int | None:
    indices: dict[str, int] = getattr(getattr(item, "callspec", None), "indices", {})
    return indices.get(name)


def _uses_temp_folders(item: pytest.Item) -> bool:
    return not {"tmp_path_factory", "tmpdir_factory"}.isdisjoint(pytest_private.fixture_names(item))


def _limits_once_ready(handle: ChildHandle) -> SharedLimits:
    match handle.channel.receive():
        case messages.Ready(grant):
            handle.on_ready(grant)
        case messages.ChildBroke(traceback):
            raise Fault(f"in a new child:\n{traceback}")
    return handle.shared_limits()


def _drain_until_it_ends(handle: ChildHandle) -> None:
    with PollSelector() as selector:
        selector.register(handle.channel.fileno(), EVENT_READ)

        def has_ended() -> bool:
            with contextlib.suppress(ConnectionError):
                if selector.select(0) and handle.channel.socket.recv(2**20):
                    handle.channel.send(messages.Logged())  # in case it waits for that
            return handle.has_ended()

        processes.wait_until(has_ended, _INTERRUPT_PATIENCE_SECONDS)
