"""One more line on a failure in a child that lost a thread, or shared a connection."""

from collections.abc import Sequence

import pytest

from pytest_isolate._model.display import printable
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._session.fixtures import threads
from pytest_isolate._session.fixtures.threads import Thread

_MAX_SHARED_NAMED = 3


def add(report: pytest.TestReport, lost_threads: Sequence[Thread], shared: list[str]) -> None:
    lines = []
    if lost_threads:
        lines.append(
            f"a fork keeps no threads, so this test ran without {threads.names(lost_threads)}. "
            "If it needs them, pass --isolate and name no scope, or pass --isolate-scope=session."
        )
    if shared:
        lines.append(
            f"this test shared {' and '.join(shared[:_MAX_SHARED_NAMED])} with other forked children, "
            "and none knows what the others did. "
            "Open one for each test, or pass --isolate-scope=session."
        )
    for line in lines:
        pytest_private.append_to_failure(report, printable(f"pytest-isolate: {line}"))
