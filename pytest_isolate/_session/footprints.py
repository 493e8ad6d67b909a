"""Telling whether a conftest's hook has changed anything."""

import contextlib
import os
import socket
from types import MappingProxyType
from typing import Any


def take(conftest: object) -> object:
    """Enough of what a hook can reach to tell whether it has changed something."""

    # The standard streams change with capture, not with the hook.
    def identify(value: Any, depth: int) -> object:
        members = value if type(value) is dict else _attributes(value) if depth else None
        if isinstance(members, dict | MappingProxyType):
            named = [(key, entry) for key, entry in members.items() if not str(key).startswith(("__", "std"))]
            return id(value), [
                (id(key), identify(entry, depth - 1) if depth else id(entry)) for key, entry in named
            ]
        return [*map(id, value)] if type(value) in (list, set) else id(value)

    # Its globals, and the attributes of the modules, classes and objects among them.
    reached = [value for name, value in vars(conftest).items() if not name.startswith("__")]
    return [identify(value, 1) for value in reached], dict(os.environ), os.getcwd(), id(socket.socket)


def _attributes(value: object) -> object:
    """Without waking a lazy proxy, as getattr would."""
    with contextlib.suppress(AttributeError, TypeError):
        return vars(value) if type(value) is type else object.__getattribute__(value, "__dict__")
    return None
