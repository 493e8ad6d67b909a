"""One more line on a failure that isolation is likely to have caused."""

import re

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model.display import printable
from pytest_isolate._protocol.control_client import Surroundings
from pytest_isolate._session import file_hints, network_hints

_SEARCHED_CHARACTERS = 20_000


def add(report: pytest.TestReport, surroundings: Surroundings) -> None:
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
    if cause:
        pytest_private.append_to_failure(report, printable(f"pytest-isolate: {cause}"))


def _variable(text: str, surroundings: Surroundings) -> str | None:
    quoted = re.findall(r"""['"$](\w{2,})\b""", text) + re.findall(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b", text)
    hidden = set(surroundings.hidden_variables)
    name = next((word for word in quoted if word in hidden), None)
    return name and f"the variable {name} is hidden from tests; allow it with --isolate-env={name}"
