"""Telling whether code that removes or replaces a variable would miss it if it were not there."""

import sys
from enum import Enum, auto
from opcode import opmap
from types import CodeType, FrameType

_MAPPING = ("os", "collections.abc")
_PATCHERS = ("_pytest.monkeypatch", "unittest.mock")
_listers: set[CodeType] = set()


class Purpose(Enum):
    READ = auto()
    TAKE = auto()  # it is removed, and its value is used or its absence raises
    DISCARD = auto()


def purpose_of_lookup(name: str) -> Purpose:
    caller, method = _caller()
    if caller is None:
        return Purpose.READ
    called = method.f_code.co_name
    if caller.f_globals.get("__name__") in _PATCHERS:
        is_needed = caller.f_code.co_name == "delitem" and caller.f_locals.get("raising") is True
        while caller.f_back and caller.f_globals.get("__name__") in _PATCHERS:
            caller = caller.f_back
    elif called == "pop":
        defaults = method.f_locals["self"].pop.__defaults__
        is_needed = method.f_locals["default"] is defaults[0] or _uses_result(caller)
    elif called in ("__delitem__", "clear", "popitem"):
        is_needed = called == "__delitem__"
    else:
        return Purpose.READ
    # A name that came from a listing would not have come up if the variable were hidden.
    is_listed = caller.f_code in _listers and name not in caller.f_code.co_consts
    return Purpose.TAKE if is_needed and not is_listed else Purpose.DISCARD


def note_listing() -> None:
    """Call when the environment's names are listed."""
    frame = _caller()[0]
    while frame:
        _listers.add(frame.f_code)
        is_comprehension = frame.f_code.co_name.endswith(("comp>", "genexpr>"))
        frame = frame.f_back if is_comprehension else None


def _caller() -> tuple[FrameType | None, FrameType]:
    """The frame that uses `os.environ`, and that of the method which it called."""
    method = sys._getframe()
    while (frame := method.f_back) and _is_on_the_way(frame):
        method = frame
    return frame, method


def _is_on_the_way(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return type(module) is str and (module in _MAPPING or module.startswith("pytest_isolate."))


def _uses_result(frame: FrameType) -> bool:
    following = frame.f_code.co_code[frame.f_lasti + 2 :: 2]
    return next((one for one in following if one != opmap["CACHE"]), None) != opmap["POP_TOP"]
