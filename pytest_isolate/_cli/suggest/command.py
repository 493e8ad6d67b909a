"""Running the suite, and printing the block."""

import os
import subprocess
import sys
import tempfile

from pytest_isolate._cli import doctor
from pytest_isolate._cli.suggest import block, connections, limits, paths, services
from pytest_isolate._cli.suggest.block import SurveyFindings
from pytest_isolate._model import display, options
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, ini_key, variable
from pytest_isolate._model.errors import BadValue
from pytest_isolate._protocol import survey_log

_WARNING = (
    "suggest runs the suite once with open walls: it gets your variables, your files and the network. "
    "Use it only on tests that you trust."
)
_OPEN_WALLS = ("--isolate=process", "--isolate-env=*", "--isolate-require=none", "--isolate-timeout=0")
_LIMITS = ("mem", "pids", "cpu")


def execute(arguments: list[str]) -> int:
    if SUPERVISOR_VARIABLE in os.environ:
        raise BadValue("suggest cannot see past the sandbox that it is in; run it outside")
    if options.scan(arguments, ["--isolate"]):
        raise BadValue("suggest chooses the mode itself; leave out --isolate")
    display.say(_WARNING)
    with tempfile.TemporaryDirectory(prefix="pytest-isolate-suggest-") as folder:
        log_path = f"{folder}/log"
        os.close(os.open(log_path, os.O_CREAT | os.O_RDONLY, 0o600))
        host = services.Host.now(os.stat(folder).st_ctime_ns)
        status = _run_pytest(arguments, log_path)
        findings = SurveyFindings(survey_log.read(log_path))
    if status not in (0, 1) or not findings.of(survey_log.Ran):
        display.say(f"pytest did not run the tests (exit status {status}), so there is nothing to suggest")
        return status if status > 0 else 1
    files_held_by = doctor.try_a_sandbox(options.resolve([])).mechanisms["filesystem"].name
    settings = [
        block.variables(findings),
        *paths.settings(findings, has_layers=files_held_by != "landlock"),
        services.setting(findings, host),
        *limits.settings(findings),
        block.imports(findings),
    ]
    print(block.render([*settings, block.entries_to_accept(settings)]))
    if status:
        display.say(
            "some tests failed, so the block may lack what they need. If they pass without pytest-isolate, "
            "they share state: try suggest -- --isolate-scope=session"
        )
    if flagged := sum(bool(value.doubt) for setting in settings for value in setting.values):
        display.say(f"decide on {display.counted(flagged, 'line')} marked {block.REVIEW} before you use this")
    return status


def _run_pytest(arguments: list[str], log_path: str) -> int:
    """Limits that the project has set already would cut short what we want to measure."""
    unlimited = [f"--override-ini={ini_key(name)}=" for name in _LIMITS]
    ours = ["-p", "pytest_isolate._session.survey", *_OPEN_WALLS, *unlimited]
    command = [sys.executable, "-m", "pytest", *ours, *arguments]
    variables = {name: value for name, value in os.environ.items() if name not in map(variable, _LIMITS)}
    variables[survey_log.LOG_VARIABLE] = log_path

    with connections.Watcher(log_path) as watcher:
        if watcher.obstacle:
            display.say(f"only Python's own connections will be seen, as {watcher.obstacle}")
        with subprocess.Popen(command, env=variables, stdout=2, preexec_fn=watcher.attach) as process:
            watcher.serve(process)
    return process.returncode
