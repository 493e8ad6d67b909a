"""pytest's start-up, configuration and byte code."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_isolate._pytest_api.pytest_private.reports import junit_writer
from pytest_isolate._pytest_api.pytest_private.required import private_module


def raw_ini(config: pytest.Config, key: str) -> object:
    """The value as written, as getini refuses a TOML number for a key that also takes text."""
    private: Any = config
    if hasattr(config, "_inicfg") or not hasattr(config, "_get_override_ini_value"):
        value = (private._inicfg if hasattr(config, "_inicfg") else private.inicfg).get(key)
        return getattr(value, "value", value)
    override = private._get_override_ini_value(key)
    return private.inicfg.get(key) if override is None else override


def raw_ini_values(config: pytest.Config) -> dict[str, object]:
    """Of every key in the config file, also those that a conftest is yet to define."""
    private: Any = config
    return {
        key: raw_ini(config, key)
        for key in (private._inicfg if hasattr(config, "_inicfg") else private.inicfg)
    }


def set_ini(config: pytest.Config, key: str, value: object) -> None:
    config._inicache[key] = value


def parse_known_again(config: pytest.Config, arguments: list[str]) -> None:
    known = config._parser.parse_known_args(arguments, namespace=copy.copy(config.option))
    config.known_args_namespace.file_or_dir = known.file_or_dir


def relocate(
    config: pytest.Config,
    arguments: list[str],
    move: Callable[[str], str],
    move_arguments: Callable[[list[str]], list[str]],
) -> None:
    """Before any conftest, make it as if pytest had been started in another folder."""
    private: Any = config
    started, cut = config.invocation_params, config.known_args_namespace.confcutdir
    private._rootpath = Path(move(str(config.rootpath)))
    private._inipath = config.inipath and Path(move(str(config.inipath)))
    private._inicache.clear()
    config.invocation_params = dataclasses.replace(
        started, dir=Path(move(str(started.dir))), args=tuple(move_arguments([*map(str, started.args)]))
    )
    arguments[:] = move_arguments(arguments)
    known = config._parser.parse_known_args(arguments, namespace=copy.copy(config.option))
    known.confcutdir = move(str(started.dir / cut))
    config.known_args_namespace = known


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

    private_module("config")._prepareconfig = fail
    return int(pytest.main([]))


def cache_rewritten(config: pytest.Config, source: str) -> None:
    """Store a module as pytest's assertion rewriting would, without running it."""
    rewrite, path = private_module("assertion.rewrite"), Path(source)
    folder = rewrite.get_cache_dir(path)
    if rewrite.try_makedirs(folder):
        *stamps, code = rewrite._rewrite_test(path, config)
        state = config.stash[rewrite.assertstate_key]
        rewrite._write_pyc(state, code, *stamps, folder / (path.name[:-3] + rewrite.PYC_TAIL))


def rewritten_cache(source: str) -> Path:
    rewrite, path = private_module("assertion.rewrite"), Path(source)
    return Path(rewrite.get_cache_dir(path), path.name[:-3] + rewrite.PYC_TAIL)


def now() -> object:
    return private_module("timing").Instant()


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
