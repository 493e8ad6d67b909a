"""Running trials. Each is a fork of this pytest, which goes on from there as `pytest --isolate` does."""

import contextlib
import os
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import pytest

from pytest_isolate import _configuration
from pytest_isolate._linux import host, libc, paths, processes
from pytest_isolate._model import display, options, outputs
from pytest_isolate._model.errors import EXIT_FAULT, EXIT_USAGE, BadValue, Fault
from pytest_isolate._model.options import Setting
from pytest_isolate._plugin import supervision
from pytest_isolate._protocol import codec, packets
from pytest_isolate._supervisor.result.result_file import ResultFile
from pytest_isolate._why import trial_plugin
from pytest_isolate._why.messages import Collected, Ended, Found, Message, Request

_MAX_LOG_BYTES, _OUTPUT_TAIL_BYTES = 256 * 2**20, 4000
_MOST_AT_ONCE = 4
# With all tests in one process, these limits would be on their sum.
_LEFT_OUT = (*options.OF_RESULT, "mem", "pids", "fail-on", "accept", "workers", "files")
_DECODER: codec.Decoder[Message] = codec.Decoder(Message)


class InSandbox(BaseException):
    """Carries a trial's session out of the search, and back into pytest."""


class Trial:
    """What one has reported so far. All but `status` comes from the sandbox."""

    def __init__(self, pid: int, log: IO[bytes], output: IO[bytes], gate: int) -> None:
        self.request, self.pid, self._log, self._output, self._gate = Request(), pid, log, output, gate
        self.status: int | None = None
        self.output = ""
        self.collected: Collected | None = None
        self.found: Found | None = None
        self.endings: list[Ended] = []
        self._read_bytes, self._unfinished = 0, b""

    @property
    def outcome(self) -> str | None:
        return self.endings[0].outcome if self.endings else None

    def release(self, request: Request | None) -> None:
        """It is the log's first line, where a session after a crash finds it too. Without one, it ends."""
        if request is not None and self.status is None:
            self.request = request
            self._log.write(packets.line_of(request))
        with contextlib.suppress(BrokenPipeError):  # it could not start, and its output says why
            os.write(self._gate, b".")
        os.close(self._gate)

    def wait(self, is_enough: Callable[[], object] = bool) -> None:
        """At most until it has ended, which its supervisor's deadlines see to."""
        started = time.monotonic()
        while self.poll() is None and not is_enough():
            time.sleep(min(0.002 + (time.monotonic() - started) / 100, 0.1))

    def poll(self) -> int | None:
        if self.status is not None:
            return self.status
        ended = processes.poll(self.pid)
        size = min(os.fstat(self._log.fileno()).st_size, _MAX_LOG_BYTES)
        if size > self._read_bytes:
            new = os.pread(self._log.fileno(), size - self._read_bytes, self._read_bytes)
            *lines, self._unfinished = (self._unfinished + new).split(b"\n")
            self._read_bytes = size
            for message in map(_DECODER.decode_or_none, lines):
                self._take(message)
        if ended:
            self.status = os.waitstatus_to_exitcode(ended[0] or 0)
            with self._log, self._output as output:
                output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
                self.output = output.read(_OUTPUT_TAIL_BYTES).decode(errors="replace")
        return self.status

    def _take(self, message: Message | None) -> None:
        """A session that starts after a crash says some things again."""
        match message:
            case Collected():
                self.collected = self.collected or message
            case Found():
                self.found = self.found or message
            case Ended():
                self.endings.append(message)


class Trials:
    """`target` is the node id as far as it is known."""

    def __init__(self, config: pytest.Config, arguments: list[str], target: str) -> None:
        self._config, self._arguments, self.target = config, arguments, target
        self._project = os.path.realpath(config.rootpath)
        settings = [*_configuration.from_project(config), *_configuration.from_caller(config)]
        self._given = options.resolve(settings)
        self.policy = options.resolve(self._settings_for_trials())
        self._collected: Collected | None = None
        self._spare: Trial | None = None
        self.started: list[Trial] = []
        self._shown: set[Trial] = set()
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

    @property
    def flags(self) -> list[str]:
        """With these, a command runs its tests as a trial does."""
        return [
            "--isolate" if self.policy.mode == "auto" else f"--isolate={self.policy.mode}",
            "--isolate-scope=session",
            *["--isolate-files=shared"] * self._given.fresh_files,
            *["--isolate-fail-on=none"] * bool(self._given.fail_on),
        ]

    def nodeid_of(self, file: str) -> str:
        return os.path.relpath(file, self._config.rootpath)

    def start_in_order(self) -> Trial:
        """Returns once it has collected, if other trials can run beside it."""
        trial = self._start(Request())
        trial.wait(lambda: trial.collected)
        if (collected := trial.collected) and len(collected.matches) == 1:
            self._collected, self.target = collected, collected.matches[0].nodeid
            # Without namespaces, trials would meet in the project and on loopback.
            if sys.platform == "linux" and collected.has_namespaces and not self.shared_with_host:
                self._at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
        if self._at_once == 1:
            self.finish(trial)
        return trial

    def run(self, requests: Sequence[Request]) -> list[Trial]:
        trials: list[Trial] = []
        for request in requests:
            if len(trials) >= self._at_once:
                self.finish(trials[-self._at_once])
            trials.append(self._start(request))
        # The next one's sandbox is built meanwhile, unless its wait would count towards a deadline.
        if self._at_once > 1 and self.policy.ceilings.timeout_seconds is None:
            self._fork()
        for trial in trials:
            self.finish(trial)
        return trials

    def finish(self, trial: Trial) -> None:
        """Where trials are independent, the next need not wait for this one's sandbox to go."""
        trial.wait(lambda: self._at_once > 1 and trial.outcome and not trial.request.repeats)
        if trial not in self._shown:
            self._shown.add(trial)
            number = self.started.index(trial) + 1
            display.say(f"trial {number}, {_described(trial)}: {trial.outcome or 'did not run'}")

    def close(self, is_cut_short: bool) -> None:
        spare = [*filter(None, [self._spare])]
        for trial in spare + self.started * is_cut_short:
            if trial.poll() is None:
                processes.send(trial.pid, signal.SIGTERM)
        for trial in spare:
            trial.release(None)
        self._spare = None
        for trial in spare + self.started:
            trial.wait()

    def _start(self, request: Request) -> Trial:
        for earlier in self.started:
            earlier.poll()  # which closes the files of one that has ended
        trial, self._spare = self._spare or self._fork(), None
        self.started.append(trial)
        trial.release(request)
        return trial

    def _fork(self) -> Trial:
        """Makes the spare trial, which builds its sandbox and waits there to be released."""
        log, output = (tempfile.TemporaryFile("a+b", buffering=0) for _ in range(2))  # noqa: SIM115
        waiting, gate = os.pipe()
        # Python's fork handlers would swallow an interrupt.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        if pid := processes.fork():
            os.close(waiting)
            self._spare = Trial(pid, log, output, gate)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return self._spare
        status: int | None = EXIT_FAULT
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if host.is_linux():
                libc.set_parent_death_signal(signal.SIGTERM)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
            status = self._supervise(os.dup(log.fileno()), waiting)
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

    def _supervise(self, log: int, gate: int) -> int | None:
        """Returns None inside the sandbox. Only there is anything used that an earlier trial has said."""
        config = self._config
        trial_plugin.override(config.known_args_namespace)
        status = supervision.supervise(config, self._arguments, self.policy, ResultFile(), (log, gate))
        if status is None:
            select.select([gate], [], [])
            os.close(gate)
            first_line = os.pread(log, os.fstat(log).st_size, 0).partition(b"\n")[0]
            request: Request = codec.Decoder(Request).decode(first_line)
            for path in self._given.write:  # as a run that may write there finds it
                if paths.is_within(real := os.path.realpath(path), self._project) and outputs.names_folder(
                    real
                ):
                    with contextlib.suppress(OSError):
                        os.makedirs(config.rootpath / os.path.relpath(real, self._project), exist_ok=True)
            if request.steps and not request.loads_all_conftests:
                # From these, pytest chooses the conftests that it loads before collection.
                config.known_args_namespace.file_or_dir = [*dict.fromkeys(one.file for one in request.steps)]
            config.pluginmanager.register(
                trial_plugin.TrialPlugin(config, self.target, request, self._collected, log)
            )
        return status


def _described(trial: Trial) -> str:
    if trial.request.steps is None:
        return "in order"
    steps = trial.request.steps[:-1]
    tests = sum(bool(step.nodeid) for step in steps)
    files = len({step.file for step in steps if not step.nodeid} - {trial.request.steps[-1].file})
    if tests:
        return f"after {display.counted(tests, 'test')}"
    return f"after importing {display.counted(files, 'file')}" if files else "alone"
