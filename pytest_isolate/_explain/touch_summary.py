"""The closing section that names who touched what, and the accepted entries that nothing needed."""

import contextlib
import json
import posixpath
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_isolate._model import display, node_ids, touched
from pytest_isolate._model.accepted import Accepted, Entry
from pytest_isolate._model.options import Policy
from pytest_isolate._model.touched import Record, Touched
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.journal import OutsideTests

_ATTRIBUTE = "isolation_touched"
_OWNERS_SHOWN, _ENTRIES_SHOWN, _UNNEEDED_SHOWN = 10, 3, 20
_NARROWING = ("keyword", "markexpr", "deselect", "lf", "stepwise", "collectonly", "setuponly", "setupplan")
_to_json = json.JSONEncoder().encode  # taken now, as a fixture may patch json
_from_json = json.JSONDecoder().decode


def attach(teardown: pytest.TestReport, records: Iterable[Record]) -> None:
    """The test's own, and those of wide fixtures in a sandbox that has ended by the time of the summary."""
    if new := [*records]:
        teardown.__dict__[_ATTRIBUTE] = _to_json([*_records_in(teardown.__dict__), *new])


def records_of(report: pytest.TestReport) -> list[Record]:
    return _records_in(report.__dict__) if _ATTRIBUTE in report.__dict__ else []


def _records_in(holder: dict[str, Any]) -> list[Record]:
    """They cross as JSON, as xdist cannot send a name that is not Unicode."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        records: list[Record] = codec.convert(_from_json(holder[_ATTRIBUTE]), list[Record])
        return records
    return []


class TouchSummary:
    """`ask_others` gives what was put down to no test, where that does not come with the reports."""

    def __init__(self, policy: Policy, accepted: Accepted) -> None:
        self._policy, self._accepted = policy, accepted
        self.ask_others: Callable[[], list[Record]] = list
        self.note: Callable[[OutsideTests], object] = lambda entry: None  # for the supervisor
        self.is_log_full: Callable[[], bool] = bool
        self._used: set[Entry] = set()
        self._tests: dict[str, Record] = {}
        self._others: dict[tuple[str, str], Record] = {}
        # The node ids above each test that has run, and above each that did not get to its end.
        self._ran: set[str] = set()
        self._cut_short: set[str] = set()

    def note_outcome(self, report: pytest.TestReport) -> None:
        if self._policy.accept and (report.when == "teardown" or not report.passed):
            (self._ran if report.passed else self._cut_short).update(node_ids.covering(report.nodeid))

    def take(self, holder: dict[str, Any]) -> None:
        """From a teardown report's attributes, or from what a worker hands over."""
        if _ATTRIBUTE in holder:
            self._add(_records_in(holder))

    def _add(self, records: list[Record]) -> None:
        for record in records:
            self._used.update(record.used)
            if record.owner == record.nodeid:
                self._tests[record.owner] = record
            else:  # a fixture may have run in several sandboxes
                earlier = self._others.get(record[:2], record)
                self._others[record[:2]] = record._replace(
                    touched=earlier.touched.merged(record.touched),
                    unaccepted=earlier.unaccepted.merged(record.unaccepted),
                )

    def hand_to_controller(self, workeroutput: dict[str, object], has_own_sandbox: bool) -> None:
        """Entries also serve skips and refused changes, of which no report tells."""
        needed = Record("", "", touched.NOTHING, touched.NOTHING, tuple(self._accepted.used))
        workeroutput[_ATTRIBUTE] = _to_json([needed, *(self.ask_others() if has_own_sandbox else ())])

    def outside_tests(self) -> list[OutsideTests]:
        """Call this when the session has finished."""
        self._add(self.ask_others())
        self.ask_others = list
        return [
            OutsideTests(one.owner, one.nodeid, one.touched, one.unaccepted.offence(self._policy.fail_on))
            for one in self._others.values()
        ]

    def finish(self) -> None:
        for entry in self.outside_tests():
            self.note(entry)

    def write(self, terminal: pytest.TerminalReporter) -> None:
        is_verbose = terminal.config.get_verbosity() > 0
        others: dict[str, Touched] = {}
        for one in self._others.values():
            others[one.owner] = others.get(one.owner, touched.NOTHING).merged(one.unaccepted)
        everyone = [*others.items(), *((name, one.unaccepted) for name, one in self._tests.items())]
        owners = [(name, found) for name, found in everyone if any(found)]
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

    def write_unneeded(self, terminal: pytest.TerminalReporter) -> None:
        kinds = {touched.ENTRY_KINDS[kind] for kind in self._policy.fail_on}
        used = self._used | self._accepted.used  # the latter by hidden files, too
        unused = (one for one in self._policy.accept if one.kind in kinds and one not in used)
        unneeded = [one for one in dict.fromkeys(unused) if self._had_its_chance(one, terminal.config)]
        shown = unneeded if terminal.config.get_verbosity() > 0 else unneeded[:_UNNEEDED_SHOWN]
        for entry in shown:
            terminal.write_line(display.printable(f"isolation: no longer needed in this run: {entry}"))
        if more := len(unneeded) - len(shown):
            terminal.write_line(f"isolation: -v shows {more} more entries that are no longer needed")

    def _had_its_chance(self, entry: Entry, config: pytest.Config) -> bool:
        """A run of some of the tests says nothing of the others."""
        is_narrowed = any(config.getoption(name, None) for name in _NARROWING) or "::" in str(config.args)
        is_narrowed |= bool(self._cut_short and config.getoption("maxfail"))
        if entry.nodeid == node_ids.EVERYWHERE:
            return bool(self._ran) and not is_narrowed
        if entry.nodeid in self._cut_short:
            return False
        file, is_in_file, _ = entry.nodeid.partition("::")
        if is_in_file and entry.nodeid in self._ran:
            return True
        folder, name = posixpath.split(file)
        has_run = ((folder or node_ids.EVERYWHERE) if name == "conftest.py" else file) in self._ran
        return (has_run and not is_narrowed) or not (config.rootpath / file).exists()


def _most_telling(owners: list[tuple[str, Touched]]) -> list[tuple[str, Touched]]:
    """Many tests that touch the same thing must not crowd out the one that touches another."""
    first: dict[str, int] = {}
    for position, (_, found) in enumerate(owners):
        first.setdefault(repr(found), position)
    positions = [*dict.fromkeys([*first.values(), *range(len(owners))])][:_OWNERS_SHOWN]
    return [owners[position] for position in sorted(positions)]
