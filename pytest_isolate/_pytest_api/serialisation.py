"""Reports and warnings as plain data, and back. What comes back is checked before pytest sees it."""

import functools
import math
import sys
import warnings
from collections.abc import Collection
from typing import Any

import pytest

from pytest_isolate._protocol.child_messages import Passed, Warned
from pytest_isolate._protocol.codec import ProtocolError
from pytest_isolate._pytest_api import pytest_private

MAX_TEXT_CHARACTERS = 64 * 2**20
_MAX_DEPTH = 32
_SCALARS = (bool, float, type(None))
_TAG = "\0"
_CONTAINERS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def truncation_notice(left_out: int) -> str:
    return f"\n[pytest-isolate truncated this text: {left_out} bytes are left out here]\n"


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = limit // 64
    return text[:kept] + truncation_notice(len(text) - 2 * kept) + text[-kept:]


def pack(value: Any, limit: int = MAX_TEXT_CHARACTERS, depth: int = 0) -> Any:
    """JSON that keeps Python's plain types apart. Any other object crosses as its text."""
    kind = type(value)
    if kind is str:
        return value if len(value) <= limit else shorten(value, limit)
    if kind in _SCALARS or (kind is int and value.bit_length() < 4096):
        return value
    if depth < _MAX_DEPTH:
        if isinstance(value, list):
            return [pack(entry, limit, depth + 1) for entry in value]
        if isinstance(value, dict) and _TAG not in value and all(type(key) is str for key in value):
            return {key: pack(entry, limit, depth + 1) for key, entry in value.items()}
        if isinstance(value, dict):
            return {_TAG: "dict", "of": [pack(list(pair), limit, depth) for pair in value.items()]}
        if kind in (tuple, set, frozenset):
            return {_TAG: kind.__name__, "of": [pack(entry, limit, depth + 1) for entry in value]}
        if kind is bytes:
            return {_TAG: "bytes", "of": value[:limit].decode("latin-1")}
    try:
        return shorten(str(value), limit)
    except Exception:
        return f"<unprintable {kind.__name__}>"


def unpack(value: Any) -> Any:
    if type(value) is list:
        return [unpack(entry) for entry in value]
    if type(value) is not dict:
        return value
    tag = value.get(_TAG)
    if tag is None:
        return {key: unpack(entry) for key, entry in value.items()}
    if tag == "bytes":
        return value["of"].encode("latin-1")
    return dict(unpack(value["of"])) if tag == "dict" else _CONTAINERS[tag](unpack(value["of"]))


# pytest makes these of scalars, or of scalars in a shape that we know, so they need no walk.
_FLAT_FIELDS = frozenset(
    {"nodeid", "location", "outcome", "when", "duration", "start", "stop", "$report_type"}
)
_FIELDS = _FLAT_FIELDS | {"keywords", "longrepr", "sections", "user_properties", "_id"}


_BARE_FIELDS = frozenset(vars(pytest.TestReport("", ("", None, ""), {}, "passed", None, "call")))


def is_bare(report: pytest.TestReport, also: Collection[str] = ()) -> bool:
    """Whether it passed, and has no sections, and no attributes beyond pytest's own and those in `also`."""
    if type(report) is not pytest.TestReport or report.outcome != "passed" or report.sections:
        return False
    return report.longrepr is None and _BARE_FIELDS.issuperset(vars(report).keys() - also)


def bare_report(item: pytest.Item, passed: Passed, keywords: dict[str, Any]) -> pytest.TestReport:
    when, duration, start, stop = passed
    identity: Any = getattr(item, "id", item.nodeid)  # which saves pytest 9.2 from parsing it
    return pytest.TestReport(
        identity, item.location, keywords, "passed", None, when, (), duration, start, stop
    )


def pack_report(config: pytest.Config, report: pytest.TestReport, limit: int = MAX_TEXT_CHARACTERS) -> Any:
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    # Plugins put all sorts of things on a report. Only what could not cross or be logged is left out.
    data["user_properties"] = [pair for pair in data["user_properties"] if is_pair(pair)]
    if "wasxfail" in data:
        data["wasxfail"] = str(data["wasxfail"] or "")
    return {
        name: value if name in _FLAT_FIELDS else pack(value, limit)
        for name, value in data.items()
        if not _is_reserved(name)
    }


def is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


@functools.cache
def _is_reserved(name: str) -> bool:
    return name not in _FIELDS and (name in ("node", "isolation") or hasattr(pytest.TestReport, name))


def unpack_report(config: pytest.Config, plain: Any) -> pytest.TestReport:
    try:
        data = {name: value if name in _FLAT_FIELDS else unpack(value) for name, value in plain.items()}
        data["location"] = tuple(data["location"])
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        pytest_private.restore_subtest_parameters(report, data)
        if isinstance(report, pytest.TestReport) and _is_sound(report):
            _share_text(report)
            return report
    except Exception as error:
        raise ProtocolError(f"a report cannot be read ({type(error).__name__})") from None
    raise ProtocolError("a report has fields of the wrong kind")


def _share_text(report: pytest.TestReport) -> None:
    """pytest keeps every report to the end, and the names in them repeat."""
    fields = vars(report)
    for name in _FLAT_FIELDS.intersection(fields):
        fields[name] = _shared(fields[name])
    path, line, domain = report.location
    report.location = sys.intern(path), line, sys.intern(domain)
    report.keywords = {_shared(name): value for name, value in report.keywords.items()}


def _shared(value: Any) -> Any:
    return sys.intern(value) if type(value) is str else value


def _is_sound(report: pytest.TestReport) -> bool:
    path, line, domain = report.location
    times = (report.duration, report.start, report.stop)
    if report.longrepr is not None:
        str(report.longrepr)  # rendering is what would fail later
    if report.outcome == "skipped" and not hasattr(report, "wasxfail"):
        skip: Any = report.longrepr
        if not (
            type(skip) is tuple
            and len(skip) == 3
            and _are_text(*skip[::2])
            and isinstance(skip[1], int | None)
        ):
            report.longrepr = path, line or 0, str(skip)  # the one shape that the JUnit writer takes
    if report.outcome == "failed" and report.longrepr is None:
        report.longrepr = ""
    return (
        report.when in ("setup", "call", "teardown")
        and _are_text(report.outcome, report.nodeid, path, domain, getattr(report, "wasxfail", ""))
        and isinstance(line, int | None)
        and all(isinstance(time, int | float) and math.isfinite(time) and abs(time) < 2**40 for time in times)
        and isinstance(report.keywords, dict)
        and type(report.sections) is list
        and all(_are_text(title, content) for title, content in report.sections)
        and all(map(is_pair, report.user_properties))
        and not any(map(_is_reserved, report.__dict__))
    )


def _are_text(*values: object) -> bool:
    return all(type(value) is str for value in values)


def pack_warning(recorded: warnings.WarningMessage) -> Warned:
    lineage = [(str(kind.__module__), kind.__qualname__) for kind in recorded.category.__mro__]
    text, filename = shorten(str(recorded.message), MAX_TEXT_CHARACTERS), str(recorded.filename)
    line = None if recorded.line is None else str(recorded.line)
    return Warned(text, lineage, filename, int(recorded.lineno or 0), line, recorded.source is not None)


def unpack_warning(warned: Warned) -> warnings.WarningMessage:
    text, lineage, filename, lineno, line, has_source = warned
    category = _category(lineage)
    # Made without its constructor, whose arguments we do not have. One that words itself needs them too.
    is_plain = category.__str__ is Warning.__str__
    message = Warning.__new__(category, text) if is_plain else _stand_in(category, text)
    return warnings.WarningMessage(
        message, category, filename, lineno, None, line, () if has_source else None
    )


def _stand_in(category: type[Warning], text: str) -> Warning:
    members = {"__module__": category.__module__, "__str__": Warning.__str__}
    return Warning.__new__(type(category.__name__, (category,), members), text)


def _category(lineage: list[tuple[str, str]]) -> type[Warning]:
    """The class itself if the session has it, else one of the same name. Nothing is imported."""
    for position, (module, name) in enumerate(lineage):
        found: object = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and issubclass(found, Warning):
            own_module, own_name = lineage[0]
            return (
                type(own_name.rpartition(".")[2], (found,), {"__module__": own_module}) if position else found
            )
    return Warning
