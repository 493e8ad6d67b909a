"""Every use of a private API of pytest or pluggy. `misfits` says at start-up if they no longer fit."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn

import pluggy
import pytest

from pytest_isolate._linux.unpatched import os

Node = Any  # pytest exports no name for the common base of items and collectors
Impl = pluggy.HookImpl
HookExec = Callable[[str, Sequence[Impl], Any, bool], Any]

_NEEDED = {
    "_pytest.config": "_prepareconfig PytestPluginManager._importconftest Config._ensure_unconfigure",
    "_pytest.runner": "SetupState.setup SetupState.teardown_exact",
    "_pytest.fixtures": "FixtureDef.cache_key FixtureManager.getfixturedefs get_scope_package",
    "_pytest.python": "Function._initrequest",
    "_pytest.skipping": "evaluate_skip_marks evaluate_xfail_marks xfailed_key",
    "_pytest.junitxml": "xml_key LogXML.node_reporter",
    "_pytest.logging": "caplog_records_key caplog_handler_key",
    "_pytest.capture": "CaptureManager.read_global_capture FDCapture.snap",
    "_pytest._code.code": "ReprExceptionInfo ReprTraceback ReprEntryNative ReprFileLocation",
    "pluggy": "HookCaller._hookexec PluginManager._hookexec",
}


def _private(module: str) -> Any:
    return sys.modules.get(f"_pytest.{module}") or importlib.import_module(f"_pytest.{module}")


@functools.cache
def attribute_names(kind: type) -> frozenset[str]:
    """What pytest's own code gives a class and its instances, as far as its methods mention."""
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith(("_pytest", "pluggy"))]
    codes = (getattr(member, "__code__", None) for members in own for member in members.values())
    return frozenset().union(*own, *(code.co_names for code in codes if code))


def stash_contents(stash: pytest.Stash) -> dict[Any, object]:
    return stash._storage


def misfits() -> list[str]:
    missing = []
    for module, names in _NEEDED.items():
        for name in names.split():
            try:
                found: object = importlib.import_module(module)
                for part in name.split("."):
                    found = getattr(found, part)
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    if not missing and not isinstance(getattr(_private("runner").SetupState(), "stack", None), dict):
        missing.append("_pytest.runner.SetupState.stack")
    return missing


# Hooks


def intercept(hook: pluggy.HookCaller, replacement: HookExec) -> None:
    """Take every call of a hook, outside all of its wrappers."""
    hook._hookexec = replacement  # type: ignore[misc]


def skip_next_call(hook: pluggy.HookCaller) -> None:
    usual = hook._hookexec

    def skip(*_: object) -> list[object]:
        intercept(hook, usual)
        return []

    intercept(hook, skip)


def catches_outcomes(frame: FrameType) -> bool:
    """Whether this is where pytest turns an exception in a phase of a test into a report."""
    return frame.f_code is pytest.CallInfo.from_call.__code__


def hook_executor(config: pytest.Config) -> HookExec:
    """Calls the given implementations, in pluggy's order: the last one first."""
    return config.pluginmanager._hookexec


def implementation(action: Callable[[], object]) -> Impl:
    """Something that can stand among the implementations of any hook."""

    class Holder:
        @pytest.hookimpl
        def pytest_action(self) -> object:
            return action()

    manager = pluggy.PluginManager("pytest")
    manager.register(Holder())
    return manager.hook.pytest_action.get_hookimpls()[0]


def is_wrapper(impl: Impl) -> bool:
    return bool(impl.wrapper or impl.hookwrapper)


def package_of(impl: Impl) -> str:
    return str(getattr(impl.function, "__module__", "")).partition(".")[0]


def with_function(impl: Impl, function: Callable[..., object]) -> Impl:
    twin = copy.copy(impl)
    decorate(twin, lambda _: function)
    return twin


def decorate(impl: Impl, decorator: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    impl.function = decorator(impl.function)  # type: ignore[misc]


# Configuration


def raw_ini(config: pytest.Config, key: str) -> object:
    """The value as written, as getini refuses a TOML number for a key that also takes text."""
    private: Any = config
    if hasattr(config, "_inicfg") or not hasattr(config, "_get_override_ini_value"):
        value = (private._inicfg if hasattr(config, "_inicfg") else private.inicfg).get(key)
        return getattr(value, "value", value)
    override = private._get_override_ini_value(key)
    return private.inicfg.get(key) if override is None else override


def parse_known_again(config: pytest.Config, arguments: list[str]) -> None:
    known = config._parser.parse_known_args(arguments, namespace=copy.copy(config.option))
    config.known_args_namespace.file_or_dir = known.file_or_dir


def _frame_that_configures() -> Any:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_prepareconfig":
        frame = frame.f_back
    return frame and frame.f_back


def is_xdist_worker() -> bool:
    """Before xdist has said so. The variables that it sets are inherited by any pytest that a test starts."""
    frame = _frame_that_configures()
    return bool(frame and frame.f_globals.get("__name__") == "__channelexec__")


def is_whole_program() -> bool:
    """Whether the process ends with this run, as it does for the `pytest` command."""
    frame = _frame_that_configures()
    caller = frame and frame.f_back
    return bool(caller and caller.f_code.co_name.endswith("console_main"))


def around_conftest_imports(
    config: pytest.Config, context: Callable[[Path], contextlib.AbstractContextManager[object]]
) -> None:
    manager: Any = config.pluginmanager
    original = manager._importconftest

    def import_conftest(path: Path, *arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        if manager.get_plugin(str(path)) is not None:
            return original(path, *arguments, **keywords)
        with context(path):
            return original(path, *arguments, **keywords)

    manager._importconftest = import_conftest


def unconfigure(config: pytest.Config) -> None:
    config._ensure_unconfigure()


def status_for(error: BaseException) -> int:
    """Have pytest print an error from start-up as it always does. It raises one that it does not know."""

    def fail(*_: object, **__: object) -> NoReturn:
        raise error

    _private("config")._prepareconfig = fail
    return int(pytest.main([]))


def cache_rewritten(config: pytest.Config, source: str) -> None:
    """Store a module as pytest's assertion rewriting would, without running it."""
    rewrite, path = _private("assertion.rewrite"), Path(source)
    folder = rewrite.get_cache_dir(path)
    if rewrite.try_makedirs(folder):
        *stamps, code = rewrite._rewrite_test(path, config)
        state = config.stash[rewrite.assertstate_key]
        rewrite._write_pyc(state, code, *stamps, folder / (path.name[:-3] + rewrite.PYC_TAIL))


def rewritten_cache(source: str) -> Path:
    rewrite, path = _private("assertion.rewrite"), Path(source)
    return Path(rewrite.get_cache_dir(path), path.name[:-3] + rewrite.PYC_TAIL)


def now() -> object:
    return _private("timing").Instant()


def continue_run(config: pytest.Config, started: object) -> None:
    """Count the time from an earlier session's start, and leave the base temp folder that it has filled."""
    for plugin, name in (
        (config.pluginmanager.get_plugin("terminalreporter"), "_session_start"),
        (junit_writer(config), "suite_start"),
    ):
        if plugin:
            setattr(plugin, name, started)
    factory: Any = getattr(config, "_tmp_path_factory", None)
    if factory and factory._given_basetemp and factory._given_basetemp.is_dir():
        factory._basetemp = factory._given_basetemp.resolve()


def base_temp(config: pytest.Config, create: bool = True) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and (factory.getbasetemp() if create else factory._basetemp)


# Fixtures


def active_nodes(session: pytest.Session) -> dict[Node, Any]:
    """The collectors that are set up, outermost first, each with its finalizers and any set-up error."""
    return session._setupstate.stack


def set_up_collectors(node: Node) -> None:
    node.session._setupstate.setup(node)


def tear_down_to(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    session._setupstate.teardown_exact(nextitem)


def node_finalizers(session: pytest.Session) -> Iterator[list[Callable[[], object]]]:
    return (finalizers for finalizers, _ in session._setupstate.stack.values())


def fixture_finalizers(fixture: pytest.FixtureDef[Any]) -> list[Callable[[], object]]:
    return fixture._finalizers


def fixture_value(fixture: pytest.FixtureDef[Any]) -> Any:
    return fixture.cached_result[0] if fixture.cached_result else None


def has_failed(fixture: pytest.FixtureDef[Any]) -> bool:
    return bool(fixture.cached_result and fixture.cached_result[2])


def finalise_fixture(fixture: pytest.FixtureDef[Any], request: Any) -> None:
    """And those that depend on it. pytest builds each again when it is next asked for."""
    fixture.finish(request)


def forget_fixture(fixture: pytest.FixtureDef[Any]) -> None:
    fixture.cached_result = None
    fixture._finalizers.clear()


def is_spent(finalizer: Callable[[], object]) -> bool:
    """Each fixture leaves a finalizer on those that it depends on, which does nothing once it has ended."""
    owner = getattr(getattr(finalizer, "func", None), "__self__", None)
    return isinstance(owner, pytest.FixtureDef) and owner.cached_result is None and not owner._finalizers


def definitions(item: pytest.Item, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """Every fixture of this name that the item can see, the one that overrides the others last."""
    known = item._fixtureinfo.name2fixturedefs.get(name)  # type: ignore[attr-defined]
    return known or item.session._fixturemanager.getfixturedefs(name, item) or ()


def fixture_names(item: pytest.Item) -> Sequence[str]:
    return getattr(item, "fixturenames", ()) if hasattr(item, "_fixtureinfo") else ()


def scope_and_parameter(item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> tuple[str, object]:
    """Parametrisation can override a fixture's scope."""
    callspec = getattr(item, "callspec", None)
    if callspec is not None and fixture.argname in callspec.params:
        return callspec._arg2scope[fixture.argname].value, callspec.params[fixture.argname]
    return fixture.scope, None


def is_built(fixture: pytest.FixtureDef[Any], parameter: object) -> bool:
    if fixture.cached_result is None:
        return False
    try:
        return bool(fixture.cached_result[1] == parameter)
    except (ValueError, RuntimeError):
        return fixture.cached_result[1] is parameter


def package_node(item: pytest.Item, fixture: pytest.FixtureDef[Any]) -> Node:
    return _private("fixtures").get_scope_package(item, fixture) or item.session


def build_fixture(item: pytest.Item, name: str, position: int) -> None:
    """Build one of `definitions` on the item's behalf, and leave the item as it was."""
    private: Any = item
    stack = active_nodes(item.session)
    private._initrequest()
    request = private._request
    request._arg2fixturedefs = {**request._arg2fixturedefs, name: definitions(item, name)[: position + 1]}
    # pytest warns of a fixture that is requested for an item that is not being set up.
    stack[item] = ([], None)
    try:
        request.getfixturevalue(name)
    finally:
        left_on_item = stack.pop(item)[0]
        stack[next(reversed(stack))][0].extend(left_on_item)
        private._initrequest()


def forget_request(item: pytest.Item) -> None:
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None  # type: ignore[attr-defined]


def is_skipped(item: pytest.Item) -> bool:
    """By its marks, which is all that can be known ahead of its turn."""
    skipping = _private("skipping")
    try:
        expected = skipping.evaluate_xfail_marks(item)
        return bool(skipping.evaluate_skip_marks(item) or (expected and not expected.run))
    except (Exception, pytest.fail.Exception):
        return True


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of an xfail that holds and names no exception, which is what can excuse a crash."""
    skipping = _private("skipping")
    try:
        expected = item.stash.get(skipping.xfailed_key, None) or skipping.evaluate_xfail_marks(item)
    except (Exception, pytest.fail.Exception):
        return None
    if expected is None or expected.raises is not None or item.config.getoption("runxfail", False):
        return None
    return str(expected.reason)


# Output and reports


def prepare_log_capture(item: pytest.Item) -> None:
    """The logging plugin's teardown expects that its set-up has run in this process."""
    item.stash[_private("logging").caplog_records_key] = {}


def take_sections(item: pytest.Item) -> list[tuple[str, str]]:
    taken = [(f"Captured {key} {when}", content) for when, key, content in item._report_sections]
    item._report_sections.clear()
    return taken


def take_captured_output(config: pytest.Config) -> list[tuple[str, str]]:
    """What is in the capture files, by the stream's name."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or not manager.is_globally_capturing():
        return []
    return [
        (name, text)
        for name, text in zip(("stdout", "stderr"), manager.read_global_capture(), strict=True)
        if text
    ]


def exception_queues(config: pytest.Config) -> list[collections.deque[object]]:
    """Where pytest keeps unraisable exceptions, and those of threads, until the next phase of a test ends."""
    keys = (
        _private("unraisableexception").unraisable_exceptions,
        _private("threadexception").thread_exceptions,
    )
    return [config.stash[key] for key in keys if key in config.stash]


def logs_live(config: pytest.Config) -> bool:
    logging_plugin = config.pluginmanager.get_plugin("logging-plugin")
    return bool(logging_plugin and logging_plugin._log_cli_enabled())


def divert_large_capture(config: pytest.Config, max_bytes: int, read: Callable[[int, int], str]) -> None:
    """Past `max_bytes`, `read` is given the capture file's descriptor and size, and reads it instead."""

    def bound(capture: Any) -> None:
        snap = capture.snap

        def bounded_snap() -> object:
            descriptor = capture.tmpfile.fileno()
            size = os.lseek(descriptor, 0, os.SEEK_CUR)
            if size <= max_bytes:
                return snap()
            text = read(descriptor, size)
            capture.tmpfile.seek(0)
            capture.tmpfile.truncate()
            return text

        capture.snap = bounded_snap

    for capture in _descriptor_captures(config):
        bound(capture)


def _descriptor_captures(config: pytest.Config) -> list[Any]:
    """Of stdout and stderr, if pytest captures them into files."""
    capturing = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)
    both = (capturing.out, capturing.err) if capturing else ()
    return [capture for capture in both if isinstance(capture, _private("capture").FDCapture)]


def capture_into(config: pytest.Config, descriptors: Sequence[int]) -> None:
    """Between tests, replace the capture files by these."""
    for capture, descriptor in zip(_descriptor_captures(config), descriptors, strict=False):
        os.dup2(descriptor, capture.tmpfile.fileno(), inheritable=False)


def failure_text(location: tuple[str, int | None, str], headline: str, text: str) -> Any:
    """A failure without an exception, in the form that summaries, JUnit and xdist all understand."""
    code = _private("_code.code")
    path, line, _ = location
    traceback = code.ReprTraceback([code.ReprEntryNative([text + "\n"])], None, "native")
    crash = code.ReprFileLocation(path, (line or 0) + 1, headline)
    return code.ReprExceptionInfo(reprtraceback=traceback, reprcrash=crash)


def append_to_failure(report: pytest.TestReport, text: str, title: str = "isolation") -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n{text}"


def failure_headline(report: pytest.TestReport) -> str:
    return str(getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longrepr))


def failed_subtests(item: pytest.Item, count: int | None = None) -> int:
    """Read, or set, the count by which pytest fails the test that holds them."""
    key = getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None)
    if key is None or key not in item.config.stash:
        return 0
    counts, identity = item.config.stash[key], getattr(item, "id", item.nodeid)
    if count is not None:
        counts[identity] = count
    return int(counts.get(identity, 0))


def is_subtest(report: pytest.TestReport) -> bool:
    """Of pytest's own, or of pytest-subtests."""
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def restore_subtest_parameters(report: pytest.TestReport, data: dict[str, Any]) -> None:
    """pytest quotes them once more on every hop."""
    if "_subtest.context" in data:
        object.__setattr__(report.context, "kwargs", dict(data["_subtest.context"]["kwargs"]))


def mark_shown_in_debugger(report: pytest.TestReport) -> None:
    report._pdbshown = True  # type: ignore[attr-defined]


def junit_writer(config: pytest.Config) -> Any:
    return config.stash.get(_private("junitxml").xml_key, None)


def is_junit_writer(plugin: object) -> bool:
    return isinstance(plugin, _private("junitxml").LogXML)


def suite_properties(config: pytest.Config) -> list[tuple[object, object]]:
    """What record_testsuite_property has been given."""
    return writer.global_properties if (writer := junit_writer(config)) else []


def junit_attributes(item: pytest.Item) -> tuple[tuple[str, str], ...]:
    """What record_xml_attribute has set for this item."""
    writer = junit_writer(item.config)
    if writer is None or "record_xml_attribute" not in fixture_names(item):
        return ()
    return tuple((str(name), str(value)) for name, value in writer.node_reporter(item.nodeid).attrs.items())


def add_to_junit(
    item: pytest.Item, attributes: Iterable[tuple[str, str]], of_suite: Iterable[tuple[str, str]]
) -> None:
    if writer := junit_writer(item.config):
        for name, value in attributes:
            writer.node_reporter(item.nodeid).add_attribute(name, value)
        for name, value in of_suite:
            writer.add_global_property(name, value)


def terminal_writer(config: pytest.Config) -> Any:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return getattr(reporter, "_tw", None)


def terminal_stream(config: pytest.Config) -> object:
    writer = terminal_writer(config)
    return writer and writer._file


@contextlib.contextmanager
def terminal_diverted(config: pytest.Config, stream: IO[str]) -> Iterator[None]:
    writer = terminal_writer(config)
    if writer is None:
        yield
        return
    usual, writer._file = writer._file, stream
    try:
        yield
    finally:
        writer._file = usual


def flush_terminal(config: pytest.Config) -> None:
    if writer := terminal_writer(config):
        with contextlib.suppress(ValueError):  # a test may have closed it
            writer.flush()


def withdraw_report(session: pytest.Session, report: pytest.TestReport, counted_as: str) -> None:
    """Take a report that was logged with the outcome `counted_as` out of pytest's own tallies."""
    session.testsfailed -= counted_as == "failed"
    stats = getattr(session.config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
    for category, counted in list(stats.items()):
        position = next((at for at in reversed(range(len(counted))) if counted[at] is report), None)
        if position is not None:
            del counted[position]
            if not counted:
                del stats[category]
