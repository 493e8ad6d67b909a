"""A plugin's values as JSON. An object from before the fork crosses as its place in a table."""

import collections
import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_isolate._compat import serialisation

_MAX_DEPTH = 16
_SCALARS = (str, int, float, bool, type(None))
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
_FACTORIES: list[Any] = [None, list, set, dict, int, float]
_TEXTUAL: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (type(Path()), str, Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}


class NotPlain(Exception):
    """The value cannot cross."""


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


class Table:
    """The session and its child each have a copy, to which both add the same objects in the same order."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.objects: list[object] = []
        self._places: dict[int, int] = {}

    def add(self, value: object) -> None:
        if type(value) not in _SCALARS and id(value) not in self._places:
            self._places[id(value)] = len(self.objects)
            self.objects.append(value)

    def pack(self, value: Any, made: list[object], depth: int = 0) -> Any:
        """`made` receives each container that the other side will make anew, inner ones first."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self._places:
            return ["known", self._places[id(value)]]
        if depth > _MAX_DEPTH:
            raise NotPlain
        if isinstance(value, pytest.TestReport):
            return ["report", serialisation.pack_report(self._config, value)]
        for tag, (textual, to_text, _) in _TEXTUAL.items():
            if kind is textual:
                return [tag, to_text(value)]
        head, members = self._take_apart(value)
        packed = [*head, [self.pack(member, made, depth + 1) for member in members]]
        made.append(value)
        return packed

    def _take_apart(self, value: Any) -> tuple[list[object], list[object]]:
        kind = type(value)
        if kind in _SEQUENCES.values():
            return [kind.__name__], [*value]
        if kind in _MAPPINGS.values():
            return [kind.__name__], _flat(value)
        if kind is collections.defaultdict and value.default_factory in _FACTORIES:
            return ["defaultdict", _FACTORIES.index(value.default_factory)], _flat(value)
        if id(kind) in self._places and _is_record(kind):
            return ["record", self._places[id(kind)]], [*value] if isinstance(value, tuple) else _flat(
                vars(value)
            )
        raise NotPlain

    def unpack(self, plain: Any, made: list[object]) -> Any:
        """It runs no code of the plugin's, but for hashing."""
        if type(plain) is not list:
            return plain
        tag, *details, content = plain
        if tag == "known":
            return self.objects[content]
        if tag == "report":
            return serialisation.unpack_report(self._config, content)
        if tag in _TEXTUAL:
            return _TEXTUAL[tag][2](content)
        members = [self.unpack(member, made) for member in content]
        made.append(self._put_together(tag, details, members))
        return made[-1]

    def _put_together(self, tag: str, details: list[int], members: list[Any]) -> object:
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](members)
        kind: Any = self.objects[details[0]] if tag == "record" else dict
        if tag == "record" and not _is_record(kind):
            raise TypeError("not a record")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, members)
        pairs = dict(zip(members[::2], members[1::2], strict=True))
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[details[0]], pairs)
        if tag != "record":
            return _MAPPINGS[tag](pairs)
        record = object.__new__(kind)
        vars(record).update(pairs)
        return record


def _flat(mapping: dict[object, object]) -> list[object]:
    return [member for pair in mapping.items() for member in pair]


def _is_record(kind: type) -> bool:
    """A named tuple, or a dataclass with nothing but its fields."""
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    return (
        hasattr(kind, "__dataclass_fields__")
        and not hasattr(kind, "__slots__")
        and not hasattr(kind, "__del__")
    )
