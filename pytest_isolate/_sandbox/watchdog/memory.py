"""How much memory a tree of processes has added to what its first process came with."""

from collections.abc import Mapping

from pytest_isolate._linux import process_usage
from pytest_isolate._linux.process_usage import Footprint


class AddedMemory:
    def __init__(self, leader: int, inherited: Footprint) -> None:
        self._leader, self._inherited = leader, inherited
        self._lowest_bytes: dict[int, int] = {}

    def at_most(self, tree: Mapping[int, Footprint]) -> int:
        """Cheap, and enough while it is under the limit. It counts a shared page once for each process."""
        self._lowest_bytes = {
            pid: min(one.anonymous_bytes, self._lowest_bytes.get(pid, one.anonymous_bytes))
            for pid, one in tree.items()
        }
        return sum(self._unshared_at_most(pid, one) for pid, one in tree.items())

    def at_least(self, tree: Mapping[int, Footprint]) -> int:
        """What a verdict rests on. It never counts an inherited page, nor any page twice.

        Proportional shares count each page once, but include some of what was inherited. Private pages
        include none of that, but miss what the tree shares within itself. So take the larger bound.
        """
        private, proportional = 0, -self._inherited.total_bytes
        for pid, one in tree.items():
            share = process_usage.share(pid)
            proportional += share.proportional_bytes if share else 0
            if pid == self._leader:
                # Its growth includes the pages that it made and now shares with its own forks.
                grown = one.anonymous_bytes - self._inherited.anonymous_bytes
                most = self._unshared_at_most(pid, one)
                private += min(most, max(grown, share.private_bytes if share else 0))
            elif share:
                private += share.private_bytes
            else:
                private += one.anonymous_bytes - self._lowest_bytes.get(pid, one.anonymous_bytes)
        return max(private, proportional)

    def _unshared_at_most(self, pid: int, one: Footprint) -> int:
        return (
            max(0, one.total_bytes - self._inherited.total_bytes) if pid == self._leader else one.total_bytes
        )
