"""The plugins' state at a fork. The child lists its changes to it, and the session applies them."""

import contextlib
import contextvars
import io
import logging
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins, pytest_private
from pytest_isolate._compat.plugin_state import holders, values
from pytest_isolate._compat.plugin_state.discovery import Plugin
from pytest_isolate._compat.plugin_state.holders import Holder, NamespaceHolder
from pytest_isolate._protocol.child_messages import StateChange, StateChanges

# Of a larger container only the newest members are looked into, so that a test's cost stays bounded.
MAX_MEMBERS_ENTERED = 1000
MAX_HOLDERS = 20_000
_MAX_DEPTH = 8
_MAX_FOREIGN_DEPTH = 2
_NOT_STATE = (type, ModuleType, FunctionType, MethodType, logging.Logger, logging.Handler)


class Snapshot:
    """`items` are the tests that the child will run."""

    def __init__(self, plugins: list[Plugin], items: list[pytest.Item]) -> None:
        config = items[0].config
        self._table = values.Table(config)
        self._holders: list[Holder] = []
        self._entered: set[int] = set()
        self._files: list[io.IOBase] = []
        self._own_attributes = {item: set(vars(item)) for item in items}
        self._mentioned = frozenset[str]().union(*(plugin.names for plugin in plugins))
        self._stash_keys: list[object] = []
        self._lost: dict[tuple[int, int | str], str] = {}
        nodes = [config, *dict.fromkeys(node for item in items for node in item.listchain()[:-1])]
        objects = (getattr(item, name, None) for item in items for name in ("cls", "module", "function"))
        for landmark in (*nodes, *items, *objects):
            self._table.add(landmark)
        claimed: dict[int, frozenset[object]] = {}
        for plugin in plugins:
            self._enter_plugin(plugin, nodes, claimed)
        self.flush_files()

    def _enter_plugin(self, plugin: Plugin, nodes: list[Any], claimed: dict[int, frozenset[object]]) -> None:
        def enter_namespace(namespace: Any, keys: frozenset[object]) -> None:
            taken = claimed.get(id(namespace))
            claimed[id(namespace)] = keys | taken if taken else keys
            self._add(
                NamespaceHolder(namespace, plugin, None, False, keys - taken if taken else keys), depth=0
            )

        names, first = plugin.names, len(self._table.objects)
        for namespace in plugin.namespaces.values():
            enter_namespace(namespace, names)
        if not isinstance(plugin.instance, ModuleType) and hasattr(plugin.instance, "__dict__"):
            self._entered.add(id(plugin.instance))
            enter_namespace(vars(plugin.instance), names)
        for name, value in plugin.closures.items():
            self._enter(value, plugin, name, False, depth=1)
        stash_keys = [key for key in self._table.objects[first:] if type(key) is pytest.StashKey]
        self._stash_keys += stash_keys
        for node in nodes:
            kind: type = type(node)
            pytests_own = pytest_private.attribute_names(kind)
            enter_namespace(vars(node), names.difference(pytests_own))
            enter_namespace(pytest_private.stash_contents(node.stash), frozenset(stash_keys))

    def _add(self, holder: Holder, depth: int) -> None:
        self._holders.append(holder)
        for key, member in [*holder.members()][-MAX_MEMBERS_ENTERED:]:
            self._table.add(key)
            if not values.is_scalar(member):
                self._enter(
                    member, holder.plugin, key if depth == 0 else holder.root, holder.is_foreign, depth + 1
                )

    def _enter(self, value: object, plugin: Plugin, root: object, is_foreign: bool, depth: int) -> None:
        self._table.add(value)
        kind = type(value)
        is_too_far = (
            depth > (_MAX_FOREIGN_DEPTH if is_foreign else _MAX_DEPTH) or len(self._holders) > MAX_HOLDERS
        )
        if id(value) in self._entered or is_too_far or issubclass(kind, _NOT_STATE):
            return
        self._entered.add(id(value))
        if holder_class := holders.holder_class(kind):
            self._add(holder_class(value, plugin, root, is_foreign), depth)
        elif type(value) is contextvars.ContextVar:
            self._enter(value.get(None), plugin, root, is_foreign, depth)
        elif issubclass(kind, io.IOBase):
            self._files.append(value)  # type: ignore[arg-type]
        elif not known_plugins.keeps_nothing(kind.__module__):
            is_own = kind is SimpleNamespace or plugin.owns(kind.__module__)
            if is_own or _matters(plugin, root):
                with contextlib.suppress(AttributeError, TypeError):
                    # Not vars(), which would wake a lazy proxy.
                    attributes = object.__getattribute__(value, "__dict__")
                    self._add(
                        NamespaceHolder(attributes, plugin, root, is_foreign or not is_own, None), depth
                    )

    def flush_files(self) -> None:
        """Or each child would write out the session's buffer again, and lose its own."""
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def undo_gathering(self) -> None:
        for holder in self._holders:
            if not holder.is_foreign:
                holder.undo_gathering()

    # In the child

    def take_changes(self, item: pytest.Item | None, is_over: bool) -> StateChanges:
        """Nothing counts as lost until the test `is_over`, as its teardown may put a value back."""
        self.flush_files()
        changes: list[StateChange] = []
        made: list[tuple[object, Holder]] = []
        for position, holder in enumerate(self._holders):
            for operation, key, value in holder.take_edits():
                is_rebinding = holder.has_named_keys and operation != "add"
                if (
                    is_rebinding
                    and holder.plugin.only_prepares_with(key)
                    and type(value) not in holders.CONTAINERS
                ):
                    continue
                new: list[object] = []
                place = position, key if type(key) is str else id(key)
                try:
                    if holder.is_foreign:
                        raise values.NotPlain
                    changes.append(
                        StateChange(
                            position, operation, self._table.pack(key, new), self._table.pack(value, new)
                        )
                    )
                    made += ((container, holder) for container in new)
                    if is_rebinding:
                        self._lost.pop(place, None)
                except values.NotPlain:
                    if _matters(holder.plugin, key if holder.root is None else holder.root):
                        self._lost[place] = holder.plugin.name
        self._follow_new(made)
        lost: set[str] = set()
        if is_over:
            lost, self._lost = set(self._lost.values()), {}
        return StateChanges(
            changes, self._item_changes(item) if item in self._own_attributes else [], sorted(lost)
        )

    def _item_changes(self, item: pytest.Item) -> list[tuple[Any, Any, Any]]:
        """What hooks have put on the item, which only the same test's hooks usually read."""
        attributes = [
            (name, value)
            for name, value in vars(item).items()
            if name not in self._own_attributes[item]
            and name not in pytest_private.attribute_names(type(item))
            if name in self._mentioned or isinstance(value, pytest.TestReport)
        ]
        stash = pytest_private.stash_contents(item.stash)
        packed = []
        for key, value in (*attributes, *((key, stash[key]) for key in self._stash_keys if key in stash)):
            with contextlib.suppress(values.NotPlain):
                packed.append(
                    (self._table.pack(item, []), self._table.pack(key, []), self._table.pack(value, []))
                )
        return packed

    def _follow_new(self, made: list[tuple[object, Holder]]) -> None:
        """Both sides do this alike, so that a later change can name a container that has just crossed."""
        for container, parent in made:
            if holder_class := holders.holder_class(type(container)):
                self._holders.append(holder_class(container, parent.plugin, parent.root, False))

    # In the session

    def apply(self, changes: StateChanges) -> None:
        """A change that does not fit is left out, as the child is not trusted."""
        made: list[tuple[object, Holder]] = []
        unfit = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
        for change in changes.changes:
            with contextlib.suppress(*unfit):
                holder, new = self._holders[change.holder], list[object]()
                key, value = self._table.unpack(change.key, new), self._table.unpack(change.value, new)
                made += ((container, holder) for container in new)
                if not holder.is_foreign:
                    holder.apply(change.operation, key, value)
        self._follow_new(made)
        for packed in changes.on_item:
            with contextlib.suppress(*unfit):
                item, key, value = (self._table.unpack(plain, []) for plain in packed)
                pytests_own = self._own_attributes[item]
                if type(key) is pytest.StashKey:
                    item.stash[key] = value
                elif key not in pytests_own and not hasattr(type(item), key):
                    vars(item)[key] = value


def _matters(plugin: Plugin, root: object) -> bool:
    """Whether anything will read it after the child has ended."""
    if type(root) is pytest.StashKey:
        found = (
            name
            for namespace in plugin.namespaces.values()
            if isinstance(namespace, dict)
            for name, value in namespace.items()
            if value is root
        )
        root = next(found, None)
    return plugin.is_read_later(root)
