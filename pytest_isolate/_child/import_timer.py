"""How long a child spends on each import that the session had not made. Only `suggest` asks."""

import heapq
import importlib._bootstrap
import sys
import threading
from typing import Any

from pytest_isolate._linux.unpatched import time
from pytest_isolate._protocol.child_messages import ImportTime

_MOST_TIMED = 20_000
_MOST_MODULES = 200
_LEAST_NESTED_SECONDS = 0.001


class _Import:
    """`seconds` includes what it imported in turn, and is zero until it ends."""

    def __init__(self, name: str, importer: "_Import | None") -> None:
        self.name, self.importer = name, importer
        self.started, self.seconds = time.monotonic(), 0.0


class _Thread(threading.local):
    importing: _Import | None = None


class ImportTimer:
    """It times the lock that Python holds around an import, as a wrapper would show in tracebacks."""

    def __init__(self) -> None:
        self._imports: list[_Import] = []

    def start(self) -> None:
        machinery: Any = importlib._bootstrap
        usual, timer, thread = machinery._ModuleLockManager, self, _Thread()

        class TimedLock:
            def __init__(self, name: str) -> None:
                self._name, self._lock = name, usual(name)
                self._import: _Import | None = None

            def __enter__(self) -> None:
                self._lock.__enter__()
                # A reload takes the lock too, and no conftest would spare it.
                if self._name not in sys.modules and len(timer._imports) < _MOST_TIMED:
                    self._import = thread.importing = _Import(self._name, thread.importing)
                    timer._imports.append(self._import)

            def __exit__(self, *error: object) -> None:
                self._lock.__exit__(*error)
                if self._import:
                    self._import.seconds = time.monotonic() - self._import.started
                    thread.importing = self._import.importer

        machinery._ModuleLockManager = TimedLock

    def take(self) -> dict[str, ImportTime]:
        """The time of a module that is not listed counts for its importer."""
        taken, self._imports = self._imports, []
        if not taken:
            return {}
        listed = _worth_listing(taken)
        seconds = {one: one.seconds for one in listed}
        importers = {}
        for one in listed:
            importer = one.importer
            while importer and importer not in seconds:
                importer = importer.importer
            if importer:
                seconds[importer] -= one.seconds
                importers[one] = importer.name
        return {one.name: ImportTime(max(0.0, seconds[one]), importers.get(one, "")) for one in listed}


def _worth_listing(imports: list[_Import]) -> list[_Import]:
    """A module that a test has removed is its own. The list is short, as each test's report keeps it."""
    first: dict[str, _Import] = {}
    for one in imports:
        is_slow = one.seconds > (_LEAST_NESTED_SECONDS if one.importer else 0)
        if is_slow and one.name in sys.modules:
            first.setdefault(one.name, one)
    return heapq.nlargest(_MOST_MODULES, first.values(), key=lambda one: one.seconds)
