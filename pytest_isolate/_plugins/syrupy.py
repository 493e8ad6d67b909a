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


def share_among_workers(item: pytest.Item) -> tuple[str, ...]:
    """The folder to open to a marked test. xdist's workers update one file in turns, by a lock beside it."""
    option, session = item.config.option, _session(item.config)
    is_updating = session and option.update_snapshots and hasattr(item.config, "workerinput")
    if not (is_updating and "snapshot" in getattr(item, "fixturenames", ())):
        return ()
    folder = item.path.parent / getattr(option, "snapshot_dirname", "__snapshots__")
    if hasattr(session, "add_written_snapshot_locations"):  # so that it removes the lock at the end
        session.add_written_snapshot_locations([f"{folder}/{item.path.stem}.ambr"])
    return (str(folder),)


def keep_files_to_one_worker(config: pytest.Config) -> None:
    """Private workers would each write their own part of a test file's snapshots."""
    if config.getoption("update_snapshots", False) and config.option.dist in (
        "load",
        "loadscope",
        "worksteal",
    ):
        config.option.dist = "loadfile"
