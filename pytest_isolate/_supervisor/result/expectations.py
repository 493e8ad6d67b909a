"""--isolate-expect: tests that must run and pass."""

from collections.abc import Mapping, Sequence

from pytest_isolate._model import node_ids


def unmet(expected: Sequence[str], outcomes: Mapping[str, str]) -> list[str]:
    """A phrase for each shortfall. `outcomes` holds a word for every test that was collected."""
    wanted, covering, phrases = set(expected), set(), []
    for nodeid, outcome in outcomes.items() if wanted else ():
        if matched := wanted.intersection(node_ids.covering(nodeid)):
            covering |= matched
            if outcome != "passed":
                phrases.append(f"{nodeid} ({outcome})")
    return [*phrases, *(f"{one} (not collected)" for one in dict.fromkeys(expected) if one not in covering)]
