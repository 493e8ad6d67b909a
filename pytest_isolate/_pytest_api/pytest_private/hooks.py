"""Calling and intercepting hooks beneath pluggy's public interface."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import pluggy
import pytest

Impl = pluggy.HookImpl
HookExec = Callable[[str, Sequence[Impl], Any, bool], Any]


def intercept(hook: pluggy.HookCaller, replacement: HookExec) -> None:
    """Take every call of a hook, outside all of its wrappers."""
    hook._hookexec = replacement  # type: ignore[misc]


def catches_outcomes(frame: FrameType) -> bool:
    """Whether this is where pytest turns an exception in a phase of a test into a report."""
    return frame.f_code is pytest.CallInfo.from_call.__code__


def hook_executor(config: pytest.Config) -> HookExec:
    """Calls the given implementations, in pluggy's order: the last one first."""
    return config.pluginmanager._hookexec


def implementation(action: Callable[[], object], is_wrapper: bool = False) -> Impl:
    """Something that can stand among the implementations of any hook."""
    impl = copy.copy(_template(is_wrapper))
    impl.function = action  # type: ignore[misc]
    return impl


@functools.cache
def _template(is_wrapper: bool) -> Impl:
    class Holder:
        @pytest.hookimpl(wrapper=is_wrapper)
        def pytest_action(self) -> Iterator[None]:
            yield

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
