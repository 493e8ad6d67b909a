"""For each test: its limits, the child that it shares, and which fixtures that child builds."""

import dataclasses
import functools
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_isolate._compat import stateful_plugins
from pytest_isolate._compat.pytest_private import Node
from pytest_isolate._compat.stateful_plugins import StatefulPlugins
from pytest_isolate._model import marker, parsing
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Limits
from pytest_isolate._sandbox import environment

if TYPE_CHECKING:
    from pytest_isolate._model.endpoints import Endpoint

_SCOPE_TYPES: dict[str, Node] = {"class": pytest.Class, "module": pytest.File}


class Plan(NamedTuple):
    """`node` is what the child lives for: the test itself, or the collector whose tests share it."""

    limits: Limits
    node: Node
    env: tuple[str, ...] = ()
    network: bool | None = None
    in_session: bool = False
    error: str = ""
    services: tuple["Endpoint", ...] = ()
    may_move: bool = False
    moved_for: str = ""

    @property
    def scope(self) -> str:
        kinds = (("session", pytest.Session), *_SCOPE_TYPES.items())
        return next((scope for scope, kind in kinds if isinstance(self.node, kind)), "test")

    def has_terms_of(self, other: "Plan | None") -> bool:
        """Whether a child that was made for one would do for the other."""
        if other is None:
            return False
        return _without_timeout(other.limits) == _without_timeout(self.limits) and other[2:] == self[2:]

    def can_share_with(self, other: "Plan | None") -> bool:
        return other is not None and other.node is self.node and self.has_terms_of(other)


def _without_timeout(limits: Limits) -> tuple[object, ...]:
    return limits.memory_bytes, limits.pids, limits.cpu_cores


def scope_node(item: pytest.Item, scope: str) -> Node:
    if scope == "session":
        return item.session
    return (scope in _SCOPE_TYPES and item.getparent(_SCOPE_TYPES[scope])) or item


class Planner:
    """`vet` raises BadValue for a request that the session cannot grant. It is None without a session."""

    def __init__(
        self, config: pytest.Config, policy: Policy, vet: Callable[[marker.Request], None] | None
    ) -> None:
        self._policy, self._vet = policy, vet
        self._defaults = policy.limits
        if config.getoption("usepdb", False) or config.getoption("trace", False):
            self._defaults = dataclasses.replace(self._defaults, timeout_seconds=None)
        self._config = config
        self._scope_hook = config.hook.pytest_isolate_scope
        self._limits_hook = config.hook.pytest_isolate_limits
        self._plans: dict[pytest.Item, Plan | None] = {}
        self._members: dict[Node, list[pytest.Item]] = {}
        self._uniform: dict[Node, bool] = {}
        self._positions: dict[pytest.Item, int] = {}
        self.items: list[pytest.Item] = []

    @functools.cached_property
    def stateful_plugins(self) -> StatefulPlugins:
        """Not before collection has ended, as a conftest may load one."""
        plugins = StatefulPlugins(self._config)
        if plugins.active:
            self._config.pluginmanager.register(plugins)
        return plugins

    def enrol(self, items: list[pytest.Item]) -> None:
        for item in items:
            self._positions[item] = len(self.items)
            self.items.append(item)
        self._members.clear()
        self._uniform.clear()

    def knows(self, item: pytest.Item) -> bool:
        return item in self._positions

    def position(self, item: pytest.Item) -> int:
        return self._positions[item]

    def after(self, item: pytest.Item) -> pytest.Item | None:
        following = self._positions[item] + 1
        return self.items[following] if following < len(self.items) else None

    def plan(self, item: pytest.Item) -> Plan | None:
        """None for a test that is not isolated."""
        if item not in self._plans:
            try:
                self._plans[item] = self._make_plan(item)
            except BadValue as error:
                self._plans[item] = Plan(self._defaults, item, error=str(error))
        return self._plans[item]

    def _make_plan(self, item: pytest.Item) -> Plan | None:
        policy = self._policy
        markers = [(mark.args, mark.kwargs) for mark in item.iter_markers("isolated")]
        if not markers and policy.mode is None:
            return None
        request = (
            marker.read(markers, self._defaults, str(item.config.rootpath))
            if markers
            else marker.Request(self._defaults)
        )
        if markers and self._vet:
            self._vet(request)
        limits = request.limits
        if self._limits_hook.get_hookimpls():
            limits = item.ihook.pytest_isolate_limits(item=item, limits=limits) or limits
            if not isinstance(limits, Limits):
                raise BadValue(f"pytest_isolate_limits must return a Limits or None, not {limits!r}")
        if self._vet and not markers and not policy.gives("scope"):
            return self._plan_with_no_scope_named(item, limits)
        differs = bool(request.env) or request.network is False
        if limits is not self._defaults:
            differs |= _without_timeout(limits) != _without_timeout(policy.limits)
        scope = request.scope or (
            "test" if policy.scope == "session" and (markers or differs) else policy.scope
        )
        # The session carries the per-child limits only if the whole run asked for its scope.
        session_fits = policy.scope == "session" or not any(_without_timeout(limits))
        in_session = scope == "session" and self._vet is not None and session_fits and not differs
        return Plan(
            limits,
            scope_node(item, scope),
            request.env,
            request.network,
            in_session,
            services=request.services,
        )

    def _plan_with_no_scope_named(self, item: pytest.Item, limits: Limits) -> Plan:
        plugins = self.stateful_plugins
        chosen = item.ihook.pytest_isolate_scope(item=item) if self._scope_hook.get_hookimpls() else None
        if chosen is None:
            return Plan(limits, item, may_move=True)
        try:
            scope = parsing.word(str(chosen), parsing.SCOPES)
        except BadValue as error:
            raise BadValue(f"pytest_isolate_scope returned {chosen!r}: {error}, or None") from None
        if scope != "session":
            return Plan(limits, scope_node(item, scope))
        names = plugins.used_by(item)
        why = stateful_plugins.reason(names) if names else "pytest_isolate_scope asked for that"
        return Plan(limits, item.session, in_session=True, moved_for=why)

    def _tests_under(self, node: Node) -> list[pytest.Item]:
        if not self._members:
            for item in self.items:
                for ancestor in item.listchain()[:-1]:
                    self._members.setdefault(ancestor, []).append(item)
        return self._members.get(node, [])

    def child_owns(self, plan: Plan, item: pytest.Item, node: Node) -> bool:
        """Whether the child builds what is scoped to `node`: only if no other process needs it."""
        if node is item:
            return True
        if plan.node is item or plan.node not in node.listchain():
            return False
        if node not in self._uniform:
            self._uniform[node] = all(
                plan.can_share_with(self.plan(test)) for test in self._tests_under(node)
            )
        return self._uniform[node]

    def sharing_after(self, plan: Plan, item: pytest.Item, most: int | None = None) -> list[pytest.Item]:
        """The later tests that run in the same child."""
        sharing: list[pytest.Item] = []
        later = self.after(item) if plan.node is not item else None
        while later is not None and len(sharing) != most and plan.node in later.listchain():
            if plan.can_share_with(self.plan(later)):
                sharing.append(later)
            later = self.after(later)
        return sharing


def vet_against_session(
    policy: Policy, hidden: list[str], has_network: bool, request: marker.Request
) -> None:
    """A marker cannot widen the walls, so asking for more is an error that names the flag."""
    if request.network and not has_network:
        raise BadValue(
            "this test asks for network=True, but the session has none; pass --isolate-network=host"
        )
    for service in request.services:
        if not has_network and not service.is_within(policy.allow):
            raise BadValue(
                f"this test asks for {service}, which the session lacks; pass --isolate-allow={service}"
            )
    for entry in request.env:
        if "=" in entry or entry in os.environ:
            continue
        is_glob = any(character in entry for character in "*?[")
        if any(fnmatchcase(name, entry) for name in hidden) or not (
            is_glob or environment.is_allowed(entry, policy.env)
        ):
            raise BadValue(
                f"this test asks for the variable {entry}, which the session lacks; "
                f"pass --isolate-env={entry}"
            )
