"""--isolate-fail-on for what no test was failed for: wide fixtures, imports, and what only we saw."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_isolate._model import node_ids, touched
from pytest_isolate._model.accepted import ANYWHERE, Accepted, Entry
from pytest_isolate._model.run_result import ReportedTest
from pytest_isolate._model.touched import Touched
from pytest_isolate._protocol.journal import Case, OutsideTests

_WHOLE_RUN = "the run"


class Enforced(NamedTuple):
    """What the operator of `run` asked for. It is held from outside, as a tree can turn our plugin off."""

    fail_on: Sequence[str]
    accept: Sequence[Entry]
    project: str


def errors(
    others: Sequence[OutsideTests], tests: Sequence[ReportedTest], seen: Touched, enforced: Enforced | None
) -> list[Case]:
    """`seen` is all that the supervisor saw of the run."""
    texts: dict[str, list[str]] = {}
    for one in others:
        if one.offence:
            texts.setdefault(one.owner, []).append(f"{one.owner} {one.offence}")
    if enforced and not texts:
        unreported = Touched(*(_unreported(kind, seen, enforced, others, tests) for kind in touched.KINDS))
        if offence := unreported.capped().offence(enforced.fail_on):
            texts[_WHOLE_RUN] = [f"{_WHOLE_RUN} {offence}"]
    return [Case(owner, "error", found[0], "\n".join(found)) for owner, found in texts.items()]


def _unreported(
    kind: str,
    seen: Touched,
    enforced: Enforced,
    others: Sequence[OutsideTests],
    tests: Sequence[ReportedTest],
) -> tuple[str, ...]:
    """An entry for one node counts only if a pytest has put something of that kind down to that node."""
    key, entry_kind = touched.KINDS[kind], touched.ENTRY_KINDS[kind]
    touching = [test for test in tests if test.properties.get(key)]
    nodeids = [*(test.id for test in touching), *(one.nodeid for one in others if getattr(one.touched, kind))]
    if nodeids and kind == "processes":
        return ()  # a command reads differently from outside, so the two lists cannot be compared
    places = {node_ids.EVERYWHERE}.union(*map(node_ids.covering, nodeids))
    entries = (one for one in enforced.accept if one.nodeid in places or ANYWHERE in places)
    accepted = Accepted(entries, enforced.project)
    blamed = {
        name for test in touching if test.outcome in ("failed", "error") for name in test.properties[key]
    }
    names = (name for name in map(accepted.shortened, getattr(seen, kind)) if name not in blamed)
    return tuple(name for name in names if not accepted.covers_deed(entry_kind, name, ANYWHERE))


def as_json(entry: OutsideTests) -> dict[str, object]:
    lists = dict(zip(touched.KINDS.values(), map(list, entry.touched), strict=True))
    return {"name": entry.owner, "node": entry.nodeid.strip(ANYWHERE) or node_ids.EVERYWHERE, **lists}
