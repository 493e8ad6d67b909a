"""Control groups: finding a parent, and both versions behind one interface."""

# `base.from_plain` finds the versions as subclasses, so both are loaded with the package.
from pytest_isolate._linux.cgroups import v1, v2  # noqa: F401
