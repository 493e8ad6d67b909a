"""Running trials. Each is a fork of this pytest, which goes on from there as `pytest --isolate` does."""

import contextlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import pytest

from pytest_isolate import _configuration
from pytest_isolate._linux import host, libc, paths, processes
from pytest_isolate._model import display, options, outputs
from pytest_isolate._model.errors import EXIT_FAULT, EXIT_USAGE, BadValue, Fault
from pytest_isolate._model.options import Setting
from pytest_isolate._plugin import supervision
from pytest_isolate._protocol import codec
from pytest_isolate._supervisor.result.result_file import ResultFile
from pytest_isolate._why import trial_plugin
from pytest_isolate._why.messages import Collected, Ended, Found, Message, Request

_MAX_LOG_BYTES, _OUTPUT_TAIL_BYTES = 256 * 2**20, 4000
# With all tests in one process, these limits would be on their sum.
_LEFT_OUT = (*options.OF_RESULT, "mem", "pids", "fail-on", "accept", "workers", "files")
_DECODER: codec.Decoder[Message] = codec.Decoder(Message)


class InSandbox(BaseException):
    """Carries a trial's session out of the search, and back into pytest."""


class Trial(NamedTuple):
    """All but `status` comes from the sandbox."""

    request: Request
    status: int
    output: str
    collected: Collected | None
    found: Found | None
    endings: list[Ended]

    @property
    def outcome(self) -> str | None:
        return self.endings[0].outcome if self.endings else None


class _Running(NamedTuple):
    request: Request
    pid: int
    log: IO[bytes]
    output: IO[bytes]


class Trials:
    """`target` is the node id as far as it is known."""

    def __init__(self, config: pytest.Config, arguments: list[str], target: str) -> None:
        self._config, self._arguments, self.target = config, arguments, target
        self._project = os.path.realpath(config.rootpath)
        settings = [*_configuration.from_project(config), *_configuration.from_caller(config)]
        self._given = options.resolve(settings)
        self.policy = options.resolve(self._settings_for_trials())
        self._seed: int | None = None
        self.loads_all_conftests = False
        self.done: list[Trial] = []
        self._at_once = 1

    def _settings_for_trials(self) -> Iterator[Setting]:
        def ours(name: str, text: str) -> Setting:
            return Setting(name, text, "pytest-isolate why", "/")

        has_walls = self._given.mode in ("sandbox", "strict")
        if not has_walls:
            yield ours("require", "filesystem")
        for setting in self._given.settings:
            path = os.path.realpath(options.resolve([setting]).write[0]) if setting.name == "write" else ""
            if path and (paths.is_within(path, self._project) or paths.is_within(self._project, path)):
                yield ours("layer", min(path, self._project, key=len))
                yield from [setting._replace(name="read")] * os.path.exists(path)
            elif setting.name not in _LEFT_OUT:
                yield setting
        yield from (ours("scope", "session"), ours("mode", str(self._given.mode) if has_walls else "auto"))

    @property
    def shared_with_host(self) -> list[str]:
        """What a fresh sandbox does not undo."""
        policy = self.policy
        return [*policy.write, *map(str, policy.allow), *["the host's network"] * (policy.network == "host")]

    def nodeid_of(self, file: str) -> str:
        return os.path.relpath(file, self._config.rootpath)

    def learn(self, collected: Collected) -> None:
        """From the first trial, what the others need."""
        self.target = collected.matches[0].nodeid
        self._seed = collected.seed
        # Without namespaces, trials would meet in the project and on loopback.
        if collected.has_namespaces and not self.shared_with_host:
            self._at_once = min(4, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1

    def run(self, requests: Sequence[Request]) -> list[Trial]:
        first = len(self.done)
        running: list[_Running] = []
        try:
            for request in requests:
                if len(running) == self._at_once:
                    self._finish(running)
                running.append(self._start(request))
            while running:
                self._finish(running)
        except (Exception, KeyboardInterrupt):
            for one in running:
                processes.send(one.pid, signal.SIGTERM)
            for one in running:
                processes.reap(one.pid)
            raise
        return self.done[first:]

    def _start(self, request: Request) -> _Running:
        log, output = (tempfile.TemporaryFile("a+b", buffering=0) for _ in range(2))  # noqa: SIM115
        if pid := processes.fork():
            return _Running(request, pid, log, output)
        status: int | None = EXIT_FAULT
        try:
            if host.is_linux():
                libc.set_parent_death_signal(signal.SIGTERM)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
            status = self._supervise(request, os.dup(log.fileno()))
        except (BadValue, Fault) as error:
            display.say(str(error))
            status = EXIT_USAGE if isinstance(error, BadValue) else EXIT_FAULT
        except Exception:
            traceback.print_exc()
        finally:
            if status is not None:
                processes.flush_streams()
                processes.exit_now(status)
        raise InSandbox

    def _supervise(self, request: Request, log: int) -> int | None:
        """Returns None inside the sandbox. Only there is anything used that an earlier trial has said."""
        config = self._config
        trial_plugin.override(config.known_args_namespace)
        status = supervision.supervise(config, self._arguments, self.policy, ResultFile(), trial_log=log)
        if status is None:
            for path in self._given.write:  # as a run that may write there finds it
                if paths.is_within(real := os.path.realpath(path), self._project) and outputs.names_folder(
                    real
                ):
                    with contextlib.suppress(OSError):
                        os.makedirs(config.rootpath / os.path.relpath(real, self._project), exist_ok=True)
            if request.steps and not self.loads_all_conftests:
                # From these, pytest chooses the conftests that it loads before collection.
                config.known_args_namespace.file_or_dir = [*dict.fromkeys(one.file for one in request.steps)]
            config.pluginmanager.register(
                trial_plugin.TrialPlugin(config, self.target, request, self._seed, log)
            )
        return status

    def _finish(self, running: list[_Running]) -> None:
        request, pid, log, output = running[0]
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        del running[0]
        with log, output:
            log.seek(0)
            messages = [*map(_DECODER.decode_or_none, log.read(_MAX_LOG_BYTES).split(b"\n"))]
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            text = output.read(_OUTPUT_TAIL_BYTES).decode(errors="replace")
        trial = Trial(
            request,
            status,
            text,
            next((one for one in messages if isinstance(one, Collected)), None),
            next((one for one in messages if isinstance(one, Found)), None),
            [one for one in messages if isinstance(one, Ended)],
        )
        self.done.append(trial)
        display.say(f"trial {len(self.done)}, {_described(trial)}: {trial.outcome or 'did not run'}")


def _described(trial: Trial) -> str:
    if trial.request.steps is None:
        return "in order"
    steps = trial.request.steps[:-1]
    tests = sum(bool(step.nodeid) for step in steps)
    files = len({step.file for step in steps if not step.nodeid} - {trial.request.steps[-1].file})
    if tests:
        return f"after {display.counted(tests, 'test')}"
    return f"after importing {display.counted(files, 'file')}" if files else "alone"
