"""Pointing from a failure to the other tests that may have caused it."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import pytest

from pytest_isolate._explain import hidden_summary, touch_summary
from pytest_isolate._model import display, touched
from pytest_isolate._pytest_api import pytest_private

_WORD = re.compile(r"[\w.-]*\w")
_MOST_LINES = 3


class OtherTests:
    """`shares_files` says that a test finds what the tests of other xdist workers have changed."""

    def __init__(self, shares_files: bool) -> None:
        self._shares_files = shares_files
        # For a sandbox and the last word of a file's name: each such file, with the last test to change it.
        self._changed: defaultdict[tuple[object, str], dict[str, str]] = defaultdict(dict)
        self._first_failed = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sandbox = None if self._shares_files else getattr(report, "node", None)
        if report.failed and hidden_summary.IS_EXPLAINED not in vars(report):
            self._first_failed = self._first_failed or report.nodeid
        if report.failed and self._changed:
            text = report.longreprtext
            for line in islice(self._lines(report.nodeid, text, sandbox), _MOST_LINES):
                if line not in text:  # as it is in a report that a new session logs again
                    pytest_private.append_to_failure(report, line)
        for record in touch_summary.records_of(report):
            for path in touched.without_count(record.touched.files):
                for word in _WORD.findall(path)[-1:]:
                    self._changed[sandbox, word][path] = record.owner

    def _lines(self, nodeid: str, text: str, sandbox: object) -> Iterator[str]:
        for word in dict.fromkeys(_WORD.findall(text)):
            for path, owner in self._changed.get((sandbox, word), {}).items():
                if owner != nodeid and is_mentioned(path, text):
                    yield display.printable(f"pytest-isolate: {path} was changed earlier, by {owner}")

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._first_failed:
            command = f"pytest-isolate why {shlex.quote(self._first_failed)}"
            terminalreporter.write_line(
                display.printable(f"isolation: if a failure depends on another test, find it with: {command}")
            )


def is_mentioned(path: str, text: str) -> bool:
    """As a path that may lead to it, or as a name in quotes. A bare word such as `data` is not enough."""
    folders, name = posixpath.split(path.removeprefix("~/"))
    for found in re.finditer(rf"""(?<![\w.-]){re.escape(name)}(?![\w/-]|\.\w)""", text):
        before = text[max(0, found.start() - 4096) : found.start()]
        if before.endswith("/"):
            # A project's own folder may have any name, and pytest shortens long values with dots.
            folder = re.split(r"""[/"'\s]""", before[:-1].rpartition("/")[2])[-1]
            own = posixpath.basename(folders)
            if not own or own.endswith(folder) or ".." in folder or "}" in folder:
                return True
        elif before.endswith(("'", '"')) or "." in name:
            return True
    return False
