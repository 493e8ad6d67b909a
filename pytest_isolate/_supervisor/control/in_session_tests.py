"""Judging the tests that a pytest runs in its own process, from the supervisor's record of it."""

import os

from pytest_isolate._model.results import Ending, Limits, Usage, Verdict
from pytest_isolate._protocol import traces
from pytest_isolate._protocol.activity import STARTING
from pytest_isolate._protocol.control_messages import AskAboutDeath, DeathFacts, PhaseAnswer, SandboxFacts
from pytest_isolate._supervisor import verdicts
from pytest_isolate._supervisor.control.client import Client

_MAX_TRACE_CHARACTERS = 8000  # it has to fit in one packet


def after_phase(client: Client, is_last: bool, limits: Limits, ceilings: Limits) -> PhaseAnswer:
    client.read_activity()
    counted = client.own_usage()
    usage = _since(client.counted, counted)
    if is_last:
        # The sender is waiting, so no signal for this test can reach the next one.
        client.counted = counted
        client.activity = client.activity._replace(timeout_seconds=None, is_test=False)
    verdict = verdicts.by_limits(limits, ceilings, usage, client.interruptions > 0)
    return PhaseAnswer(_naming_the_clock(verdict, client), usage)


def _naming_the_clock(verdict: Verdict, client: Client) -> Verdict:
    return (
        client.out_of_cpu_time[1] if client.out_of_cpu_time and verdict.ending is Ending.TIMEOUT else verdict
    )


def after_death(
    asker: Client, question: AskAboutDeath, clients: list[Client], sandbox_facts: SandboxFacts
) -> DeathFacts | None:
    """Removes all that it has left, so that another can go on. None if no test is to blame."""
    client = _find_dead(asker, question.nodeid, clients)
    if not (client and client.activity.test and client.files) or client.starved_in or client.is_being_stopped:
        return None
    name, test, usage = client.activity.name, client.activity.test, _since(client.counted, client.own_usage())
    verdict = verdicts.judge_death(
        test.limits, sandbox_facts, usage, client.interruptions > 0, question.wait_status, question.stderr
    )
    trace = traces.read_trace(client.files.trace)[:_MAX_TRACE_CHARACTERS]
    while client.children:
        client.children.popitem()[1].destroy()
    os.ftruncate(client.files.trace, 0)
    os.lseek(client.files.trace, 0, os.SEEK_SET)
    client.activity, client.interruptions, client.counted = STARTING, 0, Usage()
    client.has_finished = client.is_worker
    return DeathFacts(name, test, _naming_the_clock(verdict, client), usage, trace)


def _find_dead(asker: Client, nodeid: str | None, clients: list[Client]) -> Client | None:
    workers = (one for one in clients if one.is_worker and not one.has_finished)
    for client in [asker] if nodeid is None else workers:
        if not _exists(client.session_pid):
            client.read_activity()
            if nodeid in (None, client.activity.name):
                return client
    return None


def _since(before: Usage, now: Usage) -> Usage:
    """A peak that has not risen is an earlier test's, unless this one ran into the limit too."""
    kills = now.memory_kills - before.memory_kills
    has_own_peak = kills or now.peak_memory_bytes != before.peak_memory_bytes
    return now._replace(
        peak_memory_bytes=now.peak_memory_bytes if has_own_peak else None,
        cpu_seconds=max(0.0, (now.cpu_seconds or 0.0) - (before.cpu_seconds or 0.0)),
        memory_kills=kills,
        refused_forks=now.refused_forks - before.refused_forks,
    )


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
