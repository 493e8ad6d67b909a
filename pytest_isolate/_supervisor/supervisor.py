"""The supervisor: one run, from the first cgroup to the last line of the report."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pytest_isolate._linux import descriptors
from pytest_isolate._model import display, errors
from pytest_isolate._model.catalogue import flag
from pytest_isolate._model.display import say
from pytest_isolate._model.levels import RESOURCES, Achieved, Level, Requirement
from pytest_isolate._model.options import PER_CHILD, Policy
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._model.results import Ending, Limits, Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.control_messages import Answer, Request
from pytest_isolate._protocol.endings import Verdict
from pytest_isolate._protocol.journal import Case
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._sandbox.layout import Needs
from pytest_isolate._supervisor import bytecode, changes, junit, record
from pytest_isolate._supervisor.cancellation import Cancellation
from pytest_isolate._supervisor.connections import Connections, listening
from pytest_isolate._supervisor.control_server import OWN_TICKET, Client, ControlServer
from pytest_isolate._supervisor.deadlines import Deadlines
from pytest_isolate._supervisor.event_loop import EventLoop
from pytest_isolate._supervisor.kept_outputs import KeptOutputs
from pytest_isolate._supervisor.resources import Resources
from pytest_isolate._supervisor.run import Intervention, Run
from pytest_isolate._supervisor.sandbox import SOCKET_NAME, Sandbox, SandboxSpec
from pytest_isolate._supervisor.signals import Signals


class Job(NamedTuple):
    """What is to be run: a pytest that continues inside the walls, or with `is_command` any program."""

    needs: Needs
    kept: tuple[Output, ...]
    joinable: bool
    is_command: bool = False
    ends_with_input: bool = False
    collection: str = "sandbox"
    open_descriptors: tuple[int, ...] = ()
    rewrite: Callable[[str], None] | None = None
    take_coverage: Callable[[int], None] | None = None


def unmet(policy: Policy, achieved: Achieved) -> Requirement | None:
    """The requirement to refuse in the name of. A parent cgroup that was named has to work."""
    if policy.required.unmet(achieved):
        return policy.required
    if policy.cgroup not in ("auto", "off") and not policy.waives_requirement():
        by_cgroup = [name for name in RESOURCES if achieved.mechanisms[name].name.startswith("cgroup")]
        return None if by_cgroup else Requirement(Level.STRICT)
    return None


class Supervisor:
    def __init__(self, policy: Policy, job: Job) -> None:
        self._policy, self._job = policy, job
        self.is_outside = True
        self._lines: list[str] = []
        self._reports = {one.path: record.fingerprint(one.path) for one in job.kept if one.kind is Kind.JUNIT}

    def start(self) -> PacketSocket | None:
        """Returns twice, like fork. Inside the walls it gives the connection to the supervisor."""
        descriptors.open_standard_streams()
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as launching:
            self._signals = Signals()
            cleanup.callback(self._signals.restore)
            connection, inner = PacketSocket.pair(Request, Answer)
            cleanup.callback(connection.close)
            launching.callback(inner.close)
            sandbox = self._sandbox = self._make_sandbox(
                cleanup, {inner.fileno(), *self._job.open_descriptors}
            )
            if sandbox.start():
                self.is_outside = False
                cleanup.pop_all()
                launching.pop_all()
                connection.close()
                self._signals.restore()
                return inner
            self._server, self._outputs = ControlServer(sandbox), KeptOutputs(sandbox.files)
            cleanup.callback(self._server.close)
            self._run = Run(sandbox, self._server, EventLoop(lambda: self._signals.continuations))
            self._connections = Connections(self._run)
            self._connections.add(connection)
            if sandbox.control_folder:
                listener = cleanup.enter_context(listening(f"{sandbox.control_folder}/{SOCKET_NAME}"))
                self._connections.accept_from(listener)
            self._cleanup = cleanup.pop_all()
        return None

    def _make_sandbox(self, cleanup: contextlib.ExitStack, kept_open: set[int]) -> Sandbox:
        def keeps(descriptor: int) -> bool:
            return descriptor in kept_open or (descriptor <= 2 and not descriptors.is_folder(descriptor))

        job, resources = self._job, Resources(self._policy)
        cleanup.callback(resources.close)
        spec = SandboxSpec(self._policy, job.needs, job.kept, dict(os.environ), keeps, None, job.joinable)
        sandbox = Sandbox(spec, resources)
        cleanup.callback(sandbox.close, resources_too=True)
        return sandbox

    @property
    def achieved(self) -> Achieved:
        return Achieved(
            self._sandbox.mechanisms, self._server.cpu_limited or bool(self._server.without_cpu_cgroup)
        )

    def wait(self) -> int:
        """Supervise to the end, and return the exit status."""
        try:
            if required := unmet(self._policy, self.achieved):
                return self._refuse(required)
            self._supervise()
            verdict = self._verdict_by_counters()
            self._sandbox.stop()
            self._connections.drain()
            return self._conclude(self._run.intervention, verdict)
        finally:
            self.close()
            # Last, so that a caller who is not reading still gets the report and a clean host.
            if self._lines:
                say(display.printable("\npytest-isolate: ".join(self._lines), keep="\n"))

    def _supervise(self) -> None:
        """Each part registers its descriptors and timers with the loop."""
        run = self._run
        cancellation = Cancellation(run, self._signals)
        if self._job.ends_with_input:
            cancellation.end_with_input()
        Deadlines(run)
        run.loop.watch(run.sandbox.control, lambda: None if run.sandbox.poll() is None else run.loop.stop())
        if run.intervention is None:
            run.sandbox.release()
            run.loop.run()

    def close(self) -> None:
        self._cleanup.close()

    def _refuse(self, required: Requirement) -> int:
        self._sandbox.stop()
        self._lines.append(display.refusal(required, self.achieved))
        self._outputs.collect()
        for path in self._reports:
            self._write(path, junit.new_report(), Ending.COMPLETED)
        return errors.EXIT_NOT_ISOLATED

    def _verdict_by_counters(self) -> Verdict:
        ceilings = self._sandbox.resources.ceilings
        places = [(self._sandbox.cgroup, Limits())]
        # A pytest that is its own child reports its own tests' overruns, as long as it lives.
        places += [
            (client.children.get(OWN_TICKET), self._policy.limits)
            for client in self._server.clients
            if not client.has_finished and not client.is_worker
        ]
        for cgroup, limits in places:
            verdict = endings.by_counters(limits, ceilings, cgroup.usage()) if cgroup else endings.COMPLETED
            # A test's fork bomb can cost the session a fork, which it then tries again.
            if verdict.ending is Ending.MEMORY or (
                verdict.ending is Ending.PIDS and not self._server.a_child_ran_out_of_pids
            ):
                return verdict
        return endings.COMPLETED

    def _verdict_by_clients(self, clients: list[Client]) -> Verdict:
        sandbox = self._sandbox
        for client in clients:
            if client.starved_in:
                client.activity = client.starved_in
                return endings.out_of_memory(Limits(), sandbox.resources.ceilings, Usage())
        unfinished = [client for client in clients if not client.is_worker and not client.has_finished]
        if unfinished:
            # We learn the status only of the process that we started.
            return endings.by_status(
                sandbox.status if any(client.pid == sandbox.pid for client in unfinished) else None
            )
        is_missing_a_report = any(
            record.fingerprint(path) == self._reports[path] for path in self._server.awaited_reports
        )
        was_signalled = sandbox.status is not None and os.WIFSIGNALED(sandbox.status)
        if was_signalled or (not clients and (is_missing_a_report or not self._job.is_command)):
            return endings.by_status(sandbox.status)
        return endings.COMPLETED

    def _conclude(self, intervention: Intervention | None, by_counters: Verdict) -> int:
        files, clients = self._sandbox.files, [client for client in self._server.clients if client.pid]
        self._lines += self._outputs.collect()
        verdict = intervention.verdict if intervention else by_counters
        if verdict is endings.COMPLETED:
            verdict = self._verdict_by_clients(clients)
        error = None if verdict is endings.COMPLETED else self._error_case(verdict, intervention, clients)
        if error:
            self._lines.append(error.text)
        is_whole = self._write_reports(clients, error, verdict.ending)
        if left_unnamed := [
            path for path in changes.changed_files(files) if path not in self._server.named_as_discarded
        ]:
            self._lines.append(display.discarded(left_unnamed, len(left_unnamed), os.getcwd()))
        if not self._server.has_had_clients and (
            unused := [name for name in PER_CHILD if self._policy.gives(name)]
        ):
            self._lines.append(
                f"no pytest joined, so {flag(unused[0])} had no effect; --isolate-session-* limit any command"
            )
        for client in clients:
            if client.pid == self._sandbox.pid and self._job.take_coverage and client.files:
                self._job.take_coverage(client.files.coverage)
        if error is None and files.layout:
            bytecode.compile_installed(self._server.sources, files.layout.write, self._job.rewrite)
        return self._exit_status(intervention, error is not None, is_whole)

    def _error_case(self, verdict: Verdict, intervention: Intervention | None, clients: list[Client]) -> Case:
        busy = [client for client in clients if not client.has_finished]
        # Under xdist it is a worker that knows which test or file was running.
        culprit = intervention and intervention.client
        culprit = culprit or max(
            busy or clients, key=lambda m: bool(m.activity.timeout_seconds), default=None
        )
        properties = (("isolation.ending", verdict.ending.value),)
        if culprit is None:
            subject = "command" if self._job.is_command else "session"
            return Case(subject, "error", f"the {subject} {verdict.explanation}", properties=properties)
        first, _, rest = verdict.explanation.partition("\n")
        lines = [
            f"the session {first.removesuffix('.')}, while {display.printable(culprit.activity.words)}.",
            rest,
            endings.read_trace(culprit.files.trace) if culprit.files else "",
        ]
        return Case(culprit.activity.name, "error", "\n".join(filter(None, lines)), properties=properties)

    def _write_reports(self, clients: list[Client], error: Case | None, ending: Ending) -> bool:
        """Returns False if a report could not be written."""
        reports: dict[str, Element] = {}
        for client in clients:
            if client.report_path and client.files:
                written = record.written_by_session(client.files.report)
                if written is not None:
                    reports[client.report_path] = written
                elif error or os.fstat(client.files.journal).st_size:
                    reports[client.report_path] = record.rebuilt_from(client.files.journal)
        for path, before in self._reports.items():
            changed = record.fingerprint(path) != before
            if path not in reports and (changed or (error and path in self._server.awaited_reports)):
                found = record.found_at(path) if changed else None
                reports[path] = junit.new_report() if found is None else found
        for root in reports.values():
            junit.add_cases(root, [error] if error else [])
        written_well = [self._write(path, root, ending) for path, root in reports.items()]
        return all(written_well)

    def _write(self, path: str, root: Element, ending: Ending) -> bool:
        client = next((client for client in self._server.clients if client.report_path == path), None)
        policy = client.policy if client and client.policy else self._policy
        ceiling = Achieved(self._sandbox.mechanisms, self._server.cpu_limited).level
        stamp = junit.Stamp(
            self.achieved,
            policy.required.together_with(self._policy.required),
            policy.scope if client or not self._job.is_command else "session",
            self._job.collection,
            per_test=policy.junit == "full",
            ceiling=ceiling,
            unclaimed=ceiling,
            ending=ending,
            lowered=frozenset(self._server.without_cpu_cgroup),
        )
        junit.apply(stamp, root)
        try:
            self._outputs.write_report(path, junit.serialise(root))
        except OSError as error:
            self._lines.append(f"cannot write the report {path}: {error.strerror}")
            return False
        return True

    def _exit_status(self, intervention: Intervention | None, ran_away: bool, is_whole: bool) -> int:
        status = self._sandbox.status
        code = 0 if status is None else os.waitstatus_to_exitcode(status)
        if self._server.was_refused or self._policy.required.unmet(self.achieved):
            return errors.EXIT_NOT_ISOLATED
        if self._job.is_command and intervention:
            return 128 + intervention.signal_number if intervention.signal_number else errors.EXIT_DEADLINE
        if self._job.is_command and code:
            return code if code > 0 else 128 - code
        if ran_away:
            return errors.EXIT_SESSION_ENDED
        return code if is_whole else errors.EXIT_FAULT
