"""Putting what was touched down to the test, wide fixture or import that did it."""

import _socket
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_isolate._explain import network_hints
from pytest_isolate._linux import leaked_processes, owner_tags, processes
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.accepted import ANYWHERE, Accepted
from pytest_isolate._model.touched import NOTHING, Record, Touched
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.layer_link import LAYER, THE_RUN
from pytest_isolate._protocol.touch_log import Changing, Left, Named, Refused, Sought, TouchLog
from pytest_isolate._pytest_api import loaded_modules, pytest_private

_HOOKS = Named(owner_tags.NOBODY, "a hook or a plugin")


class Findings(NamedTuple):
    """`touched` is not capped yet."""

    touched: Touched = NOTHING
    refusals: Sequence[Refused] = ()
    dialled: Collection[str] = ()
    refused_changes: Sequence[touch_log.RefusedChange] = ()


_NO_FINDINGS = Findings()
_log: TouchLog | None = None  # that of the sandbox which this process is in


def start_test(nodeid: str, pid: int = 0) -> int:
    """Returns the test's number as an owner. Without `pid`, this process runs it."""
    owner = owner_tags.owner_of_test(nodeid)
    _change_tag(owner_tags.new_tag(owner), pid)
    return owner


def _own_owner() -> int:
    return owner_tags.owner_in(owner_tags.tag_of())


def _change_tag(tag: int, pid: int = 0) -> None:
    """What the layer holds until now is put down to whoever this process has been working for."""
    LAYER.put_down_to(_own_owner())
    LAYER.begin_turn(owner_tags.owner_in(tag))
    owner_tags.set_tag(tag, pid)


def claim_turn() -> None:
    """For a child whose tag was set from outside the walls. If it dies, init then knows whom to blame."""
    LAYER.begin_turn(_own_owner())


def look_now(nodeid: str = "") -> None:
    """Bring the log up to date in the turn of this test, or of whoever this process works for."""
    owner = owner_tags.owner_of_test(nodeid) if nodeid else _own_owner()
    if not nodeid or LAYER.is_turn_of(owner):
        LAYER.put_down_to(owner)
    if _log:
        _log.catch_up()


def take_opened_masks(nodeid: str = "") -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Those that this test may have opened, and those that no test did: each a path and who opened it."""
    own: list[tuple[str, str]] = []
    others: list[tuple[str, str]] = []
    if _log and _log.opened_masks:
        for owner, path in _log.opened_masks:
            if not _log.is_test(owner):
                name = _log.names.get(owner, _HOOKS).name
                (own if nodeid and name == THE_RUN else others).append((path, name))
            elif owner == owner_tags.owner_of_test(nodeid):
                own.append((path, nodeid))
        _log.opened_masks.clear()
    return own, others


def all_refused_changes() -> list[touch_log.RefusedChange]:
    if _log is None:
        return []
    with contextlib.suppress(OSError):  # it may be closed by now
        _log.catch_up()
    return [one for refused in _log.refused_changes.values() for one in refused]


def fixture_name(scope: str, name: str) -> str:
    return f"the {scope} fixture {name!r}"


def _named(name: str, nodeid: str) -> Named:
    return Named(owner_tags.owner_named(f"{name} in {nodeid}"), name, nodeid)


def _from_root(path: Path, config: pytest.Config) -> str:
    return str(path.relative_to(config.rootpath) if path.is_relative_to(config.rootpath) else path)


def fixture_as_owner(fixture: pytest.FixtureDef[Any], scope: str, node: Any) -> Named:
    """It lies in the class or module that it serves or, if it is wider, in the file that defines it."""
    if scope in ("class", "module"):
        nodeid = (node.getparent(pytest.Class if scope == "class" else pytest.File) or node).nodeid
    else:
        file = getattr(getattr(inspect.unwrap(fixture.func), "__code__", None), "co_filename", "/")
        nodeid = _from_root(Path(file), node.config)
    is_foreign = nodeid.startswith("/") or "-packages/" in nodeid
    return _named(fixture_name(scope, fixture.argname), "" if is_foreign else nodeid)


def _import_of(path: Path, config: pytest.Config) -> Named:
    shown = _from_root(path, config)
    return _named(f"importing {shown}", shown)


def preparers_of(item: pytest.Item) -> list[int]:
    """The hooks, and the imports of its conftests and its file, as owners."""
    files = [*(folder / "conftest.py" for folder in item.path.parents), item.path]
    return [owner_tags.NOBODY, *(_import_of(path, item.config).owner for path in files)]


def wide_fixtures_of(item: pytest.Item) -> Iterator[int]:
    """As owners."""
    for name in pytest_private.fixture_names(item):
        for fixture in pytest_private.definitions(item, name):
            if (scope := pytest_private.scope_and_parameter(item, fixture)[0]) != "function":
                yield fixture_as_owner(fixture, scope, item).owner


class Touches:
    """A pytest's view of one sandbox's log. From outside the walls, `has_changed` has to look in for it."""

    def __init__(
        self,
        log: TouchLog,
        project: str,
        homes: list[str],
        accepted: Accepted,
        has_changed: Callable[[], Callable[[Changing], bool]] = lambda: touch_log.differs_now,
    ) -> None:
        self.log, self.accepted, self._has_changed = log, accepted, has_changed
        self.imported: dict[int, set[object]] = {}  # the files of the modules that each owner loaded
        self._prefixes = {f"{project}/": "", **{f"{home}/": "~/" for home in homes[:1] if home != project}}
        self._new_processes = owner_tags.NewProcesses()
        self._session_pid = processes.identity()
        global _log
        _log = log
        LAYER.connect(log.descriptor)

    def left_by(self, owner: int, runner: int) -> list[str]:
        return leaked_processes.commands_of(functools.partial(self._new_processes.owned_by, owner), runner)

    def of(self, owner: int, processes: Sequence[str] = ()) -> Findings:
        log = self.log
        if LAYER.is_turn_of(owner):
            LAYER.put_down_to(owner)
        log.catch_up()
        if not (processes or log.has_events(owner)):
            return _NO_FINDINGS
        files = sorted(map(self.shortened, log.changed_files(owner, self._has_changed())))
        refusals = log.refusals(owner)
        connections = [*dict.fromkeys(map(touch_log.words_for, refusals))]
        touched = Touched(tuple(files), tuple(connections), tuple(processes))
        return Findings(touched, refusals, log.dialled(owner), log.refused_changes.get(owner, ()))

    def refusals_behind(
        self, item: pytest.Item, failure: pytest.TestReport, own: Findings
    ) -> Sequence[Refused]:
        """An error in the set-up or teardown may be a wide fixture's."""
        if own.refusals or failure.when == "call":
            return own.refusals
        return [one for owner in wide_fixtures_of(item) for one in self.log.refusals(owner)]

    def dialled_behind(self, item: pytest.Item, failure: pytest.TestReport, own: Findings) -> Collection[str]:
        """A call can also fail on a connection that a wide fixture opened."""
        if failure.when == "call" and not network_hints.is_cut_off(failure):
            return own.dialled
        return {*own.dialled}.union(*map(self.log.dialled, wide_fixtures_of(item)))

    def importers_of(self, files: Collection[str]) -> list[int]:
        """The owners of what these files' top levels did and, for a conftest, of what its hooks did."""
        has_hooks = any(file.endswith("/conftest.py") for file in files)
        owners = [owner for owner, imported in self.imported.items() if not imported.isdisjoint(files)]
        return owners + [_HOOKS.owner] * has_hooks

    def of_others(self) -> list[Record]:
        """What is put down to no test. A plugin may yet end its processes, so those are left out."""
        LAYER.put_down_to(_own_owner())
        self.log.catch_up()
        # Twice, as one listing can miss a daemon that is just being launched.
        running = (owner_tags.all_owners() | owner_tags.all_owners()) if self.log.names else set()
        found = []
        for owner, name, nodeid in [*self.log.names.values(), _HOOKS]:
            find = functools.partial(owner_tags.all_owned_by, owner) if owner in running else list
            left = self.log.left.get(owner) or leaked_processes.commands_of(find, os.getpid())
            if any(touched := self.of(owner, left).touched):
                found.append(Record.of(name, ANYWHERE if name == THE_RUN else nodeid, touched, self.accepted))
        return found

    def shortened(self, path: str) -> str:
        prefix = next(filter(path.startswith, self._prefixes), None)
        return path if prefix is None else self._prefixes[prefix] + path.removeprefix(prefix)

    def enter(self, named: Named) -> int:
        """This process works for that owner from now on. Returns the tag that it had."""
        before = owner_tags.tag_of()
        self.log.append(named)
        _change_tag(owner_tags.new_tag(named.owner))
        return before

    @contextlib.contextmanager
    def working_for(self, named: Named) -> Iterator[None]:
        before = self.enter(named)
        try:
            yield
        finally:
            _change_tag(before)

    @contextlib.contextmanager
    def setting_up(self, fixture: pytest.FixtureDef[Any], request: Any) -> Iterator[None]:
        """Its teardown is its own too. Finalizers run in reverse."""
        named = fixture_as_owner(fixture, request.scope, request.node)
        before: list[int] = []
        first_group = None if processes.identity() == self._session_pid else processes.group_of(os.getpid())

        def leave() -> None:
            if before:
                _change_tag(before.pop())
                if processes.identity() != self._session_pid:
                    self._log_left_in_child(named.owner, {first_group, processes.group_of(os.getpid())})

        fixture.addfinalizer(leave)
        try:
            with self.working_for(named):
                yield
        finally:
            fixture.addfinalizer(lambda: before.append(self.enter(named)))

    def _log_left_in_child(self, owner: int, groups: Collection[object]) -> None:
        """Another worker may be using a fixture of the same name, so only this child's groups count."""

        def own() -> list[int]:
            return [pid for pid in owner_tags.all_owned_by(owner) if processes.group_of(pid) in groups]

        if commands := leaked_processes.commands_of(own, os.getpid()):
            self.log.append(Left(owner, commands))

    def log_failed_lookups(self) -> None:
        """Only the caller knows the port for which it wanted a name."""
        look_up, log = _socket.getaddrinfo, self.log

        @functools.wraps(look_up)
        def getaddrinfo(host: Any, port: Any, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            try:
                return look_up(host, port, *arguments, **keywords)
            except _socket.gaierror:
                with contextlib.suppress(ValueError, TypeError, AttributeError):
                    name = (host if isinstance(host, bytes) else host.encode("idna")).decode().lower()
                    log.append(Sought(_own_owner(), name.rstrip("."), int(port or 0)))
                raise

        _socket.getaddrinfo = getaddrinfo


class Imports:
    """Gives each test file and conftest what its import touched, and a hint if that import fails."""

    def __init__(self, config: pytest.Config, touches: Touches) -> None:
        self._config, self._touches = config, touches
        pytest_private.around_conftest_imports(config, self._importing_conftest)

    @contextlib.contextmanager
    def _importing(self, path: Path) -> Iterator[int]:
        __tracebackhide__ = True
        named, count, log = _import_of(path, self._config), len(sys.modules), self._touches.log
        try:
            with self._touches.working_for(named):
                yield named.owner
        finally:
            log.catch_up()
            if named.owner in log.services or named.owner in log.masks:
                new = loaded_modules.namespaces(count)
                self._touches.imported[named.owner] = {str(path), *(one.get("__file__") for one in new)}

    def _hint(self, owner: int) -> str | None:
        return network_hints.for_refusals(self._touches.of(owner).refusals)

    @contextlib.contextmanager
    def _importing_conftest(self, path: Path) -> Iterator[None]:
        __tracebackhide__ = True
        with self._importing(path) as owner:
            try:
                yield
            except Exception as error:
                if hint := self._hint(owner):
                    (error.__cause__ or error).add_note(hint)
                raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File):
            return (yield)
        with self._importing(collector.path) as owner:
            report = yield
        if report.failed and (hint := self._hint(owner)):
            pytest_private.append_to_failure(report, hint)
        return report
