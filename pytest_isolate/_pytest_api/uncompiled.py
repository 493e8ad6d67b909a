"""Installed modules that this process had to compile, because no byte code was stored for them."""

import sys

from pytest_isolate._linux.unpatched import os
from pytest_isolate._pytest_api import loaded_modules, pytest_private
from pytest_isolate._supervisor.outputs import bytecode


def since(module_count: int) -> dict[str, bool]:
    """Maps each source to whether pytest rewrote it. Modules are listed in the order of their import."""
    if sys.dont_write_bytecode or len(sys.modules) <= module_count:
        return {}
    found = {}
    for namespace in loaded_modules.namespaces(module_count):
        spec = namespace.get("__spec__")
        source = getattr(spec, "origin", None)
        if spec and isinstance(source, str) and source.endswith(".py") and bytecode.is_installed(source):
            rewritten = hasattr(spec.loader, "mark_rewrite")
            cache = pytest_private.rewritten_cache(source) if rewritten else spec.cached
            if cache and not _predates_this_run(str(cache)):
                found[source] = rewritten
    return found


def _predates_this_run(cache: str) -> bool:
    # In a virtual environment inside the project, the cache was written, but to the throwaway layer.
    try:
        return os.stat(cache).st_mtime < bytecode.STARTED
    except OSError:
        return False
