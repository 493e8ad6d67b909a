"""The record and the refusal for a pytest with no supervisor: markers alone, remote workers, or no fork."""

import contextlib
import os
from collections.abc import Generator

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._model import display, levels
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED, BadValue
from pytest_isolate._model.levels import Achieved, Level
from pytest_isolate._model.options import Policy
from pytest_isolate._session.summary import Summary
from pytest_isolate._supervisor import junit

UNMARKED = Achieved(levels.nothing("unmarked tests run in pytest's own process", "pass --isolate"))


class Recorder:
    """`can_isolate` is False on a platform where every test runs in pytest's own process."""

    def __init__(
        self, config: pytest.Config, policy: Policy, summary: Summary, can_isolate: bool = True
    ) -> None:
        self._config, self._policy, self._summary, self._can_isolate = config, policy, summary, can_isolate

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Run nothing if it is known already that a test would fall short."""
        summary, policy = self._summary, self._policy
        has_unmarked = policy.mode is None and any(
            not item.get_closest_marker("isolated") for item in session.items
        )
        known = summary.achieved if not self._can_isolate else UNMARKED if has_unmarked else None
        if known and policy.required.unmet(known) and not hasattr(self._config, "workerinput"):
            summary.lower_to(known)
            summary.refusal = summary.refusal or display.refusal(policy.required, known)
        return True if summary.refusal else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        summary, policy = self._summary, self._policy
        achieved = summary.achieved
        if policy.mode is None and summary.unisolated and (achieved or policy.gives("require")):
            achieved = UNMARKED
        if achieved is None or hasattr(self._config, "workerinput"):
            return result
        if policy.required.unmet(achieved):
            summary.refusal = summary.refusal or display.refusal(policy.required, achieved)
            session.exitstatus = EXIT_NOT_ISOLATED
        writer = pytest_private.junit_writer(self._config)
        if writer and os.path.isfile(writer.logfile):
            # Under a mode, a test without a record is one that a worker failed to collect or report.
            unclaimed = Level.NONE if policy.mode is None else achieved.level
            ceiling = Level.STRICT if summary.isolated else achieved.level
            stamp = junit.Stamp(
                achieved,
                policy.required,
                policy.scope,
                "host",
                policy.junit == "full",
                ceiling,
                unclaimed,
                summary.ending,
            )
            with contextlib.suppress(BadValue), open(writer.logfile, "r+b") as file:
                root = junit.parse(file, junit.MAX_OWN_REPORT_BYTES)
                junit.apply(stamp, root)
                file.seek(0)
                file.truncate(file.write(junit.serialise(root)))
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        """A test that ran unisolated may not record a level for itself."""
        if report.when == "teardown" and not hasattr(report, "isolation"):
            report.user_properties = [
                pair for pair in report.user_properties if not str(pair[0]).startswith(junit.PREFIX)
            ]
        return (yield)
