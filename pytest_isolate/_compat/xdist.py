"""pytest-xdist's handling of a worker that has died."""

from typing import Any

import pytest

from pytest_isolate._linux import processes


def wait_status(worker: Any) -> int | None:
    """Of a local worker, which is the controller's child."""
    process = getattr(worker.gateway._io, "popen", None)
    if process is None or not processes.wait_until(lambda: process.poll() is not None):
        return None
    code: int = process.returncode
    return -code if code < 0 else code << 8


def end_workers(config: pytest.Config) -> None:
    """What xdist does at the end of the session, where doing it again is harmless."""
    distributor: Any = config.pluginmanager.get_plugin("dsession")
    distributor.nodemanager.teardown_nodes()


def allow_another_restart(config: pytest.Config) -> None:
    """Each such death finishes one test, so there is an end to them. A limit that the user gave holds."""
    distributor: Any = config.pluginmanager.get_plugin("dsession")
    if config.getoption("maxworkerrestart", None) is None and distributor._max_worker_restart is not None:
        distributor._max_worker_restart += 1


def replace_crash_report(config: pytest.Config, crash: Any, reports: list[pytest.TestReport]) -> None:
    """xdist logs `crash` when the hook returns, so that becomes the last of the reports."""
    *earlier, last = reports
    for report in reports:
        vars(report)["node"] = crash.node
    for report in earlier:
        config.hook.pytest_runtest_logreport(report=report)
    vars(crash).update(vars(last))
