"""The one way in which a test is finished."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest

from pytest_isolate._explain import hints, network_hints, refused_changes, touch_summary
from pytest_isolate._explain.touches import Findings, Touches
from pytest_isolate._linux.unpatched import time
from pytest_isolate._model.accepted import NETWORK
from pytest_isolate._model.results import Result, Usage
from pytest_isolate._model.touched import Record
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._session.reporting import notices, report_log
from pytest_isolate._session.reporting.attempt import Attempt


class Process(NamedTuple):
    """The one in which a test ran."""

    pid: int
    scope: str
    sandbox_facts: SandboxFacts
    touches: Touches


def finish_test(
    attempt: Attempt,
    process: Process,
    used: Usage,
    found: Findings,
    fail_on: Sequence[str] = (),
    item: pytest.Item | None = None,
    is_repeated: bool = False,
) -> Result:
    """Decide its ending and complete its reports, whether it ran in a child, ran in the session or died."""
    sandbox_facts, touches = process.sandbox_facts, process.touches
    nodeid = attempt.nodeid
    records = [Record.of(nodeid, nodeid, found.touched, touches.accepted)] if any(found.touched) else []
    for record in records:
        attempt.on_touched(record.touched, record.unaccepted.offence(fail_on))
    unchanged = refused_changes.behind(item, touches, found) if item else []
    if item and unchanged:
        attempt.on_refused_change(refused_changes.objection(unchanged, touches), bool(found.refused_changes))
    ending = (attempt.conclude_repeated() if is_repeated else attempt.conclude(time.time())).ending
    peak, seconds = used.peak_memory_bytes or 0, max(0.0, used.cpu_seconds or 0.0)
    result = Result(sandbox_facts.achieved.level, ending, peak, seconds)
    attempt.stamp(report_log.properties_of(result, process.scope))
    if item is not None:
        for report in attempt.own_failures:
            hints.add(report, sandbox_facts, unchanged, process.pid)
            behind = touches.refusals_behind(item, report, found)
            refused = [one for one in behind if not touches.accepted.covers(NETWORK, one.target, nodeid)]
            network_hints.add(report, refused, touches.dialled_behind(item, report, found), sandbox_facts)
    touch_summary.attach(attempt.phases["teardown"], records)
    if fail_on:
        notices.attach(attempt.phases["teardown"], notices.unchecked(fail_on, sandbox_facts.unwatched))
    return result
