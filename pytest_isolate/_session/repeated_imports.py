"""The modules that plain pytest imports once and each child imports again, for the summary under -v."""

import heapq
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from pytest_isolate._model import display

ATTRIBUTE = "isolation_imports"
_LEAST_SAVING_SECONDS = 0.1
_MOST_SHOWN = 10


class Repeated(NamedTuple):
    """`seconds` is what one import in the session would save."""

    seconds: float
    module: str
    children: int


def are_timed(config: pytest.Config) -> bool:
    return config.get_verbosity() > 0 or config.pluginmanager.has_plugin("pytest_isolate._session.survey")


class RepeatedImports:
    def __init__(self) -> None:
        self._children: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if type(imports := report.__dict__.get(ATTRIBUTE)) is dict:
            for module, seconds in imports.items():
                if type(module) is str and type(seconds) is float:
                    self._children[module] += 1
                    self._seconds[module] += seconds

    def worth_importing(self) -> list[Repeated]:
        """The greatest saving comes first."""
        found = (
            Repeated(self._seconds[module] * (count - 1) / count, module, count)
            for module, count in self._children.items()
        )
        return heapq.nlargest(_MOST_SHOWN, (one for one in found if one.seconds >= _LEAST_SAVING_SECONDS))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if found := self.worth_importing():
            terminalreporter.write_line("isolation: importing these in a conftest would save about")
        for seconds, module, children in found:
            terminalreporter.write_line(
                f"  {seconds:>9.1f}s  {display.printable(module)}, which {children} children imported"
            )
