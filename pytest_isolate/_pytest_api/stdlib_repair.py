"""Keeping pytest working after a test has broken the parts of the standard library that pytest needs."""

import builtins
import os
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import pytest

_T = TypeVar("_T")
# The namespaces as they were before any project code ran. Guards for generated code go for these.
_ORIGINALS: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = tuple(
    (vars(module), {name: value for name, value in vars(module).items() if callable(value)})
    for module in (os, os.path, shutil, builtins)
)
# Without these, pytest cannot even begin a teardown.
_ESSENTIAL = ("putenv", "unsetenv", "getcwd", "chdir", "dup2", "fstat")


def replace_for_good(module: ModuleType, name: str, function: Callable[..., object]) -> None:
    """A replacement of our own is no damage to repair."""
    setattr(module, name, function)
    for namespace, original in _ORIGINALS:
        if namespace is vars(module):
            original[name] = function


def _restore_removed() -> None:
    for namespace, original in _ORIGINALS:
        namespace.update({name: value for name, value in original.items() if namespace.get(name) is None})


def restore_everything() -> bool:
    """Returns whether anything had been replaced or removed."""
    changed = [
        (namespace, original)
        for namespace, original in _ORIGINALS
        if not original.items() <= namespace.items()
    ]
    for namespace, original in changed:
        namespace.update(original)
    return bool(changed)


def make_report(call: pytest.CallInfo[None], make: Callable[[], _T]) -> _T:
    """Call in place of pytest_runtest_makereport, which `make` is."""
    if call.when == "call" and None in map(_ORIGINALS[0][0].get, _ESSENTIAL):
        _restore_removed()
    try:
        return make()
    except Exception:
        if not restore_everything():
            raise
    return make()
