"""Seeing lookups in `os.environ`, which keeps its identity, its type and its methods."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from os import fsdecode
from types import FrameType
from typing import Any

from pytest_isolate._explain.lookups import removals

_MAX_FRAMES = 9


class _Watched(dict[bytes, bytes]):
    """Stands in for the dictionary behind `os.environ`. Only the lookup of a missing name costs more."""

    names: frozenset[bytes]
    on_lookup: Callable[[str], None]

    def __missing__(self, key: bytes) -> bytes:
        # Without PATH, a test has emptied the environment, and would have removed this variable too.
        if key in self.names and b"PATH" in self:
            self.tell(fsdecode(key))
        raise KeyError(key)

    def __iter__(self) -> Iterator[bytes]:
        if "pydantic_settings" in sys.modules:
            with contextlib.suppress(Exception):
                for name in _fields_of_settings(map(fsdecode, self.names)):
                    self.tell(name)
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def tell(self, name: str) -> None:
        with contextlib.suppress(Exception):  # such as a RecursionError
            self.on_lookup(name)


class _WatchedWhenPresent(_Watched):
    def __getitem__(self, key: bytes) -> bytes:
        if key in self.names and key in self and not _is_copying():
            self.tell(fsdecode(key))
        return super().__getitem__(key)

    def __delitem__(self, key: bytes) -> None:
        if key in self.names and key in self:
            self.tell(fsdecode(key))
        super().__delitem__(key)

    def __iter__(self) -> Iterator[bytes]:
        removals.note_listing()
        return super().__iter__()

    def __missing__(self, key: bytes) -> bytes:
        raise KeyError(key)


def watch(names: Iterable[str], on_lookup: Callable[[str], None], are_present: bool = False) -> None:
    if type(original := getattr(os.environ, "_data", None)) in (dict, _Watched, _WatchedWhenPresent):
        watched = (_WatchedWhenPresent if are_present else _Watched)(dict.items(original))  # type: ignore[arg-type]
        watched.names, watched.on_lookup = frozenset(map(os.fsencode, names)), on_lookup
        os.environ._data = os.environb._data = watched  # type: ignore[attr-defined]


def peek(name: str) -> str:
    """A variable's value, without a lookup that counts."""
    return fsdecode(dict.get(os.environ._data, os.fsencode(name), b""))  # type: ignore[attr-defined]


def named_in(argument: str) -> list[str]:
    """The variables that a shell would look up."""
    return re.findall(r"\$\{?(\w+)", argument) if "$" in argument else []


def _is_copying() -> bool:
    """A copy of the whole environment looks up every name, and asks for none."""
    frame = sys._getframe(3)  # past our __getitem__ and that of os.environ
    if frame.f_globals.get("__name__") in ("os", "collections.abc"):
        return frame.f_code.co_name not in ("get", "__contains__", "setdefault", "pop")
    return frame.f_code.co_code[frame.f_lasti] in _COPYING_OPCODES


def _opcodes(*prefixes: str) -> frozenset[int]:
    from opcode import opmap

    return frozenset(number for name, number in opmap.items() if name.startswith(prefixes))


# `dict(os.environ)` and `{**os.environ}` have no frame of their own.
_COPYING_OPCODES = _opcodes("CALL", "PRECALL", "DICT_")


def _fields_of_settings(names: Iterable[str]) -> Iterator[str]:
    """pydantic-settings copies the environment, and then looks for its fields in the copy."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MAX_FRAMES):
        if frame is None or frame.f_code.co_name == "_load_env_vars":
            break
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_load_env_vars":
        return
    source = frame.f_locals["self"]
    fold = str if source.case_sensitive else str.lower
    wanted = {
        fold(variable)
        for name, field in source.settings_cls.model_fields.items()
        for _, variable, _ in source._extract_field_info(field, name)
    }
    delimiter = source.env_nested_delimiter
    nested = tuple(variable + fold(delimiter) for variable in wanted) if delimiter else ()
    yield from (name for name in names if fold(name) in wanted or fold(name).startswith(nested))
