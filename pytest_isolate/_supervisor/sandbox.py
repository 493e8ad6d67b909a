"""The handle on a sandbox: it starts one behind the best walls that the host offers, and ends it."""

import contextlib
import selectors
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from pytest_isolate._linux import host, libc, namespaces, outer_filter, process_usage, processes
from pytest_isolate._linux.cgroups.base import CHILD_ROLE, SESSION_ROLE
from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE
from pytest_isolate._model.errors import Fault, Unavailable
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Limits, Usage, within
from pytest_isolate._model.spec import SandboxSpec
from pytest_isolate._protocol import launch_messages as messages
from pytest_isolate._protocol.packets import Packet, PacketSocket
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox import environment, handshake, init, keeper, tool_variables, walls
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.files.scratch import Scratch
from pytest_isolate._supervisor.resources import ResourceLimits

if TYPE_CHECKING:
    from pytest_isolate._sandbox.network.services import Services

_STEP_PATIENCE_SECONDS = 120
SOCKET_NAME = "supervisor"
_Step = TypeVar("_Step")


class Sandbox:
    """`cgroup` holds the process inside and its descendants, and counts what they use.

    A private worker's is made `beside` the controller's, whose group, watchdog, services and socket it uses.
    """

    def __init__(self, spec: SandboxSpec, resources: ResourceLimits, beside: "Sandbox | None" = None) -> None:
        self.spec, self.resources, self._beside = spec, resources, beside
        self.workers: list[Sandbox] = []
        of_outputs = spec.needs.requests.variables if spec.needs.requests else ()
        allowed = spec.policy.env + of_outputs + (() if spec.needs.is_unread else tool_variables.names())
        self.hidden_variables = environment.hidden_names(spec.inherited, allowed)
        self.mechanisms: dict[str, Mechanism] = {}
        self.pid = self.keeper = self._unanswered = 0
        self.status: int | None = None
        self.usage = Usage()
        self.unwatched = ""
        self._is_running = self._closes_resources = self._is_left_to_keeper = False
        self.services: Services | None = beside.services if beside else _find_services(spec.policy)
        self._relay_cleanup = contextlib.ExitStack()
        with contextlib.ExitStack() as cleanup:
            # The keeper goes last, so that it can finish the job if we are killed in the middle of it.
            self._keeper_cleanup = cleanup.enter_context(contextlib.ExitStack())
            self.scratch = Scratch()
            cleanup.callback(self.scratch.remove)
            cleanup.callback(lambda: resources.close() if self._closes_resources else None)
            self.files = Files(spec.policy, spec.needs, spec.kept, self.scratch)
            if beside:
                self._share_with(beside)
            else:
                self._make_own(cleanup)
            if self.files.requested:
                self.files.requested.log = self.touch_log
            cleanup.callback(self.files.close)
            cleanup.callback(self.stop)
            self._cleanup = cleanup.pop_all()

    def _make_own(self, cleanup: contextlib.ExitStack) -> None:
        self.touch_log: TouchLog = TouchLog(self.scratch.nameless_file())
        cleanup.callback(os.close, self.touch_log.descriptor)
        self.control_folder: str | None = None
        if self.spec.joinable:
            # Elsewhere the socket's whole path must fit in 104 bytes, and macOS has a long TMPDIR.
            self.control_folder = (
                self.scratch.folder("control_folder") if host.is_linux() else self.scratch.extend_into("/tmp")
            )
        # Init, and the building of the walls, must not count against one test's limits.
        self._init_cgroup: ResourceGroup | None = self.new_group(None)
        self.cgroup: ResourceGroup | None = self._init_cgroup
        if self.cgroup:
            cleanup.callback(self.cgroup.destroy)
        if self.spec.limits and (own := self.new_group(self.spec.limits)):
            cleanup.callback(own.destroy)
            self.cgroup = own

    def _share_with(self, controller: "Sandbox") -> None:
        self.touch_log, self.control_folder = controller.touch_log, controller.control_folder
        self._init_cgroup, self.cgroup = controller.cgroup, None

    def with_workers(self) -> list["Sandbox"]:
        return [self, *self.workers]

    def all_pids(self) -> list[int]:
        return [pid for one in self.with_workers() for pid in process_usage.family(one.keeper)]

    def new_group(self, limits: Limits | None) -> ResourceGroup | None:
        """A group for a child, or without `limits` for init and the session."""
        granted = within(limits, self.resources.ceilings) if limits else Limits()
        cgroup = self.resources.new_cgroup(CHILD_ROLE if limits else SESSION_ROLE, granted)
        if not self.resources.needs_watchdog():
            return cgroup
        from pytest_isolate._supervisor.watched_group import WatchedGroup

        return WatchedGroup(self._ask_keeper, self.resources.held_by("watchdog", granted), cgroup)

    def _ask_keeper(self, request: tuple[object, ...], seconds: float = _STEP_PATIENCE_SECONDS) -> object:
        """Returns None if there is no keeper to answer."""
        if not self.keeper:
            return None
        with contextlib.suppress(OSError):
            self._lifeline.send(request)
            # An interrupt may have left earlier answers unread.
            self._unanswered += 1
            while _is_readable(self._lifeline, seconds) and (packet := self._lifeline.next()):
                self._unanswered -= 1
                if self._unanswered <= 0:
                    return packet.message
        return None

    def start(self) -> bool:
        """Like fork, this returns twice: True inside the walls, but only once `release` is called."""
        policy = self.spec.policy
        if policy.mode == "process":
            return self._launch(walls.Walls("--isolate=process leaves these alone", "use --isolate"))
        if not host.is_linux():
            return self._launch(walls.Walls("only Linux has namespaces and Landlock", "run on Linux"))
        run_cgroup = self.resources.tree.root if self.resources.tree else None
        try:
            with handshake.trying_walls():
                chosen = walls.Namespaces(
                    policy, self.files, self.touch_log, run_cgroup, self.control_folder, self.services
                )
            return self._launch(chosen)
        except Unavailable as error:
            why = namespaces.diagnose(error)
        if self._beside:
            raise Fault(why.reason)
        self.stop()
        self.files.close()
        self._keeper_cleanup.close()
        if libc.FORBIDDEN and self.files.layout:
            self.files.layout.notices.append(why.reason)
        if outer_filter.prevents_dropping_capabilities():
            return self._launch(walls.Walls(f"{why.reason}, and capabilities cannot be dropped", why.remedy))
        try:
            return self._launch(
                walls.Filters(policy, self.files, self.touch_log, self.control_folder, why, self.services)
            )
        except (Unavailable, OSError) as error:
            raise Fault(f"{why.reason}, and the fallback failed: {error}") from None

    def _launch(self, chosen: walls.Walls) -> bool:
        self.unwatched = chosen.unwatched
        if chosen.broker:
            chosen.broker.prepare()
        try:
            if self._fork_keeper(chosen):
                return True
            self._guide(chosen)
        except OSError as error:
            raise self._set_up_fault(host.explain(error)) from None
        return False

    def _fork_keeper(self, chosen: walls.Walls) -> bool:
        """Returns True in the session."""
        supervisor, self._unanswered = os.getpid(), 0
        make_watchdog = self._watchdog_maker()
        with contextlib.ExitStack() as forking:
            self.control, control = self._connect(forking, messages.Handshake, messages.Go)
            self._lifeline, lifeline = self._connect(forking, messages.FromKeeper, messages.ToKeeper)
            # The keeper and init never unblock these. The session puts the mask back, as we do.
            forking.callback(processes.block_all_signals())
            self.keeper = processes.fork()
            if self.keeper:
                self._is_running = True
                self._keeper_cleanup.callback(processes.reap, self.keeper)
                self._keeper_cleanup.callback(processes.send, self.keeper, signal.SIGKILL)
                return False
            with handshake.reporting_failure(control):
                self._keeper_cleanup.close()
                locks = [self.scratch.lock, *(self.resources.tree.locks if self.resources.tree else ())]
                keeper_config = keeper.KeeperConfig(
                    supervisor,
                    lifeline,
                    locks,
                    self._clean_up_for_good,
                    self.scratch.remove,
                    make_watchdog(),
                    self._watching_keeper(),
                )
                keeper.run(keeper_config, chosen.uses_namespaces, control)
                init.run(chosen, self._inheritance(chosen), control)
                self.resources.apply_rlimits()
        return True

    def _watching_keeper(self) -> int | None:
        """A watchdog can read shares of memory only within its own user namespace.

        No second cgroup namespace can be made in there, and cgroup v2 needs one.
        """
        is_unified = self.resources.tree and "core" in self.resources.tree.root.folders
        return (
            self._beside.keeper
            if self._beside and self.resources.needs_watchdog() and not is_unified
            else None
        )

    def _watchdog_maker(self) -> Callable[[], keeper.WatchdogProtocol | None]:
        """The import is made here, so that the keepers of later sandboxes inherit it."""
        if self._beside or not self.resources.needs_watchdog():
            return lambda: None
        from pytest_isolate._sandbox.limits.watchdog import Watchdog

        return lambda: Watchdog(self.resources.held_by("watchdog", self.resources.ceilings))

    def _connect(
        self, forking: contextlib.ExitStack, to_us: object, to_them: object
    ) -> tuple[PacketSocket, PacketSocket]:
        ours, theirs = PacketSocket.pair(to_us, to_them)
        self._keeper_cleanup.callback(ours.close)
        forking.callback(theirs.close)
        return ours, theirs

    def _inheritance(self, chosen: walls.Walls) -> init.StartingState:
        variables = dict(chosen.variables)
        if self.files.layout and not self.spec.needs.is_unread:
            variables |= tool_variables.without_chown(keeps_own="TAR_OPTIONS" not in self.hidden_variables)
        variables |= environment.assignments(self.spec.policy.env)
        if self.control_folder:
            variables[SUPERVISOR_VARIABLE] = f"{chosen.control_folder(self.control_folder)}/{SOCKET_NAME}"

        def keeps(descriptor: int) -> bool:
            return descriptor == self.touch_log.descriptor or self.spec.keeps_descriptor(descriptor)

        return init.StartingState(self.hidden_variables, variables, keeps, self.spec.first_pid)

    def _guide(self, chosen: walls.Walls) -> None:
        """Our half of the handshake. No project code has run yet, so what we hear is true."""
        if chosen.uses_namespaces and not self._watching_keeper():
            self._expect(messages.Unshared)
            with handshake.trying_walls():
                namespaces.map_ids(self.keeper)
            self.control.send(messages.Go())
        started, packet = self._expect(messages.InitStarted)
        self._go_on_in(self._init_cgroup, packet.pid or started.pid)
        built, packet = self._expect(messages.Built)
        self.files.storages |= dict(zip(built.storages, packet.descriptors, strict=True))
        if (listeners := self.files.storages.pop(walls.LISTENERS, None)) is not None:
            from pytest_isolate._supervisor.relay import Relay

            self._relay_cleanup.callback(Relay(listeners).close)
        ready, packet = self._expect(messages.SessionReady)
        self.pid = packet.pid or ready.pid
        self.mechanisms = {
            "environment": environment.mechanism(self.spec.policy.env),
            **ready.mechanisms,
            **self.resources.mechanisms,
        }
        if self.services:
            from pytest_isolate._supervisor import service_notices

            service_notices.say_at_start(self.services, self.mechanisms["network"])

    def _go_on_in(self, cgroup: ResourceGroup | None, pid: int) -> None:
        with contextlib.ExitStack() as closing:
            entrances = cgroup.admit(pid) if cgroup else []
            for entrance in entrances:
                closing.callback(os.close, entrance)
            self.control.send(messages.Go(), entrances)

    def _expect(self, step: type[_Step]) -> tuple[_Step, Packet]:
        packet = self.control.next() if _is_readable(self.control, _STEP_PATIENCE_SECONDS) else None
        message = packet.message if packet else None
        if packet and isinstance(message, step):
            return message, packet
        if isinstance(message, messages.NotOffered):
            raise Unavailable(*message)
        raise self._set_up_fault(
            message.why if isinstance(message, messages.LaunchBroke) else "it ended early"
        )

    def _set_up_fault(self, why: str) -> Fault:
        usage = self._init_cgroup.usage() if self._init_cgroup else Usage()
        if usage.memory_kills:
            why = "its memory limit is too low; raise --isolate-session-mem"
        elif usage.refused_forks:
            why = "its limit of processes is too low; raise --isolate-session-pids"
        return Fault(f"could not set up the sandbox: {why}")

    def release(self) -> None:
        self._go_on_in(self.cgroup if self.spec.limits else None, self.pid)

    def poll(self, wait_seconds: float = 0) -> int | None:
        """The wait status of the process inside, once it has ended."""
        if self.status is None and _is_readable(self.control, wait_seconds):
            packet = self.control.next()
            if packet and isinstance(packet.message, messages.Ended):
                self.status, self.usage = packet.message
            else:
                self.status = signal.SIGKILL  # init went with it
        return self.status

    def leave_to_keeper(self) -> set[int]:
        """Have it take the sandbox down meanwhile. Returns the descriptors that stay open until `close`."""
        self.files.close()
        with contextlib.suppress(OSError):
            self._lifeline.send(messages.Stop(is_last=True))
            self._is_left_to_keeper = True
        return {self.control.fileno(), self._lifeline.fileno(), self.touch_log.descriptor}

    def stop(self) -> None:
        """End every process inside."""
        if not self._is_running:
            return
        self._is_running = False
        if not self.pid:
            # In the middle of the handshake, the keeper may be waiting here and not on the lifeline.
            with contextlib.suppress(OSError):
                self.control.socket.shutdown(socket.SHUT_WR)
        if self._is_left_to_keeper:
            _is_readable(self._lifeline, 2 * processes.PATIENCE_SECONDS)  # as it exits
        else:
            self._ask_keeper(messages.Stop(), 2 * processes.PATIENCE_SECONDS)
        if self.cgroup:
            self.cgroup.kill()
        self._relay_cleanup.close()

    def _clean_up_for_good(self) -> None:
        self.files.settle_placeholders()
        self.resources.close()
        self.scratch.remove()

    def close(self, resources_too: bool) -> None:
        self._closes_resources = resources_too
        self._cleanup.close()
        if self.services and self.status and not self._beside:
            from pytest_isolate._supervisor import service_notices

            service_notices.say_after_failure(self.services)


def _find_services(policy: Policy) -> "Services | None":
    """None where there are none, or no wall to let them through."""
    if not policy.allow or policy.network == "host" or policy.mode == "process" or not host.is_linux():
        return None
    from pytest_isolate._sandbox.network.services import Services

    return Services(policy.allow)


def _is_readable(connection: PacketSocket, seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return connection.has_more() or bool(selector.select(seconds))
