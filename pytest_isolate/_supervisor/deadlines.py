"""The supervisor's deadlines: one for the whole run, and one for whatever each pytest is doing."""

import contextlib
import selectors
import signal

from pytest_isolate._linux import processes
from pytest_isolate._model.results import Verdict
from pytest_isolate._protocol import traces
from pytest_isolate._protocol.activity import POLL_SECONDS
from pytest_isolate._protocol.control_messages import Overdue
from pytest_isolate._supervisor import cpu_meter, verdicts
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.run import Intervention, Run

# For a test that runs in the session: how long after its deadline each signal is sent. The last two end
# the session, and a new one goes on.
_ESCALATION = ((0.0, traces.INTERRUPT_SIGNAL), (2.0, traces.TRACE_SIGNAL), (2.5, signal.SIGKILL))
# A session that is told of an overdue child has this long to end it.
_SESSION_PATIENCE_SECONDS = 15


class Deadlines:
    def __init__(self, run: Run) -> None:
        self._run, self._cpu_time = run, run.sandbox.spec.policy.cpu_time
        self._run_seconds = run.sandbox.resources.ceilings.timeout_seconds or 0
        if self._run_seconds:
            run.loop.after(self._run_seconds, self._time_out_run)
        run.loop.every(POLL_SECONDS, self._check_clients)

    def _connected(self) -> list[Client]:
        return [client for client in self._run.server.clients if client.is_connected and client.pid]

    def _time_out_run(self) -> None:
        verdict = verdicts.out_of_time(self._run_seconds, "--isolate-session-timeout")
        self._end(Intervention(verdict), self._connected())

    def _check_clients(self) -> None:
        now = self._run.loop.now()
        for client in self._connected():
            client.read_activity()
            self._check_cpu_time(client, now)
            if client.busy_since is None:
                client.busy_since = now
            seconds = client.activity.timeout_seconds
            if client.out_of_cpu_time and client.activity.is_test:
                since, verdict = client.out_of_cpu_time
                self._stop_activity(client, now - since, verdict)
            elif not seconds or now < client.busy_since + seconds:
                continue
            elif _output_is_blocked():
                # Our reader, a pager perhaps, has stopped reading. The session is only waiting for it.
                client.busy_since = now
            else:
                verdict = verdicts.out_of_time(seconds, "--isolate-timeout")
                self._stop_activity(client, now - client.busy_since - seconds, verdict)

    def _check_cpu_time(self, client: Client, now: float) -> None:
        if not (self._cpu_time and client.activity.is_test) or client.out_of_cpu_time:
            return
        if cpu_meter.seconds_used(client) > self._cpu_time:
            client.out_of_cpu_time = now, verdicts.out_of_cpu_time(self._cpu_time)
        client.read_activity()  # which drops the readings, if a later test had a part in them

    def _stop_activity(self, client: Client, overdue_seconds: float, verdict: Verdict) -> None:
        """`verdict` is the run's, if that has to end."""
        if client.activity.test:
            _interrupt(client, overdue_seconds)
        elif client.activity.in_child and overdue_seconds < _SESSION_PATIENCE_SECONDS:
            _tell_of_overdue_child(client)
        else:
            self._end(Intervention(verdict, client), [client])

    def _end(self, intervention: Intervention, traced: list[Client]) -> None:
        if self._run.intervention is None:
            for client in traced:
                client.is_being_stopped = True
                processes.send(client.session_pid, traces.TRACE_SIGNAL)
            self._run.end(intervention, traces.TRACE_PATIENCE_SECONDS)


def _interrupt(client: Client, overdue_seconds: float) -> None:
    for seconds, number in _ESCALATION[client.interruptions :][:1]:
        if overdue_seconds >= seconds:
            client.interruptions += 1
            processes.send(client.session_pid, number)


def _tell_of_overdue_child(client: Client) -> None:
    """Only the session knows the child's process id on every host."""
    if client.activity_file and not client.interruptions:
        client.interruptions = 1
        with contextlib.suppress(OSError):
            client.connection.send(Overdue(client.activity_file.serial))


def _output_is_blocked() -> bool:
    with selectors.PollSelector() as selector:
        selector.register(1, selectors.EVENT_WRITE)
        return not selector.select(0)
