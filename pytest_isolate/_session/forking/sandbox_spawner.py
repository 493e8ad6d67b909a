"""Children of a pytest that runs on the host: each gets a sandbox, of which that pytest is the supervisor."""

import signal
from collections.abc import Callable, Mapping

import pytest

from pytest_isolate import _configuration
from pytest_isolate._child import interrupted_calls
from pytest_isolate._explain.hints import Hints
from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux import descriptors, processes, rlimits
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import display
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.levels import CGROUPS, Achieved
from pytest_isolate._model.options import Policy
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._model.spec import SandboxSpec
from pytest_isolate._plugins import requested_writes, rerunfailures, syrupy
from pytest_isolate._protocol import channel, child_messages, codec, launch_messages
from pytest_isolate._protocol.channel import Channel
from pytest_isolate._protocol.child_messages import ChildEvent, Ready
from pytest_isolate._protocol.touch_log import Changing
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._sandbox.files import git_queries
from pytest_isolate._sandbox.files.layout import Needs
from pytest_isolate._session.fixtures.temp_paths import FixtureTempPaths
from pytest_isolate._session.forking import child_handle
from pytest_isolate._session.forking.child_handle import ChildHandle, Main, Spawner
from pytest_isolate._session.placement.planning import Plan
from pytest_isolate._supervisor.control import server
from pytest_isolate._supervisor.outputs import changes
from pytest_isolate._supervisor.outputs.kept_outputs import KeptOutputs
from pytest_isolate._supervisor.outputs.saving import Saver
from pytest_isolate._supervisor.resources import ResourceLimits
from pytest_isolate._supervisor.sandbox import Sandbox

_MOST_BYTES_FREED_LATER = 2**20


def _touches_in(sandbox: Sandbox) -> Touches:
    def has_changed() -> Callable[[Changing], bool]:
        changed = set(changes.changed_files(sandbox.files))
        return lambda change: change.on_host in changed

    homes = sandbox.files.layout.homes if sandbox.files.layout else []
    project = os.path.realpath(sandbox.spec.needs.project)
    accepted = Accepted(sandbox.spec.policy.accept, project, *homes[:1])
    return Touches(sandbox.touch_log, project, homes, accepted, has_changed)


class _Sandboxed(ChildHandle):
    has_own_sandbox = True

    def __init__(
        self,
        spawner: "SandboxSpawner",
        sandbox: Sandbox,
        connection: Channel[ChildEvent],
        trace: int,
        cpu_limited: bool,
    ) -> None:
        self._spawner = spawner
        self._sandbox, self.channel, self.trace = sandbox, connection, trace
        self.pid, self.cgroup, self.touches = sandbox.pid, sandbox.cgroup, _touches_in(sandbox)
        self.sandbox_facts = server.sandbox_facts(sandbox, cpu_limited)

    def has_ended(self) -> bool:
        self.status, self.final_usage = self._sandbox.poll(), self._sandbox.usage
        return self.status is not None

    def is_alone(self, tasks: int | None) -> bool:
        group, is_counted = self._sandbox.cgroup, self._sandbox.mechanisms["pids"].name in CGROUPS
        return bool(tasks in (0, 1) and is_counted and group and group.pids() <= {self.pid})

    def kill(self) -> None:
        if not self.has_ended():
            processes.send(self.pid, signal.SIGKILL)
            processes.wait_until(self.has_ended)

    def close(self, is_alone: bool = False) -> list[str]:
        sandbox, ends_later = self._sandbox, False
        try:
            ends_later = bool(is_alone and _may_overlap(sandbox) and sandbox.cgroup and sandbox.cgroup.kill())
            if not ends_later:
                sandbox.stop()
            saver = Saver(self._spawner.run_name)
            problems = KeptOutputs(sandbox.files).collect(saver=saver)
            for problem in filter(None, (*problems, saver.fault())):
                display.say(display.printable(problem))
            return changes.changed_files(sandbox.files)
        finally:
            self.channel.close()
            os.close(self.trace)
            if ends_later:
                self._spawner.close_later(sandbox)
            else:
                sandbox.close(resources_too=False)


def _may_overlap(sandbox: Sandbox) -> bool:
    """Whether the next test could not tell that this sandbox is still being taken down."""
    held = sandbox.mechanisms
    return (
        held["filesystem"].name == "overlay"
        and held["pids"].name in CGROUPS
        and not sandbox.services
        and child_handle.room_for_spares(sandbox.resources.ceilings) > 1
        and changes.disk_bytes(sandbox.files) <= _MOST_BYTES_FREED_LATER
    )


def _prepare_for_forks() -> None:
    """Fill the caches that each keeper, init and child would otherwise fill anew."""
    for module in (launch_messages, child_messages):
        codec.prepare(vars(module).values())
    for is_wrapper in (False, True):
        pytest_private.implementation(lambda: None, is_wrapper)


class SandboxSpawner(Spawner):
    def __init__(self, config: pytest.Config, policy: Policy, inherited: Mapping[str, str]) -> None:
        super().__init__()
        self._config, self._policy, self._inherited = config, policy, inherited
        self._resources: ResourceLimits | None = None
        self._requests = _configuration.requests(
            config, _configuration.all_arguments(config), is_whole_run=False
        )
        self._own_name = os.urandom(8).hex()
        self._ending: Sandbox | None = None
        self._ending_descriptors: set[int] = set()
        accepted = Accepted(policy.accept, os.path.realpath(config.rootpath))
        self._hints = Hints(config, lambda path: os.access(path, os.F_OK), accepted)
        config.pluginmanager.register(self._hints)
        self._temp_paths = FixtureTempPaths(config)
        config.pluginmanager.register(self._temp_paths)
        self._kept: tuple[Output, ...] = ()
        self._situation: object = None
        git_queries.forget()
        _prepare_for_forks()

    @property
    def run_name(self) -> str:
        return str(getattr(self._config, "workerinput", {}).get("testrunuid", self._own_name))

    def _kept_outputs(self, arguments: list[str]) -> tuple[Output, ...]:
        """A wide fixture can move them, by changing the folder or a variable."""
        situation = os.getcwd(), dict(os.environ)
        if situation != self._situation:
            outputs = _configuration.kept_outputs(self._config, arguments)
            self._kept = tuple(one for one in outputs if one.kind not in (Kind.JUNIT, Kind.BASETEMP))
            self._situation = situation
        return self._kept

    def spawn(self, plan: Plan, item: pytest.Item, main: Main) -> ChildHandle:
        config = self._config
        self._resources = self._resources or ResourceLimits(self._policy)
        network = {True: "host", False: "private", None: self._policy.network}[plan.network]
        shared = tuple(map(str, filter(None, [pytest_private.base_temp(config, create=False)])))
        shared += syrupy.share_among_workers(item)
        allow = () if plan.network is False else self._policy.allow + plan.services
        policy = self._policy._replace(
            env=self._policy.env + plan.env, network=network, allow=allow, write=self._policy.write + shared
        )
        arguments = _configuration.all_arguments(config)
        needs = Needs(
            str(config.rootpath),
            (*_configuration.named_paths(config, arguments), str(item.path)),
            tuple(map(str, filter(None, [config.inipath]))),
            requests=self._requests,
            is_imported=True,
            fixture_paths=(
                *self._temp_paths.used_by(item, plan.node).items(),
                *((path, True) for path in shared),
            ),
        )
        spared = rerunfailures.own_sockets(config)

        def keeps(descriptor: int) -> bool:
            """Fixtures' files and pipes stay usable. Folders and sockets would lead out, but to a service."""
            if descriptor <= 2 or descriptor in spared:
                return True
            if descriptor in self._ending_descriptors:
                return False
            if sandbox.services and sandbox.services.is_connected(descriptor):
                return True
            return not descriptors.is_folder(descriptor) and (
                network == "host" or not descriptors.is_network_socket(descriptor)
            )

        sandbox: Sandbox = Sandbox(
            SandboxSpec(
                policy=policy,
                needs=needs,
                kept=self._kept_outputs(arguments),
                inherited=self._inherited,
                keeps_descriptor=keeps,
                limits=plan.limits,
            ),
            self._resources,
        )
        ours, theirs = channel.pair()
        trace = sandbox.scratch.nameless_file()
        try:
            is_inside = sandbox.start()
        except BaseException:
            for connection in (ours, theirs):
                connection.close()
            os.close(trace)
            sandbox.close(resources_too=False)
            raise
        if is_inside:
            try:
                ours.close()
                self.touches = _touches_in(sandbox)
                self.inside = server.sandbox_facts(sandbox, cpu_limited=False)
                self.touches.log_failed_lookups()
                requested_writes.register(config, self.inside, sandbox.touch_log)
                interrupted_calls.repeat_once_signals_are_handled()
                child_handle.trace_into(trace)
                achieved = Achieved(self._resources.mechanisms)
                reserve = child_handle.reserve(achieved)
                rlimits.apply(
                    child_handle.explicit(plan.limits, self._resources.ceilings),
                    child_handle.by_rlimit(achieved),
                )
                layout = sandbox.files.layout
                self._hints.watch(
                    sandbox.hidden_variables, layout.hidden if layout else [], layout.homes if layout else []
                )
                theirs.send(Ready(None))
                main(theirs, reserve)
            finally:
                processes.exit_now(EXIT_FAULT)
        theirs.close()
        sandbox.release()
        cpu_limited = bool(plan.limits.cpu_cores or policy.ceilings.cpu_cores)
        return _Sandboxed(self, sandbox, ours, trace, cpu_limited)

    def close_later(self, sandbox: Sandbox) -> None:
        """Its child is gone. The rest is mostly waiting for the kernel, so the next test starts meanwhile."""
        its_descriptors = sandbox.leave_to_keeper()
        try:
            self.settle()
        finally:
            self._ending, self._ending_descriptors = sandbox, its_descriptors

    def settle(self) -> None:
        ending, self._ending, self._ending_descriptors = self._ending, None, set()
        if ending:
            ending.close(resources_too=False)

    def close(self) -> None:
        self.settle()
        if self._resources:
            self._resources.close()
            self._resources = None
