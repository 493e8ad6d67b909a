"""One dict, list, set or object of a plugin's, and how it has changed since it was last looked at."""

import collections
import io
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_isolate._compat.plugin_state.discovery import Plugin
from pytest_isolate._protocol.child_messages import Operation

Edit = tuple[Operation, object, object]  # with a key and a value
CONTAINERS = (dict, list, set, collections.deque)
_ABSENT = object()


class Holder:
    """`root` is the name by which the plugin's hooks reach it. A foreign one is a library's own."""

    has_named_keys = False

    def __init__(self, target: Any, plugin: Plugin, root: object, is_foreign: bool) -> None:
        self.target, self.plugin, self.root, self.is_foreign = target, plugin, root, is_foreign
        self.seen = self._read()

    def _read(self) -> Any:
        return [*self.target]

    def members(self) -> Iterable[tuple[object, object]]:
        """Keys and values, oldest first."""
        return [(None, member) for member in self.seen]

    def take_edits(self) -> list[Edit]:
        before, self.seen = self.seen, self._read()
        return [*self._compare(before, self.seen)]

    def _compare(self, before: Any, now: Any) -> Iterator[Edit]:
        if len(now) < len(before) or not all(map(operator.is_, before, now)):
            yield "clear", None, None
            before = []
        yield from (("append", None, member) for member in now[len(before) :])

    def apply(self, operation: Operation, key: Any, value: Any) -> None:
        if operation == "clear":
            self.target.clear()
        else:
            self.target.append(value)

    def undo_gathering(self) -> None:
        """Put back the members and the numbers that it had, but let a name keep any other new value."""
        self.target.clear()
        self.target.extend(self.seen)


class SetHolder(Holder):
    def _read(self) -> Any:
        return set(self.target)

    def _compare(self, before: Any, now: Any) -> Iterator[Edit]:
        yield from (("delete", member, None) for member in before - now)
        yield from (("append", None, member) for member in now - before)

    def apply(self, operation: Operation, key: Any, value: Any) -> None:
        if operation == "delete":
            self.target.discard(key)
        else:
            self.target.add(value)

    def undo_gathering(self) -> None:
        self.target.clear()
        self.target.update(self.seen)


class DictHolder(Holder):
    def _read(self) -> Any:
        return dict(self.target.items())

    def members(self) -> Iterable[tuple[object, object]]:
        return [*self.seen.items()]

    def _compare(self, before: Any, now: Any) -> Iterator[Edit]:
        yield from (("delete", key, None) for key in before.keys() - now.keys())
        for key, value in now.items():
            old = before.get(key, _ABSENT)
            if value is old:
                continue
            # As a difference, since the session's own hooks may have counted meanwhile.
            if type(value) is int and type(old) is int:
                yield "add", key, value - old
            else:
                yield "set", key, value

    def _store(self, key: Any, value: object) -> None:
        if value is _ABSENT:
            self.target.pop(key, None)
        else:
            self.target[key] = value

    def _load(self, key: Any) -> Any:
        return self.target.get(key, 0)

    def apply(self, operation: Operation, key: Any, value: Any) -> None:
        self._store(
            key,
            _ABSENT if operation == "delete" else self._load(key) + value if operation == "add" else value,
        )

    def undo_gathering(self) -> None:
        for _, key, _ in [*self._compare(self.seen, self._read())]:
            old = self.seen.get(key, _ABSENT)
            if not self.has_named_keys or type(old) in (int, float):
                self._store(key, old)


class NamespaceHolder(DictHolder):
    """Globals, attributes or a stash. Only `keys` are the plugin's, unless that is None."""

    has_named_keys = True

    def __init__(
        self, target: Any, plugin: Plugin, root: object, is_foreign: bool, keys: frozenset[Any] | None
    ) -> None:
        self._keys = keys
        super().__init__(target, plugin, root, is_foreign)

    def _members(self) -> Any:
        return vars(self.target) if isinstance(self.target, type) else self.target

    def _read(self) -> Any:
        members = self._members()
        if self._keys is None:
            return dict(members)
        return {key: members[key] for key in list(filter(self._keys.__contains__, members))}

    def _load(self, key: Any) -> Any:
        return self._members().get(key, 0)

    def _store(self, key: Any, value: object) -> None:
        if self._keys is not None and key not in self._keys:
            raise KeyError(key)
        if not isinstance(self.target, type):
            super()._store(key, value)
        elif value is not _ABSENT:
            setattr(self.target, key, value)


class BufferHolder(Holder):
    """A StringIO or BytesIO."""

    def _read(self) -> Any:
        return None if self.target.closed else self.target.tell()

    def members(self) -> Iterable[tuple[object, object]]:
        return ()

    def _compare(self, before: Any, now: Any) -> Iterator[Edit]:
        if now is not None and now > before:
            yield "append", None, self.target.getvalue()[before:now]

    def apply(self, operation: Operation, key: Any, value: Any) -> None:
        self.target.write(value)

    def undo_gathering(self) -> None:
        if not self.target.closed:
            self.target.truncate(self.target.seek(self.seen))


def holder_class(kind: type) -> type[Holder] | None:
    if issubclass(kind, dict):
        return DictHolder
    if issubclass(kind, set):
        return SetHolder
    if issubclass(kind, list | collections.deque):
        return Holder
    return BufferHolder if issubclass(kind, io.StringIO | io.BytesIO) else None
