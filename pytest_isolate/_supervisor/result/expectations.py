"""--isolate-expect: tests that must run and pass."""

import re
from collections.abc import Iterator, Mapping, Sequence

_BOUNDARY = r"/|::|\[|@"  # xdist adds @group to an id


def unmet(expected: Sequence[str], outcomes: Mapping[str, str]) -> list[str]:
    """A phrase for each shortfall. `outcomes` holds a word for every test that was collected."""
    wanted, covering, phrases = set(expected), set(), []
    for nodeid, outcome in outcomes.items() if wanted else ():
        if matched := wanted.intersection(_ids_that_cover(nodeid)):
            covering |= matched
            if outcome != "passed":
                phrases.append(f"{nodeid} ({outcome})")
    return [*phrases, *(f"{one} (not collected)" for one in dict.fromkeys(expected) if one not in covering)]


def _ids_that_cover(nodeid: str) -> Iterator[str]:
    yield from (".", nodeid)
    for boundary in re.finditer(_BOUNDARY, nodeid):
        yield nodeid[: boundary.start()]
        if boundary[0] == "[":
            yield nodeid.rpartition("@")[0]
            return
