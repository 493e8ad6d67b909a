"""pytest-timeout, whose deadline our default must not cut short."""

import os

import pytest

# For it to fail the test in its own way, and for the teardown after that.
_MARGIN_SECONDS = 30.0


def outlasting(item: pytest.Item, default_seconds: float) -> float | None:
    """The deadline for a test that was given none of ours. It looks where pytest-timeout does, in order."""
    config = item.config
    if not hasattr(config.hook, "pytest_timeout_set_timer"):
        return default_seconds
    marker = item.get_closest_marker("timeout")
    arguments, keywords = (marker.args, marker.kwargs) if marker else ((), {})
    given = (
        *arguments[:1],
        keywords.get("timeout"),
        config.getoption("timeout"),
        os.environ.get("PYTEST_TIMEOUT"),
        config.getini("timeout"),
    )
    try:
        seconds = next(float(value) for value in given if value not in (None, ""))
    except (StopIteration, TypeError, ValueError):  # it reports a bad value itself
        return default_seconds
    if not 0 < seconds < float("inf"):
        return None
    if keywords.get("func_only", config.getini("timeout_func_only")):
        return default_seconds + seconds  # its clock starts only after the fixtures
    return max(default_seconds, seconds + _MARGIN_SECONDS)
