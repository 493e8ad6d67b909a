"""Snapshot plugins delete what they did not see in use, so we stop that once they have missed a test."""

import sys
from typing import Any

import pytest

_ATTRIBUTE = "isolation_unseen_snapshots"


def mark_as_unseen(report: pytest.TestReport) -> None:
    """On a report, so that it reaches an xdist controller, which does the deleting."""
    if is_needed():
        report.__dict__[_ATTRIBUTE] = True


def is_needed() -> bool:
    return "syrupy" in sys.modules or "inline_snapshot" in sys.modules


def _inline_snapshot_state() -> Any:
    state = getattr(sys.modules.get("inline_snapshot.pytest_plugin"), "state", None)
    return state() if state else None


def inline_snapshot_trims() -> bool:
    return "trim" in getattr(_inline_snapshot_state(), "flags", ())


class SnapshotGuard:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_engaged = False
        self._stopped: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.__dict__.get(_ATTRIBUTE) and not self._is_engaged:
            self._is_engaged = True
            self._stop_syrupy()
            self._stop_inline_snapshot()

    def _stop_syrupy(self) -> None:
        if hasattr(self._config, "_syrupy") and self._config.getoption("update_snapshots", False):
            self._stopped.append("syrupy")
            report = sys.modules["syrupy.report"]
            patch = pytest.MonkeyPatch()
            self._config.add_cleanup(patch.undo)
            patch.setattr(report.SnapshotReport, "unused", property(lambda _: report.SnapshotCollections()))

    def _stop_inline_snapshot(self) -> None:
        if inline_snapshot_trims():
            self._stopped.append("inline-snapshot")
            state = _inline_snapshot_state()
            state.flags, state.update_flags.trim = state.flags - {"trim"}, False
        # Or a review would still offer to trim.
        if plugin := self._config.pluginmanager.get_plugin("inline-snapshot-plugin"):
            vars(plugin).update(test_selection=True, trim_explicitly_requested=False)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for name in self._stopped:
            terminalreporter.write_line(
                f"isolation: {name} deleted no snapshots, as a test that was forked or died may use them"
            )
