"""Keeping the session's plugins in step with what their hooks did in each child."""

import pytest

from pytest_isolate._compat import phases
from pytest_isolate._compat.plugin_state import discovery
from pytest_isolate._compat.plugin_state.snapshot import Snapshot
from pytest_isolate._session.setup_hooks import SetUpHooks


class PluginBridge:
    def __init__(self) -> None:
        self._plugins: list[discovery.Plugin] = []
        self._new: list[SetUpHooks] = []
        self._in_collector: list[SetUpHooks] = []

    def discover(self, config: pytest.Config) -> bool:
        """Returns whether any plugin may gather something in a child."""
        self._plugins = discovery.unknown_plugins(config)
        return bool(self._plugins)

    def snapshot(self, items: list[pytest.Item]) -> Snapshot | None:
        return Snapshot(self._plugins, items) if self._plugins else None

    def hooks_for(self, item: pytest.Item) -> SetUpHooks:
        self._new.append(SetUpHooks(item))
        return self._new[-1]

    def take_due(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[SetUpHooks]:
        """The set-up hooks whose work in the session is to be undone after this test."""
        due, self._new = [hooks for hooks in self._new if hooks.has_changed_something()], []
        if self._in_collector and (nextitem is None or nextitem.parent is not item.parent):
            # One is enough, as each plugin's teardown hook is to run once.
            due = due or [hooks for hooks in self._in_collector if hooks.is_still_in_collector()][-1:]
            self._in_collector = []
        return due

    def undo(self, due: list[SetUpHooks], item: pytest.Item, nextitem: pytest.Item | None) -> None:
        before = self.snapshot([item])
        for hooks in due:
            phases.call_teardown_hooks(item, nextitem, hooks.end_wrappers, hooks.teardown_hooks())
        if before:
            before.undo_gathering()
        self._in_collector += (hooks for hooks in due if hooks.is_still_in_collector())
