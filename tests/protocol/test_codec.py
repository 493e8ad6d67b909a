"""Messages cross unchanged, and one that does not fit its annotations is refused."""

import json
from typing import Literal, NamedTuple

import pytest

from pytest_isolate import Ending, Limits
from pytest_isolate._protocol import codec


class Sample(NamedTuple):
    name: str
    count: int | None
    seconds: float
    kind: Literal["one", "two"]
    ending: Ending
    limits: Limits
    pairs: tuple[tuple[str, bool], ...]
    table: dict[str, list[int]]


class Empty(NamedTuple):
    pass


SAMPLE = Sample("\ud800\n", None, 1.5, "two", Ending.PIDS, Limits(pids=3), (("a", True),), {"b": [1]})
DECODER = codec.Decoder(Sample | Empty)


@pytest.mark.parametrize("message", [SAMPLE, Empty()])
def test_a_message_crosses_unchanged(message):
    decoded = DECODER.decode(codec.encode(message))
    assert (type(decoded), decoded) == (type(message), message)


@pytest.mark.parametrize(
    "change",
    [
        {"name": 1},
        {"count": True},
        {"seconds": float("nan")},
        {"seconds": 10**400},
        {"kind": "three"},
        {"ending": "late"},
        {"limits": [None, -1, None, None]},
        {"pairs": [["a"]]},
        {"pairs": "ab"},
        {"table": {"b": ["1"]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_field_of_the_wrong_kind_is_refused(change):
    with pytest.raises(codec.ProtocolError, match="wrong shape"):
        DECODER.decode(codec.encode(SAMPLE._replace(**change)))


@pytest.mark.parametrize("plain", [[], ["Other"], [[]], {"Empty": 1}, "Empty", ["Empty", 1], ["Sample"]])
def test_anything_else_is_refused(plain):
    with pytest.raises(codec.ProtocolError):
        DECODER.decode(json.dumps(plain).encode())
