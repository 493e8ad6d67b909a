"""The rule: a test gets its own process unless it shares something, and then it shares the process too."""

from typing import NamedTuple

import pytest

from pytest_isolate._pytest_api.pytest_private import Node
from pytest_isolate._session.placement.sharing import Shared


class Place(NamedTuple):
    """`node` is what the process lives for: a test, a class, a file or the session. `reason` is in words."""

    node: Node
    reason: str = ""


def _place_of(shared: Shared) -> Place:
    node = shared.node
    if not isinstance(node, pytest.Class):
        node = node.getparent(pytest.File) or node.session
    return Place(node, str(shared))


class Ties:
    """A union-find, as sharing is transitive. All that is tied together lives in its widest place."""

    def __init__(self) -> None:
        self._parents: dict[Shared, Shared] = {}
        self._places: dict[Shared, Place] = {}

    def _root(self, shared: Shared) -> Shared:
        parents = self._parents
        if shared not in parents:
            parents[shared], self._places[shared] = shared, _place_of(shared)
        while (parent := parents[shared]) != shared:
            parents[shared], shared = parents[parent], parent
        return shared

    def tie(self, together: list[Shared], place: Place | None = None) -> None:
        """`place` is where a test that uses them has to run for another reason."""
        if not together:
            return
        first, *others = dict.fromkeys(map(self._root, together))
        places = [self._places[first], *map(self._places.pop, others), *filter(None, [place])]
        self._places[first] = min(places, key=lambda one: len(one.node.listchain()))
        self._parents.update(dict.fromkeys(others, first))

    def place_of(self, shared: Shared) -> Place | None:
        """None if no test is known to use it."""
        return self._places[self._root(shared)] if shared in self._parents else None
