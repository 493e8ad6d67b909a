"""How long a child spends on each import that the session had not made."""

import importlib._bootstrap
import sys
from typing import Any

from pytest_isolate._linux.unpatched import time

_MOST_MODULES = 200


class ImportTimer:
    """It times the lock that Python holds around an import, as a wrapper would show in tracebacks."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._depth = 0
        self._started = 0.0

    def start(self) -> None:
        machinery: Any = importlib._bootstrap
        usual, timer = machinery._ModuleLockManager, self

        class TimedLock:
            def __init__(self, name: str) -> None:
                self._name, self._lock = name, usual(name)

            def __enter__(self) -> None:
                self._lock.__enter__()
                timer._begin()

            def __exit__(self, *error: object) -> None:
                self._lock.__exit__(*error)
                timer._end(self._name)

        machinery._ModuleLockManager = TimedLock

    def _begin(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._started = time.monotonic()

    def _end(self, name: str) -> None:
        self._depth -= 1
        if self._depth == 0 and len(self._seconds) < _MOST_MODULES:
            self._seconds.setdefault(name, time.monotonic() - self._started)

    def take(self) -> dict[str, float]:
        """Each with the time of what it imported in turn. A module that a test has removed is its own."""
        taken, self._seconds = self._seconds, {}
        return {name: seconds for name, seconds in taken.items() if name in sys.modules}
