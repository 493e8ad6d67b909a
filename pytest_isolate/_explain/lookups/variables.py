"""Seeing lookups in `os.environ`, which keeps its identity, its type and its methods."""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from os import fsdecode
from types import FrameType
from typing import Any

_MAX_FRAMES = 9
_ON_THE_WAY = ("os", "collections.abc", "_pytest.monkeypatch", "unittest.mock")
_CHANGING = {
    "pop",
    "popitem",
    "clear",
    "__delitem__",
    "setitem",
    "delitem",
    "undo",
    "_patch_dict",
    "_unpatch_dict",
}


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
    listed_at: object = None

    def __getitem__(self, key: bytes) -> bytes:
        # A copy of the whole environment lists the names and looks up each in one step, and asks for none.
        if key in self.names and key in self and _step_of_caller() != self.listed_at:
            self.tell(fsdecode(key))
        return super().__getitem__(key)

    def __delitem__(self, key: bytes) -> None:
        if key in self.names and key in self:
            self.tell(fsdecode(key))
        super().__delitem__(key)

    def __iter__(self) -> Iterator[bytes]:
        self.listed_at = _step_of_caller()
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


def use_of(name: str) -> tuple[bool, bool]:
    """Whether the lookup that is under way would miss the variable, and whether it replaces or removes it."""
    *passed, caller = _way_to_caller()
    changing = {frame.f_code.co_name: frame.f_locals for frame in passed if frame.f_code.co_name in _CHANGING}
    if not changing:
        return True, False
    file = caller.f_code.co_filename
    if "pop" in changing:
        pop = changing["pop"]
        is_statement = re.search(r"(^|\):|;)\s*[\w.]+\.pop\(", linecache.getline(file, caller.f_lineno))
        is_needed = not is_statement or pop["default"] is pop["self"].pop.__defaults__[0]
    else:
        is_needed = changing.keys() == {"__delitem__"} or changing.get("delitem", {}).get("raising") is True
    # A name that came from a listing would not have come up if the variable were hidden.
    return is_needed and any(name in line for line in linecache.getlines(file)), True


def _way_to_caller() -> list[FrameType]:
    """The frames up to the one that uses `os.environ`, or has a patcher do so."""
    frames = [sys._getframe(1)]
    while frames[-1].f_back and (
        (module := str(frames[-1].f_globals.get("__name__"))) in _ON_THE_WAY
        or module.startswith("pytest_isolate.")
    ):
        frames.append(frames[-1].f_back)
    return frames


def _step_of_caller() -> object:
    caller = _way_to_caller()[-1]
    return caller.f_code, caller.f_lasti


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
