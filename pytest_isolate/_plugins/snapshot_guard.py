"""Snapshot plugins delete what they did not see in use, so we stop that once they have missed a test."""

import sys
from typing import Any

import pytest

_ATTRIBUTE = "isolation_unseen_snapshots"
_INLINE_SNAPSHOT = "inline_snapshot.pytest_plugin"


def mark_as_unseen(report: pytest.TestReport) -> None:
    """On a report, so that it reaches an xdist controller, which does the deleting."""
    if is_needed():
        report.__dict__[_ATTRIBUTE] = True


def is_needed() -> bool:
    return "syrupy" in sys.modules or "inline_snapshot" in sys.modules


def _inline_snapshot_state() -> Any:
    state = getattr(sys.modules.get(_INLINE_SNAPSHOT), "state", None)
    return state() if state else None


def _inline_snapshot_flags() -> set[str]:
    """Older releases keep them in the module."""
    owners: tuple[Any, ...] = (_inline_snapshot_state(), sys.modules.get(_INLINE_SNAPSHOT))
    return next((owner.flags for owner in owners if hasattr(owner, "flags")), set())


def inline_snapshot_trims() -> bool:
    return "trim" in _inline_snapshot_flags()


class SnapshotGuard:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_engaged = False
        self._stopped: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.__dict__.get(_ATTRIBUTE) and not self._is_engaged:
            self._is_engaged = True
            self._stop_syrupy()
            self._stop_inline_snapshot()

    def _stop_syrupy(self) -> None:
        """An ordinary run too, which would fail for the unused snapshots and advise deleting them."""
        if not hasattr(self._config, "_syrupy"):
            return
        module = sys.modules["syrupy.report"]
        find_unused = vars(module.SnapshotReport)["unused"].__get__

        def find_none(report: object) -> object:
            if [*find_unused(report)]:
                self._stopped.add("syrupy")
            return module.SnapshotCollections()

        patch = pytest.MonkeyPatch()
        self._config.add_cleanup(patch.undo)
        patch.setattr(module.SnapshotReport, "unused", property(find_none))

    def _stop_inline_snapshot(self) -> None:
        if inline_snapshot_trims():
            self._stopped.add("inline-snapshot")
            _inline_snapshot_flags().discard("trim")
            if state := _inline_snapshot_state():
                state.update_flags.trim = False
        # Or a review would still offer to trim.
        if plugin := self._config.pluginmanager.get_plugin("inline-snapshot-plugin"):
            vars(plugin).update(test_selection=True, trim_explicitly_requested=False)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for name in sorted(self._stopped):
            terminalreporter.write_line(
                f"isolation: {name} keeps every snapshot, as a test that was forked or died may use it"
            )
