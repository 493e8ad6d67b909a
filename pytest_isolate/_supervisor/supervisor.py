"""The supervisor: one run, from the first cgroup to the last line of the report."""

import contextlib
import os
import signal
import socket

from pytest_isolate._linux import descriptors, host
from pytest_isolate._model import display, errors
from pytest_isolate._model.catalogue import TRIAL_VARIABLE, WORKERS_SOCKET
from pytest_isolate._model.errors import BadValue, Fault
from pytest_isolate._model.levels import Achieved
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Usage
from pytest_isolate._model.spec import SandboxSpec
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.control_messages import Answer, Request
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._supervisor import shutdown, usage
from pytest_isolate._supervisor.cancellation import Cancellation
from pytest_isolate._supervisor.ceilings import DiskMeter, OutputMeter
from pytest_isolate._supervisor.connections import Connections, listening
from pytest_isolate._supervisor.control import standalone
from pytest_isolate._supervisor.control.server import ControlServer
from pytest_isolate._supervisor.deadlines import Deadlines
from pytest_isolate._supervisor.job import Job as Job
from pytest_isolate._supervisor.loop import EventLoop
from pytest_isolate._supervisor.resources import ResourceLimits
from pytest_isolate._supervisor.result import run_status
from pytest_isolate._supervisor.result.junit_files import JUnitReports
from pytest_isolate._supervisor.result.result_file import ResultFile, Writer, replace_file
from pytest_isolate._supervisor.run import Run
from pytest_isolate._supervisor.sandbox import SOCKET_NAME, Sandbox
from pytest_isolate._supervisor.signals import Signals


class Supervisor:
    def __init__(self, policy: Policy, job: Job, result_file: ResultFile | None = None) -> None:
        self._policy, self._job, self._result_file = policy, job, result_file or ResultFile()
        self._reports = JUnitReports(job.kept)
        self._changes_folder = shutdown.folder_for_changes(policy, job.needs.project)
        self._pid = os.getpid()
        self._workers_listener: socket.socket | None = None

    @property
    def is_outside(self) -> bool:
        return os.getpid() == self._pid

    @property
    def achieved(self) -> Achieved:
        return self._run.server.achieved

    def start(self) -> PacketSocket | None:
        """Returns twice, like fork. Inside the walls it gives the connection to the supervisor."""
        descriptors.open_standard_streams()
        try:
            return self._launch()
        except (Fault, OSError) as error:
            fault = (
                error
                if isinstance(error, Fault)
                else Fault(f"could not set up the run: {host.explain(error)}")
            )
            self._reports.start_empty()
            self._reports.write(run_status.without_a_run("not_started", str(fault)), replace_file)
            raise fault from None

    def _launch(self) -> PacketSocket | None:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as launching:
            self._signals = Signals()
            cleanup.callback(self._signals.restore)
            # This goes first, so that there is room for the reports even if the sandbox has filled the disk.
            self._sandbox_cleanup = resources = cleanup.enter_context(contextlib.ExitStack())
            connection, inner = PacketSocket.pair(Request, Answer)
            resources.callback(connection.close)
            launching.callback(inner.close)
            kept_open = {inner.fileno(), *self._job.open_descriptors}
            self._output = OutputMeter(self._policy.session_output) if self._policy.session_output else None
            if self._output:
                resources.callback(self._output.close)
                kept_open.update(self._output.inner_ends)
            sandbox = self.sandbox = self._make_sandbox(resources, kept_open)
            if sandbox.start():
                cleanup.pop_all()
                launching.pop_all()
                connection.close()
                os.close(sandbox.touch_log.descriptor)  # each pytest is handed it when it says hello
                if self._output:
                    self._output.become_standard_streams()
                self._signals.restore()
                return inner
            self._prepare_to_serve(connection, resources)
            wants_private = self._policy.workers == "private" and self._job.joinable
            if wants_private and (why := display.why_no_private_workers(self.achieved)):
                raise BadValue(why)
            if self._policy.fresh_files:
                self._keep_files_fresh(resources)
            self._cleanup = cleanup.pop_all()
        return None

    def _keep_files_fresh(self, cleanup: contextlib.ExitStack) -> None:
        from pytest_isolate._supervisor.fresh.turns import FreshFiles

        if why := display.why_no_fresh_files(self.achieved):
            raise BadValue(why)
        layout = self.sandbox.files.layout
        if layout and layout.access(layout.project) is Access.WRITE:
            raise BadValue(
                "--isolate-files=fresh cannot undo what goes straight to the host, as the project does; "
                "give --isolate-write a narrower path"
            )
        fresh = FreshFiles(self._run, self._changes_folder)
        cleanup.callback(fresh.close)
        self._run.server.pass_files, self._run.last_lines = fresh.pass_on, fresh.lines

    def _prepare_to_serve(self, connection: PacketSocket, cleanup: contextlib.ExitStack) -> None:
        lists_tests = self._result_file.is_wanted or bool(self._policy.expect) or self._job.is_remote_worker
        server = ControlServer(self.sandbox, lists_tests)
        cleanup.callback(server.close)
        self._run = Run(self.sandbox, server, EventLoop(lambda: self._signals.continuations))
        self._connections = Connections(self._run)
        self._connections.add(connection).is_launched = True
        if folder := self.sandbox.control_folder:
            self._connections.accept_from(cleanup.enter_context(listening(f"{folder}/{SOCKET_NAME}")))
            self._workers_listener = cleanup.enter_context(listening(f"{folder}/{WORKERS_SOCKET}"))
            if self._job.is_command:
                is_trial = f"{TRIAL_VARIABLE}=1" in self._policy.env
                standalone.install(folder, self._job.command, bool(self._policy.expect) or is_trial)

    def _make_sandbox(self, cleanup: contextlib.ExitStack, kept_open: set[int]) -> Sandbox:
        def keeps(descriptor: int) -> bool:
            return descriptor in kept_open or (descriptor <= 2 and not descriptors.is_folder(descriptor))

        job, resources = self._job, ResourceLimits(self._policy)
        cleanup.callback(resources.close)
        spec = SandboxSpec(
            policy=self._policy,
            needs=job.needs,
            kept=job.kept,
            inherited=dict(os.environ),
            keeps_descriptor=keeps,
            joinable=job.joinable,
        )
        sandbox = Sandbox(spec, resources)
        cleanup.callback(sandbox.close, resources_too=True)
        return sandbox

    def wait(self) -> int:
        """Supervise to the end, and return the exit status."""
        with self._cleanup:
            end = shutdown.Shutdown(self._run, self._job, self._reports, self._changes_folder)
            cancellation = Cancellation(self._run, self._signals)
            if required := self._policy.unmet(self.achieved):
                facts = end.of_refusal(required)
            else:
                disk = self._supervise(cancellation)
                seen = usage.so_far(self.sandbox) if self._result_file.is_wanted else Usage()
                facts = end.of_run(self._connections, disk, self._output)
                facts = facts._replace(usage=usage.at_least(facts.usage, seen))
            project, output = self._job.needs.project, self._output.tail() if self._output else ""
            roots = (self.sandbox.files.copy_root + project, project)
            self._sandbox_cleanup.close()
            facts = facts._replace(output=output, roots=roots)
            if self._job.review:
                facts = self._job.review(facts, lambda: bool(self._signals.first_fatal))
            facts = facts._replace(signal_number=facts.signal_number or self._signals.first_fatal)
            concluded = self._publish(facts, end.outputs.write_report)
            # Last, so that a caller who is not reading still gets the reports and a clean host.
            if lines := [*concluded.lines, *end.lines]:
                display.say(display.printable("\npytest-isolate: ".join(lines), keep="\n"))
            if self._job.is_whole_program:
                self._signals.exit_on_later_interrupt(errors.EXIT_SESSION_ENDED)
        was_interrupted_since = self._signals.first_fatal == signal.SIGINT and not facts.signal_number
        return errors.EXIT_SESSION_ENDED if was_interrupted_since else concluded.exit_status

    def _supervise(self, cancellation: Cancellation) -> DiskMeter:
        """Each part registers its descriptors and timers with the loop."""
        run = self._run
        if self._job.is_remote_worker:
            cancellation.end_with_input()
        if self._result_file.caller:
            cancellation.end_with_caller(self._result_file.caller)
        if self._output:
            self._output.start(run)
        Deadlines(run)
        disk = DiskMeter(run, self._policy.session_disk)
        if listener := self._workers_listener:
            run.loop.watch(listener, lambda: self._serve_private_workers(listener, disk))
        run.loop.watch(run.sandbox.control, lambda: None if run.sandbox.poll() is None else run.loop.stop())
        if run.intervention is None:
            run.sandbox.release()
            run.loop.run()
        run.sandbox.touch_log.catch_up()
        run.refused_connections.update(map(touch_log.words_for, run.sandbox.touch_log.all_refusals()))
        return disk

    def _serve_private_workers(self, listener: socket.socket, disk: DiskMeter) -> None:
        """From the first request on, as a pytest may choose them once it is inside."""
        from pytest_isolate._supervisor.workers.private_workers import WorkerSandboxes

        workers = WorkerSandboxes(self._run, self._changes_folder, disk)
        self._run.end_workers = workers.close
        self._sandbox_cleanup.callback(workers.close)
        self._run.loop.unwatch(listener)
        self._run.loop.watch(listener, lambda: workers.accept(listener))

    def _publish(self, facts: run_status.Facts, writer: Writer) -> run_status.Conclusion:
        """A report that cannot be written changes the result."""
        concluded = run_status.conclude(facts)
        if fault := self._reports.write(concluded, writer):
            concluded = run_status.conclude(facts._replace(fault=fault))
        if fault := self._result_file.write(concluded.result, writer):
            concluded = run_status.conclude(facts._replace(fault=fault))
        return concluded

    def close(self) -> None:
        self._cleanup.close()
