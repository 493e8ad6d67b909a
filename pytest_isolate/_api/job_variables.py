"""The environment variables of a pool's processes. A job is a fork of these, so they hold no hidden value."""

import os
from collections.abc import Mapping

from pytest_isolate._model.options import Policy
from pytest_isolate._sandbox import environment

# What the loader, the C library or Python reads once, as a process starts.
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "LC_", "LANG", "PATH", "HOME", "TZ", "COVERAGE_", "COV_CORE_")


def inside(policy: Policy) -> dict[str, str]:
    allowed = {name: value for name, value in os.environ.items() if environment.is_allowed(name, policy.env)}
    return allowed | environment.assignments(policy.env)


def for_supervisor(policy: Policy) -> dict[str, str]:
    """A hidden variable is there but empty, unless it names a file, which the supervisor may have to hide."""
    return {
        name: value
        if environment.is_allowed(name, policy.env) or (os.path.isabs(value) and os.path.exists(value))
        else ""
        for name, value in os.environ.items()
    }


def matter(old: Mapping[str, str], new: Mapping[str, str], has_preloads: bool) -> bool:
    """Whether a process would have started differently with `new`. An import may read any variable."""
    changed = {name for name, _ in old.items() ^ new.items()} - {"PYTEST_CURRENT_TEST"}
    return any(has_preloads or name.startswith(_READ_AT_START) for name in changed)


def are_alike(pool: Policy, job: Policy, has_preloads: bool) -> bool:
    return pool.env == job.env or not matter(inside(pool), inside(job), has_preloads)
