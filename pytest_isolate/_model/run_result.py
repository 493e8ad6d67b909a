"""The result of a run, and JSON format 1."""

import dataclasses
import json
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple

from pytest_isolate._model.levels import Achieved, Level
from pytest_isolate._model.results import Ending

FORMAT = 1
Status = Literal["passed", "failed", "ran_away", "not_isolated", "not_started", "cancelled"]
Outcome = Literal["passed", "failed", "error", "skipped", "xfailed", "xpassed"]


class Guarantee(NamedTuple):
    """What held one guarantee and, unless it is the best there is, why and how to do better."""

    mechanism: str
    reason: str | None
    remedy: str | None


class RunUsage(NamedTuple):
    """None stands where the host has no such counter."""

    wall_seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    disk_bytes: int | None = None


class ReportedTest(NamedTuple):
    """`properties` are the test's `isolation.*` properties without the prefix. Each is an attribute too."""

    id: str
    outcome: Outcome
    message: str | None
    seconds: float
    properties: Mapping[str, Any]
    details: str | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return self.properties[name]
        except KeyError:
            raise AttributeError(f"the test {self.id!r} has no property {name!r}") from None

    def as_json(self) -> dict[str, Any]:
        fields = self._asdict()
        properties = fields.pop("properties")
        return fields | {name: value for name, value in properties.items() if name not in fields}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    """What became of a run. Each attribute is a key of the JSON file. `output` is its last 64 KiB."""

    format: int = FORMAT
    status: Status
    reason: str | None
    exit_code: int | None
    ending: Ending
    level: Level
    guarantees: Mapping[str, Guarantee]
    collection: str | None = None  # None in an older result, which records no allowed services either
    allowed_services: tuple[str, ...] = ()
    usage: RunUsage = dataclasses.field(default_factory=RunUsage)
    tests: tuple[ReportedTest, ...] = ()
    unmet: tuple[str, ...] = ()
    ignored_edits: tuple[str, ...] = ()
    changed_files: tuple[str, ...] = ()
    refused_connections: tuple[str, ...] = ()
    leaked_processes: tuple[str, ...] = ()
    outside_tests: tuple[Mapping[str, Any], ...] = ()
    output: str = dataclasses.field(default="", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What the JSON file holds, as `json.load` gives it."""
        plain: dict[str, Any] = json.loads(json.dumps(to_json(self)))
        return plain


def guarantees_of(achieved: Achieved) -> dict[str, Guarantee]:
    return {
        name: Guarantee(held.name, held.reason or None, held.remedy or None)
        for name, held in achieved.mechanisms.items()
    }


def to_json(result: RunResult) -> dict[str, Any]:
    return vars(result) | {
        "guarantees": {name: held._asdict() for name, held in result.guarantees.items()},
        "usage": result.usage._asdict(),
        "tests": [test.as_json() for test in result.tests],
    }


def _test_from_json(keys: dict[str, Any]) -> ReportedTest:
    own = {name: keys.pop(name) for name in ReportedTest._fields if name in keys and name != "properties"}
    return ReportedTest(**own, properties=keys)


def _known(keys: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    """A later release may have added others."""
    return {name: value for name, value in keys.items() if name in names}


def from_json(keys: dict[str, Any]) -> RunResult:
    typed: dict[str, Any] = {
        "ending": Ending(keys["ending"]),
        "level": Level(keys["level"]),
        "guarantees": {
            name: Guarantee(**_known(held, Guarantee._fields)) for name, held in keys["guarantees"].items()
        },
        "usage": RunUsage(**_known(keys["usage"], RunUsage._fields)),
        "allowed_services": tuple(keys.get("allowed_services", ())),
        "tests": tuple(_test_from_json(dict(test)) for test in keys["tests"]),
        "unmet": tuple(keys.get("unmet", ())),
        "ignored_edits": tuple(keys.get("ignored_edits", ())),
        "changed_files": tuple(keys["changed_files"]),
        "refused_connections": tuple(keys["refused_connections"]),
        "leaked_processes": tuple(keys.get("leaked_processes", ())),
        "outside_tests": tuple(keys.get("outside_tests", ())),
    }
    return RunResult(**_known(keys, RunResult.__dataclass_fields__) | typed)
