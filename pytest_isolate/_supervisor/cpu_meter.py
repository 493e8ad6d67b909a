"""The CPU time that a pytest's current test has used, with its threads and subprocesses."""

import contextlib

from pytest_isolate._linux import processes
from pytest_isolate._protocol.control_messages import OWN_TICKET
from pytest_isolate._supervisor.control.client import Client


def seconds_used(client: Client) -> float:
    """Since the first call for this activity, so never more than the test has really used."""
    if client.cpu_seconds_before is None:
        # Twice, as a process that is reaped during a reading is missing from it.
        client.cpu_seconds_before = max(_total_seconds(client), _total_seconds(client))
        return 0.0
    return _total_seconds(client) - client.cpu_seconds_before


def _total_seconds(client: Client) -> float:
    tickets = [ticket for ticket in client.children if (ticket != OWN_TICKET) == client.activity.in_child]
    groups = [client.children[ticket] for ticket in tickets]
    if not groups:
        return _of_processes({client.session_pid, *processes.descendants(client.session_pid)})
    counted = [group.usage().cpu_seconds for group in groups]
    if None not in counted:
        return sum(filter(None, counted))
    # A process that an earlier test left adds its time to its parent's when it is reaped.
    groups += [group for ticket in tickets for group in client.earlier_groups.get(ticket, ())]
    return _of_processes({pid for group in groups for pid in group.pids()})


def _of_processes(pids: set[int]) -> float:
    import psutil

    total = 0.0
    # Parents first, so that a child which is reaped meanwhile does not count twice.
    for pid in sorted(pids):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total
