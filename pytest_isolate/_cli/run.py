"""`pytest-isolate run`: the sandbox first, from the operator's flags alone, and then any command."""

import functools
import os
import select
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pytest_isolate._cli import run_defaults
from pytest_isolate._linux import paths
from pytest_isolate._model import commands, display, levels, options
from pytest_isolate._model.catalogue import OPTIONS, flag
from pytest_isolate._model.errors import (
    EXIT_NOT_EXECUTABLE,
    EXIT_NOT_FOUND,
    EXIT_NOT_ISOLATED,
    BadTree,
    BadValue,
)
from pytest_isolate._model.options import Policy, Setting
from pytest_isolate._model.run_result import RunUsage
from pytest_isolate._protocol import journal
from pytest_isolate._sandbox import environment
from pytest_isolate._sandbox.files import outputs
from pytest_isolate._supervisor import junit
from pytest_isolate._supervisor.result import complaints, run_status
from pytest_isolate._supervisor.result.result_file import Caller, ResultFile

_DEFAULT_DEADLINE = "1h"


class Interpreter(NamedTuple):
    """A pool's. `become` runs the program in this process, or returns. It needs `descriptor` inside."""

    become: Callable[[list[str]], None]
    descriptor: int


def execute(
    settings: list[Setting],
    program: list[str],
    here: str,
    result_file: ResultFile,
    is_worker: bool = False,
    interpreter: Interpreter | None = None,
    is_trial: bool = False,
) -> int:
    result_file.claim(settings, here, is_unread=True)
    defaults = [Setting("mode", "auto", "the default", here)]
    if not is_worker:
        defaults.append(Setting("session-timeout", _DEFAULT_DEADLINE, "the default", here))
    policy = options.resolve([*defaults, *settings])
    if not is_worker:
        policy = run_defaults.applied_to(policy, here, result_file.is_wanted)
    if policy.has_candidate and (policy.mode == "off" or not levels.can_fork()):
        raise BadValue("a candidate needs a sandbox to keep its base unchanged")
    if policy.input is not None:
        from pytest_isolate._linux import descriptors

        descriptors.feed_standard_input(policy.input)
    if policy.mode == "off" and not (result_file.is_wanted or policy.expect):
        return _become(program).exit_status
    if policy.mode == "off" or not levels.can_fork():
        return _without_isolation(policy, program, result_file)
    _check_for_misplaced_flags(program)

    from pytest_isolate._linux import processes
    from pytest_isolate._protocol.control_messages import NotStarted
    from pytest_isolate._sandbox.files import environments
    from pytest_isolate._sandbox.files.layout import Needs
    from pytest_isolate._supervisor.control import standalone
    from pytest_isolate._supervisor.supervisor import Job, Supervisor

    variables = os.environ | environment.assignments(policy.env)
    needs = Needs(
        here,
        is_unread=True,
        readable=tuple(environments.needed_paths(program, variables, here)),
        caller_folder=None if is_worker else result_file.caller.folder if result_file.caller else here,
        config_files=tuple(f"{here}/{name}" for name in commands.CONFIG_FILES),
    )
    found = environments.find_program(program[0], variables)
    place = found or (os.path.abspath(program[0]) if "/" in program[0] else "")
    is_base = policy.has_candidate
    # The tree, or a candidate, can take its own program away. That is not the operator's mistake.
    is_trees_program = bool(paths.link_within(place, here) or paths.is_within(os.path.realpath(place), here))
    is_trees_program &= bool(place) and (bool(found) or not is_base)
    may_try = result_file.is_wanted and not is_trial and (is_base or not is_trees_program)
    review = functools.partial(_review, policy, program, here, is_base, result_file.caller)
    candidate = None
    if policy.has_candidate:
        from pytest_isolate._sandbox.candidates.candidate import Candidate

        candidate = Candidate(policy, needs, program, variables)
        policy, needs = candidate.policy, candidate.needs
    try:
        kept = () if is_trial else _kept_outputs(policy, program, here, variables, is_worker)
    except BadTree as error:
        raise (BadValue(str(error)) if is_base else error) from None
    job = Job(
        needs,
        kept,
        joinable=True,
        is_command=True,
        command=program,
        starts_pytest=commands.starts_pytest(program),
        is_remote_worker=is_worker,
        is_whole_program=True,
        open_descriptors=(interpreter.descriptor,) if interpreter else (),
        review=review if may_try else None,
    )
    supervisor = Supervisor(policy, job, result_file)
    status = EXIT_NOT_EXECUTABLE
    try:
        connection = supervisor.start()
        if connection is None:
            return supervisor.wait()
        if candidate and not candidate.lay(
            supervisor.sandbox.files, supervisor.sandbox.touch_log, connection
        ):
            return status
        if is_worker:
            os.environ["COVERAGE_FILE"] = os.path.join(tempfile.mkdtemp(), ".coverage")
        else:
            standalone.announce(commands.is_pytest(program))
        if copy := supervisor.sandbox.files.copy:
            program = copy.in_arguments(program, here)
        if interpreter:
            interpreter.become(program)
        _, why, status = _become(program)
        if not is_trees_program:
            connection.send(NotStarted(why, status))
    finally:
        if not supervisor.is_outside:
            processes.exit_now(status)
    return status


def _kept_outputs(
    policy: Policy, program: list[str], here: str, variables: Mapping[str, str], is_worker: bool
) -> tuple[outputs.Output, ...]:
    # A worker sends its coverage and results to the controller, which writes the reports.
    named = [] if is_worker else [*outputs.from_command([*_added_options(variables), *program], here)]
    if not is_worker and variables.get("COVERAGE_FILE"):
        named.append(outputs.output(variables["COVERAGE_FILE"], outputs.Kind.COVERAGE))
    sockets = [one.path for one in policy.allow if one.path]
    outputs.refuse_links_of_the_tree(
        named, (*policy.write, *policy.read, *policy.layer, *sockets, *filter(None, [policy.changes])), here
    )
    unnamed = [
        one._replace(is_dropped=not (is_worker or paths.is_within_any(one.given, policy.write)))
        for one in outputs.defaults(here, coverage=not is_worker)
    ]
    return outputs.distinct([*unnamed, *named], here)


def _review(
    policy: Policy,
    program: list[str],
    here: str,
    is_base: bool,
    caller: Caller | None,
    facts: run_status.Facts,
    was_signalled: Callable[[], bool],
) -> run_status.Facts:
    """A job that ran no test may have failed for a reason that is not the tree's."""
    has_tests = any(isinstance(entry, journal.Case) for entry in facts.entries)
    if not facts.code or has_tests or facts.refusal or facts.was_ended_by_us:
        return facts
    if not (complaint := complaints.find(facts.output, facts.code)):
        return facts
    from pytest_isolate._cli import trial

    def execute_in(settings: list[Setting], folder: str) -> None:
        os.chdir(folder)
        os.environ["PWD"] = folder
        execute(settings, program, folder, ResultFile(), is_trial=True)

    def is_cancelled() -> bool:
        has_hung_up = caller and (select.select([caller.connection], [], [], 0)[0] or not caller.is_alive())
        return was_signalled() or bool(has_hung_up)

    if trial.confirms(complaint, policy, here, is_base, execute_in, is_cancelled):
        text = f"the command or its environment is at fault, and not the tree: {complaint.text}"
        return facts._replace(refusal=run_status.Refusal("not_started", text, facts.code))
    return facts._replace(signal_number=signal.SIGTERM) if is_cancelled() and not was_signalled() else facts


def _check_for_misplaced_flags(program: list[str]) -> None:
    """The pytest inside ignores them, and says so only in a header that -q hides."""
    if not commands.starts_pytest(program):
        return
    words = {word.partition("=")[0] for line in commands.command_lines(program) for word in line}
    for name in OPTIONS:
        if flag(name) not in words or name in (*options.PER_CHILD, "mode", "require"):
            continue
        if name in options.OF_RESULT:  # it would pass without the expected tests, or write no result
            raise BadValue(f"{flag(name)} concerns the whole run, so give it before the --")
        display.say(f"{flag(name)} has no effect here; it concerns the whole run, so give it before the --")


def _added_options(variables: Mapping[str, str]) -> list[str]:
    try:
        return shlex.split(variables.get("PYTEST_ADDOPTS", ""))
    except ValueError:
        return []  # pytest will report it


def _become(program: list[str]) -> run_status.Refusal:
    """Returns only if the program cannot be run."""
    # Python ignores these, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(program[0], program)
    except (OSError, ValueError) as error:
        return _cannot_run(program, error)


def _cannot_run(program: list[str], error: Exception) -> run_status.Refusal:
    why = display.printable(f"cannot run {program[0][:1000]!r}: {getattr(error, 'strerror', error)}")
    display.say(why)
    status = EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_NOT_EXECUTABLE
    return run_status.Refusal("not_started", why, status)


def _without_isolation(policy: Policy, program: list[str], result_file: ResultFile) -> int:
    """With no supervisor to report to, a pytest's tests are unknown."""
    is_off, none = policy.mode == "off", levels.Level.NONE
    achieved = levels.Achieved(levels.nothing("--isolate=off was given")) if is_off else levels.WITHOUT_FORK
    facts = run_status.Facts(
        junit.Stamp(achieved, policy.required, "session", "host", True, none, none),
        is_command=True,
        ran_pytest=commands.starts_pytest(program),
        expected=policy.expect,
    )
    if not is_off and policy.required.unmet(achieved):
        display.say(display.refusal(policy.required, achieved))
        text = display.refusal_in_a_sentence(policy.required, achieved)
        facts = facts._replace(refusal=run_status.Refusal("not_isolated", text, EXIT_NOT_ISOLATED))
    else:
        if not is_off:
            display.say("\n".join(["running at level none", *display.shortfalls(achieved)]))
        import subprocess

        started = time.monotonic()
        try:
            code = subprocess.call(program, env=None if is_off else {**os.environ, "PYTEST_ISOLATE": "auto"})
            facts = facts._replace(code=code, usage=RunUsage(time.monotonic() - started))
        except OSError as error:
            facts = facts._replace(refusal=_cannot_run(program, error))
    concluded = run_status.conclude(facts)
    if fault := result_file.write(concluded.result):
        concluded = run_status.conclude(facts._replace(fault=fault))
    for line in concluded.lines:
        display.say(display.printable(line))
    return concluded.exit_status
