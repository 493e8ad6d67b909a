"""syrupy. It deletes the snapshots of a test that it believes has run without using them."""

import inspect
from collections.abc import Iterable
from typing import Any

import pytest


def _session(config: pytest.Config) -> Any:
    return getattr(config, "_syrupy", None)


def write_snapshots(config: pytest.Config) -> None:
    """It holds new snapshots until the end of the session, which this process may never see."""
    if (session := _session(config)) and session._queued_snapshot_writes:
        session.flush_snapshot_write_queue()


def keep_snapshots_of(config: pytest.Config, items: Iterable[pytest.Item]) -> None:
    """These tests ran in another process. syrupy leaves alone the snapshots of a skipped test."""
    if session := _session(config):
        # Before 4.7 it knows no outcomes, and spares only the snapshots of tests that were not selected.
        knows_outcomes = "outcome" in inspect.signature(session.ran_item).parameters
        for item in items:
            if knows_outcomes:
                session.select_items([item])
                session.ran_item(item.nodeid, "skipped")
            else:
                session._selected_items.pop(item.nodeid, None)
