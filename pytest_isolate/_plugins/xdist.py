"""pytest-xdist: which workers a run has, and ending them."""

from typing import Any

import pytest


def end_workers(config: pytest.Config) -> None:
    """What xdist does at the end of the session, where doing it again is harmless."""
    distributor: Any = config.pluginmanager.get_plugin("dsession")
    distributor.nodemanager.teardown_nodes()


def has_workers(config: pytest.Config) -> bool:
    known = config.known_args_namespace
    return bool(getattr(known, "numprocesses", None) or getattr(known, "tx", None))


def has_remote_workers(config: pytest.Config) -> bool:
    known = config.known_args_namespace
    if getattr(known, "numprocesses", None) is not None or known.collectonly:
        return False
    distributes = getattr(known, "distload", False) or getattr(known, "dist", "no") != "no"
    return distributes and bool(gateway_kinds(config) & {"ssh", "vagrant_ssh", "socket", "via"})


def gateway_kinds(config: pytest.Config) -> set[str]:
    parts = (part for spec in getattr(config.known_args_namespace, "tx", ()) for part in spec.split("//"))
    # A specification may start with a count, as in 2*ssh=host.
    return {part.partition("=")[0].rpartition("*")[2] for part in parts}
