"""A pytest notes each result in a file as it comes, because it writes its own report only at the end."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pytest_isolate._protocol import codec, packets

MAX_JOURNAL_BYTES = 1024 * 2**20


class Case(NamedTuple):
    """One test of a report that we write ourselves. `outcome` is a JUnit tag, or empty for a pass."""

    nodeid: str
    outcome: Literal["", "failure", "error", "skipped"] = ""
    text: str = ""
    seconds: float = 0.0
    properties: tuple[tuple[str, str], ...] = ()


_DECODER: codec.Decoder[Case] = codec.Decoder(Case)


def line_of(entry: Case) -> bytes:
    """It starts a line of its own, whatever a test has written to the file."""
    return b"\n" + packets.line_of(entry)


def read(descriptor: int) -> Iterator[Case]:
    with open(descriptor, "rb", closefd=False) as journal:
        journal.seek(0)
        while journal.tell() < MAX_JOURNAL_BYTES and (line := journal.readline(packets.MAX_MESSAGE_BYTES)):
            if (entry := _DECODER.decode_or_none(line)) is not None:
                yield entry
