"""The modules that plain pytest imports once and each child imports again, for `suggest`."""

import contextlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import pytest

from pytest_isolate._protocol import codec
from pytest_isolate._protocol.child_messages import ImportTime

ATTRIBUTE = "isolation_imports"
_LEAST_SAVING_SECONDS = 0.1
_MOST_SHOWN = 10


class Repeated(NamedTuple):
    """`seconds` is what one import in the session would save, beyond the others that are advised."""

    seconds: float
    module: str
    children: int


def are_timed(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("pytest_isolate._session.survey")


def as_note(imports: Mapping[str, ImportTime]) -> dict[str, list[object]]:
    """In the plain types that xdist can send."""
    return {module: [*timed] for module, timed in imports.items()}


class RepeatedImports:
    def __init__(self) -> None:
        self._children: Counter[str] = Counter()
        self._own_seconds: defaultdict[str, float] = defaultdict(float)
        self._brings: defaultdict[str, set[str]] = defaultdict(set)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if note := report.__dict__.get(ATTRIBUTE):
            with contextlib.suppress(codec.ProtocolError):
                for module, (seconds, importer) in codec.convert(note, dict[str, ImportTime]).items():
                    self._children[module] += 1
                    self._own_seconds[module] += seconds
                    self._brings[importer].add(module)
                    if package := module.rpartition(".")[0]:
                        self._brings[module].add(package)

    def worth_importing(self) -> list[Repeated]:
        """The greatest saving comes first. Each module's time counts for one entry at most."""
        by_children = defaultdict(list)
        for module, children in self._children.items():
            by_children[children].append(module)
        found = []
        counted: set[str] = set()
        # What more children imported goes first, so a package is named rather than one of the ways to it.
        for children in sorted(by_children.keys() - {1}, reverse=True):
            for module in self._outermost(by_children[children], counted):
                brought = self._brought_by(module, counted)
                if (seconds := self._saving(brought)) >= _LEAST_SAVING_SECONDS:
                    found.append(Repeated(seconds, module, children))
                    counted |= brought
        return heapq.nlargest(_MOST_SHOWN, found)

    def _outermost(self, modules: list[str], counted: set[str]) -> list[str]:
        """The greatest saving comes first. Of a package and a part that bring each other, the package."""
        savings = {}
        seen = set(counted)
        for module in sorted(modules, key=lambda name: (name.count("."), name.startswith("_"), name)):
            if module not in seen:
                brought = self._brought_by(module, counted)
                savings[module] = self._saving(brought), len(brought)
                seen |= brought
        return sorted(savings, key=savings.__getitem__, reverse=True)

    def _brought_by(self, module: str, counted: set[str]) -> set[str]:
        """All that importing it loads, apart from what is `counted`."""
        brought, waiting = set(), [module]
        while waiting:
            if (name := waiting.pop()) not in brought and name not in counted:
                brought.add(name)
                waiting += self._brings.get(name, ())
        return brought

    def _saving(self, modules: set[str]) -> float:
        return math.fsum(
            self._own_seconds[module] * (children - 1) / children
            for module in modules
            if (children := self._children[module])
        )
