"""Finding out what ended a session that did not complete, and what it was doing then."""

import os

from pytest_isolate._model import display
from pytest_isolate._model.results import COMPLETED, Ending, Limits, Usage, Verdict
from pytest_isolate._protocol import traces
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._supervisor import verdicts
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.result.run_status import RunError
from pytest_isolate._supervisor.run import Run


def by_counters(run: Run) -> Verdict:
    """Call this before the sandbox is stopped."""
    sandbox, server = run.sandbox, run.server
    places = [(sandbox.cgroup, Limits())]
    # A pytest that is its own child reports its own tests' overruns, as long as it lives.
    places += [
        (client.children.get(OWN_TICKET), sandbox.spec.policy.limits)
        for client in server.clients
        if not client.has_finished and not client.is_worker
    ]
    for cgroup, limits in places:
        verdict = verdicts.by_counters(
            limits, sandbox.resources.ceilings, cgroup.usage() if cgroup else Usage()
        )
        # A test's fork bomb can cost the session a fork, which it then tries again.
        if verdict.ending is Ending.MEMORY or (
            verdict.ending is Ending.PIDS and not server.a_child_ran_out_of_pids
        ):
            return verdict
    return COMPLETED


def find(run: Run, counted: Verdict, is_command: bool, is_missing_a_report: bool) -> RunError | None:
    clients = [client for client in run.server.clients if client.pid]
    verdict = run.intervention.verdict if run.intervention else counted
    if verdict is COMPLETED:
        verdict = _by_clients(run, clients, owes_a_report=is_missing_a_report or not is_command)
    if verdict is COMPLETED:
        return None
    busy = [client for client in clients if not client.has_finished]
    # Under xdist it is a worker that knows which test or file was running.
    culprit = run.intervention.client if run.intervention else None
    culprit = culprit or max(
        busy or clients, key=lambda one: bool(one.activity.timeout_seconds), default=None
    )
    if culprit is None:
        subject = "command" if is_command else "session"
        return RunError(verdict.ending, subject, f"the {subject} {verdict.explanation}")
    first, _, rest = verdict.explanation.partition("\n")
    lines = [
        f"the session {first.removesuffix('.')}, while {display.printable(culprit.activity.words)}.",
        rest,
        traces.read_trace(culprit.files.trace) if culprit.files else "",
    ]
    return RunError(
        verdict.ending, culprit.activity.name, "\n".join(filter(None, lines)), rest and f"\n{rest}"
    )


def _by_clients(run: Run, clients: list[Client], owes_a_report: bool) -> Verdict:
    sandbox = run.sandbox
    for client in clients:
        if client.starved_in:
            client.activity = client.starved_in
            return verdicts.out_of_memory(Limits(), sandbox.resources.ceilings, Usage())
    if unfinished := [client.pid for client in clients if not client.is_worker and not client.has_finished]:
        # We learn the status only of the process that we started.
        return verdicts.by_status(sandbox.status if sandbox.pid in unfinished else None)
    was_signalled = sandbox.status is not None and os.WIFSIGNALED(sandbox.status)
    return (
        verdicts.by_status(sandbox.status) if was_signalled or (owes_a_report and not clients) else COMPLETED
    )
