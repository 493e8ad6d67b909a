"""One more line on a failure that isolation is likely to have caused."""

import re

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model.display import printable
from pytest_isolate._protocol.control_client import Surroundings
from pytest_isolate._session import file_hints, network_hints

_SEARCHED_CHARACTERS = 20_000
_MAX_THREADS_NAMED = 5


def add(report: pytest.TestReport, surroundings: Surroundings, lost_threads: list[str]) -> None:
    text = str(report.longrepr)
    text = (
        text
        if len(text) < 2 * _SEARCHED_CHARACTERS
        else text[:_SEARCHED_CHARACTERS] + text[-_SEARCHED_CHARACTERS:]
    )
    cause = (
        _variable(text, surroundings)
        or network_hints.hint(text, surroundings.achieved.mechanisms["network"])
        or file_hints.find(text, surroundings)
    )
    for line in filter(None, (cause, _threads(lost_threads))):
        pytest_private.append_to_failure(report, printable(f"pytest-isolate: {line}"))


def _threads(names: list[str]) -> str | None:
    if not names:
        return None
    listed = ", ".join(names[:_MAX_THREADS_NAMED]) + (", ..." if len(names) > _MAX_THREADS_NAMED else "")
    return (
        f"a fork keeps no threads, so this test ran without {listed}. If it needs them, pass "
        "--isolate-scope=session (or =module, if a module's fixture starts them)."
    )


def _variable(text: str, surroundings: Surroundings) -> str | None:
    quoted = re.findall(r"""['"$](\w{2,})\b""", text) + re.findall(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b", text)
    hidden = set(surroundings.hidden_variables)
    name = next((word for word in quoted if word in hidden), None)
    return name and f"the variable {name} is hidden from tests; allow it with --isolate-env={name}"
