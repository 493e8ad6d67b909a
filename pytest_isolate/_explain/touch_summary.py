"""The closing section that names who touched what."""

from collections.abc import Callable
from typing import Any

import pytest

from pytest_isolate._model import display, touched
from pytest_isolate._model.touched import Touched

_ATTRIBUTE = "isolation_touched_by_others"
_OWNERS_SHOWN, _ENTRIES_SHOWN = 10, 3


def attach(teardown: pytest.TestReport, others: dict[str, Touched]) -> None:
    """For what wide fixtures did in a sandbox that has ended by the time of the summary."""
    if others:
        teardown.__dict__[_ATTRIBUTE] = _plain(others)


def _plain(others: dict[str, Touched]) -> dict[str, list[list[str]]]:
    """As xdist can send them."""
    return {
        display.printable(name): [[*map(display.printable, one)] for one in found]
        for name, found in others.items()
    }


class TouchSummary:
    """`ask_others` gives what was put down to no test, where that does not come with the reports."""

    def __init__(self) -> None:
        self.ask_others: Callable[[], dict[str, Touched]] = dict
        self.is_log_full: Callable[[], bool] = bool
        self._tests: dict[str, Touched] = {}
        self._others: dict[str, Touched] = {}

    def take(self, teardown: pytest.TestReport) -> None:
        if (found := Touched.from_properties(teardown.user_properties)) is not touched.NOTHING:
            self._tests[teardown.nodeid] = found
        self._add_others(teardown.__dict__.get(_ATTRIBUTE, {}))

    def _add_others(self, others: dict[str, Any]) -> None:
        """A fixture may have run in several sandboxes."""
        for name, lists in others.items():
            pairs = zip(self._others.get(name, touched.NOTHING), lists, strict=True)
            self._others[name] = Touched(*(touched.merged(*pair) for pair in pairs))

    def hand_to_controller(self, workeroutput: dict[str, object]) -> None:
        workeroutput[_ATTRIBUTE] = _plain(self.ask_others())

    def take_from_worker(self, workeroutput: dict[str, Any]) -> None:
        self._add_others(workeroutput.get(_ATTRIBUTE, {}))

    def write(self, terminal: pytest.TerminalReporter) -> None:
        is_verbose = terminal.config.get_verbosity() > 0
        self._add_others(_plain(self.ask_others()))
        owners = [*self._others.items(), *self._tests.items()]
        shown = owners if is_verbose else _most_telling(owners)
        if owners:
            terminal.write_sep("=", "what tests touched")
        for name, found in shown:
            for phrase in found.phrases(touched.MAX_LISTED if is_verbose else _ENTRIES_SHOWN):
                terminal.write_line(display.printable(f"{name} {phrase}"))
        if hidden := len(owners) - len(shown):
            terminal.write_line(f"and {hidden} more, {len(owners)} in all; -v names them")
        if self.is_log_full():
            terminal.write_line("isolation: tests touched too much to log, so later ones were not watched")


def _most_telling(owners: list[tuple[str, Touched]]) -> list[tuple[str, Touched]]:
    """Many tests that touch the same thing must not crowd out the one that touches another."""
    first: dict[str, int] = {}
    for position, (_, found) in enumerate(owners):
        first.setdefault(repr(found), position)
    positions = [*dict.fromkeys([*first.values(), *range(len(owners))])][:_OWNERS_SHOWN]
    return [owners[position] for position in sorted(positions)]
