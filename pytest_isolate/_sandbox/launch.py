"""Starting a process inside the walls, with the best of them that this host offers."""

import contextlib
import signal
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from pytest_isolate._linux import descriptors, host, libc, namespaces, processes, rlimits
from pytest_isolate._linux.cgroups import base as cgroups
from pytest_isolate._linux.unpatched import os, select
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE
from pytest_isolate._model.errors import Fault, Unavailable
from pytest_isolate._model.levels import Mechanism
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import launch_messages as messages
from pytest_isolate._protocol.packets import Packet, PacketSocket
from pytest_isolate._sandbox import environment, keeper, walls
from pytest_isolate._sandbox.files import Files
from pytest_isolate._sandbox.layout import Needs
from pytest_isolate._sandbox.outputs import Output
from pytest_isolate._sandbox.resources import Resources
from pytest_isolate._sandbox.scratch import Scratch

_STEP_PATIENCE_SECONDS = 120
SOCKET_NAME = "supervisor"
_Step = TypeVar("_Step")


class SandboxSpec(NamedTuple):
    """`limits` is given where the process is one test's child, and None where it is a session."""

    policy: Policy
    needs: Needs
    kept: tuple[Output, ...]
    inherited: Mapping[str, str]
    keeps_descriptor: Callable[[int], bool]
    limits: Limits | None = None
    joinable: bool = False


class Sandbox:
    def __init__(self, spec: SandboxSpec, resources: Resources) -> None:
        self.spec, self.resources = spec, resources
        self.hidden_variables = environment.hidden_names(spec.inherited, spec.policy.env)
        self.mechanisms: dict[str, Mechanism] = {}
        self.pid = 0
        self.status: int | None = None
        self.usage = Usage()
        self.cgroup: cgroups.Cgroup | None = None
        self.keeper = 0
        self._running = False
        self.scratch = Scratch()
        try:
            self.files = Files(spec.policy, spec.needs, spec.kept, self.scratch)
            self.control_folder = self.scratch.folder("control_folder") if spec.joinable else None
            self.cgroup = resources.new_cgroup("child" if spec.limits else "session", spec.limits)
        except BaseException:
            self.scratch.remove()
            raise

    def start(self) -> bool:
        """Like fork, this returns twice: True inside the walls, but only once `release` is called."""
        policy = self.spec.policy
        if policy.mode == "process":
            return self._launch(walls.Walls("--isolate=process leaves these alone", "use --isolate"))
        if not host.is_linux():
            return self._launch(walls.Walls("only Linux has namespaces and Landlock", "run on Linux"))
        run_cgroup = self.resources.tree.root if self.resources.tree else None
        try:
            return self._launch(walls.Namespaces(policy, self.files, run_cgroup, self.control_folder))
        except (Unavailable, OSError) as error:
            why = namespaces.diagnose(host.explain(error) if isinstance(error, OSError) else error.reason)
        self._dismiss_keeper()
        try:
            return self._launch(walls.Filters(policy, self.files, self.control_folder, why))
        except (Unavailable, OSError) as error:
            raise Fault(f"{why.reason}, and the fallback failed: {error}") from None

    def _launch(self, chosen: walls.Walls) -> bool:
        self.control, inner_control = PacketSocket.pair(messages.Handshake, messages.Go)
        self._lifeline, inner_lifeline = PacketSocket.pair(messages.Stopped, messages.Stop)
        supervisor = os.getpid()
        # The keeper and init never unblock these. The session puts the mask back.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.keeper = processes.fork()
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        if self.keeper == 0:
            with keeper.reporting_failure(inner_control):
                self.control.close()
                self._lifeline.close()
                self._descend(chosen, supervisor, inner_control, inner_lifeline)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return True
        self._running = True
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        inner_control.close()
        inner_lifeline.close()
        self._guide(chosen)
        return False

    def _descend(
        self, chosen: walls.Walls, supervisor: int, control: PacketSocket, lifeline: PacketSocket
    ) -> None:
        """Runs as the keeper, then as init, and returns as the session."""
        tree = self.resources.tree
        locks = [self.scratch.lock, *(tree.locks if tree else ())]
        if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        if chosen.uses_namespaces:
            namespaces.enter_outer()
            _exchange(control, messages.Unshared())
        elif host.is_linux():
            libc.adopt_orphans()
        if init := processes.fork():
            keeper.keep(init, supervisor, lifeline, locks, chosen.uses_namespaces, self._clean_up_for_good)

        keeper.tie_to_keeper()
        lifeline.close()
        descriptors.disconnect(locks)
        cgroups.enter(_exchange(control, messages.InitStarted(os.getpid())).descriptors)
        self._scrub_environment(chosen)
        unwanted = {number for number in descriptors.listing() if not self.spec.keeps_descriptor(number)}
        descriptors.disconnect(unwanted - {control.fileno()})
        storages = chosen.build()
        control.send(messages.Built(list(storages)), list(storages.values()))
        for storage in storages.values():
            os.close(storage)
        if session := processes.fork():
            keeper.serve_as_init(session, control)

        # Otherwise killpg(0) would reach the caller, and the caller's terminal could be typed into.
        os.setsid()
        _exchange(control, messages.Ready(os.getpid(), chosen.enter()))
        control.close()
        by_rlimit = [name for name, held in self.resources.mechanisms.items() if held.name == "rlimit"]
        ceilings = self.resources.ceilings
        rlimits.apply(Limits(ceilings.memory_bytes, ceilings.pids), by_rlimit)

    def _scrub_environment(self, chosen: walls.Walls) -> None:
        changes = chosen.variables | environment.assignments(self.spec.policy.env)
        if self.control_folder:
            changes[SUPERVISOR_VARIABLE] = f"{chosen.control_folder(self.control_folder)}/{SOCKET_NAME}"
        environment.scrub(self.hidden_variables, changes)
        sys.dont_write_bytecode |= "PYTHONDONTWRITEBYTECODE" in chosen.variables

    def _guide(self, chosen: walls.Walls) -> None:
        """The supervisor's half of `_descend`. No project code has run yet, so what it hears is true."""
        if chosen.uses_namespaces:
            self._expect(messages.Unshared)
            namespaces.map_ids(self.keeper)
            self.control.send(messages.Go())
        started, packet = self._expect(messages.InitStarted)
        entrances = self.cgroup.admit(packet.pid or started.pid) if self.cgroup else []
        self.control.send(messages.Go(), entrances)
        for entrance in entrances:
            os.close(entrance)
        built, packet = self._expect(messages.Built)
        self.files.storages |= dict(zip(built.storages, packet.descriptors, strict=True))
        ready, packet = self._expect(messages.Ready)
        self.pid = packet.pid or ready.pid
        self.mechanisms = {
            "environment": environment.mechanism(self.spec.policy.env),
            **ready.mechanisms,
            **self.resources.mechanisms,
        }

    def _expect(self, step: type[_Step]) -> tuple[_Step, Packet]:
        packet = self.control.next() if _readable(self.control, _STEP_PATIENCE_SECONDS) else None
        if packet is None or packet.message is None or isinstance(packet.message, messages.Ended):
            usage = self.cgroup.usage() if self.cgroup else Usage()
            cause = ": its memory limit is too low" if usage.memory_kills else ""
            raise Fault(f"the sandbox ended while it was being set up{cause}")
        if isinstance(packet.message, messages.NotOffered):
            raise Unavailable(packet.message.why)
        if not isinstance(packet.message, step):
            why = packet.message.traceback if isinstance(packet.message, messages.Broke) else packet.message
            raise Fault(f"could not set up the sandbox:\n{why}")
        return packet.message, packet

    def release(self) -> None:
        self.control.send(messages.Go())

    def poll(self, wait_seconds: float = 0) -> int | None:
        """The wait status of the process inside, once it has ended."""
        if self.status is None and _readable(self.control, wait_seconds):
            packet = self.control.next()
            if packet and isinstance(packet.message, messages.Ended):
                self.status, self.usage = packet.message
            else:
                self.status = signal.SIGKILL  # init went with it
        return self.status

    def stop(self) -> None:
        """End every process inside."""
        if self._running:
            self._running = False
            with contextlib.suppress(OSError):
                self._lifeline.send(messages.Stop())
                if _readable(self._lifeline, 2 * processes.PATIENCE_SECONDS):
                    self._lifeline.next()
            if self.cgroup:
                self.cgroup.kill()

    def _dismiss_keeper(self) -> None:
        self.stop()
        self.files.close()
        if self.keeper:
            processes.send(self.keeper, signal.SIGKILL)
            processes.reap(self.keeper)
            self.keeper = 0
            self.control.close()
            self._lifeline.close()

    def _clean_up_for_good(self) -> None:
        self.files.settle_placeholders()
        self.resources.close()
        self.scratch.remove()

    def close(self, resources_too: bool) -> None:
        self.stop()
        self.files.close()
        if resources_too:
            self.resources.close()
        elif self.cgroup:
            self.cgroup.destroy()
        self.scratch.remove()
        # Last, so that it can finish the job if we are killed in the middle of it.
        self._dismiss_keeper()


def _exchange(control: PacketSocket, step: messages.Handshake) -> Packet:
    control.send(step)
    answer = control.next()
    if answer is None:
        raise Unavailable("the supervisor has gone")
    return answer


def _readable(wire: PacketSocket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(wire, select.POLLIN)
    return wire.has_more() or bool(poller.poll(seconds * 1000))
