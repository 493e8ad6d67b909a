"""Stopping the sandbox, keeping what is to be kept, and gathering the facts by which the run is judged."""

import os

from pytest_isolate._linux import host, leaked_processes, paths, process_usage, processes
from pytest_isolate._model import accepted, display, errors
from pytest_isolate._model.catalogue import flag
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import Achieved, Requirement
from pytest_isolate._model.node_ids import EVERYWHERE
from pytest_isolate._model.options import PER_CHILD, Policy
from pytest_isolate._model.run_result import RunUsage
from pytest_isolate._protocol import journal
from pytest_isolate._protocol.control_messages import NotLaid
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.ceilings import DiskMeter, OutputMeter
from pytest_isolate._supervisor.connections import Connections
from pytest_isolate._supervisor.job import Job
from pytest_isolate._supervisor.outputs import bytecode, changes
from pytest_isolate._supervisor.outputs.kept_outputs import KeptOutputs
from pytest_isolate._supervisor.result import run_errors
from pytest_isolate._supervisor.result.junit_files import JUnitReports
from pytest_isolate._supervisor.result.offences import Enforced
from pytest_isolate._supervisor.result.run_status import Facts, Refusal
from pytest_isolate._supervisor.run import Run

_TESTS_FAILED = 1 << 8  # as a wait status


def folder_for_changes(policy: Policy, project: str) -> str | None:
    """Symlinks are resolved before the run, so that those which a test plants lead nowhere."""
    if policy.changes is None:
        return None
    folder, project = os.path.realpath(policy.changes), os.path.realpath(project)
    if paths.is_within(project, folder):
        raise BadValue(f"--isolate-changes={policy.changes} holds the project; name a folder of its own")
    if policy.mode == "process" or paths.is_within_any(project, map(os.path.realpath, policy.write)):
        raise BadValue(
            "--isolate-changes needs a project whose changes are held back, and this one is writable"
        )
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise BadValue(f"cannot create --isolate-changes={policy.changes}: {error.strerror}") from None
    return folder


class Shutdown:
    """`lines` are for the user, to be shown once the host is clean."""

    def __init__(self, run: Run, job: Job, reports: JUnitReports, changes_folder: str | None) -> None:
        self._run, self._job, self._reports, self._changes_folder = run, job, reports, changes_folder
        self._sandbox, self._server, self._policy = run.sandbox, run.server, run.sandbox.spec.policy
        self.outputs = KeptOutputs(run.sandbox.files)
        self.lines: list[str] = []

    def of_refusal(self, required: Requirement) -> Facts:
        self._sandbox.stop()
        self.outputs.collect()
        self._reports.start_empty()
        self.lines.append(display.refusal(required, self._server.achieved))
        reason = display.refusal_in_a_sentence(required, self._server.achieved)
        refusal = Refusal("not_isolated", reason, errors.EXIT_NOT_ISOLATED)
        return Facts(
            self._stamp(), is_command=self._job.is_command, refusal=refusal, expected=self._policy.expect
        )

    def of_run(self, connections: Connections, disk: DiskMeter, output: OutputMeter | None) -> Facts:
        run, sandbox, server, job = self._run, self._sandbox, self._server, self._job
        counted, wall_seconds = run_errors.by_counters(run), run.loop.now()
        left = self._left_running() if job.is_command and server.lists_tests and not run.intervention else []
        sandbox.stop()
        run.end_workers()
        self.lines += dict.fromkeys([*run.lines, *run.last_lines()])
        connections.drain()
        if output:
            output.finish(run)
        if server.lists_tests or self._policy.session_disk:
            disk.measure(has_stopped=True)
        usage = self._usage(wall_seconds, disk.peak_bytes)
        if job.needs.kept_runs and (job.needs.keeps_passed or sandbox.status == _TESTS_FAILED):
            from pytest_isolate._supervisor.outputs import failed_temp

            self.lines += failed_temp.keep(sandbox.files, job.needs.kept_runs)
        self.lines += self.outputs.collect(self._changes_folder, run.saver)
        changed = server.changed_files()
        run_error = run_errors.find(
            run, counted, job.is_command, self._reports.lacks_any(server.awaited_reports)
        )
        files = sandbox.files
        self._reports.gather(
            server, files.requested.junit_reports(files.started_ns) if files.requested else ()
        )
        self._add_notices(changed)
        self._take_coverage()
        if run_error is None and sandbox.files.layout:
            bytecode.compile_installed(server.sources, sandbox.files.layout.write, job.rewrite)
        project = os.path.join(os.path.realpath(job.needs.project), "")
        has_status = sandbox.status is not None and not server.not_started
        return Facts(
            self._stamp(),
            code=os.waitstatus_to_exitcode(sandbox.status or 0) if has_status else None,
            is_command=job.is_command,
            ran_pytest=job.starts_pytest or server.has_had_clients,
            was_ended_by_us=run.intervention is not None,
            signal_number=run.intervention.signal_number if run.intervention else 0,
            run_error=run_error,
            refusal=self._late_refusal(),
            fault=run.saver.fault() or self._swallowed_refusal(),
            entries=self._entries(),
            expected=self._policy.expect,
            judges_expected=self._policy.judges_expected,
            edits=server.edits,
            ignored_edits=server.ignored_edits,
            usage=usage,
            changed_files=[path.removeprefix(project) for path in changed],
            refused_connections=sorted(run.refused_connections),
            leaked_processes=left,
            enforced=self._enforced(),
        )

    def _left_running(self) -> list[str]:
        """By a command that has ended. Init and the keepers of private workers are forks of ours."""
        ours, keeper = host.read_or("/proc/self/cmdline", ""), self._sandbox.keeper
        if [host.read_or(f"/proc/{pid}/cmdline", "") for pid in process_usage.family(keeper)] == [ours]:
            return []  # init is alone, which spares the usual run a walk through /proc

        def others() -> list[int]:
            inside = processes.descendants(keeper)
            return [pid for pid in inside if host.read_or(f"/proc/{pid}/cmdline", "") != ours]

        return leaked_processes.commands_of(others, os.getpid())

    def _enforced(self) -> Enforced | None:
        policy, job = self._policy, self._job
        if not job.is_command or job.is_remote_worker or not policy.fail_on:
            return None
        return Enforced(policy.fail_on, policy.accept, os.path.realpath(job.needs.project))

    def _swallowed_refusal(self) -> str:
        """Our own sessions fail the test. Of any other command, we know only that it went on."""
        server, layout = self._server, self._sandbox.files.layout
        if (
            self._sandbox.status
            or layout is None
            or (server.has_had_clients and not server.has_had_standalone)
        ):
            return ""
        entries = [one._replace(nodeid=EVERYWHERE) for one in self._policy.accept]
        known = accepted.Accepted(entries, layout.project)
        for refused in self._sandbox.touch_log.refused_changes.values():
            for one in refused:
                if one.is_needed and not known.covers(accepted.FILE, one.path):
                    return (
                        f"the command went on after a change to {one.path} was refused, so it cannot "
                        f"count as passed; allow the change with {one.copy_flags or '--isolate-write'}"
                    )
        return ""

    def _entries(self) -> list[journal.Entry]:
        entries = self._server.entries()
        finished = {entry.nodeid for entry in entries if isinstance(entry, journal.Case)}
        return [
            *entries,
            *(journal.Unfinished(one) for one in self._run.interrupted_tests if one not in finished),
        ]

    def _usage(self, wall_seconds: float, disk_bytes: int) -> RunUsage:
        tree, reaped = self._sandbox.resources.tree, self._sandbox.usage
        group = tree.root if tree else self._sandbox.cgroup
        counted = group.usage() if group and self._server.lists_tests else reaped
        cpu_seconds = max(counted.cpu_seconds or 0, (reaped.cpu_seconds or 0) + self._run.workers_cpu_seconds)
        peak_bytes = counted.peak_memory_bytes or reaped.peak_memory_bytes
        return RunUsage(round(wall_seconds, 3), round(cpu_seconds, 3) or None, peak_bytes, disk_bytes)

    def _late_refusal(self) -> Refusal | None:
        server = self._server
        has_no_children = server.has_had_standalone or not (server.has_had_clients or self._sandbox.status)
        if self._policy.fresh_files and has_no_children and not self._run.intervention:
            self.lines.append(
                text := "--isolate-files=fresh did not hold, as it needs a pytest that has our plugin: "
                "install pytest-isolate in the command's environment, or leave the option out"
            )
            return Refusal("not_started", text, errors.EXIT_USAGE)
        if isinstance(self._server.not_started, NotLaid):
            return Refusal("failed", self._server.not_started.why, errors.EXIT_TESTS_FAILED)
        if self._server.not_started:
            return Refusal("not_started", *self._server.not_started)
        if not (self._server.was_refused or self._policy.required.unmet(self._server.achieved)):
            return None
        # The operator's own requirement was met before the command started, so this is the tree's doing.
        text = "pytest or one of its tests asked for more isolation than this host offers"
        return Refusal("failed" if self._job.is_command else "not_isolated", text, errors.EXIT_NOT_ISOLATED)

    def _stamp(self) -> junit.Stamp:
        server, policy = self._server, self._policy
        ceiling = Achieved(self._sandbox.mechanisms, server.cpu_limited).level
        return junit.Stamp(
            server.achieved,
            policy.required,
            "session" if self._job.is_command else policy.scope,
            self._job.collection,
            per_test=policy.junit == "full",
            ceiling=ceiling,
            unclaimed=ceiling,
            lowered=frozenset(server.without_cpu_cgroup),
        )

    def _add_notices(self, changed: list[str]) -> None:
        server, policy = self._server, self._policy
        unnamed = server.accepted.unaccepted_changes(
            path for path in changed if path not in server.named_as_discarded
        )
        if unnamed and not self._changes_folder:
            are_saved = changes.are_any_saved(self._sandbox.files, unnamed)
            self.lines.append(display.discarded(unnamed, len(unnamed), are_saved, os.getcwd()))
        if not server.has_had_clients and (
            unused := [name for name in PER_CHILD if policy.gives(name) and name != "fail-on"]
        ):
            self.lines.append(
                f"no pytest joined, so {flag(unused[0])} had no effect; --isolate-session-* limit any command"
            )
        if not self._sandbox.files.storages:
            self.lines += [
                f"the run wrote straight to the host's files, so {flag(name)} had no effect"
                for name in ("session-disk", "changes")
                if policy.gives(name)
            ]
        if self._enforced() and "network" in policy.fail_on and self._sandbox.unwatched:
            self.lines.append(
                f"the run could not be held to --isolate-fail-on=network: {self._sandbox.unwatched}"
            )
        if server.has_had_standalone and policy.gives("scope") and policy.scope != "session":
            self.lines.append(
                "this pytest lacks pytest-isolate, so its tests shared a process despite --isolate-scope"
            )
        if server.has_had_standalone and policy.workers == "private":
            self.lines.append("this pytest lacks pytest-isolate, so --isolate-workers=private had no effect")

    def _take_coverage(self) -> None:
        for client in self._server.clients:
            if client.pid == self._sandbox.pid and self._job.take_coverage and client.files:
                self._job.take_coverage(client.files.coverage)
