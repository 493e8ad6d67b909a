"""The JUnit file that a run leaves, whatever became of its session."""

import contextlib
import os
from xml.etree.ElementTree import Element

from pytest_isolate._model.errors import BadValue
from pytest_isolate._protocol import journal
from pytest_isolate._supervisor import junit


def written_by_session(report: int) -> Element | None:
    with contextlib.suppress(BadValue), open(report, "rb", closefd=False) as file:
        return junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
    return None


def rebuilt_from(descriptor: int) -> Element:
    root = junit.new_report()
    junit.add_cases(root, journal.read(descriptor))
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
