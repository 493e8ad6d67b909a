"""What a test, a wide fixture or an import touched, and how a report records it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_isolate._model.accepted import FILE, NETWORK, PROCESS, Accepted, Entry
from pytest_isolate._model.display import printable

# The words of --isolate-fail-on, each with the name of its list in a report.
KINDS = {"files": "changed_files", "network": "refused_connections", "processes": "leaked_processes"}
ENTRY_KINDS = dict(zip(KINDS, (FILE, NETWORK, PROCESS), strict=True))
PROPERTIES = tuple(f"isolation.{name}" for name in KINDS.values())
MAX_LISTED = 100
_NAMED_IN_OFFENCE = 20
VERBS = {"files": "changed", "network": "was refused", "processes": "left running"}
_REST = r"\.\.\. and (\d{1,9}) more, \d+ in all"
_to_json = json.JSONEncoder().encode  # taken now, as a fixture may patch json


class Touched(NamedTuple):
    """A list that has been capped ends with an entry that gives the true count."""

    files: tuple[str, ...] = ()
    network: tuple[str, ...] = ()
    processes: tuple[str, ...] = ()

    def capped(self) -> "Touched":
        return Touched(*map(_capped, self))

    def merged(self, other: "Touched") -> "Touched":
        return Touched(*map(_merged, self, other))

    def without(self, accepted: Accepted, nodeid: str) -> "Touched":
        pairs = zip(ENTRY_KINDS.values(), self, strict=True)
        return Touched(
            *(
                tuple(one for one in found if not accepted.covers_deed(kind, one, nodeid))
                for kind, found in pairs
            )
        )

    def properties(self) -> list[tuple[str, object]]:
        return [(name, _to_json(found)) for name, found in zip(PROPERTIES, self, strict=True) if found]

    def phrases(self, shown: int, kinds: Iterable[str] = KINDS) -> list[str]:
        """One for each of these kinds that is not empty, to follow the name of whoever did it."""
        return [f"{VERBS[kind]} {_named(found, shown)}" for kind in kinds if (found := getattr(self, kind))]

    def offence(self, fail_on: Sequence[str]) -> str:
        """To follow the name of whoever did it. It is empty if nothing is forbidden."""
        forbidden = [kind for kind in KINDS if kind in fail_on and getattr(self, kind)]
        deeds = " and ".join(self.phrases(_NAMED_IN_OFFENCE, forbidden))
        return deeds and printable(f"{deeds}, which --isolate-fail-on={','.join(forbidden)} forbids.")


NOTHING = Touched()


class Record(NamedTuple):
    """`owner` is a test's node id, or names a wide fixture or an import, which lies in `nodeid`.

    `used` are the entries of --isolate-accept that stand between `touched` and `unaccepted`.
    """

    owner: str
    nodeid: str
    touched: Touched
    unaccepted: Touched
    used: tuple[Entry, ...]

    @classmethod
    def of(cls, owner: str, nodeid: str, touched: Touched, accepted: Accepted) -> "Record":
        known, accepted.used = accepted.used, set()
        unaccepted, used = touched.without(accepted, nodeid), tuple(accepted.used)
        known.update(used)
        accepted.used = known
        return cls(owner, nodeid, touched.capped(), unaccepted.capped(), used)


def without_count(entries: Sequence[str]) -> Sequence[str]:
    return entries[:MAX_LISTED]


def _merged(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    """Of lists that were capped already, the true count is known only for one."""
    if len(one) > MAX_LISTED or len(other) > MAX_LISTED:
        return max(one, other, key=len)
    return _capped([*dict.fromkeys([*one, *other])])


def _capped(entries: Sequence[str]) -> tuple[str, ...]:
    rest = len(entries) - MAX_LISTED
    return (*entries[:MAX_LISTED], *([f"... and {rest} more, {len(entries)} in all"] if rest > 0 else []))


def _named(entries: Sequence[str], shown: int) -> str:
    rest = re.fullmatch(_REST, entries[-1]) if len(entries) > MAX_LISTED else None
    count = MAX_LISTED + int(rest[1]) if rest else len(entries)
    names = without_count(entries)[:shown]
    more = f" and {count - len(names)} more, {count} in all" if count > len(names) else ""
    return ", ".join(names) + more
