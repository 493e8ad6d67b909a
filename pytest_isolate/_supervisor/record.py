"""The JUnit file that a run leaves, whatever became of its session."""

import contextlib
import os
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from pytest_isolate._model.errors import BadValue
from pytest_isolate._protocol import packets
from pytest_isolate._supervisor import junit

_OUTCOMES = ("", "failure", "error", "skipped")


def journal_line(case: junit.Case) -> bytes:
    """A session notes each result as it comes, because pytest writes its report only at the end."""
    return b"\n" + packets.encode("case", case=case)


def _journal_cases(descriptor: int) -> Iterator[junit.Case]:
    with open(descriptor, "rb", closefd=False) as journal:
        journal.seek(0)
        while journal.tell() < junit.MAX_OWN_REPORT_BYTES and (
            line := journal.readline(packets.MAX_MESSAGE_BYTES)
        ):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                nodeid, outcome, text, seconds, properties = packets.field(
                    packets.decode(line) or {}, "case", list
                )
                if outcome in _OUTCOMES:
                    pairs = tuple((str(name), str(value)) for name, value in properties)
                    yield junit.Case(str(nodeid), outcome, str(text), float(seconds), pairs)


def written_by_session(report: int) -> Element | None:
    with contextlib.suppress(BadValue), open(report, "rb", closefd=False) as file:
        return junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
    return None


def rebuilt_from(journal: int | None) -> Element:
    root = junit.new_report()
    junit.add_cases(root, _journal_cases(journal) if journal is not None else ())
    return root


def found_at(path: str) -> Element | None:
    """A report that some command wrote by itself."""
    with contextlib.suppress(OSError, BadValue):
        if os.path.realpath(path) == path and os.path.isfile(path):
            with open(path, "rb") as file:
                return junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
    return None


def fingerprint(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
