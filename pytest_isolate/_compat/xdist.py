"""Ending pytest-xdist's workers."""

from typing import Any

import pytest


def end_workers(config: pytest.Config) -> None:
    """What xdist does at the end of the session, where doing it again is harmless."""
    distributor: Any = config.pluginmanager.get_plugin("dsession")
    distributor.nodemanager.teardown_nodes()
