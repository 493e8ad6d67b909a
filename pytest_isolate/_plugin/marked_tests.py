"""A pytest on the host, which gives each marked test a sandbox of its own."""

from collections.abc import Mapping

import pytest

from pytest_isolate._model.options import Policy
from pytest_isolate._session.forking.sandbox_spawner import SandboxSpawner
from pytest_isolate._session.placement import planning
from pytest_isolate._session.runner import Runner
from pytest_isolate._session.supervision import NoSupervisor


def sandbox_each_child(config: pytest.Config, policy: Policy, inherited: Mapping[str, str]) -> None:
    planner = planning.Planner(config, policy, vet=None)
    config.pluginmanager.register(
        Runner(config, policy, planner, SandboxSpawner(config, policy, inherited), NoSupervisor())
    )
