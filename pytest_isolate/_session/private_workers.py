"""In an xdist controller: having the supervisor start each local worker in a sandbox of its own."""

import contextlib
import os
import shlex
import socket
import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_isolate import _configuration
from pytest_isolate._model import display
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, WORKERS_SOCKET
from pytest_isolate._model.outputs import Kind
from pytest_isolate._plugins import rerunfailures, syrupy, xdist
from pytest_isolate._protocol import packets
from pytest_isolate._protocol.control_messages import SandboxFacts
from pytest_isolate._pytest_api import pytest_private

# -P keeps the project's modules from standing in for ours.
_LAUNCHER = ("-P", "-m", "pytest_isolate._cli.worker_launcher")


class PrivateWorkers:
    def __init__(self, config: pytest.Config, sandbox_facts: SandboxFacts) -> None:
        self._config, self._achieved = config, sandbox_facts.achieved
        self._socket = os.path.join(os.path.dirname(os.environ[SUPERVISOR_VARIABLE]), WORKERS_SOCKET)
        self._has_workers = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self) -> None:
        if why := display.why_no_private_workers(self._achieved):
            raise pytest.UsageError(f"pytest-isolate: {why}")
        syrupy.keep_files_to_one_worker(self._config)

    def pytest_report_header(self) -> str | None:
        if self._achieved.mechanisms["network"].name == "none":
            return "isolate: with --isolate-network=host, private workers still share their ports"
        return None

    @pytest.hookimpl(trylast=True, optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        config = self._config
        # xdist would make it only after the workers have taken their copies of our files.
        pytest_private.base_temp(config)
        launcher = [sys.executable, *_LAUNCHER, f"--socket={self._socket}"]
        if port := rerunfailures.server_port(config):
            launcher.append(f"--port={port}")
        outputs = _configuration.kept_outputs(config, [str(one) for one in config.invocation_params.args])
        launcher += [f"--coverage-file={one.path}" for one in outputs if one.kind is Kind.COVERAGE]
        for spec in specs:
            if spec.popen and not spec.via:
                spec.python = f"{shlex.join(launcher)} {spec.python or shlex.quote(sys.executable)}"
                self._has_workers = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["isolate_private"] = True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """A worker's outputs reach us when it ends, and pytest-cov reads them right after this."""
        __tracebackhide__ = True
        result = yield
        if self._has_workers:
            xdist.end_workers(self._config)
            self._wait_for_supervisor()
        return result

    def _wait_for_supervisor(self) -> None:
        """xdist may have killed a launcher. The supervisor deals with that before a later connection."""
        with socket.socket(socket.AF_UNIX, packets.kind()) as connection, contextlib.suppress(OSError):
            connection.settimeout(None)
            connection.connect(self._socket)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
