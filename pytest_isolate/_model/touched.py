"""What a test, a wide fixture or an import touched, and how a report records it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The words of --isolate-fail-on, each with the name of its list in a report.
KINDS = {"files": "changed_files", "network": "refused_connections", "processes": "leaked_processes"}
PROPERTIES = tuple(f"isolation.{name}" for name in KINDS.values())
MAX_LISTED = 100
_VERBS = {"files": "changed", "network": "was refused", "processes": "left running"}
_REST = r"\.\.\. and (\d{1,9}) more, \d+ in all"
_to_json = json.JSONEncoder().encode  # taken now, as a fixture may patch json


class Touched(NamedTuple):
    """A list that has been capped ends with an entry that gives the true count."""

    files: Sequence[str] = ()
    network: Sequence[str] = ()
    processes: Sequence[str] = ()

    @classmethod
    def capped(cls, files: Sequence[str], network: Sequence[str], processes: Sequence[str]) -> "Touched":
        return cls(*map(_capped, (files, network, processes)))

    @classmethod
    def from_properties(cls, properties: Iterable[tuple[str, object]]) -> "Touched":
        recorded = {name: value for name, value in properties if name in PROPERTIES}
        return cls(*(_listed_in(recorded.get(name, "[]")) for name in PROPERTIES)) if recorded else NOTHING

    def properties(self) -> list[tuple[str, object]]:
        return [(name, _to_json(found)) for name, found in zip(PROPERTIES, self, strict=True) if found]

    def phrases(self, shown: int, kinds: Iterable[str] = KINDS) -> list[str]:
        """One for each of these kinds that is not empty, to follow the name of whoever did it."""
        return [f"{_VERBS[kind]} {_named(found, shown)}" for kind in kinds if (found := getattr(self, kind))]


NOTHING = Touched()


def without_count(entries: Sequence[str]) -> Sequence[str]:
    return entries[:MAX_LISTED]


def merged(one: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    """Of lists that were capped already, the true count is known only for one."""
    if len(one) > MAX_LISTED or len(other) > MAX_LISTED:
        return max(one, other, key=len)
    return _capped([*dict.fromkeys([*one, *other])])


def _capped(entries: Sequence[str]) -> list[str]:
    rest = len(entries) - MAX_LISTED
    return [*entries[:MAX_LISTED], *([f"... and {rest} more, {len(entries)} in all"] if rest > 0 else [])]


def _named(entries: Sequence[str], shown: int) -> str:
    rest = re.fullmatch(_REST, entries[-1]) if len(entries) > MAX_LISTED else None
    count = MAX_LISTED + int(rest[1]) if rest else len(entries)
    names = without_count(entries)[:shown]
    more = f" and {count - len(names)} more, {count} in all" if count > len(names) else ""
    return ", ".join(names) + more


def _listed_in(text: object) -> list[str]:
    try:
        entries = json.loads(str(text))
    except (ValueError, RecursionError):
        return []
    return [*map(str, entries)] if isinstance(entries, list) else []
