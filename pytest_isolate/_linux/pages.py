"""The memory pages that every child ends up copying, so that the next can copy them before its turn.

Copying on first write is most of what a fork costs. Done in one call it is cheaper, and done ahead it
happens on another core.
"""

import contextlib
import re
import struct

from pytest_isolate._linux import host, libc
from pytest_isolate._linux.unpatched import os

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_MOST_PAGES = 8192  # beyond this, they are a test's own and not pytest's
_MOST_RANGES = 1024  # IOV_MAX
_LARGEST_REGION_BYTES = 2**28
_SURVEYS_PER_PATTERN = 2
_LEAD = 16  # children before a survey: a short run would not earn it back
_CHILDREN_PER_PATTERN = 500  # the session's heap shifts as reports pile up
# The top byte of a page's entry in pagemap: present, and mapped by this process alone.
_OWN = b"\x81"


def own_pages() -> list[int]:
    """Those that this process has copied or made since its fork, or none if that cannot be told."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            for bounds in re.findall(r"^(\w+)-(\w+) rw-p", host.read("/proc/self/maps"), re.M):
                start, end = (int(bound, 16) for bound in bounds)
                if end - start <= _LARGEST_REGION_BYTES and len(found) <= _MOST_PAGES:
                    first, count = start // _PAGE_BYTES, (end - start) // _PAGE_BYTES
                    found += (
                        first + page.start()
                        for page in re.finditer(_OWN, os.pread(pagemap, 8 * count, 8 * first)[7::8])
                    )
        finally:
            os.close(pagemap)
    return found if len(found) <= _MOST_PAGES else []


def mapped_size() -> str:
    """Changes when this process maps anything. It is empty where that cannot be told."""
    return host.read_or("/proc/self/statm", "").partition(" ")[0]


class Pattern:
    """What a few children had in common. A wrong pattern wastes time, and changes no byte."""

    def __init__(self) -> None:
        self._ranges = b""
        self._surveys: list[set[int]] = []
        self._children_left = _LEAD

    def wants_survey(self) -> bool:
        """Ask once for each child."""
        self._children_left -= 1
        return self._children_left < 0 and host.is_linux()

    def learn(self, pages: list[int]) -> None:
        self._surveys.append({page for page in pages[:_MOST_PAGES] if type(page) is int and 0 < page < 2**44})
        if len(self._surveys) < _SURVEYS_PER_PATTERN:
            return
        runs: list[list[int]] = []
        for page in sorted(set.intersection(*self._surveys)):
            if runs and sum(runs[-1]) == page:
                runs[-1][1] += 1
            else:
                runs.append([page, 1])
        self._ranges = b"".join(
            struct.pack("NN", first * _PAGE_BYTES, count * _PAGE_BYTES)
            for first, count in runs[:_MOST_RANGES]
        )
        self._surveys, self._children_left = [], _CHILDREN_PER_PATTERN

    def is_due(self) -> bool:
        """While it is, children copy nothing ahead, so that a survey sees only what they really touch."""
        return self._children_left <= _LEAD

    def copy_ahead(self) -> None:
        if self._ranges and not self.is_due():
            libc.populate(self._ranges)
