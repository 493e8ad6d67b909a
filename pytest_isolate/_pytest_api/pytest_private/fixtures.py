"""pytest's fixtures, and the state of their set-up."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from pytest_isolate._pytest_api.pytest_private.required import private_module

Node = Any  # pytest exports no name for the common base of items and collectors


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
    if name == "request":
        return ()
    known = item._fixtureinfo.name2fixturedefs.get(name)  # type: ignore[attr-defined]
    return known or item.session._fixturemanager.getfixturedefs(name, item) or ()


def visible_fixtures(node: Node) -> list[pytest.FixtureDef[Any]]:
    manager = node.session._fixturemanager
    tables = ("_arg2fixturedefs", "_arg2node2fixturedefs", "_arg2nodeid2fixturedefs")
    names = dict.fromkeys(name for table in tables for name in getattr(manager, table, ()))
    return [fixture for name in names for fixture in manager.getfixturedefs(name, node) or ()]


def fixture_closure(item: pytest.Item) -> object:
    """The same object for all tests that differ only in their parameters, or None if it takes no fixtures."""
    return getattr(item, "_fixtureinfo", None)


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
    return private_module("fixtures").get_scope_package(item, fixture) or item.session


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
    skipping = private_module("skipping")
    try:
        expected = skipping.evaluate_xfail_marks(item)
        return bool(skipping.evaluate_skip_marks(item) or (expected and not expected.run))
    except (Exception, pytest.fail.Exception):
        return True


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of an xfail that holds and names no exception, which is what can excuse a crash."""
    skipping = private_module("skipping")
    try:
        expected = item.stash.get(skipping.xfailed_key, None) or skipping.evaluate_xfail_marks(item)
    except (Exception, pytest.fail.Exception):
        return None
    if expected is None or expected.raises is not None or item.config.getoption("runxfail", False):
        return None
    return str(expected.reason)
