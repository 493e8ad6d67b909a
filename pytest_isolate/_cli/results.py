"""Reading a stored JSON result. It may be of another release, or no result at all."""

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_isolate._model import node_ids, run_result, touched
from pytest_isolate._model.accepted import Accepted
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import Level
from pytest_isolate._model.results import Ending
from pytest_isolate._model.run_result import Guarantee, RunResult, RunUsage
from pytest_isolate._protocol import codec

MAX_BYTES = 256 * 2**20
_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks and blanks, in any UTF
_LISTS: dict[str, Any] = dict.fromkeys(touched.KINDS.values(), list[str])
_OF_TEST = _LISTS | {"level": Level, "ending": Ending, "scope": str, "peak_memory_bytes": int}


class Deeds(NamedTuple):
    """What one test, wide fixture or import touched of one kind. `owner` is empty for the run as a whole."""

    kind: str
    names: list[str]
    owner: str
    nodeid: str


def is_json(file: io.BufferedReader) -> bool:
    return file.peek().lstrip(_BEFORE_TEXT).startswith(b"{")


def read(path: str) -> RunResult:
    try:
        with open(path, "rb") as file:
            return parse(file)
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from None
    except BadValue as error:
        raise BadValue(f"cannot use {path}: {error}") from None


def parse(file: io.BufferedReader) -> RunResult:
    foreign = "it is not a result of --isolate-json"
    if not is_json(file):
        raise BadValue(foreign if file.peek() else "it is empty")
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise BadValue(f"it is larger than {MAX_BYTES >> 20} MiB")
    try:
        keys = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{foreign}: its JSON is broken ({error})") from None
    if type(number := keys.get("format")) is int and number > run_result.FORMAT:
        raise BadValue(f"it has format {number}, which needs a later release of pytest-isolate")
    try:
        result = run_result.from_json(keys)
        _check_types(keys, result)
    except KeyError as error:
        raise BadValue(f"{foreign}: it lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError):
        raise BadValue(f"{foreign}: a key has a value of the wrong kind") from None
    return result


def _check_types(keys: dict[str, Any], result: RunResult) -> None:
    def check(values: Any, types: dict[str, Any]) -> None:
        for name in types.keys() & values.keys():
            codec.convert(values[name], types[name])

    check(keys, _LISTS | {"status": run_result.Status, "reason": str | None, "tests": list[Any]})
    check(keys, {"collection": str | None, "allowed_services": list[str]})
    codec.convert([*result.usage], RunUsage)
    codec.convert([*map(list, result.guarantees.values())], list[Guarantee])
    for test in result.tests:
        codec.convert([test.id, test.outcome, test.seconds], tuple[str, run_result.Outcome, float])
        check(test.properties, _OF_TEST)
    for one in result.outside_tests:
        codec.convert([one["name"], one["node"]], list[str])
        check(one, _LISTS)


def deeds(result: RunResult, project: str) -> Iterator[Deeds]:
    """A list of a test's or a fixture's may be capped."""
    owners: list[tuple[str, str, Any]] = [(test.id, test.id, test.properties) for test in result.tests]
    owners += [(one["name"], one["node"], one) for one in result.outside_tests]
    shorten = Accepted((), project).shortened
    for kind, key in zip(touched.ENTRY_KINDS.values(), touched.KINDS.values(), strict=True):
        unclaimed = {*map(shorten, getattr(result, key))}
        for owner, nodeid, lists in owners:
            if names := lists.get(key):
                # Of a capped list, the rest is not known.
                unclaimed.difference_update([*unclaimed] if len(names) > touched.MAX_LISTED else names)
                yield Deeds(kind, names, owner, nodeid)
        yield from (Deeds(kind, [name], "", node_ids.EVERYWHERE) for name in sorted(unclaimed))
