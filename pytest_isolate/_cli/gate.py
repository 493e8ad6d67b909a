"""`pytest-isolate gate`: did every test in these reports have the isolation that is required?"""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pytest_isolate._cli import results
from pytest_isolate._model import display, endpoints, levels
from pytest_isolate._model.endpoints import Endpoint
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED, BadValue
from pytest_isolate._model.levels import GUARANTEES, Achieved, Level, Mechanism, Requirement
from pytest_isolate._model.network import ALLOWED_PROPERTY
from pytest_isolate._model.parsing import SCOPES
from pytest_isolate._model.run_result import RunResult
from pytest_isolate._supervisor import junit

_MAX_TESTS_NAMED = 50
_MAX_TEXT_CHARACTERS = 300
_IMPLIED_BY = {
    Level.NONE: (),
    Level.PROCESS: levels.WALLS[:1],
    Level.SANDBOX: levels.WALLS,
    Level.STRICT: (*levels.WALLS, "memory", "pids"),
}


class _Test(NamedTuple):
    name: str
    level: Level | None
    scope: str | None
    is_skipped: bool = False


class _Suite(NamedTuple):
    """`recorded` has the names and texts of JUnit's properties, whichever report it came from."""

    level: Level
    recorded: dict[str, str]
    cases: list[_Test]

    def mechanism(self, guarantee: str) -> Mechanism:
        key = junit.PREFIX + guarantee
        return Mechanism(self.recorded.get(key, "none"), self.recorded.get(f"{key}.reason", ""))


def _level_of(element: Element) -> Level | None:
    named = [value for name, value in junit.properties(element) if name == junit.LEVEL]
    try:
        return levels.lowest(*map(Level, named)) if named else None
    except ValueError:
        raise BadValue(f"it has an unknown {junit.LEVEL}: {', '.join(named)[:80]!r}") from None


def _test_of(case: Element) -> _Test:
    name = "::".join(filter(None, (case.get("classname"), case.get("name"))))
    if junit.is_skipped(case):
        return _Test(name, None, None, is_skipped=True)
    return _Test(name, _level_of(case), dict(junit.properties(case)).get(junit.SCOPE))


def _suite_of(result: RunResult) -> _Suite:
    """As `junit.apply` records the same run."""
    cases = []
    for test in result.tests:
        level, scope = test.properties.get("level"), test.properties.get("scope")
        if scope not in SCOPES and (scope or test.outcome != "error"):
            scope = "session"
        cases.append(_Test(test.id, level and Level(level), scope, test.outcome == "skipped"))
    if not cases and result.ending != "completed" and result.status != "not_started":
        cases.append(_Test("session", result.level, None))
    scopes = (case.scope for case in cases if case.scope and not case.is_skipped)
    recorded = {
        junit.WIDEST_SCOPE: max(scopes, key=SCOPES.index, default=SCOPES[0]),
        f"{junit.PREFIX}collection": result.collection or "sandbox",
        # The requirement itself is not recorded, only that it was not met.
        f"{junit.PREFIX}required": Level.STRICT if result.status == "not_isolated" else Level.NONE,
        ALLOWED_PROPERTY: json.dumps(result.allowed_services),
    }
    for name, held in result.guarantees.items():
        recorded |= {junit.PREFIX + name: held.mechanism, f"{junit.PREFIX}{name}.reason": held.reason or ""}
    return _Suite(result.level, recorded, cases)


def _suites(element: Element, outer: _Suite | None = None) -> Iterator[_Suite]:
    """A merge may nest suites, and then the inner ones share the record of the outer."""
    cases, level = [*map(_test_of, element.findall("testcase"))], _level_of(element)
    suite = outer._replace(cases=cases) if outer and cases else None
    if level is not None:
        suite = _Suite(level, dict(junit.properties(element)), cases)
    if suite:
        yield suite
    elif cases:
        raise BadValue(
            f"it has tests without an {junit.LEVEL}; write it with pytest --isolate --junitxml=..."
        )
    for inner in element:
        if inner.tag in ("testsuite", "testsuites"):
            yield from _suites(inner, suite or outer)


def _why(suite: _Suite, level: Level, required: Requirement) -> str | None:
    """How a test at `level` in this suite falls short, if it does."""
    short = [
        name
        for name in required.guarantees
        if suite.mechanism(name).name == "none" and name not in _IMPLIED_BY[level]
    ]
    if levels.rank(level) < levels.rank(required.level):
        achieved = Achieved({guarantee: suite.mechanism(guarantee) for guarantee in GUARANTEES})
        short += levels.lacking(required.level, *achieved) or levels.lacking(
            required.level, achieved.mechanisms, True
        )
    elif not short:
        return None
    causes: dict[str, list[str]] = {}
    for guarantee in dict.fromkeys(short):
        held = suite.mechanism(guarantee)
        causes.setdefault(held.reason, []).append(f"{guarantee}={held.name}")
    explained = (
        ", ".join(names) + (f" ({_brief(reason)})" if reason else "") for reason, names in causes.items()
    )
    return "; ".join([f"level {level}", *explained])


def _why_shared(suite: _Suite, case: _Test, required: str) -> str | None:
    """How a test shared its process more widely than `required`, if it did."""
    if required == "session":
        return None
    own = case.scope
    # An older report has only the scope that was asked for.
    of_suite = suite.recorded.get(junit.WIDEST_SCOPE) or suite.recorded.get(junit.SCOPE, "session")
    scope = own or ("session" if (case.level or suite.level) is Level.NONE else of_suite)
    if scope not in SCOPES:
        raise BadValue(f"it has an unknown {junit.SCOPE}: {scope[:80]!r}")
    if SCOPES.index(scope) <= SCOPES.index(required):
        return None
    return f"ran at scope {scope}" if own else f"in a suite where some ran at scope {scope}"


def _brief(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_CHARACTERS else text[:_MAX_TEXT_CHARACTERS] + "..."


def _was_refused(suite: _Suite) -> bool:
    wanted = suite.recorded.get(f"{junit.PREFIX}required", "none").split(",")
    return any(
        levels.rank(suite.level) < levels.rank(level) for level in Level if level.value in wanted
    ) or any(suite.mechanism(name).name == "none" for name in GUARANTEES if name in wanted)


def _allowed_services(suite: _Suite) -> tuple[Endpoint, ...]:
    try:
        texts = json.loads(suite.recorded.get(ALLOWED_PROPERTY, "[]"))
    except (ValueError, RecursionError):
        texts = None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise BadValue(f"its {ALLOWED_PROPERTY} is not a JSON list of strings")
    return endpoints.parse_all(texts, ALLOWED_PROPERTY, "/")


class _Findings:
    def __init__(
        self, required: Requirement, tests_only: bool, allowed: Sequence[Endpoint], scope: str
    ) -> None:
        self._scope = scope
        self._required, self._tests_only, self._allowed = required, tests_only, allowed
        self.tests = self.short_tests = 0
        self.lines: list[str] = []
        self.unchecked: list[str] = []
        self._is_walled = levels.rank(required.level) >= levels.rank(Level.SANDBOX)
        self._checks_services = self._is_walled or "network" in required.guarantees

    def read(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                if results.is_json(file):
                    suites = [self._of_result(path, results.parse(file))]
                else:
                    suites = list(_suites(junit.parse(file, results.MAX_BYTES)))
            problems = [line for suite in suites for line in self._judge(suite)]
            if not problems and not any(suite.cases for suite in suites):
                raise BadValue("it has no tests" if suites else f"it has no tests and no {junit.LEVEL}")
        except OSError as error:
            raise BadValue(f"cannot read {path}: {error.strerror}") from None
        except BadValue as error:
            raise BadValue(f"cannot judge {path}: {error}") from None
        self.lines += [f"{path}:", *problems] if problems else []

    def _of_result(self, path: str, result: RunResult) -> _Suite:
        if result.collection is None and result.tests:
            if self._scope != "session" and not any("scope" in test.properties for test in result.tests):
                raise BadValue("an older release wrote it, with no scopes; gate that run's JUnit report")
            lacking = ["which services were allowed"] * self._checks_services
            lacking += ["where collection ran"] * (self._is_walled and not self._tests_only)
            if lacking:
                self.unchecked.append(
                    f"{path}: not checked, as an older release did not record it: {', and '.join(lacking)};"
                    " that run's JUnit report has it"
                )
        return _suite_of(result)

    def _judge(self, suite: _Suite) -> Iterator[str]:
        ran = [(case, case.level) for case in suite.cases if not case.is_skipped]
        is_suite_only = all(level is None for _, level in ran)
        by_cause: dict[str, list[_Test]] = {}
        reasons = {level: _why(suite, level, self._required) for level in Level}
        for case, level in ran:
            why = reasons[level or (suite.level if is_suite_only else Level.NONE)]
            if why and not (level or is_suite_only):
                why = "no level is recorded"
            if why := why or _why_shared(suite, case, self._scope):
                by_cause.setdefault(why, []).append(case)
        self.tests += len(ran)
        for why, cases in by_cause.items():
            self.short_tests += len(cases)
            yield f"  {display.counted(len(cases), 'test')}: {why}"
            for case in cases[:_MAX_TESTS_NAMED]:
                yield "    " + _brief(case.name)
            if len(cases) > _MAX_TESTS_NAMED:
                yield f"    and {len(cases) - _MAX_TESTS_NAMED} more"
        if not by_cause and reasons[suite.level] and (not suite.cases or _was_refused(suite)):
            yield f"  the run was not isolated: {reasons[suite.level]}"
        if self._checks_services:
            for service in _allowed_services(suite):
                if not service.is_within(self._allowed):
                    yield f"  tests could reach {service}; --allow {shlex.quote(str(service))} accepts that"
        needs_walls = self._is_walled and not self._tests_only
        if ran and needs_walls and suite.recorded.get(f"{junit.PREFIX}collection") != "sandbox":
            yield "  collection ran on the host, outside the sandbox; --tests-only accepts that"


def check(
    reports: list[str],
    required: Requirement,
    tests_only: bool,
    allowed: Sequence[str] = (),
    scope: str | None = None,
) -> int:
    findings = _Findings(
        required, tests_only, endpoints.parse_all(allowed, "--allow", os.getcwd()), scope or "session"
    )
    wanted = f"{required} at scope {scope}".removeprefix("none at ") if scope else str(required)
    for path in reports:
        findings.read(path)
    for line in (*findings.unchecked, *findings.lines):
        print(display.printable(line))
    tests = f"{display.counted(findings.tests, 'test')} in {display.counted(len(reports), 'report')}"
    if findings.lines:
        print(f"gate failed: {wanted} is required; {findings.short_tests} of {tests} fell short")
        return EXIT_NOT_ISOLATED
    print(f"gate passed: {tests} met {wanted}")
    return 0
