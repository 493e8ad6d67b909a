"""The JUnit files that a run leaves, whatever became of its session."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Policy
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._protocol.journal import Case
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.control.server import ControlServer
from pytest_isolate._supervisor.result.result_file import Writer
from pytest_isolate._supervisor.result.run_status import Conclusion


class _Report(NamedTuple):
    """`chosen` is the policy of the pytest that wrote it. Without `root`, it is written only for an error."""

    root: Element | None
    chosen: Policy | None = None
    class_prefix: str = ""


class JUnitReports:
    def __init__(self, kept: Iterable[Output]) -> None:
        self._before = {one.path: _fingerprint(one.path) for one in kept if one.kind is Kind.JUNIT}
        self._reports: dict[str, _Report] = {}

    def lacks_any(self, awaited: Iterable[str]) -> bool:
        return any(_fingerprint(path) == self._before[path] for path in awaited)

    def start_empty(self) -> None:
        """For a run in which nothing ran."""
        self._reports = {path: _Report(junit.new_report()) for path in self._before}

    def gather(self, server: ControlServer, named_inside: Iterable[str]) -> None:
        """Take what each pytest handed over, and what other commands wrote by themselves."""
        first = next((client for client in server.clients if not client.is_worker), None)
        chosen, prefix = (first.policy, first.junit_prefix) if first else (None, "")
        for path in set(named_inside) - self._before.keys():
            root = _found_at(path)
            self._reports[path] = _Report(junit.new_report() if root is None else root, chosen, prefix)
        for client in server.clients:
            if client.report_path and client.files:
                root = _written_by_session(client.files.report)
                if root is None and (cases := _cases(client, server)):
                    root = junit.new_report()
                    junit.add_cases(root, cases, client.junit_prefix)
                self._reports[client.report_path] = _Report(root, client.policy, client.junit_prefix)
        for path, before in self._before.items():
            if self._reports.get(path, _Report(None)).root is not None:
                continue
            if _fingerprint(path) != before:
                found = _found_at(path)
                self._reports[path] = _Report(junit.new_report() if found is None else found)
            elif path in server.awaited_reports:
                self._reports.setdefault(path, _Report(None))

    def write(self, conclusion: Conclusion, writer: Writer) -> str:
        """Returns a line if a report could not be written."""
        problem = ""
        for path, (root, chosen, class_prefix) in self._reports.items():
            if root is None and not conclusion.errors:
                continue
            stamp = conclusion.stamp._replace(class_prefix=class_prefix)
            if chosen:
                required = chosen.required.together_with(stamp.required)
                stamp = stamp._replace(required=required, scope=chosen.scope, per_test=chosen.junit == "full")
            try:
                writer(
                    path,
                    junit.completed(junit.new_report() if root is None else root, conclusion.errors, stamp),
                )
            except OSError as error:
                problem = f"cannot write the report {path}: {error.strerror}"
        return problem


def _cases(client: Client, server: ControlServer) -> list[Case]:
    """With the standalone plugin, xdist's workers note the results in their controller's place."""
    workers = [one for one in server.clients if one.is_worker]
    return [entry for one in (client, *workers) for entry in one.entries() if isinstance(entry, Case)]


def _written_by_session(report: int) -> Element | None:
    with contextlib.suppress(BadValue), open(report, "rb", closefd=False) as file:
        return junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
    return None


def _found_at(path: str) -> Element | None:
    with contextlib.suppress(OSError, BadValue):
        if os.path.realpath(path) == path and os.path.isfile(path):
            with open(path, "rb") as file:
                return junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
    return None


def _fingerprint(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
