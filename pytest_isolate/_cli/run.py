"""`pytest-isolate run`: the sandbox first, from the operator's flags alone, and then any command."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from typing import NoReturn

from pytest_isolate._model import display, levels, options
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED
from pytest_isolate._model.options import Policy, Setting
from pytest_isolate._sandbox import outputs

_DEFAULT_DEADLINE = "1h"
_EXIT_NOT_EXECUTABLE, _EXIT_NOT_FOUND = 126, 127  # as a shell
_CONFIG_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)


def execute(settings: list[Setting], program: list[str], is_worker: bool) -> int:
    here = os.getcwd()
    defaults = [Setting("mode", "auto", "the default", here)]
    if not is_worker:
        defaults.append(Setting("session-timeout", _DEFAULT_DEADLINE, "the default", here))
    policy = options.resolve([*defaults, *settings])
    if policy.mode == "off":
        _become(program)
    if not levels.can_fork():
        return _without_isolation(policy, program)

    from pytest_isolate._linux import processes
    from pytest_isolate._sandbox.layout import Needs
    from pytest_isolate._supervisor.supervisor import Job, Supervisor

    found = shutil.which(program[0])
    needs = Needs(
        here,
        is_unread=True,
        programs=(os.path.abspath(found),) if found else (),
        config_files=tuple(f"{here}/{name}" for name in _CONFIG_FILES),
    )
    # A worker sends its coverage and results to the controller, which writes the reports.
    named = [] if is_worker else [*outputs.from_command([*_added_options(), *program], here)]
    outputs.refuse_links_of_the_tree(named, (*policy.write, *policy.read), here)
    kept = outputs.distinct([*outputs.defaults(here, coverage=not is_worker), *named], here)
    supervisor = Supervisor(
        policy, Job(needs, kept, joinable=True, is_command=True, ends_with_input=is_worker)
    )
    if supervisor.start() is None:
        return supervisor.wait()
    try:
        if is_worker:
            os.environ["COVERAGE_FILE"] = os.path.join(tempfile.mkdtemp(), ".coverage")
        _become(program)
    finally:
        processes.exit_now(_EXIT_NOT_EXECUTABLE)


def _added_options() -> list[str]:
    try:
        return shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    except ValueError:
        return []  # pytest will report it


def _become(program: list[str]) -> NoReturn:
    # Python ignores these, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(program[0], program)
    except (OSError, ValueError) as error:
        display.say(display.printable(f"cannot run {program[0]!r}: {getattr(error, 'strerror', error)}"))
        os._exit(_EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_NOT_EXECUTABLE)


def _without_isolation(policy: Policy, program: list[str]) -> int:
    if policy.required.unmet(levels.WITHOUT_FORK):
        display.say(display.refusal(policy.required, levels.WITHOUT_FORK))
        return EXIT_NOT_ISOLATED
    display.say("\n".join(["running at level none", *display.shortfalls(levels.WITHOUT_FORK)]))
    return subprocess.call(program, env={**os.environ, "PYTEST_ISOLATE": "auto"})
