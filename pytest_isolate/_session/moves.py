"""When a test that would be forked runs in the session instead, because a fork lacks something it needs."""

from collections import Counter
from typing import NamedTuple

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model.results import Ending
from pytest_isolate._session import threads
from pytest_isolate._session.attempt import Attempt
from pytest_isolate._session.fixture_resources import Fixture, FixtureResources, label
from pytest_isolate._session.threads import Thread

_MAX_FRUITLESS_TRIES = 3
_MAX_THREADS_NAMED = 3


class Cause(NamedTuple):
    """The fixtures whose threads or event loop a child lost, or else the lost threads themselves."""

    words: str
    fixtures: frozenset[Fixture] = frozenset()
    threads: frozenset[int] = frozenset()


class Move(NamedTuple):
    """`first_failure` is that of the forked attempt. Without `is_certain`, the session is only tried."""

    cause: Cause
    first_failure: str = ""
    is_certain: bool = True


def thread_names(lost: list[Thread]) -> str:
    names = list(dict.fromkeys(thread.name for thread in lost))
    return ", ".join(names[:_MAX_THREADS_NAMED]) + (", ..." if len(names) > _MAX_THREADS_NAMED else "")


class Moves:
    def __init__(self, resources: FixtureResources) -> None:
        self._resources = resources
        self._proven: list[Cause] = []
        self._fruitless: Counter[object] = Counter()

    def foreseen(self, item: pytest.Item) -> Move | None:
        """Its fixtures, or an earlier test, have shown that this one needs the session."""
        if fixtures := self._resources.with_encrypted_connections(item):
            owners = " and ".join(map(label, fixtures))
            return Move(Cause(f"a fork cannot share the TLS connection of {owners}"))
        for cause in self._proven:
            uses_them = all(
                fixture in pytest_private.definitions(item, fixture.argname)
                and fixture.argname in pytest_private.fixture_names(item)
                for fixture in cause.fixtures
            )
            if uses_them and (cause.fixtures or cause.threads <= threads.native_ids()):
                return Move(cause)
        return None

    def _cause(self, item: pytest.Item, lost: list[Thread], counts_any_thread: bool) -> Cause | None:
        ids = {thread.native_id for thread in lost}
        used = self._resources.used_by(item)
        if fixtures := [
            fixture for fixture, own in used.items() if own.threads & ids or own.has_event_loop()
        ]:
            what = "threads" if any(used[fixture].threads & ids for fixture in fixtures) else "event loop"
            return Cause(
                f"a fork loses the {what} of {' and '.join(map(label, fixtures))}", frozenset(fixtures)
            )
        if others := [thread for thread in lost if thread.is_python or counts_any_thread]:
            return Cause(
                f"a fork loses the threads {thread_names(others)}",
                threads=frozenset(thread.native_id for thread in others),
            )
        return None

    def could_follow(self, item: pytest.Item, lost: list[Thread]) -> bool:
        """Whether a failure of this child would be tried again in the session."""
        cause = self._cause(item, lost, counts_any_thread=False)
        return cause is not None and self._fruitless[cause[1:]] < _MAX_FRUITLESS_TRIES

    def after_stall(self, item: pytest.Item, lost: list[Thread], trace: str) -> Move:
        cause = self._cause(item, lost, counts_any_thread=True)
        assert cause is not None
        return Move(cause, f"Nothing in the child could wake it, so it was ended.\n{trace}")

    def after_failure(self, item: pytest.Item, lost: list[Thread], attempt: Attempt) -> Move | None:
        assert attempt.verdict is not None
        failures = [report for report in attempt.reports if report.failed]
        if (
            not failures
            or attempt.excuse is not None
            or attempt.verdict.ending not in (Ending.COMPLETED, Ending.TIMEOUT)
        ):
            return None
        cause = self._cause(item, lost, counts_any_thread=False)
        if cause is None or not self.could_follow(item, lost):
            return None
        return Move(cause, "\n".join(report.longreprtext for report in failures), is_certain=False)

    def learn(self, move: Move, has_failed: bool, ending: Ending) -> None:
        cause = move.cause
        if not (cause.fixtures or cause.threads) or cause in self._proven:
            return
        # A test that hangs in the session too was stalled by itself.
        if ending is not Ending.TIMEOUT if move.is_certain else not has_failed:
            self._proven.append(cause)
        else:
            self._fruitless[cause[1:]] += 1

    def lost_by(self, item: pytest.Item, lost: list[Thread]) -> list[str]:
        """The wide fixtures of this test whose threads its child did not have."""
        ids = {thread.native_id for thread in lost}
        return [label(fixture) for fixture, own in self._resources.used_by(item).items() if own.threads & ids]
