"""Reading, stamping and writing JUnit files. Whatever is read is untrusted."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from pytest_isolate._model import touched
from pytest_isolate._model.display import printable
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import GUARANTEES, Achieved, Level, Requirement, lowest
from pytest_isolate._model.network import ALLOWED_PROPERTY
from pytest_isolate._model.parsing import SCOPES
from pytest_isolate._model.results import Ending
from pytest_isolate._protocol.journal import Case

PREFIX = "isolation."
LEVEL = "isolation.level"
TEST_PROPERTIES = (LEVEL, "isolation.ending", "isolation.peak_memory_bytes", "isolation.cpu_seconds")
SCOPE = "isolation.scope"
WIDEST_SCOPE = "isolation.widest_scope"
_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped", "xfailed": "skipped"}
_COUNTERS = {"failure": "failures", "error": "errors", "skipped": "skipped"}
MAX_NESTING = 64
MAX_OWN_REPORT_BYTES = 1024 * 2**20


class Stamp(NamedTuple):
    """No test is recorded above `ceiling`. One that names no level gets `unclaimed`."""

    achieved: Achieved
    required: Requirement
    scope: str
    collection: str
    per_test: bool
    ceiling: Level
    unclaimed: Level
    ending: Ending = Ending.COMPLETED
    lowered: frozenset[tuple[str, str]] = frozenset()
    class_prefix: str = ""  # from --junit-prefix

    def level_of(self, address: tuple[str, str], claimed: Iterable[tuple[str, str]]) -> Level:
        """The level to record for a test that has these properties."""
        named = [Level(value) for name, value in claimed if name == LEVEL and value in _LEVELS]
        lowered = [Level.SANDBOX] if address in self.lowered else []
        return lowest(self.ceiling, *(named or [self.unclaimed]), *lowered)


def parse(file: IO[bytes], max_bytes: int) -> Element:
    builder, parser, depth = ElementTree.TreeBuilder(), expat.ParserCreate(), 0

    def refuse_doctype(*_: object) -> None:
        raise BadValue("it has a DOCTYPE, which no JUnit report needs")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_NESTING:
            raise BadValue(f"it is nested more than {MAX_NESTING} deep")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse_doctype
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    too_large = BadValue(f"it is larger than {max_bytes >> 20} MiB")
    if file.seekable():
        if file.seek(0, 2) > max_bytes:
            raise too_large
        file.seek(0)
    # A device such as /dev/zero can be sought, has the size 0, and never ends.
    content = bytearray()
    while chunk := file.read(2**20):
        content += chunk
        if len(content) > max_bytes:
            raise too_large
    if not content.strip():
        raise BadValue("it is empty")
    try:
        parser.Parse(content.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise (
            error if isinstance(error, BadValue) else BadValue(f"it is not well-formed XML ({error})")
        ) from None
    root = builder.close()
    if root.tag not in ("testsuites", "testsuite"):
        raise BadValue(f"it is not a JUnit report: it starts with <{printable(root.tag[:40])}>")
    return root


def serialise(root: Element) -> bytes:
    return (
        '<?xml version="1.0" encoding="utf-8"?>' + ElementTree.tostring(root, encoding="unicode")
    ).encode()


def properties(element: Element) -> Iterator[tuple[str, str]]:
    for group in element.findall("properties"):
        for entry in group:
            yield entry.get("name", ""), entry.get("value", "")


def is_skipped(case: Element) -> bool:
    """An expected failure is written as a skip, but it ran."""
    skip = case.find("skipped")
    return skip is not None and skip.get("type") != "pytest.xfail"


def address(nodeid: str) -> tuple[str, str]:
    """The class name and name that pytest gives a test."""
    path, bracket, parameters = nodeid.partition("[")
    names = path.split("::")
    names[0] = re.sub(r"\.py$", "", names[0]).replace("/", ".") if len(names) > 1 else names[0]
    return printable(".".join(names[:-1])), printable(names[-1] + bracket + parameters)


def new_report() -> Element:
    root = Element("testsuites", name="pytest tests")
    ElementTree.SubElement(root, "testsuite", name="pytest", errors="0", failures="0", skipped="0", tests="0")
    return root


def add_cases(root: Element, cases: Iterable[Case], class_prefix: str) -> None:
    suite = next(root.iter("testsuite"), None)
    if suite is None:
        suite = ElementTree.SubElement(root, "testsuite", name="pytest")
    for case in cases:
        classname, name = address(case.nodeid)
        classname = ".".join(filter(None, (class_prefix, classname)))
        element = ElementTree.SubElement(suite, "testcase", classname=classname, name=name)
        element.set("time", f"{case.seconds:.3f}")
        _replace_properties(element, case.properties)
        if tag := _TAGS.get(case.outcome):
            entry = ElementTree.SubElement(element, tag, message=printable(case.message, keep="\n\t"))
            entry.text = printable(case.details or case.message, keep="\n\t")
            if case.outcome == "xfailed":
                entry.set("type", "pytest.xfail")
            _add_to_count(suite, _COUNTERS[tag], 1)
        _add_to_count(suite, "tests", 1)


def _add_to_count(suite: Element, counter: str, amount: int) -> None:
    with contextlib.suppress(ValueError):
        suite.set(counter, str(int(suite.get(counter, "0")) + amount))


def _address_of(case: Element, stamp: Stamp) -> tuple[str, str]:
    classname = case.get("classname", "")
    if stamp.class_prefix:
        classname = classname.removeprefix(stamp.class_prefix).removeprefix(".")
    return classname, case.get("name", "")


def completed(root: Element, errors: Sequence[Case], stamp: Stamp) -> bytes:
    """The report with our errors and properties.

    pytest writes a test that it did not finish as a pass, and counts it only if it has a name.
    """
    blamed = {address(case.nodeid) for case in errors}
    for suite in root.iter("testsuite") if errors else ():
        for case in suite.findall("testcase"):
            is_pass = not any(child.tag in _COUNTERS for child in case)
            if is_pass and (not case.get("name") or _address_of(case, stamp) in blamed):
                suite.remove(case)
                _add_to_count(suite, "tests", -bool(case.get("name")))
    if errors:
        add_cases(root, errors, stamp.class_prefix)
    apply(stamp, root)
    return serialise(root)


def apply(stamp: Stamp, root: Element) -> None:
    """Replace every property of ours, so that none is on the word of a test alone."""
    level, scopes = stamp.achieved.level, {SCOPES[0]}
    for case in root.iter("testcase"):
        ours = [(name, value) for name, value in properties(case) if name.startswith(PREFIX)]
        claimed = [
            (name, value) for name, value in ours if name in (*TEST_PROPERTIES, SCOPE, *touched.PROPERTIES)
        ]
        recorded = dict(claimed)
        if claimed or not is_skipped(case):
            own = stamp.level_of(_address_of(case, stamp), claimed)
            recorded[LEVEL] = own.value
            level = lowest(level, own)
            # A test that names none ran in pytest's own process. An error may be of no test at all.
            if recorded.get(SCOPE) not in SCOPES and (SCOPE in recorded or case.find("error") is None):
                recorded[SCOPE] = "session"
            scopes |= set() if is_skipped(case) else {recorded.get(SCOPE, SCOPES[0])}
        stamped = [*recorded.items()] if stamp.per_test else []
        if stamped != ours:
            _replace_properties(case, stamped)
    on_suite = [
        (LEVEL, level.value),
        (f"{PREFIX}required", str(stamp.required)),
        (SCOPE, stamp.scope),
        (WIDEST_SCOPE, max(scopes, key=SCOPES.index)),
        (f"{PREFIX}ending", stamp.ending.value),
        (f"{PREFIX}collection", stamp.collection),
    ]
    for guarantee in GUARANTEES:
        held = stamp.achieved.mechanisms[guarantee]
        on_suite.append((PREFIX + guarantee, held.name))
        if held.reason:
            on_suite.append((f"{PREFIX}{guarantee}.reason", held.reason))
        if held.allowed:
            on_suite.append((ALLOWED_PROPERTY, json.dumps(held.allowed)))
    _replace_properties(root, ())
    for suite in root.iter("testsuite"):
        _replace_properties(suite, on_suite)


_LEVELS = frozenset(level.value for level in Level)


def _replace_properties(element: Element, ours: Iterable[tuple[str, str]]) -> None:
    groups = element.findall("properties")
    entries = [entry for group in groups for entry in group if not entry.get("name", "").startswith(PREFIX)]
    entries += [Element("property", name=name, value=printable(value)) for name, value in ours]
    if groups:
        element[:] = [child for child in element if child.tag != "properties"]
    if entries:
        group = Element("properties")
        group.extend(entries)
        element.insert(0, group)
