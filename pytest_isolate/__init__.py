"""Run tests in a sandbox, and record the isolation that each one really had."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_isolate._api.jobs import run, run_async
    from pytest_isolate._api.pool import Pool
    from pytest_isolate._model.levels import Level
    from pytest_isolate._model.results import Ending, Limits, Result
    from pytest_isolate._model.run_result import RunResult

__all__ = ["Ending", "Level", "Limits", "Pool", "Result", "RunResult", "run", "run_async"]
_MODULES = {
    "Level": "_model.levels",
    "Pool": "_api.pool",
    "RunResult": "_model.run_result",
    "run": "_api.jobs",
    "run_async": "_api.jobs",
}


def __getattr__(name: str) -> object:
    # Every pytest run imports this package, and one that isolates nothing should not pay for these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, '_model.results')}"), name)


@contextlib.contextmanager
def _unrewritten() -> Iterator[None]:
    """pytest rewrites a plugin's modules. They then load slowly, and compile anew where it cannot cache."""
    finders = sys.meta_path[:]
    sys.meta_path[:] = [finder for finder in finders if not hasattr(finder, "mark_rewrite")]
    try:
        yield
    finally:
        sys.meta_path[:] = finders
