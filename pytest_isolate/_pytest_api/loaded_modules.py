"""Looking into loaded modules without running their code."""

import sys
from types import ModuleType
from typing import Any


def namespaces(start: int = 0) -> list[dict[str, Any]]:
    """In the order of import. A lazy module loads at any attribute, and cffi's only claim to be modules."""
    modules = [one for one in [*sys.modules.values()][start:] if issubclass(type(one), ModuleType)]
    return [object.__getattribute__(one, "__dict__") for one in modules]
