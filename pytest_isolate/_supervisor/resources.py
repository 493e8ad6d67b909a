"""Memory, tasks and CPU for one run: by cgroup where there is one, else by the watchdog or an rlimit.

The sandboxes of a run share these.
"""

import dataclasses

from pytest_isolate._linux import host, processes, rlimits
from pytest_isolate._linux.cgroups import discovery, enforcement
from pytest_isolate._linux.cgroups.base import Cgroup, Tree
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.levels import RESOURCES, Mechanism
from pytest_isolate._model.options import Policy
from pytest_isolate._model.results import Limits

DEFAULT_MEMORY_SHARE = 0.8


def default_memory_bytes() -> int:
    inherited = discovery.inherited_limits(discovery.positions() if host.is_linux() else {})
    return int(min(host.physical_memory_bytes(), inherited.memory_bytes or 2**62) * DEFAULT_MEMORY_SHARE)


class ResourceLimits:
    def __init__(self, policy: Policy) -> None:
        positions = discovery.positions() if host.is_linux() else {}
        memory_bytes = policy.ceilings.memory_bytes or default_memory_bytes()
        self.ceilings = dataclasses.replace(policy.ceilings, memory_bytes=memory_bytes)
        self.tree: Tree | None = None
        self._serial = 0
        try:
            self.tree = discovery.open_tree(policy.cgroup, positions)
            enforcement.check(self.tree.root)
            self.tree.root.set_limits(self.ceilings)
            missing = self.tree.missing
        except (Unavailable, OSError) as error:
            self.close()
            if isinstance(error, OSError):
                error = Unavailable(f"cannot set a cgroup limit: {host.explain(error)}")
            missing = dict.fromkeys(RESOURCES, error)
        self.mechanisms = {name: self._mechanism(name, missing.get(name), policy) for name in RESOURCES}

    def _mechanism(self, name: str, missing: Unavailable | None, policy: Policy) -> Mechanism:
        if missing is None and self.tree:
            gap = self.tree.root.swap_gap() if name == "memory" else ()
            reason, remedy = gap or ("", "")
            return Mechanism(self.tree.root.mechanism, reason, remedy)
        assert missing is not None
        if name != "cpu" and processes.has_own_proc():
            return Mechanism("watchdog", missing.reason, missing.remedy)
        if name == "memory" and not rlimits.holds_memory():
            return Mechanism("none", f"{missing.reason}, and rlimits do not hold memory here", missing.remedy)
        if name == "pids" and not rlimits.holds_pids():
            return Mechanism("none", f"{missing.reason}, and RLIMIT_NPROC spares root", missing.remedy)
        if name == "cpu" and not policy.limits.timeout_seconds:
            return Mechanism("none", f"{missing.reason}, and RLIMIT_CPU needs a timeout", missing.remedy)
        return Mechanism("rlimit", missing.reason, missing.remedy)

    def new_cgroup(self, role: str, limits: Limits) -> Cgroup | None:
        if self.tree is None:
            return None
        self._serial += 1
        return self.tree.root.make_child(f"{role}-{self._serial}", limits)

    def held_by(self, mechanism: str, limits: Limits) -> Limits:
        """Those of the limits on memory and tasks that are left to `mechanism`."""
        memory, pids = (self.mechanisms[name].name == mechanism for name in ("memory", "pids"))
        return Limits(limits.memory_bytes if memory else None, limits.pids if pids else None)

    def needs_watchdog(self) -> bool:
        return any(held.name == "watchdog" for held in self.mechanisms.values())

    def apply_rlimits(self) -> None:
        """In the session: set the ceilings that no cgroup holds."""
        rlimits.apply(self.held_by("rlimit", self.ceilings), ["memory", "pids"])
        if self.needs_watchdog():
            rlimits.set_backstop(self.held_by("watchdog", self.ceilings))

    def close(self) -> None:
        tree, self.tree = self.tree, None
        if tree:
            tree.close()
