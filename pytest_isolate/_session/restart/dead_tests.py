"""The reports of a test that ended the session, or the xdist worker, in which it ran."""

from collections.abc import Sequence

import pytest

from pytest_isolate._explain.touches import Touches
from pytest_isolate._linux import owner_tags
from pytest_isolate._model.results import Usage
from pytest_isolate._plugins import snapshot_guard
from pytest_isolate._protocol.activity import MAX_NAME_CHARACTERS
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.control_messages import DeathFacts, SandboxFacts
from pytest_isolate._session.reporting import notices
from pytest_isolate._session.reporting.attempt import Attempt, Death, Subject
from pytest_isolate._session.reporting.finishing import Process, finish_test
from pytest_isolate._standalone.plugin import WorkerCrashes


def is_named(nodeid: str, death: DeathFacts) -> bool:
    return nodeid[:MAX_NAME_CHARACTERS] == death.name


def subject_named(nodeid: str) -> Subject:
    path, _, name = nodeid.partition("::")
    return Subject(nodeid, (path, None, name.replace("::", ".")))


def attempt_that_died(
    subject: Subject,
    facts: DeathFacts,
    sandbox_facts: SandboxFacts,
    touches: Touches,
    output: Sequence[tuple[str, str]] = (),
) -> Attempt:
    attempt = Attempt(subject, facts.test.limits, sandbox_facts, facts.test.started)
    attempt.xfail_reason = facts.test.xfail_reason
    attempt.on_death(Death(None, facts.trace, output, facts.verdict))
    found = touches.of(owner_tags.owner_of_test(subject.nodeid))
    finish_test(
        attempt, Process(0, "session", sandbox_facts, touches), Usage(facts.usage.peak_memory_bytes), found
    )
    snapshot_guard.mark_as_unseen(attempt.phases["teardown"])
    return attempt


class WorkerDeaths(WorkerCrashes):
    def __init__(self, config: pytest.Config, link: ControlClient, touches: Touches) -> None:
        super().__init__(config, self._reports_of)
        self._link, self._touches = link, touches

    def _reports_of(self, nodeid: str, wait_status: int | None, is_repeated: bool) -> list[pytest.TestReport]:
        facts = self._link.ask_about_death(nodeid, wait_status)
        if facts is None:
            return []
        attempt = attempt_that_died(subject_named(nodeid), facts, self._link.sandbox_facts, self._touches)
        if is_repeated:
            attempt.turn_into_rerun()
        notices.attach(attempt.phases["teardown"], [notices.WORKER_REPLACED])
        return attempt.reports
