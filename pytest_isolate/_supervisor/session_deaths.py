"""What the supervisor can tell of a pytest that died while a test ran in its own process."""

import os

from pytest_isolate._model.results import Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.activity import STARTING
from pytest_isolate._protocol.control_messages import OWN_TICKET, DeathFacts
from pytest_isolate._supervisor.client import Client

_MAX_TRACE_CHARACTERS = 8000  # it has to fit in one packet


def look_into(asker: Client, nodeid: str | None, clients: list[Client]) -> DeathFacts | None:
    """None if no test was running, and the death is to end the run."""
    for client in (
        [asker] if nodeid is None else [one for one in clients if one.is_worker and not one.has_finished]
    ):
        if _exists(client.session_pid):
            continue
        client.read_activity()
        if nodeid in (None, client.activity.name):
            return _settle(client)
    return None


def _settle(client: Client) -> DeathFacts | None:
    """Remove all that it has left, so that another can go on."""
    name, test = client.activity.name, client.activity.test
    if test is None or client.files is None or client.starved_in:
        return None
    own = client.children.get(OWN_TICKET)
    usage, trace = own.usage() if own else Usage(), endings.read_trace(client.files.trace)
    facts = DeathFacts(name, test, client.interruptions > 0, usage, trace[:_MAX_TRACE_CHARACTERS])
    while client.children:
        client.children.popitem()[1].destroy()
    os.ftruncate(client.files.trace, 0)
    os.lseek(client.files.trace, 0, os.SEEK_SET)
    client.activity, client.interruptions = STARTING, 0
    client.has_finished = client.is_worker
    return facts


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
