"""Lines for the summary on where isolation changed what tests saw or did."""

from collections import Counter
from collections.abc import Iterable

import pytest

from pytest_isolate._linux import host
from pytest_isolate._model import display

_ATTRIBUTE = "isolation_notices"
_MAX_LINES = 20
WORKER_REPLACED = "ended an xdist worker, whose coverage and plugin state are lost"


def attach(report: pytest.TestReport, notices: Iterable[str]) -> None:
    """A test's last report is all that reaches an xdist controller. A notice follows a count of tests."""
    if new := [*notices]:
        earlier = report.__dict__.get(_ATTRIBUTE)
        report.__dict__[_ATTRIBUTE] = [
            *dict.fromkeys(map(str, (earlier if type(earlier) is list else []) + new))
        ]


def forked_despite(plugin: str) -> str:
    return (
        f"had to be forked, so {plugin} does not know its results; to keep them, pass --isolate-scope=session"
    )


def lost_hooks(plugin: str) -> str:
    return f"had to be forked, so what the hooks of {plugin} gather is lost; --isolate-scope=session keeps it"


def lost_threads(fixture: str) -> str:
    return f"ran without the threads of {fixture}; if they share memory, pass --isolate-scope=session"


def unchecked(fail_on: Iterable[str], unwatched: str) -> list[str]:
    """`unwatched` says why nothing sees changes and refusals on this host, if that is so."""
    blind = ",".join(kind for kind in dict.fromkeys(fail_on) if kind != "processes" or not host.is_linux())
    return [f"could not be held to --isolate-fail-on={blind}: {unwatched}"] if blind and unwatched else []


def restarted(plugins: list[str]) -> str:
    lost = f"; {', '.join(plugins)} lost what it had gathered" if plugins else ""
    return f"ended the session, so a new one went on and built its fixtures anew{lost}"


class Notices:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if type(notices := report.__dict__.get(_ATTRIBUTE)) is list:
            self._counts.update(map(str, notices))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        shown = self._counts.most_common(None if terminalreporter.config.get_verbosity() > 0 else _MAX_LINES)
        for notice, tests in shown:
            terminalreporter.write_line(
                display.printable(f"isolation: {display.counted(tests, 'test')} {notice}")
            )
        if hidden := len(self._counts) - len(shown):
            terminalreporter.write_line(f"isolation: -v shows {hidden} more of these")
