"""A transactional Django test commits its rows and deletes them in its teardown, unless it died first."""

import contextlib
import sys
from typing import Any

import pytest

from pytest_isolate._pytest_api import pytest_private

_FIXTURES = {"transactional_db", "live_server", "django_db_reset_sequences"}
_MARKER_ARGUMENTS = ("transaction", "reset_sequences", "databases", "serialized_rollback", "available_apps")


def _transactional_class(item: pytest.Item) -> Any:
    cases = sys.modules.get("django.test.testcases")
    if cases is None:
        return None
    if (kind := getattr(item, "cls", None)) and issubclass(kind, cases.SimpleTestCase):
        commits = issubclass(kind, cases.TransactionTestCase) and not issubclass(kind, cases.TestCase)
        return kind if commits else None
    mark = item.get_closest_marker("django_db")
    given = {**dict(zip(_MARKER_ARGUMENTS, mark.args, strict=False)), **mark.kwargs} if mark else {}
    names = pytest_private.fixture_names(item)
    if not (given.pop("transaction", False) or given.get("reset_sequences") or _FIXTURES.intersection(names)):
        return None
    attributes = {name: value for name, value in given.items() if value is not None}
    return type("Flushing", (cases.TransactionTestCase,), attributes)


def is_owed_by(item: pytest.Item, built: list[pytest.FixtureDef[Any]]) -> bool:
    """Never before the test databases are in place, as the settings name the real ones until then."""
    set_ups = [fixture for fixture in built if fixture.argname == "django_db_setup"]
    is_ready = bool(set_ups) and not any(map(pytest_private.has_failed, set_ups))
    return is_ready and "pytest_django.plugin" in sys.modules and _transactional_class(item) is not None


def run(item: pytest.Item) -> None:
    kind, connections = _transactional_class(item), sys.modules["django.db"].connections
    blocker = item.config.stash[sys.modules["pytest_django.plugin"].blocking_manager_key]
    with blocker.unblock(), contextlib.ExitStack() as stack:
        kind.databases = kind._validate_databases()
        for connection in (connections[alias] for alias in kind.databases):
            if connection.vendor == "postgresql":
                stack.callback(connection.close)
                # The server may still be running the dead test's query.
                connection.cursor().execute("SET lock_timeout = '10s'")
        kind()._fixture_teardown()
