"""What `run` does unless it is told otherwise. These are meant for code that nobody has read."""

import os

from pytest_isolate._model import levels, options
from pytest_isolate._model.options import Policy
from pytest_isolate._sandbox import environment
from pytest_isolate._sandbox.files import outputs

OUTPUT_BYTES = 128 * 2**20


def applied_to(policy: Policy, tree: str, is_result_wanted: bool) -> Policy:
    if policy.mode == "auto" and not policy.gives("require"):
        policy = policy._replace(required=_walls_left_standing(policy))
    # Without mounts, the caches and reports that it came with can be written to only in a copy.
    if any(os.path.exists(one.path) for one in outputs.defaults(tree, coverage=True)):
        policy = policy._replace(layer=(*policy.layer, tree))
    # A terminal does not fill up, and through our pipe the command would not know that it has one.
    is_metered = is_result_wanted or not (os.isatty(1) and os.isatty(2))
    return policy._replace(
        session_disk=policy.session_disk or options.DEFAULT_DISK_BYTES_OF_RUN,
        session_output=policy.session_output or (OUTPUT_BYTES if is_metered else None),
    )


def _walls_left_standing(policy: Policy) -> levels.Requirement:
    """The level `sandbox`, less any wall that the operator has opened by name."""
    opened = {"network"} if policy.network == "host" else set()
    opened |= {"environment"} if environment.mechanism(policy.env).name == "none" else set()
    if opened:
        return levels.Requirement(guarantees=tuple(wall for wall in levels.WALLS if wall not in opened))
    return levels.Requirement(levels.Level.SANDBOX)
