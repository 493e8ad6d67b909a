"""The private names that we rely on. A pytest that lacks one is refused at start-up."""

import functools
import importlib
import sys
from typing import Any

import pytest

# Under a module, `Class.name` may be an attribute of the instances. Of `one|other`, either will do.
REQUIRED = {
    "pluggy": "HookCaller._hookexec PluginManager._hookexec HookImpl.function",
    "_pytest._code.code": """
        ReprExceptionInfo.reprcrash ReprExceptionInfo.addsection
        ReprTraceback ReprEntryNative ReprFileLocation
    """,
    "_pytest._io.terminalwriter": "TerminalWriter._file",
    "_pytest.assertion.rewrite": """
        get_cache_dir try_makedirs _rewrite_test _write_pyc assertstate_key PYC_TAIL
    """,
    "_pytest.capture": """
        CaptureManager._global_capturing CaptureManager.is_globally_capturing
        CaptureManager.read_global_capture MultiCapture.out MultiCapture.err FDCapture.snap FDCapture.tmpfile
    """,
    "_pytest.config": """
        _prepareconfig PytestPluginManager._importconftest Config._ensure_unconfigure Config._parser
        Config.known_args_namespace Config._inicfg|Config.inicfg
        Config._rootpath Config._inipath Config._inicache
    """,
    "_pytest.debugging": "_enter_pdb._pdbshown",
    "_pytest.fixtures": """
        get_scope_package FixtureDef._finalizers FixtureDef.cached_result FixtureDef.finish
        FixtureManager.getfixturedefs FixtureRequest._arg2fixturedefs FuncFixtureInfo.name2fixturedefs
        FixtureDef.argnames pytest_sessionstart._fixturemanager
        FixtureManager._arg2fixturedefs|FixtureManager._arg2node2fixturedefs
    """,
    "_pytest.junitxml": """
        xml_key LogXML.node_reporter LogXML.global_properties LogXML.add_global_property LogXML.logfile
        LogXML.suite_start _NodeReporter.attrs _NodeReporter.add_attribute
    """,
    "_pytest.logging": "caplog_records_key LoggingPlugin._log_cli_enabled",
    "_pytest.nodes": "Item._report_sections",
    "_pytest.python": """
        Function._initrequest Function._request Function._fixtureinfo Function.funcargs
        CallSpec._arg2scope|CallSpec2._arg2scope
    """,
    "_pytest.runner": """
        SetupState.setup SetupState.teardown_exact SetupState.stack pytest_sessionstart._setupstate
    """,
    "_pytest.skipping": "evaluate_skip_marks evaluate_xfail_marks xfailed_key",
    "_pytest.subtests": "failed_subtests_key SubtestReport.context",
    "_pytest.terminal": "TerminalReporter._tw TerminalReporter._session_start TerminalReporter.stats",
    "_pytest.threadexception": "thread_exceptions",
    "_pytest.timing": "Instant",
    "_pytest.tmpdir": """
        TempPathFactory._basetemp TempPathFactory._given_basetemp pytest_configure._tmp_path_factory
    """,
    "_pytest.unraisableexception": "unraisable_exceptions",
}
_FROM_PYTEST_9 = ("_pytest.subtests",)


def private_module(name: str) -> Any:
    return sys.modules.get(f"_pytest.{name}") or importlib.import_module(f"_pytest.{name}")


@functools.cache
def attribute_names(owner: Any) -> frozenset[str]:
    """The names that a function mentions, or that pytest's own part of a class does."""
    if code := getattr(owner, "__code__", None):
        return frozenset((*code.co_names, *(one for one in code.co_consts if isinstance(one, str))))
    own = [vars(base) for base in owner.__mro__ if base.__module__.startswith(("_pytest", "pluggy"))]
    codes = (getattr(member, "__code__", None) for members in own for member in members.values())
    return frozenset().union(*own, *(code.co_names for code in codes if code))


def _exists(module: object, name: str) -> bool:
    first, _, attribute = name.partition(".")
    owner = getattr(module, "__dict__", {}).get(first)
    return owner is not None and (not attribute or attribute in attribute_names(owner))


def misfits() -> list[str]:
    missing: list[str] = []
    for module_name, names in REQUIRED.items():
        if module_name in _FROM_PYTEST_9 and pytest.version_tuple < (9,):
            continue
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            module = None
        absent = (name for name in names.split() if not any(_exists(module, one) for one in name.split("|")))
        missing += (f"{module_name}.{name}" for name in absent)
    return missing
