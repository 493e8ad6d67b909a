"""Plugins' set-up hooks, for a test whose wide fixtures the session has to build.

They come before those fixtures, so they run in the session. The child skips them, finishes the wrappers that
the session began, and runs the teardown hooks. What a set-up hook changed is then still in force in the
session, so the session finishes its wrappers and runs those plugins' teardown hooks too.
"""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from pytest_isolate._compat import phases, pytest_private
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

    def begin_wrappers(self) -> None:
        __tracebackhide__ = True
        for impl in reversed(self._wrappers):
            wrapper: Any = impl.function(*[self.item for _ in impl.argnames])
            next(wrapper)
            self._begun[impl] = wrapper

    def replacements(self) -> dict[Impl, Impl | None]:
        """What the child runs in place of each hook."""
        begun = {impl: _continuation(impl, wrapper) for impl, wrapper in self._begun.items()}
        return dict.fromkeys((*self.plain, *self._wrappers)) | begun

    def _teardown_hooks(self) -> list[Impl]:
        plugins = [
            impl.plugin
            for impl in (*self.plain, *self._wrappers)
            if pytest_private.package_of(impl) != "_pytest"
        ]
        impls = self.item.ihook.pytest_runtest_teardown.get_hookimpls()
        return [impl for impl in impls if any(impl.plugin is plugin for plugin in plugins)]

    def needs_undoing(self) -> bool:
        return bool(self._begun or self._teardown_hooks())

    def undo(self) -> None:
        """The child has run the teardown hooks too and reported any error, so here they raise none."""
        phases.call_teardown_hooks(self.item, self._end_wrappers, [*map(_silenced, self._teardown_hooks())])

    def _end_wrappers(self) -> None:
        begun, self._begun = self._begun, {}
        for impl, wrapper in reversed(begun.items()):
            with contextlib.suppress(*_OUTCOMES), contextlib.closing(wrapper):
                pytest_private.hook_executor(self.item.config)(
                    "pytest_runtest_setup", [_continuation(impl, wrapper)], {"item": self.item}, False
                )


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
