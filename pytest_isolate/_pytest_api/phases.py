"""Running part of a test's set-up or teardown apart from the rest, with pytest's capture and logging."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import pytest

from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._pytest_api.pytest_private import Impl

_CAPTURING_PLUGINS = ("capturemanager", "logging-plugin")
_EXCEPTION_PLUGINS = ("unraisableexception", "threadexception")
_TIMING = ("_pytest", "pytest_timeout")
_T = TypeVar("_T")
_ENDS_THE_RUN = (pytest.exit.Exception, KeyboardInterrupt)


def _captured(item: pytest.Item, hook_name: str, steps: list[Impl], **arguments: object) -> None:
    __tracebackhide__ = True
    impls = getattr(item.config.hook, hook_name).get_hookimpls()
    capturing = [impl for impl in impls if impl.plugin_name in _CAPTURING_PLUGINS]
    pytest_private.hook_executor(item.config)(
        hook_name, [*steps, *capturing], {"item": item, **arguments}, False
    )


def set_up(item: pytest.Item, hooks: list[Impl], action: Callable[[], None]) -> pytest.CallInfo[None]:
    """Call `hooks`, which are implementations of pytest_runtest_setup, and then `action`."""
    steps = [pytest_private.implementation(action), *hooks]
    return pytest.CallInfo.from_call(
        lambda: _captured(item, "pytest_runtest_setup", steps), "setup", _ENDS_THE_RUN
    )


def tear_down(item: pytest.Item, action: Callable[[], None]) -> pytest.TestReport:
    """Returns a report that is still to be merged into the test's own."""
    pytest_private.take_sections(item)
    pytest_private.prepare_log_capture(item)
    hook = item.config.hook.pytest_runtest_teardown
    steps = [impl for impl in hook.get_hookimpls() if impl.plugin_name in _EXCEPTION_PLUGINS]
    steps.append(pytest_private.implementation(action))
    call = pytest.CallInfo.from_call(
        lambda: _captured(item, "pytest_runtest_teardown", steps, nextitem=None), "teardown", _ENDS_THE_RUN
    )
    # Other plugins have seen this test's teardown already, and expect the state that they left in its child.
    impls = [
        impl for impl in item.config.hook.pytest_runtest_makereport.get_hookimpls() if _makes_outcomes(impl)
    ]
    report: pytest.TestReport = pytest_private.hook_executor(item.config)(
        "pytest_runtest_makereport", impls, {"item": item, "call": call}, True
    )
    pytest_private.take_sections(item)
    return report


def within_protocol(item: pytest.Item, action: Callable[[], _T]) -> _T:
    """Under the warning filters and timers that the test itself has."""
    __tracebackhide__ = True
    impls = item.config.hook.pytest_runtest_protocol.get_hookimpls()
    wrappers = [
        impl
        for impl in impls
        if pytest_private.is_wrapper(impl) and pytest_private.package_of(impl) in _TIMING
    ]
    step = pytest_private.implementation(lambda: [action()])
    results: list[_T] = pytest_private.hook_executor(item.config)(
        "pytest_runtest_protocol", [step, *wrappers], {"item": item, "nextitem": None}, True
    )
    return results[0]


def _set_current_test(value: str | None) -> None:
    if value is None:
        os.environ.pop("PYTEST_CURRENT_TEST", None)
    else:
        os.environ["PYTEST_CURRENT_TEST"] = value


@contextlib.contextmanager
def current_test(item: pytest.Item, when: str) -> Iterator[None]:
    _set_current_test(f"{item.nodeid} ({when})".replace("\0", "(null)"))
    try:
        yield
    finally:
        _set_current_test(None)


def tear_down_to(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.TestReport:
    """Finalise, in this process, what pytest would finalise between these two tests."""

    def finalise() -> None:
        __tracebackhide__ = True
        with current_test(item, "teardown"):
            pytest_private.tear_down_to(item.session, nextitem)

    return tear_down(item, finalise)


def call_teardown_hooks(item: pytest.Item, first: Callable[[], None], hooks: list[Impl]) -> None:
    """As after the last test, with no fixtures, and with their output thrown away."""
    for steps in ([pytest_private.implementation(first)], hooks):
        pytest_private.prepare_log_capture(item)
        _captured(item, "pytest_runtest_teardown", steps, nextitem=None)
    pytest_private.take_sections(item)


def _makes_outcomes(impl: Impl) -> bool:
    return impl.plugin_name in ("runner", "skipping")


def run_all(finalizers: list[Callable[[], object]]) -> None:
    """Last first. One that fails does not stop the others."""
    __tracebackhide__ = True
    errors: list[BaseException] = []
    while finalizers:
        try:
            finalizers.pop()()
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            errors.append(error)
    if errors:
        raise (
            errors[0] if len(errors) == 1 else BaseExceptionGroup("errors during test teardown", errors[::-1])
        )
