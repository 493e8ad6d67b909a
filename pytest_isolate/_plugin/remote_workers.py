"""xdist's remote workers, each started through `pytest-isolate run` on its own host."""

import copy
import json
import os
import shlex
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest

from pytest_isolate._model import display, levels
from pytest_isolate._model.catalogue import PATH_LISTS, WORKER_PROTOCOL, flag
from pytest_isolate._model.levels import GUARANTEES, Achieved, Mechanism, Requirement
from pytest_isolate._model.options import OF_RESULT, Policy, Setting
from pytest_isolate._model.results import Ending
from pytest_isolate._session.reporting.summary import Summary

_CHECKS_AT_ONCE = 8  # sshd drops connections beyond ten that have yet to log in
_CHECK_PATIENCE_SECONDS = 300
_INSTALL = "install the controller's release of pytest-isolate into that worker's Python"
# -P, and the first line below, keep the worker's project off sys.path while we are outside the walls.
_COMMAND = ("-P", "-m", "pytest_isolate")
_CHECK = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import os, subprocess
done = subprocess.run([sys.executable, *channel.receive()], stdin=subprocess.DEVNULL, capture_output=True)
channel.send([sys.executable, os.getcwd(), done.stdout, done.stderr])
"""


class _Host(NamedTuple):
    """`problem` is why a worker cannot be started there at all."""

    achieved: Achieved
    python: str = ""
    folder: str = ""
    problem: str = ""


def _name(spec: Any) -> str:
    return str(spec.ssh or spec.vagrant_ssh or spec.via or "this host").split()[-1]


def _place(spec: Any) -> tuple[object, ...]:
    return spec.ssh, spec.vagrant_ssh, spec.via, spec.ssh_config, spec.python, spec.chdir


class RemoteWorkers:
    def __init__(self, config: pytest.Config, policy: Policy, summary: Summary) -> None:
        self._config, self._policy, self._summary = config, policy, summary
        self._started = time.monotonic()
        # Each of these workers has a sandbox of its own anyway.
        settings = (one for one in policy.settings if one.name not in (*OF_RESULT, "workers", "accept"))
        self._flags = [f"--worker-protocol={WORKER_PROTOCOL}", *map(self._as_flag, settings)]
        self._flags += [f"{flag('accept')}={entry}" for entry in policy.accept]  # its host lacks our @FILE
        if not policy.gives("scope"):
            self._flags.append(f"{flag('scope')}={policy.scope}")  # `run` has another default

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        """Each worker's supervisor keeps the run's deadline, which a restarted one would begin anew."""
        seconds = self._policy.ceilings.timeout_seconds
        if error and seconds and time.monotonic() - self._started >= seconds:
            self._summary.ending = Ending.TIMEOUT
            distributor: Any = self._config.pluginmanager.get_plugin("dsession")
            distributor.shouldstop = f"the run passed --isolate-session-timeout={display.seconds(seconds)}"
            distributor._max_worker_restart = 0

    def _as_flag(self, setting: Setting) -> str:
        """A path in the project means the same path in the worker's copy."""
        text = setting.text
        if setting.name in PATH_LISTS and not text.strip().startswith(("/", "~")):
            text = os.path.relpath(os.path.join(setting.base, text.strip()), self._config.rootpath)
        return f"{flag(setting.name)}={text}"

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> Generator[None, object, object]:
        result = yield
        manager = self._config.pluginmanager.get_plugin("dsession").nodemanager  # type: ignore[union-attr]
        # A worker that has this plugin has pytest, and may have nowhere to put a copy of ours.
        pytests_own = os.path.realpath(os.path.dirname(os.path.dirname(pytest.__file__)))
        manager.roots[:] = [
            root
            for root in manager.roots
            if (str(root.parent), root.name.lstrip("_")) != (pytests_own, "pytest")
        ]
        distinct = {_place(spec): spec for spec in specs}
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
            hosts = dict(
                zip(
                    distinct,
                    pool.map(lambda spec: self._check(manager, spec), distinct.values()),
                    strict=True,
                )
            )
        refusals = [self._admit(distinct[place], host) for place, host in hosts.items()]
        if any(refusals):
            self._summary.refusal = "\n".join(filter(None, refusals))
            specs.clear()
        for spec in specs:
            host = hosts[_place(spec)]
            wrapper = [*_COMMAND, "run", *self._flags, f"--worker-folder={host.folder}", "--", host.python]
            python = spec.python or (shlex.quote(host.python) if spec.popen else "python")
            spec.python, spec.chdir = f"{python} {shlex.join(wrapper)}", spec.chdir and host.folder
        # The folders that the user named were copied by the check, from outside the walls.
        manager.rsync_roots = lambda gateway: None
        return result

    def _check(self, manager: Any, spec: Any) -> _Host:
        probe = copy.copy(spec)
        probe.id = f"isolate-{spec.id}"
        try:
            gateway = manager.group.makegateway(probe)
            try:
                manager.rsync_roots(gateway)
                channel = gateway.remote_exec(_CHECK)
                channel.send([*_COMMAND, "doctor", "--json", *self._flags])
                python, folder, output, errors = channel.receive(_CHECK_PATIENCE_SECONDS)
            finally:
                gateway.exit()
        except Exception as error:
            return _unusable(
                f"it cannot be reached or started ({type(error).__name__}: {error})", "check --tx"
            )
        try:
            guarantees = json.loads(output)["guarantees"]
            held = {name: _mechanism(guarantees[name]) for name in GUARANTEES}
        except (ValueError, LookupError, TypeError):
            said = errors.decode(errors="replace").strip().partition("\nusage:")[0].splitlines()
            return _unusable(
                f"pytest-isolate is missing there or cannot serve us ({said[-1] if said else 'no answer'})",
                _INSTALL,
            )
        held["network"] = held["network"]._replace(allowed=tuple(dict.fromkeys(map(str, self._policy.allow))))
        return _Host(
            Achieved(held, bool(self._policy.limits.cpu_cores or self._policy.ceilings.cpu_cores)),
            python,
            folder,
        )

    def _admit(self, spec: Any, host: _Host) -> str | None:
        """Returns the refusal, if there is one."""
        named = {
            guarantee: held._replace(reason=f"on {_name(spec)}, {held.reason}") if held.reason else held
            for guarantee, held in host.achieved.mechanisms.items()
        }
        self._summary.lower_to(host.achieved._replace(mechanisms=named))
        worker = f"the worker {spec.id} on {_name(spec)}"
        if host.problem:
            return display.printable(f"cannot isolate {worker}: {host.problem}", keep="\n")
        required: Requirement = self._policy.required
        return display.refusal(required, host.achieved, worker) if required.unmet(host.achieved) else None

    @pytest.hookimpl(trylast=True, optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["isolate_sends_record"] = True
        # A worker that believes it shares our disk leaves its coverage there, too late for us to read.
        if "cov_master_host" in node.workerinput:
            node.workerinput["cov_master_host"] = ""


def _mechanism(shown: dict[str, Any]) -> Mechanism:
    return Mechanism(shown["mechanism"] or "", shown["reason"] or "", shown["remedy"] or "")


def _unusable(reason: str, remedy: str) -> _Host:
    return _Host(Achieved(levels.nothing(reason, remedy)), problem=f"{reason}\n    remedy: {remedy}")
