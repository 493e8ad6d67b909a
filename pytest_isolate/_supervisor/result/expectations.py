"""--isolate-expect: tests that must run and pass."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from pytest_isolate._model import node_ids


class Unmet(NamedTuple):
    """The expected ids as they were given, and a phrase for each test that fell short."""

    ids: tuple[str, ...]
    phrases: list[str]


def unmet(
    expected: Sequence[str], outcomes: Mapping[str, str], passing: Container[str], names: Mapping[str, str]
) -> Unmet:
    """`outcomes` holds a word for every test that was collected, and `names` what unittest calls some."""
    wanted, phrases = set(expected), []
    covering: set[str] = set()
    short: set[str] = set()
    for nodeid, outcome in outcomes.items() if wanted else ():
        if matched := wanted.intersection(node_ids.covering(nodeid, names.get(nodeid))):
            covering |= matched
            if outcome not in passing:
                short |= matched
                phrases.append(f"{nodeid} ({outcome})")
    given = dict.fromkeys(expected)
    phrases += [f"{one} (not collected)" for one in given if one not in covering]
    return Unmet(tuple(one for one in given if one in short or one not in covering), phrases)
