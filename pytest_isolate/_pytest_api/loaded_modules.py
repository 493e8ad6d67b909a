"""Looking into loaded modules without running their code."""

import sys
from types import ModuleType
from typing import Any


def namespace_of(module: object) -> dict[str, Any]:
    """A lazy module loads at any attribute, and cffi's only claim to be modules."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def namespaces(start: int = 0) -> list[dict[str, Any]]:
    """In the order of import."""
    return [*map(namespace_of, [*sys.modules.values()][start:])]
