"""For each test, settled before any starts: its limits, and the process in which it runs."""

import bisect
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_isolate._model import marker, parsing
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Limits
from pytest_isolate._plugins import timeout
from pytest_isolate._pytest_api.pytest_private import Node
from pytest_isolate._sandbox import environment
from pytest_isolate._session.placement.sharing import Shared, Sharing, scope_node
from pytest_isolate._session.placement.ties import Place, Ties

if TYPE_CHECKING:
    from pytest_isolate._model.endpoints import Endpoint

_SCOPE_TYPES: dict[str, Node] = {"session": pytest.Session, "class": pytest.Class, "module": pytest.File}


class Plan(NamedTuple):
    """`node` is what the test's process lives for: the test itself, or the collector whose tests share it.

    A child that is placed `by_rule` starts from the state after collection, and builds all its fixtures.
    One that `inherits` has to be forked from the session as it is by then.
    """

    limits: Limits
    node: Node
    env: tuple[str, ...] = ()
    network: bool | None = None
    services: tuple["Endpoint", ...] = ()
    in_session: bool = False
    by_rule: bool = False
    inherits: bool = False
    insists_on_fork: bool = False
    reason: str = ""  # why it shares a process
    error: str = ""

    @property
    def scope(self) -> str:
        return next((scope for scope, kind in _SCOPE_TYPES.items() if isinstance(self.node, kind)), "test")

    def has_limits(self, limits: Limits) -> bool:
        """Apart from the timeout."""
        return _without_timeout(self.limits) == _without_timeout(limits)

    @property
    def child(self) -> tuple[object, ...]:
        """Equal for the tests that run in one child."""
        if self.by_rule:
            return (self.node,)
        return self.node, _without_timeout(self.limits), *self[2:6], self.error


def _without_timeout(limits: Limits) -> tuple[object, ...]:
    return limits.memory_bytes, limits.pids, limits.cpu_cores


class Planner:
    """`vet` raises BadValue for a request that the session cannot grant. It is None without a session."""

    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        vet: Callable[[marker.MarkerRequest], None] | None,
        is_unread: bool = False,
    ) -> None:
        self._config, self._policy, self._vet = config, policy, vet
        self._defaults = policy.limits
        if config.getoption("usepdb", False) or config.getoption("trace", False):
            self._defaults = dataclasses.replace(self._defaults, timeout_seconds=None)
        self._yields_to_plugin = not (is_unread or policy.gives("timeout"))
        self.has_session = vet is not None
        self.follows_rule = vet is not None and policy.scope == "auto"
        self._asks_scope_hook = vet is not None and not policy.names_scope
        self._ties = Ties()
        self._uniform: dict[Node, bool] = {}
        self._tests_of_child: dict[object, list[pytest.Item]] = {}
        self._members: dict[Node, list[pytest.Item]] = {}
        self.items: list[pytest.Item] = []
        self.positions: dict[pytest.Item, int] = {}
        self.plans: dict[pytest.Item, Plan | None] = {}  # None for a test that is not isolated

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(self._config)

    def enrol(self, items: Iterable[pytest.Item], needs_session: str = "") -> None:
        """`needs_session` says why a fork would not serve any of these tests, if that is so."""
        new = [item for item in dict.fromkeys(items) if item not in self.plans]
        for item in new:
            self.positions[item] = len(self.items)
            self.items.append(item)
            try:
                self.plans[item] = plan = self._as_asked(item)
            except BadValue as error:
                self.plans[item] = plan = Plan(self._defaults, item, error=str(error))
            if plan and not plan.by_rule and not plan.in_session and plan.node is not item:
                self._tests_of_child.setdefault(plan.child, []).append(item)
        self._members.clear()
        self._uniform.clear()
        if self.follows_rule:
            self._place(new, needs_session)
        elif self._vet and self._policy.scope != "session":
            self._find_heirs(new, lambda item: bool(needs_session or self._of_session(item)))
        else:
            self._find_heirs(new, lambda item: True)

    def _as_asked(self, item: pytest.Item) -> Plan | None:
        policy, hooks = self._policy, self._config.hook
        markers = [(mark.args, mark.kwargs) for mark in item.iter_markers("isolated")]
        if not markers and policy.mode is None:
            return None
        defaults = self._defaults_for(item)
        request = marker.MarkerRequest(defaults)
        if markers:
            request = marker.read(markers, defaults, str(item.config.rootpath))
        if markers and self._vet:
            self._vet(request)
        limits = request.limits
        if hooks.pytest_isolate_limits.get_hookimpls():
            limits = item.ihook.pytest_isolate_limits(item=item, limits=limits) or limits
            if not isinstance(limits, Limits):
                raise BadValue(f"pytest_isolate_limits must return a Limits or None, not {limits!r}")
        if self._asks_scope_hook and not markers and (chosen := self._ask_scope_hook(item)):
            reason = "" if chosen == "test" else "the hook pytest_isolate_scope"
            return Plan(limits, scope_node(item, chosen), in_session=chosen == "session", reason=reason)

        has_network = request.network is not None or bool(request.services)
        needs_fork = bool(request.scope or request.env or has_network)
        if self.follows_rule and not needs_fork:
            return Plan(limits, item, by_rule=True)
        scope = request.scope or ("test" if policy.scope == "auto" else policy.scope)
        has_own_limits = _without_timeout(limits) != _without_timeout(policy.limits)
        if not request.scope and scope == "session" and (markers or has_own_limits):
            if self._vet and not needs_fork and self.sharing.of(item):
                return Plan(limits, item.session, in_session=True)
            scope = "test"
        # The session carries the per-child limits only if the whole run asked for its scope.
        session_fits = policy.scope == "session" or not any(_without_timeout(limits))
        differs = has_own_limits or bool(request.env) or request.network is False
        return Plan(
            limits,
            scope_node(item, scope),
            request.env,
            request.network,
            request.services,
            in_session=scope == "session" and self._vet is not None and session_fits and not differs,
            insists_on_fork=bool(request.scope) or has_network or policy.names_scope,
            reason="the marker's scope" if request.scope not in (None, "test") else "",
        )

    def _defaults_for(self, item: pytest.Item) -> Limits:
        default = self._defaults.timeout_seconds
        seconds = timeout.outlasting(item, default) if default and self._yields_to_plugin else default
        return (
            self._defaults
            if seconds == default
            else dataclasses.replace(self._defaults, timeout_seconds=seconds)
        )

    def _ask_scope_hook(self, item: pytest.Item) -> str | None:
        if not self._config.hook.pytest_isolate_scope.get_hookimpls():
            return None
        chosen = item.ihook.pytest_isolate_scope(item=item)
        try:
            return None if chosen is None else parsing.word(str(chosen), parsing.SCOPES)
        except BadValue as error:
            raise BadValue(f"pytest_isolate_scope returned {chosen!r}: {error}, or None") from None

    def _place(self, items: list[pytest.Item], needs_session: str) -> None:
        found: dict[pytest.Item, tuple[list[Shared], Place | None]] = {}
        for item in items:
            if (plan := self.plans[item]) and not plan.error:
                reason = self.sharing.why_gathered(item) or needs_session
                place = Place(item.session, reason) if reason else None
                if plan.by_rule:
                    found[item] = self.sharing.of(item), place
                    self._ties.tie(*found[item])
                else:
                    found[item] = self._of_session(item), place
                    why = plan.reason or "a forked test that inherits their fixture"
                    self._ties.tie(found[item][0], Place(item.session, why))
        for item, (shared, place) in found.items():
            plan = self.plans[item]
            if plan and plan.by_rule:
                node, reason = place or (shared and self._ties.place_of(shared[0])) or Place(item)
                is_session = node is item.session
                self.plans[item] = Plan(plan.limits, node, in_session=is_session, by_rule=True, reason=reason)
        self._find_heirs(found, lambda item: any(found[item]))

    def _of_session(self, item: pytest.Item) -> list[Shared]:
        """What the session has to build for a test that the rule does not place."""
        plan = self.plans[item]
        assert plan is not None
        return [one for one in self.sharing.of(item) if not self.child_owns(plan, item, one.node)]

    def _find_heirs(self, items: Iterable[pytest.Item], inherits: Callable[[pytest.Item], bool]) -> None:
        asked = [
            (item, plan)
            for item in items
            if (plan := self.plans[item]) and not (plan.by_rule or plan.in_session)
        ]
        heirs = {plan.child for item, plan in asked if inherits(item)}
        for item, plan in asked:
            self.plans[item] = plan._replace(inherits=plan.child in heirs)

    def home_of(self, shared: Shared) -> Node | None:
        """The node of the process to which the rule has given it."""
        place = self._ties.place_of(shared)
        return place and place.node

    def child_owns(self, plan: Plan, item: pytest.Item, node: Node) -> bool:
        """Whether the child builds what is scoped to `node`: only if no other process needs it."""
        if node is item or plan.by_rule:
            return True
        if plan.node is item or plan.in_session or plan.node not in node.listchain():
            return False
        if not self._members:
            for test in self.items:
                for ancestor in test.listchain()[:-1]:
                    self._members.setdefault(ancestor, []).append(test)
        if node not in self._uniform:
            others = map(self.plans.get, self._members[node])
            self._uniform[node] = all(other and other.child == plan.child for other in others)
        return self._uniform[node]

    def sharing_after(self, plan: Plan, item: pytest.Item) -> list[pytest.Item]:
        """The later tests that run in the same child, where a scope was named for it."""
        tests = self._tests_of_child.get(plan.child, [])
        return tests[bisect.bisect(tests, self.positions[item], key=self.positions.__getitem__) :]

    def is_last_in_child(self, plan: Plan, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        if plan.node is item or nextitem is None or plan.node not in nextitem.listchain():
            return True
        return not plan.by_rule and self._tests_of_child[plan.child][-1] is item


def vet_against_session(
    policy: Policy, hidden: list[str], has_network: bool, request: marker.MarkerRequest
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
