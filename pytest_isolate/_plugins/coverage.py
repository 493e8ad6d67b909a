"""Carrying coverage out of a process that ends with os._exit, as plain data."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

MAX_FILE_BYTES = 1024 * 2**20


def current() -> Any:
    """The collector of the coverage measurement that is running, if any is."""
    measurer_class = getattr(sys.modules.get("coverage"), "Coverage", None)
    return getattr(measurer_class.current(), "_collector", None) if measurer_class else None


def measure_as_original(copy_root: str) -> None:
    """A measurement that is running already knows the project's files only by their own paths."""
    if not (collector := current()):
        return
    decide = collector.should_trace

    def should_trace(file: str, frame: Any) -> Any:
        # Given the frame, coverage would go by its module's __file__.
        is_copied = file.startswith(copy_root) and os.path.exists(file.removeprefix(copy_root))
        return decide(file.removeprefix(copy_root), None) if is_copied else decide(file, frame)

    for holder in (collector, *collector.tracers):
        holder.should_trace = should_trace


class Measurements:
    """Stands in for coverage's data file, and so needs no file and no database."""

    def __init__(self, context: str | None = None) -> None:
        self._context = context
        self._executed: dict[tuple[str | None, str, str], set[Any]] = {}
        self._tracers: dict[str, str] = {}

    def set_context(self, context: str | None) -> str | None:
        previous, self._context = self._context, context
        return previous

    def add_lines(self, lines: Mapping[str, Collection[int]]) -> None:
        for file, numbers in lines.items():
            self._executed.setdefault((self._context, "add_lines", file), set()).update(numbers)

    def add_arcs(self, arcs: Mapping[str, Collection[tuple[int, int]]]) -> None:
        for file, pairs in arcs.items():
            self._executed.setdefault((self._context, "add_arcs", file), set()).update(pairs)

    def add_file_tracers(self, tracers: Mapping[str, str]) -> None:
        self._tracers |= tracers

    def to_plain(self) -> list[Any]:
        return [[[*key, list(values)] for key, values in self._executed.items()], self._tracers]

    def add_plain(self, plain: list[Any]) -> None:
        executed, tracers = plain
        for context, method, file, values in executed:
            self.set_context(None if context is None else str(context))
            if method == "add_arcs":
                self.add_arcs({str(file): [(int(start), int(end)) for start, end in values]})
            else:
                # Coverage stores lines as a bitmap, so a huge number would be a huge file.
                self.add_lines({str(file): [int(number) for number in values if 0 <= number < 2**24]})
        self.add_file_tracers({str(file): str(tracer) for file, tracer in dict(tracers).items()})

    def hand_to_coverage(self) -> None:
        collector = current()
        if collector is None or not self._executed:
            return
        batches: dict[tuple[str | None, str], dict[str, set[Any]]] = {}
        for (context, method, file), values in self._executed.items():
            batches.setdefault((context, method), {})[file] = values
        collector.flush_data()
        for (context, method), batch in batches.items():
            if (method == "add_arcs") == bool(collector.branch):
                collector.covdata.set_context(context)
                getattr(collector.covdata, method)(batch)
        collector.covdata.add_file_tracers(self._tracers)
        collector.covdata.set_context(collector.static_context)
        self._executed.clear()


class Diversion:
    """From now on, what this process executes is collected for its parent."""

    def __init__(self) -> None:
        self._collector = current()
        if self._collector:
            for executed in self._collector.data.values():
                executed.clear()
            if not isinstance(data_file := self._collector.covdata, Measurements):
                os.register_at_fork(after_in_child=functools.partial(_restore, self._collector, data_file))
            self._collector.covdata = Measurements(self._collector.static_context)

    def take(self) -> list[Any] | None:
        if not self._collector:
            return None
        self._collector.flush_data()
        taken: Measurements = self._collector.covdata
        self._collector.covdata = Measurements(taken.set_context(None))
        return taken.to_plain()

    def save(self, descriptor: int) -> None:
        if plain := self.take():
            with open(descriptor, "w", encoding="ascii", closefd=False) as file:
                json.dump(plain, file)


def _restore(collector: Any, data_file: Any) -> None:
    """Nobody collects from a test's own fork. It saves for itself, as with coverage's `patch = _exit`."""
    if isinstance(collector.covdata, Measurements):
        data_file.set_context(collector.covdata.set_context(None))
        collector.covdata = data_file


def load(descriptor: int) -> None:
    """Add what a session saved to the supervisor's own measurement."""
    measurements = Measurements()
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            measurements.add_plain(json.loads(file.read(MAX_FILE_BYTES)))
        measurements.hand_to_coverage()


class SessionCoverage:
    """What tests have executed. It is kept as plain data, so that it can be saved as the run goes."""

    def __init__(self) -> None:
        self._measurements = Measurements()
        self._unsaved: list[Any] = []
        self._diversion: Diversion | None = None
        self._data_file: Any = None

    def add_plain(self, plain: Any) -> None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            self._measurements.add_plain(plain)
            self._unsaved.append(plain)

    def include_own(self) -> None:
        """The session is about to run a test itself."""
        if self._diversion is None and (collector := current()):
            collector.flush_data()
            self._data_file, self._diversion = (collector, collector.covdata), Diversion()

    def take_unsaved(self) -> list[Any]:
        if self._diversion:
            self.add_plain(self._diversion.take())
        unsaved, self._unsaved = self._unsaved, []
        return unsaved

    def hand_to_coverage(self) -> None:
        self.take_unsaved()
        if self._diversion:
            collector, collector.covdata = self._data_file
            self._diversion = None
        self._measurements.hand_to_coverage()
