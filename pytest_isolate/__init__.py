"""Run tests in a sandbox, and record the isolation that each one really had."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_isolate._policy.levels import Level
    from pytest_isolate._policy.results import Ending, Limits, Result

__all__ = ["Ending", "Level", "Limits", "Result"]


def __getattr__(name: str) -> object:
    # Every pytest run imports this package, and one that isolates nothing should not pay for these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_isolate._policy import levels, results

    return getattr(levels if name == "Level" else results, name)
