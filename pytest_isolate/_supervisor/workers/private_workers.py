"""A sandbox for each private xdist worker, beside the controller's and under the same ceilings."""

import contextlib
import dataclasses
import os
import socket
from typing import NamedTuple, NoReturn

from pytest_isolate._linux import host, processes
from pytest_isolate._model import display
from pytest_isolate._model.catalogue import CONNECTION_VARIABLE
from pytest_isolate._model.errors import EXIT_FAULT, BadValue, Fault
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._protocol import codec, layer_link
from pytest_isolate._protocol import worker_messages as messages
from pytest_isolate._protocol.packets import Packet, PacketSocket
from pytest_isolate._supervisor.ceilings import DiskMeter
from pytest_isolate._supervisor.outputs import changes
from pytest_isolate._supervisor.outputs.kept_outputs import KeptOutputs
from pytest_isolate._supervisor.run import Run
from pytest_isolate._supervisor.sandbox import Sandbox
from pytest_isolate._supervisor.workers import starting_copy, worker_files

MAX_WORKERS = 256
_PID_RANGES = 509


class _Worker(NamedTuple):
    sandbox: Sandbox
    handover: worker_files.Handover


class WorkerSandboxes:
    """Each worker has a launcher in the controller's sandbox, and lives no longer than its connection."""

    def __init__(self, run: Run, changes_folder: str | None, disk: DiskMeter) -> None:
        self._run, self._changes_folder, self._disk = run, changes_folder, disk
        self._launchers: dict[PacketSocket, _Worker | None] = {}
        self._cleanup = contextlib.ExitStack()
        self._root: int | None = None
        self._started = 0

    def accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            launcher = PacketSocket(connection, messages.StartWorker)
            connection.setblocking(False)
            self._launchers[launcher] = None
            self._run.loop.watch(launcher, lambda: self._serve(launcher))
            if len(self._launchers) > MAX_WORKERS:
                self._part(launcher, messages.WorkerRefused(f"a run may have {MAX_WORKERS} at once"))

    def _serve(self, launcher: PacketSocket) -> None:
        received = launcher.receive()
        if received == []:
            return
        packet = received[0] if received else Packet(None, None, [])
        try:
            if isinstance(packet.message, messages.StartWorker) and self._launchers[launcher] is None:
                self._start(launcher, packet.message, packet)
            else:
                self._part(launcher)
        except (Fault, BadValue, OSError) as error:
            why = host.explain(error) if isinstance(error, OSError) else str(error)
            self._part(launcher, messages.WorkerRefused(why))
        finally:
            for descriptor in packet.descriptors:
                os.close(descriptor)

    def _start(self, launcher: PacketSocket, request: messages.StartWorker, packet: Packet) -> None:
        run, controller = self._run, self._run.sandbox
        if run.server.child_holding(packet.pid):
            raise Fault("a test may not start one, or it could leave its own limits")
        if controller.files.view is None or len(packet.descriptors) not in (4, 5):
            raise Fault("this run has no namespaces")
        also = [Output(path, Kind.COVERAGE) for path in request.coverage_files if _is_plain_path(path)]
        if reservation := controller.files.reservation:  # where a run that fails leaves its tmp_path folders
            also.append(Output(reservation.root, Kind.BASETEMP))
        root, needed = self._controllers_root(), {*packet.descriptors, *controller.files.storages.values()}
        self._started += 1
        spec = dataclasses.replace(
            controller.spec,
            needs=controller.spec.needs._replace(kept_runs=0),
            keeps_descriptor=lambda descriptor: descriptor <= 2 or descriptor in needed,
            first_pid=_first_pid(self._started),
        )
        with contextlib.ExitStack() as undoing:
            sandbox = Sandbox(spec, controller.resources, beside=controller)
            undoing.callback(sandbox.close, resources_too=False)
            handover = worker_files.Handover(sandbox.files, controller.files, root, also)
            undoing.callback(handover.close)
            needed.add(handover.notes)
            if sandbox.start():
                _become_worker(controller, handover, *packet.descriptors)
            # The run's record is the controller's, so it has to be true of each worker.
            for guarantee, held in controller.mechanisms.items():
                if (own := sandbox.mechanisms[guarantee]).name != held.name:
                    raise Fault(own.reason or f"its {guarantee} would be held by {own.name}")
            sandbox.release()
            undoing.pop_all()
        self._launchers[launcher] = _Worker(sandbox, handover)
        controller.workers.append(sandbox)
        run.loop.watch(sandbox.control, lambda: self._on_status(launcher, sandbox))

    def _controllers_root(self) -> int:
        """Holding its namespace keeps the view whole for the outputs of workers that outlast it."""
        if self._root is None:
            process = f"/proc/{self._run.sandbox.pid}"
            self._cleanup.callback(os.close, os.open(f"{process}/ns/mnt", os.O_RDONLY))
            self._root = os.open(f"{process}/root", os.O_PATH)
            self._cleanup.callback(os.close, self._root)
        return self._root

    def _on_status(self, launcher: PacketSocket, sandbox: Sandbox) -> None:
        if (status := sandbox.poll()) is not None:
            self._part(launcher, messages.WorkerEnded(status))

    def _part(self, launcher: PacketSocket, answer: messages.WorkerAnswer | None = None) -> None:
        """The answer comes last, so that the controller finds the outputs of a worker that has ended."""
        self._run.loop.unwatch(launcher)
        with contextlib.closing(launcher):
            if worker := self._launchers.pop(launcher):
                self._end(worker)
            if answer is not None:
                with contextlib.suppress(OSError):
                    launcher.send(answer)

    def _end(self, worker: _Worker) -> None:
        run, sandbox = self._run, worker.sandbox
        run.loop.unwatch(sandbox.control)
        with contextlib.ExitStack() as closing:
            closing.callback(sandbox.close, resources_too=False)
            closing.callback(worker.handover.close)
            closing.callback(run.sandbox.workers.remove, sandbox)
            sandbox.stop()
            if run.server.lists_tests or sandbox.spec.policy.session_disk:
                self._disk.measure()
            run.lines += worker.handover.carry_out()
            if self._changes_folder:
                run.lines += KeptOutputs(sandbox.files).copy_changes(self._changes_folder)
            run.saver.take(sandbox.files)
            run.server.changed_elsewhere.update(changes.changed_files(sandbox.files))
            run.workers_cpu_seconds += sandbox.usage.cpu_seconds or 0

    def close(self) -> None:
        with self._cleanup:
            for launcher in [*self._launchers]:
                self._cleanup.callback(self._part, launcher)


def _is_plain_path(path: str) -> bool:
    return path.isprintable() and os.path.isabs(path) and path == os.path.normpath(path)


def _first_pid(serial: int) -> int:
    """Tests name databases and shared files after their pid, so workers should not count in step."""
    most = int(host.read_or("/proc/sys/kernel/pid_max", "32768"))
    # Consecutive workers start far apart.
    return max(2, serial * 197 % _PID_RANGES * most // _PID_RANGES)


def _become_worker(controller: Sandbox, handover: worker_files.Handover, *descriptors: int) -> NoReturn:
    """Inside the new walls. Nothing may unwind into the supervisor's frames."""
    try:
        for stream, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, stream)
        with open(descriptors[3], "rb") as file:
            command = codec.Decoder[messages.Command](messages.Command).decode(file.read())
        for connection in descriptors[4:]:
            os.set_inheritable(connection, True)
            command.variables[CONNECTION_VARIABLE] = str(connection)
        os.umask(0)
        starting_copy.make(controller.files)
        layer_link.start_afresh(controller.touch_log.identity[1])
        handover.note_first_contents()
        os.umask(command.umask)
        os.chdir(command.folder)
        os.execvpe(command.arguments[0], command.arguments, command.variables)
    except Exception as error:
        display.say(display.printable(f"cannot start a private worker: {error}"))
    finally:
        processes.exit_now(EXIT_FAULT)
