"""The finalizers of the session's fixtures, as a child sees them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_isolate._pytest_api import pytest_private


class Finalizers:
    """Those from before the fork are the session's to run. Those that a test adds are the child's."""

    def __init__(self, session: pytest.Session, wide_fixtures: Iterable[pytest.FixtureDef[Any]]) -> None:
        self._session, self._fixtures = session, list(wide_fixtures)
        # We keep them, as a generator that is freed runs its `finally`.
        self._not_ours: list[object] = []
        for finalizers in self._lists():
            self._disown(finalizers)

    def _disown(self, finalizers: list[Any]) -> None:
        self._not_ours += finalizers
        finalizers.clear()

    def _lists(self) -> list[list[Callable[[], object]]]:
        of_fixtures = map(pytest_private.fixture_finalizers, self._fixtures)
        return [*pytest_private.node_finalizers(self._session), *of_fixtures]

    def disown_class_cleanups(self, item: pytest.Item) -> None:
        self._disown(_class_cleanups(item))

    def take_added(self, item: pytest.Item) -> list[Callable[[], object]]:
        """To be run last first. There are none unless some have work to do."""
        if not _class_cleanups(item) and all(_is_idle(one) for added in self._lists() for one in added):
            return []
        added = [one for fixture in self._fixtures for one in pytest_private.fixture_finalizers(fixture)]
        added += (functools.partial(call, *given, **named) for call, given, named in _class_cleanups(item))
        return [*added, lambda: pytest_private.tear_down_to(self._session, None)]


def _is_idle(finalizer: Callable[[], object]) -> bool:
    return getattr(finalizer, "__func__", None) is pytest.Collector.teardown or pytest_private.is_spent(
        finalizer
    )


def _class_cleanups(item: pytest.Item) -> list[Any]:
    """What unittest's addClassCleanup has been given."""
    cleanups: list[Any] = getattr(getattr(item, "cls", None), "_class_cleanups", [])
    return cleanups
