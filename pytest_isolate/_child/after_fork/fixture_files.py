"""Open files that wide fixtures have as their values."""

import contextlib
import io
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_isolate._pytest_api import pytest_private


def _files(fixtures: Iterable[pytest.FixtureDef[Any]]) -> list[io.IOBase]:
    return [
        value for value in map(pytest_private.fixture_value, fixtures) if issubclass(type(value), io.IOBase)
    ]


def flush(fixtures: Iterable[pytest.FixtureDef[Any]]) -> None:
    """Before a fork, or every child would write the same buffer. And in a child, or its own would be lost."""
    for file in _files(fixtures):
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def catch_up(fixtures: Iterable[pytest.FixtureDef[Any]]) -> None:
    """A buffered file remembers its position, and an earlier child may have written past that."""
    for file in _files(fixtures):
        with contextlib.suppress(OSError, ValueError):
            file.tell()
