"""pytest's reports, and the terminal and JUnit writer that take them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pytest

from pytest_isolate._pytest_api.pytest_private.fixtures import fixture_names
from pytest_isolate._pytest_api.pytest_private.required import private_module
from pytest_isolate._standalone.link import ADVICE


def failure_text(location: tuple[str, int | None, str], headline: str, text: str) -> Any:
    """A failure without an exception, in the form that summaries, JUnit and xdist all understand."""
    code = private_module("_code.code")
    path, line, _ = location
    traceback = code.ReprTraceback([code.ReprEntryNative([text + "\n"])], None, "native")
    crash = code.ReprFileLocation(path, (line or 0) + 1, headline)
    return code.ReprExceptionInfo(reprtraceback=traceback, reprcrash=crash)


def append_to_failure(report: pytest.TestReport, text: str, title: str = "isolation") -> None:
    if title == "isolation":
        vars(report)[ADVICE] = [*getattr(report, ADVICE, ()), text]
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n{text}"


def failure_headline(report: pytest.TestReport) -> str:
    return str(getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longrepr))


def failure_causes(report: pytest.TestReport) -> list[tuple[str, str]]:
    """The file and the message of each exception in the chain."""
    crashes = [crash for _, crash, _ in getattr(report.longrepr, "chain", ())]
    crashes = [*filter(None, crashes or [getattr(report.longrepr, "reprcrash", None)])]
    return [(str(crash.path), str(crash.message)) for crash in crashes]


def failed_subtests(item: pytest.Item, count: int | None = None) -> int:
    """Read, or set, the count by which pytest fails the test that holds them."""
    key = getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None)
    if key is None or key not in item.config.stash:
        return 0
    counts, identity = item.config.stash[key], getattr(item, "id", item.nodeid)
    if count is not None:
        counts[identity] = count
    return int(counts.get(identity, 0))


def is_subtest(report: pytest.TestReport) -> bool:
    """Of pytest's own, or of pytest-subtests."""
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def restore_subtest_parameters(report: pytest.TestReport, data: dict[str, Any]) -> None:
    """pytest quotes them once more on every hop."""
    if "_subtest.context" in data:
        object.__setattr__(report.context, "kwargs", dict(data["_subtest.context"]["kwargs"]))


def mark_shown_in_debugger(report: pytest.TestReport) -> None:
    report._pdbshown = True  # type: ignore[attr-defined]


def junit_writer(config: pytest.Config) -> Any:
    return config.stash.get(private_module("junitxml").xml_key, None)


def is_junit_writer(plugin: object) -> bool:
    return isinstance(plugin, private_module("junitxml").LogXML)


def suite_properties(config: pytest.Config) -> list[tuple[object, object]]:
    """What record_testsuite_property has been given."""
    return writer.global_properties if (writer := junit_writer(config)) else []


def junit_attributes(item: pytest.Item) -> tuple[tuple[str, str], ...]:
    """What record_xml_attribute has set for this item."""
    writer = junit_writer(item.config)
    if writer is None or "record_xml_attribute" not in fixture_names(item):
        return ()
    return tuple((str(name), str(value)) for name, value in writer.node_reporter(item.nodeid).attrs.items())


def add_to_junit(
    item: pytest.Item, attributes: Iterable[tuple[str, str]], of_suite: Iterable[tuple[str, str]]
) -> None:
    if writer := junit_writer(item.config):
        for name, value in attributes:
            writer.node_reporter(item.nodeid).add_attribute(name, value)
        for name, value in of_suite:
            writer.add_global_property(name, value)


def terminal_writer(config: pytest.Config) -> Any:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return getattr(reporter, "_tw", None)


def terminal_stream(config: pytest.Config) -> object:
    writer = terminal_writer(config)
    return writer and writer._file


@contextlib.contextmanager
def terminal_diverted(config: pytest.Config, stream: IO[str]) -> Iterator[None]:
    writer = terminal_writer(config)
    if writer is None:
        yield
        return
    usual, writer._file = writer._file, stream
    try:
        yield
    finally:
        writer._file = usual


def flush_terminal(config: pytest.Config) -> None:
    if writer := terminal_writer(config):
        with contextlib.suppress(ValueError):  # a test may have closed it
            writer.flush()


def withdraw_report(session: pytest.Session, report: pytest.TestReport, counted_as: str) -> None:
    """Take a report that was logged with the outcome `counted_as` out of pytest's own tallies."""
    session.testsfailed -= counted_as == "failed"
    stats = getattr(session.config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
    for category, counted in list(stats.items()):
        position = next((at for at in reversed(range(len(counted))) if counted[at] is report), None)
        if position is not None:
            del counted[position]
            if not counted:
                del stats[category]
