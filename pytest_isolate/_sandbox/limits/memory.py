"""How much memory a tree of processes has added to what its first process came with."""

import math
from collections.abc import Collection, Mapping

from pytest_isolate._linux import process_usage
from pytest_isolate._linux.process_usage import Footprint, Share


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

    def at_least(self, pids: Collection[int], suspect_bytes: float = math.inf) -> int:
        """What a verdict rests on. It counts no inherited page, and no page twice."""
        shares = [self._share(pid) for pid in pids]
        if self._total(shares) > suspect_bytes:
            # Shares shift as processes fork and end during the count. The lower of two readings is safe.
            again = [self._share(pid) for pid in pids]
            shares = [Share(*map(min, *pair)) for pair in zip(shares, again, strict=True)]
        return self._total(shares)

    def _total(self, shares: list[Share]) -> int:
        """Proportional shares count each page once, but include some of what was inherited. Private pages
        include none of that, but miss what the tree shares within itself. So take the larger bound.
        """
        proportional = sum(share.proportional_bytes for share in shares) - self._inherited.total_bytes
        return max(sum(share.private_bytes for share in shares), proportional)

    def _share(self, pid: int) -> Share:
        share, one = process_usage.share(pid), process_usage.footprint(pid)
        if one is None:
            return Share(0, 0)
        if pid == self._leader:
            private, proportional = share or Share(0, 0)
            # Its growth includes the pages that it made and now shares with its own forks.
            grown = one.anonymous_bytes - self._inherited.anonymous_bytes
            return Share(min(self._unshared_at_most(pid, one), max(grown, private)), proportional)
        return share or Share(
            max(0, one.anonymous_bytes - self._lowest_bytes.get(pid, one.anonymous_bytes)), 0
        )

    def _unshared_at_most(self, pid: int, one: Footprint) -> int:
        return (
            max(0, one.total_bytes - self._inherited.total_bytes) if pid == self._leader else one.total_bytes
        )
