"""Finding where a plugin keeps its state, from the names that the code of its hooks mentions."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from pytest_isolate._compat import known_plugins
from pytest_isolate._compat.pytest_private import Impl

# These run in a child. The first kind prepares it, and the second learns how its test did.
_PREPARING_HOOKS = """
    pytest_runtest_setup pytest_runtest_call pytest_runtest_teardown pytest_pyfunc_call
    pytest_fixture_setup pytest_fixture_post_finalizer
"""
_OUTCOME_HOOKS = "pytest_runtest_makereport pytest_exception_interact pytest_assertion_pass"
_REPORTING_HOOKS = """
    pytest_runtest_protocol pytest_runtest_logreport pytest_runtest_logfinish pytest_report_teststatus
    pytest_runtestloop pytest_sessionfinish pytest_terminal_summary pytest_unconfigure
"""
# A hook that calls into a large library reaches all of it, and what tests do to that is no plugin's state.
MAX_FUNCTIONS_FOLLOWED = 40
_STDLIB = os.path.dirname(os.__file__)


@dataclasses.dataclass
class Plugin:
    """`namespaces` are the modules' globals and the classes in which its hooks may look up a name."""

    name: str
    instance: object
    packages: set[str] = dataclasses.field(default_factory=set)
    namespaces: dict[int, dict[str, Any] | type] = dataclasses.field(default_factory=dict)
    closures: dict[str, object] = dataclasses.field(default_factory=dict)
    preparing_names: set[str] = dataclasses.field(default_factory=set)
    outcome_names: set[str] = dataclasses.field(default_factory=set)
    reporting_names: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Only for when discovery is over."""
        mentioned = self.preparing_names | self.outcome_names | self.reporting_names
        return frozenset(name for name in mentioned if not (name.startswith("__") and name.endswith("__")))

    def is_read_later(self, name: object) -> bool:
        return name in self.reporting_names or (name in self.outcome_names and name in self.preparing_names)

    def only_prepares_with(self, name: object) -> bool:
        """A flag such as `is_patched` is true of one process only."""
        return name in self.preparing_names and not (
            name in self.outcome_names or name in self.reporting_names
        )

    def owns(self, module_name: object) -> bool:
        """Its own package, and the project's code."""
        if str(module_name).partition(".")[0] in self.packages:
            return True
        file = getattr(sys.modules.get(str(module_name)), "__file__", None)
        is_installed = not file or file.startswith(_STDLIB) or "-packages/" in file
        return not is_installed and not known_plugins.keeps_nothing(str(module_name))


def unknown_plugins(config: pytest.Config) -> list[Plugin]:
    """Those that may gather something in a child."""
    found: dict[int, Plugin] = {}
    for hooks, kind in (
        (_PREPARING_HOOKS, "preparing_names"),
        (_OUTCOME_HOOKS, "outcome_names"),
        (_REPORTING_HOOKS, "reporting_names"),
    ):
        for impl in _implementations(config, hooks):
            function = inspect.unwrap(getattr(impl.function, "__func__", impl.function))
            if isinstance(function, FunctionType) and not known_plugins.keeps_nothing(function.__module__):
                plugin = found.setdefault(id(impl.plugin), Plugin(_name_of(config, impl), impl.plugin))
                plugin.packages.add(function.__module__.partition(".")[0])
                getattr(plugin, kind).update(_follow(function, plugin))
    # What one object of a package gathers, another may report.
    for plugin, other in itertools.permutations(found.values(), 2):
        if plugin.packages & other.packages:
            plugin.reporting_names |= other.reporting_names
    return list(found.values())


def _implementations(config: pytest.Config, hooks: str) -> Iterator[Impl]:
    for hook in hooks.split():
        yield from getattr(config.hook, hook).get_hookimpls()


def _name_of(config: pytest.Config, impl: Impl) -> str:
    if isinstance(impl.plugin, ModuleType):
        return impl.plugin_name.removeprefix(f"{config.rootpath}/")
    return f"{type(impl.plugin).__module__}.{type(impl.plugin).__name__}"


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # for getattr and setattr
            yield constant


def _follow(hook: FunctionType, plugin: Plugin) -> set[str]:
    """The names in a hook, and in the plugin's own functions and methods that it may call."""
    names: set[str] = set()
    seen: set[FunctionType] = set()
    waiting = [hook]
    if not isinstance(plugin.instance, ModuleType):
        _add_class(type(plugin.instance), plugin)
    while waiting:
        for function in waiting:
            seen.add(function)
            names.update(_mentioned(function.__code__))
            plugin.namespaces[id(function.__globals__)] = function.__globals__
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it is still empty
                    plugin.closures[name] = cell.cell_contents
        waiting = [function for function in _reachable_functions(names, plugin) if function not in seen]
        if len(seen) + len(waiting) > MAX_FUNCTIONS_FOLLOWED:
            waiting = [function for function in waiting if _is_beside(function, hook)]
    return names


def _is_beside(function: FunctionType, hook: FunctionType) -> bool:
    """In the hook's module, or in its package. A conftest's package may be the whole project."""
    package = None if hook.__module__.endswith("conftest") else hook.__globals__.get("__package__")
    is_in_package = bool(package) and f"{function.__module__}.".startswith(f"{package}.")
    return is_in_package or function.__globals__ is hook.__globals__


def _reachable_functions(names: set[str], plugin: Plugin) -> set[FunctionType]:
    functions, known = set(), -1
    while known != len(plugin.namespaces):
        known = len(plugin.namespaces)
        for namespace in list(plugin.namespaces.values()):
            members = vars(namespace) if isinstance(namespace, type) else namespace
            for value in (members[name] for name in names & members.keys()):
                # By type(), as isinstance would wake a lazy proxy.
                kind = type(value)
                value = value.__func__ if kind in (classmethod, staticmethod) else value
                if type(value) is FunctionType:
                    functions |= {value} if plugin.owns(value.__module__) else set()
                elif kind is not ModuleType:
                    _add_class(value if issubclass(kind, type) else kind, plugin)
                elif plugin.owns(value.__name__):
                    plugin.namespaces[id(vars(value))] = vars(value)
    return functions


def _add_class(kind: type, plugin: Plugin) -> None:
    plugin.namespaces |= {id(base): base for base in kind.__mro__ if plugin.owns(base.__module__)}
