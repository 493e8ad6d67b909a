"""Plugins' set-up hooks, for a test whose wide fixtures the session has to build.

They come before those fixtures, so they run in the session. The child skips them, finishes the wrappers that
the session began, and runs the teardown hooks. What a set-up hook changed is then still in force in the
session, so the session finishes its wrappers and runs its teardown hook too, and discards what they gather.
"""

import contextlib
import os
import socket
from collections.abc import Generator
from types import MappingProxyType
from typing import Any

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._compat.pytest_private import Impl

_Wrapper = Generator[None, Any, Any]
_OUTCOMES = (Exception, pytest.fail.Exception, pytest.skip.Exception)


class SetUpHooks:
    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        impls = item.ihook.pytest_runtest_setup.get_hookimpls()
        # pluggy calls the last one first, so these precede pytest's own, which sets up fixtures.
        earlier = impls[next(at for at, impl in enumerate(impls) if impl.plugin_name == "runner") + 1 :]
        self.plain = [impl for impl in earlier if not pytest_private.is_wrapper(impl)]
        self._wrappers = [
            impl
            for impl in earlier
            if pytest_private.is_wrapper(impl) and pytest_private.package_of(impl) != "_pytest"
        ]
        self._begun: dict[Impl, _Wrapper] = {}
        self._before: dict[Impl, object] = {}
        self._changed: list[Impl] = []
        self._globals_before: dict[Impl, dict[str, object]] = {}
        self._rebound: list[tuple[Impl, str, object]] = []

    def begin_wrappers(self) -> None:
        __tracebackhide__ = True
        paired = (impl for impl in self.plain if hasattr(impl.plugin, "pytest_runtest_teardown"))
        self._before = {impl: _footprint(impl) for impl in (*paired, *self._wrappers)}
        self._globals_before = {impl: dict(_globals(impl)) for impl in self._before}
        for impl in reversed(self._wrappers):
            wrapper: Any = impl.function(*[self.item for _ in impl.argnames])
            next(wrapper)
            self._begun[impl] = wrapper

    def note_changes(self) -> None:
        """Call before any fixture has run."""
        self._changed += (
            impl for impl, before in self._before.items() if before is None or _footprint(impl) != before
        )
        self._rebound += (
            (impl, name, value)
            for impl, before in self._globals_before.items()
            for name, value in _globals(impl).items()
            if before.get(name) is None and value is not None
        )
        self._before, self._globals_before = {}, {}

    def replacements(self) -> dict[Impl, Impl | None]:
        """What the child runs in place of each hook."""
        begun = {impl: _continuation(impl, wrapper) for impl, wrapper in self._begun.items()}
        return dict.fromkeys((*self.plain, *self._wrappers)) | begun

    def has_changed_something(self) -> bool:
        return bool(self._changed or self._begun)

    def is_still_in_collector(self) -> bool:
        """A plugin may track the current class or module, and undo its work only at the end of it."""
        self._changed = [impl for impl, name, value in self._rebound if _globals(impl).get(name) is value]
        return bool(self._changed)

    def end_wrappers(self) -> None:
        begun, self._begun = self._begun, {}
        for impl, wrapper in reversed(begun.items()):
            with contextlib.suppress(*_OUTCOMES), contextlib.closing(wrapper):
                if impl in self._changed:
                    pytest_private.hook_executor(self.item.config)(
                        "pytest_runtest_setup", [_continuation(impl, wrapper)], {"item": self.item}, False
                    )

    def teardown_hooks(self) -> list[Impl]:
        """The child has run them too and reported any error, so here they raise none."""
        plugins = [impl.plugin for impl in self._changed]
        impls = self.item.ihook.pytest_runtest_teardown.get_hookimpls()
        return [_silenced(impl) for impl in impls if any(impl.plugin is plugin for plugin in plugins)]


def _continuation(impl: Impl, wrapper: _Wrapper) -> Impl:
    """The second half of a wrapper that has reached its `yield`."""

    def resume(*_: object) -> _Wrapper:
        __tracebackhide__ = True
        try:
            try:
                result = yield
            except BaseException as error:
                wrapper.throw(error)
            else:
                wrapper.send(result)
        except StopIteration as stop:
            return stop.value

    return pytest_private.with_function(impl, resume)


def _silenced(impl: Impl) -> Impl:
    def call(*arguments: object) -> None:
        with contextlib.suppress(*_OUTCOMES):
            impl.function(*arguments)

    def wrap(*arguments: object) -> _Wrapper:
        wrapper: Any = impl.function(*arguments)
        with contextlib.suppress(*_OUTCOMES):
            next(wrapper)
        result = None
        try:
            result = yield
            return result
        finally:
            with contextlib.suppress(*_OUTCOMES):
                wrapper.send(result)

    return pytest_private.with_function(impl, wrap if pytest_private.is_wrapper(impl) else call)


def _globals(impl: Impl) -> dict[str, object]:
    return getattr(impl.function, "__globals__", {})


def _footprint(impl: Impl) -> object:
    """Enough of what a conftest can reach to tell whether it has changed something, or None for a plugin.

    A conftest's teardown hook may well write a file, so it is not run twice without need.
    """
    if not impl.plugin_name.endswith("conftest.py"):
        return None

    # The standard streams change with capture, not with the hook.
    def identify(value: Any, depth: int) -> object:
        members = value if type(value) is dict else _attributes(value) if depth else None
        if isinstance(members, dict | MappingProxyType):
            named = [(key, entry) for key, entry in members.items() if not str(key).startswith(("__", "std"))]
            return id(value), [
                (id(key), identify(entry, depth - 1) if depth else id(entry)) for key, entry in named
            ]
        return [*map(id, value)] if type(value) in (list, set) else id(value)

    # A conftest may have imported its hooks from another module, whose globals they then use.
    namespaces = (vars(impl.plugin), _globals(impl))
    reached = [value for names in namespaces for name, value in names.items() if not name.startswith("__")]
    return [identify(value, 1) for value in reached], dict(os.environ), os.getcwd(), id(socket.socket)


def _attributes(value: object) -> object:
    """Without waking a lazy proxy, as getattr would."""
    with contextlib.suppress(AttributeError, TypeError):
        return vars(value) if type(value) is type else object.__getattribute__(value, "__dict__")
    return None
