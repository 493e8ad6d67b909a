"""A pytest notes each result in a file as it comes, because it writes its own report only at the end.

`Journal` in `_standalone/plugin.py` writes the entries, for every kind of pytest.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._model.run_result import Outcome
from pytest_isolate._model.touched import Touched
from pytest_isolate._protocol import codec

MAX_JOURNAL_BYTES = 1024 * 2**20
MAX_ENTRY_BYTES = 256 * 2**20


class Case(NamedTuple):
    """A test that has finished, or a file that could not be collected."""

    nodeid: str
    outcome: Outcome
    message: str = ""
    details: str = ""
    seconds: float = 0.0
    properties: tuple[tuple[str, str], ...] = ()


class Collected(NamedTuple):
    selected: list[str]
    deselected: list[str]


class Named(NamedTuple):
    """The dotted name by which unittest knows each node id."""

    names: dict[str, str]


class Unfinished(NamedTuple):
    """A test that had started when the session ended."""

    nodeid: str


class Broke(NamedTuple):
    """pytest gave up on the session, for a cause that is not a test's result."""

    why: str
    was_interrupted: bool


class OutsideTests(NamedTuple):
    """What a wide fixture, an import or a hook touched. `offence` is what --isolate-fail-on forbids."""

    owner: str
    nodeid: str
    touched: Touched
    offence: str


Entry = OutsideTests | Case | Collected | Named | Unfinished | Broke
_DECODER: codec.Decoder[Entry] = codec.Decoder(Entry)


def entry_of(line: bytes) -> Entry | None:
    return _DECODER.decode_or_none(line)


def read(descriptor: int, copy_root: str = "") -> Iterator[Entry]:
    with open(descriptor, "rb", closefd=False) as journal:
        journal.seek(0)
        while journal.tell() < MAX_JOURNAL_BYTES and (line := journal.readline(MAX_ENTRY_BYTES)):
            if line != b"\n" and (entry := entry_of(line.replace(copy_root.encode(), b""))) is not None:
                yield entry
