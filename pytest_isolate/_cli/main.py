"""The command line: wiring only."""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from pytest_isolate._model import display, options, parsing
from pytest_isolate._model.catalogue import OPTIONS, WORKER_PROTOCOL, flag
from pytest_isolate._model.errors import (
    EXIT_FAULT,
    EXIT_READER_LEFT,
    EXIT_SESSION_ENDED,
    EXIT_USAGE,
    BadValue,
    Fault,
)
from pytest_isolate._model.levels import Requirement, can_fork

_Adder = Callable[[str, str, str], argparse.ArgumentParser]
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_REQUIRE_HELP = "a level (process, sandbox, strict), or guarantees such as network,memory"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadValue(f"{message}\n{self.format_usage().strip()}")


def _add_isolation_options(parser: argparse.ArgumentParser, listed: bool) -> None:
    for name, (metavar, description) in OPTIONS.items():
        shown = description if listed else argparse.SUPPRESS
        parser.add_argument(flag(name), metavar=metavar, nargs="?" if name == "mode" else None, help=shown)
    # How an xdist controller starts us on a worker's host.
    parser.add_argument("--worker-protocol", help=argparse.SUPPRESS)
    parser.add_argument("--worker-folder", help=argparse.SUPPRESS)


def _parser_and_adder() -> tuple[argparse.ArgumentParser, _Adder]:
    parser = _Parser(prog="pytest-isolate", description="Run tests in a sandbox, and prove that they were.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, description: str, usage: str) -> argparse.ArgumentParser:
        usage = f"pytest-isolate {name} {usage}"
        return commands.add_parser(
            name, help=description, description=description, usage=usage, allow_abbrev=False
        )

    return parser, command


def _add_run(command: _Adder) -> None:
    run = command(
        "run", "build the sandbox, then execute a command in it", "[--isolate... options] -- COMMAND"
    )
    _add_isolation_options(run, listed=True)
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _parser() -> argparse.ArgumentParser:
    parser, command = _parser_and_adder()
    apply = command("apply", "put in place what the last run changed in the project", "[--list] [PATH...]")
    apply.add_argument("paths", metavar="PATH", nargs="*", help="only this file or folder")
    apply.add_argument("--list", action="store_true", help="only show the changes")
    doctor = command("doctor", "build a sandbox and show what this host offers", "[--json] [--require X]")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    doctor.add_argument("--require", metavar="X", help=f"exit 69 without {_REQUIRE_HELP}")
    _add_isolation_options(doctor, listed=False)
    gate = command(
        "gate",
        "check the isolation that reports record",
        "REPORT... --require X [--scope SCOPE] [--tests-only] [--allow ENDPOINT]",
    )
    gate.add_argument("reports", metavar="REPORT", nargs="+", help="a JUnit file, or a JSON result")
    gate.add_argument("--require", metavar="X", help=_REQUIRE_HELP)
    gate.add_argument("--scope", help="the most that may share a process: test, class, module or session")
    gate.add_argument("--tests-only", action="store_true", help="accept collection outside the sandbox")
    gate.add_argument(
        "--allow",
        metavar="ENDPOINT",
        action="append",
        default=[],
        help="accept that tests could reach this service; repeatable",
    )
    _add_run(command)
    baseline = command(
        "baseline", "print entries for --isolate-accept=@FILE that cover what a run touched", "RESULT.json..."
    )
    baseline.add_argument(
        "results", metavar="RESULT.json", nargs="+", help="a file that --isolate-json wrote"
    )
    suggest = command(
        "suggest",
        "run a trusted suite once with open walls, and print the settings that it needs",
        "[-- PYTEST ARGUMENTS]",
    )
    suggest.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    summary = command("summary", "print a result as Markdown", "RESULT.json [--against OLDER.json]")
    summary.add_argument("result", metavar="RESULT.json", help="a file that --isolate-json wrote")
    summary.add_argument("--against", metavar="OLDER.json", help="show what is new or has grown since")
    why = command(
        "why", "find the test that breaks this one, or that it needs", "NODEID [-- PYTEST ARGUMENTS]"
    )
    why.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _widest_scope(text: str) -> str:
    try:
        return parsing.word(text, parsing.SCOPES)
    except BadValue as error:
        raise BadValue(f"invalid value {text!r} for --scope: {error}") from None


def _requirement(text: str) -> Requirement:
    try:
        return parsing.requirement(text)
    except BadValue as error:
        raise BadValue(f"invalid value {text!r} for --require: {error}") from None


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["run"]:
        return _run(arguments)
    try:
        status = _other_command(arguments)
        print(end="", flush=True)
    except BrokenPipeError:  # its reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain as it exits
        return EXIT_READER_LEFT
    return status


def _other_command(arguments: list[str]) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.version:
        from importlib.metadata import version

        print(f"pytest-isolate {version('pytest-isolate')}")
        return 0
    if given.command is None:
        parser.error("expected a command: apply, baseline, doctor, gate, run, suggest, summary or why")
    if given.command == "baseline":
        from pytest_isolate._cli import baseline

        return baseline.execute(given.results)
    if given.command == "why":
        return _why(arguments[1:])
    if given.command == "summary":
        from pytest_isolate._cli import summary

        return summary.execute(given.result, given.against)
    if given.command == "suggest":
        return _suggest(given.pytest_arguments)
    if given.command == "apply":
        if not can_fork():
            raise BadValue("apply needs a platform on which tests can be isolated, such as Linux")
        from pytest_isolate._cli import apply

        return apply.execute(given.paths, enter_folder(os.curdir), given.list)
    if given.command == "gate":
        from pytest_isolate._cli import gate

        if given.require is None and given.scope is None:
            raise BadValue("gate needs --require, --scope or both, as in: gate report.xml --require strict")
        required = Requirement() if given.require is None else _requirement(given.require)
        scope = None if given.scope is None else _widest_scope(given.scope)
        return gate.check(given.reports, required, given.tests_only, given.allow, scope)
    from pytest_isolate._cli import doctor

    settings = _settings(arguments, _working_folder(given))
    required = Requirement() if given.require is None else _requirement(given.require)
    return doctor.examine(settings, required, given.json)


def _suggest(arguments: list[str]) -> int:
    if arguments[:1] not in ([], ["--"]):
        raise BadValue("pytest's arguments go after --, as in: pytest-isolate suggest -- tests")
    if not can_fork():
        raise BadValue("suggest needs a platform on which tests can be isolated, such as Linux")
    from pytest_isolate._cli.suggest import command

    enter_folder(os.curdir)
    return command.execute(arguments[1:])


def collect_garbage_rarely() -> None:
    """For a supervisor that runs no project code. Walking the heap took a tenth of its time."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _why(words: list[str]) -> int:
    if not words or not words[0].strip() or words[0].startswith("-") or words[1:2] not in ([], ["--"]):
        raise BadValue(
            "why takes one test, and pytest's arguments after --, "
            "as in: pytest-isolate why tests/test_it.py::test_one -- tests"
        )
    if not can_fork():
        raise BadValue("why needs a platform on which tests can be isolated, such as Linux")
    enter_folder(os.curdir)
    # From here on this process is a pytest, which no other command imports.
    return int(importlib.import_module("pytest_isolate._why.command").execute(words[0], words[2:]))


def _run(arguments: list[str]) -> int:
    collect_garbage_rarely()
    from pytest_isolate._cli import run
    from pytest_isolate._supervisor.result.result_file import ResultFile

    result_file = ResultFile()
    with result_file.covering_failures():
        try:
            parser, command = _parser_and_adder()
            _add_run(command)  # the other commands would only slow the start
            given = parser.parse_args(arguments)
            if given.program[:1] != ["--"] or not given.program[1:]:
                raise BadValue("run needs a command after --, as in: pytest-isolate run -- pytest")
            here = _working_folder(given)
        except BadValue:
            # A mistake in the command line is a result too.
            here = enter_folder(os.curdir)
            result_file.claim(_settings(arguments, here), here, is_unread=True)
            raise
        is_worker = given.worker_protocol is not None
        return run.execute(_settings(arguments, here), given.program[1:], here, result_file, is_worker)


def _working_folder(given: argparse.Namespace) -> str:
    if given.worker_protocol not in (None, WORKER_PROTOCOL):
        raise BadValue(f"this release speaks worker protocol {WORKER_PROTOCOL}, not {given.worker_protocol}")
    if given.isolate is not None:
        options.resolve([options.Setting("mode", given.isolate, "--isolate", "/")])
    return enter_folder(given.worker_folder or os.curdir)


def enter_folder(folder: str) -> str:
    try:
        if folder != os.curdir:
            os.chdir(folder)
            os.environ["PWD"] = folder
        return os.getcwd()
    except OSError as error:
        if folder == os.curdir:
            raise BadValue("the working folder no longer exists") from None
        raise BadValue(f"cannot work in {folder}: {error.strerror}") from None


def _settings(arguments: list[str], here: str) -> list[options.Setting]:
    return [*options.from_variables(os.environ, here), *options.from_arguments(arguments, here)]


def main(arguments: Sequence[str] | None = None) -> int:
    return with_errors_reported(lambda: _dispatch(list(sys.argv[1:] if arguments is None else arguments)))


def with_errors_reported(command: Callable[[], int]) -> int:
    try:
        return command()
    except KeyboardInterrupt:
        return EXIT_SESSION_ENDED
    except BadValue as error:
        display.say(display.printable(str(error), keep="\n"))
        return EXIT_USAGE
    except Fault as fault:
        display.say(str(fault))
        return EXIT_FAULT
