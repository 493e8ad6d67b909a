"""The files that plugins write because the user asked: which flags ask, and telling the supervisor of each.

Where a plugin keeps its files is up to fixtures and subclasses, so we learn each path as it is written.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import options
from pytest_isolate._model.requests import Reason, Requests
from pytest_isolate._pytest_api import pytest_private

if TYPE_CHECKING:  # the configuration imports this module on Windows too, which lacks what these need
    from pytest_isolate._protocol.control_messages import SandboxFacts
    from pytest_isolate._protocol.touch_log import TouchLog

# No test's own code runs beneath these. That is not so of all of vcr, whose decorator calls the test.
_VCR = ("vcr.cassette._save", "pytest_recording._vcr.use_cassette")
_SNAPSHOTS = ("syrupy", "snapshottest", "pytest_snapshot")
_WRITERS = {
    "--snapshot-update": _SNAPSHOTS,
    "--snapshot-update-new-only": _SNAPSHOTS,
    "--force-regen": ("pytest_regressions",),
    "--regen-all": ("pytest_regressions",),
    "--regen-from": ("pytest_regressions",),
    "--record-mode": _VCR,
    "--vcr-record": _VCR,
    "--vcr-record-mode": _VCR,
}
_INLINE_SNAPSHOT = "inline_snapshot"
_INLINE_UPDATES = {"create", "fix", "update", "trim", "review"}
_WRITING = os.O_WRONLY | os.O_RDWR


def writers(arguments: Sequence[str]) -> tuple[str, ...]:
    flags = dict(options.scan([word for word in arguments if word != "--"], _WRITERS))
    return tuple({name: None for flag, value in flags.items() if value != "none" for name in _WRITERS[flag]})


def reasons(config: pytest.Config, arguments: Sequence[str]) -> Iterator[Reason]:
    typed = str(getattr(config.known_args_namespace, "inline_snapshot", None) or "").split(",")
    if writers(arguments) or _INLINE_UPDATES.intersection(typed):
        yield "update"
    if _INLINE_UPDATES.intersection(typed if any(typed) else _inline_defaults(config)):
        yield "inline"
    if "--reuse-db" in arguments:
        yield "database"


def _inline_defaults(config: pytest.Config) -> list[str]:
    """In a terminal, inline-snapshot creates and reviews without a flag (its pytest_plugin.py)."""
    if f"{_INLINE_SNAPSHOT}.pytest_plugin" not in sys.modules:
        return []
    import tomllib

    key, default = ("default-flags-tui", ["review"]) if os.isatty(1) else ("default-flags", [])
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        settings = tomllib.loads((config.rootpath / "pyproject.toml").read_text("utf-8"))
        return [*map(str, settings["tool"]["inline-snapshot"][key])]
    return default


def _is_called_through(prefixes: tuple[str, ...]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}.".startswith(prefixes):
            return True
        frame = frame.f_back
    return False


def _changed_by(event: str, arguments: tuple[Any, ...]) -> list[tuple[Any, int]]:
    """Each path with the descriptor of its folder. The arguments are those of Python's audit events."""
    if event == "open":
        return [(arguments[0], -1)] if arguments[2] & _WRITING and not isinstance(arguments[0], int) else []
    if event == "os.remove":
        return [(arguments[0], arguments[1])]
    return [(arguments[0], arguments[2]), (arguments[1], arguments[3])]


class RequestedWrites:
    """A plugin inside the walls. Only a run that asks for such writes gets an audit hook."""

    def __init__(self, config: pytest.Config, requests: Requests, log: "TouchLog", copy_root: str) -> None:
        self._config, self._requests, self._log, self._copy_root = config, requests, log, copy_root
        self._writers = tuple(f"{name}." for name in requests.writers)
        self._is_ending = self._is_listening = False
        log.requested |= {path: set() for path in requests.named}  # so that they do not count as touched
        if self._writers:
            self._listen()

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.remove", "os.rename"):
            appends = event == "open" and bool(arguments[2] & os.O_APPEND)
            with contextlib.suppress(OSError, ValueError, TypeError):  # the call has its own error to give
                for path, folder in _changed_by(event, arguments):
                    base = f"/proc/self/fd/{folder}" if folder >= 0 else ""
                    self._on_change(os.path.join(base, os.fsdecode(path)), appends)

    def _on_change(self, path: str, appends: bool) -> None:
        if self._writers and _is_called_through(self._writers):
            self.tell("update", path)
        elif self._is_ending and self._on_host(path) in self._requests.named:
            self.tell("log" if appends else "report", path)
        elif self._is_ending and _is_called_through((f"{_INLINE_SNAPSHOT}.",)):
            self.tell("inline", path)

    def _on_host(self, path: str) -> str:
        return os.path.realpath(path).removeprefix(self._copy_root)

    def tell(self, reason: Reason, path: str) -> None:
        if reason in self._requests.reasons:
            from pytest_isolate._protocol.touch_log import Requested

            self._log.append(Requested(self._on_host(path), reason))

    def pytest_plugin_registered(self, plugin: object) -> None:
        """pytest-html writes as soon as it is configured, which is after a conftest may have set its path."""
        if getattr(plugin, "__name__", None) == "pytest_html.plugin":
            for impl in self._config.pluginmanager.hook.pytest_configure.get_hookimpls():
                if impl.plugin is plugin:
                    pytest_private.decorate(impl, self._telling_of_html)

    def _telling_of_html(self, configure: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(configure)
        def telling(*arguments: object) -> object:
            if given := self._config.getoption("htmlpath", None):
                path = os.path.expanduser(os.path.expandvars(given))
                self.tell("html", path)
                self.tell("html", os.path.join(os.path.dirname(path), "assets", "style.css"))
            return configure(*arguments)

        return telling

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        if writer := pytest_private.junit_writer(self._config):
            self.tell("junit", writer.logfile)
        self._is_ending = True
        if {"inline", "report"}.intersection(self._requests.reasons):
            self._listen()
        return (yield)


class ReusedDatabases:
    """A plugin. The names are final once the fixtures that `django_db_setup` needs have run."""

    def __init__(self, writes: RequestedWrites) -> None:
        self._writes = writes

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef.argname != "django_db_setup" or "django.db" not in sys.modules:
            return
        for connection in sys.modules["django.db"].connections.all():
            if connection.vendor == "sqlite" and (name := connection.settings_dict["TEST"].get("NAME")):
                for suffix in ("", "-journal", "-wal", "-shm"):
                    self._writes.tell("database", os.path.realpath(name) + suffix)


def register(config: pytest.Config, sandbox_facts: "SandboxFacts", log: "TouchLog") -> None:
    if requests := sandbox_facts.requests:
        writes = RequestedWrites(config, requests, log, sandbox_facts.copy_root)
        if requests.reasons:  # without one it has nothing to tell, and registering is slow
            config.pluginmanager.register(writes)
        if "database" in requests.reasons:
            config.pluginmanager.register(ReusedDatabases(writes))
