"""What `suggest` learns of a run. Every process of that run appends to one file."""

from typing import NamedTuple

from pytest_isolate._protocol import codec

LOG_VARIABLE = "_PYTEST_ISOLATE_SURVEY"


class Work(NamedTuple):
    """`kind` is test, fixture, collection or start."""

    kind: str
    name: str


class Started(NamedTuple):
    project: str
    named_scope: str


class Working(NamedTuple):
    pid: int
    work: Work


class Spent(NamedTuple):
    work: Work
    seconds: float


class CollectedTest(NamedTuple):
    nodeid: str
    fixtures: list[str]


class ReadVariable(NamedTuple):
    work: Work
    place: str
    name: str


class UsedPath(NamedTuple):
    """`is_asked` is false where a library chose the path, and `is_old` true where it predates the run."""

    work: Work
    place: str
    path: str
    use: str
    is_asked: bool
    is_old: bool


class LookedUp(NamedTuple):
    host: str
    port: int


class Connected(NamedTuple):
    """To an address and port, or with port 0 to a Unix socket. `pids` are the caller and its ancestors."""

    pids: list[int]
    address: str
    port: int


class Ran(NamedTuple):
    nodeid: str
    peak_memory_bytes: int


class Reimported(NamedTuple):
    """`seconds` is what one import in the session would save."""

    seconds: float
    module: str
    children: int


Entry = (
    Reimported
    | Started
    | Working
    | Spent
    | CollectedTest
    | ReadVariable
    | UsedPath
    | LookedUp
    | Connected
    | Ran
)


def read(path: str) -> list[Entry]:
    decoder: codec.Decoder[Entry] = codec.Decoder(Entry)
    with open(path, "rb") as log:
        return [entry for entry in map(decoder.decode_or_none, log) if entry is not None]
