"""Which files outlive the sandbox without being asked for."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_isolate._linux import paths
from pytest_isolate._model import commands, options
from pytest_isolate._model.errors import BadTree
from pytest_isolate._model.outputs import Kind as Kind
from pytest_isolate._model.outputs import Output as Output
from pytest_isolate._model.requests import SOURCE_SUFFIXES

COVERAGE_REPORTS = ("coverage.xml", "coverage.json", "coverage.lcov", "coverage.md", "htmlcov")
_COVERAGE_STYLES = dict(zip(("xml", "json", "lcov", "markdown", "html"), COVERAGE_REPORTS, strict=True))
_JUNIT_FLAGS = ("--junitxml", "--junit-xml")
_FILE_FLAGS = """
    --html --report-log --json-report-file --benchmark-json --csv --md --ctrf
    --cucumberjson --cucumber-json --nunit-xml --nunitxml --excelreport
"""
_FOLDER_FLAGS = ("--alluredir", "--tap-outdir", "--memray-bin-path", "--regression-artifacts")
_OTHER_FLAGS = (
    "--debug",
    "--json-report",
    "--basetemp",
    "--log-file",
    "--cov-report",
    "-o",
    "--override-ini",
)
_TESTMON_FLAGS = {"--testmon", "--testmon-noselect", "--testmon-nocollect", "--testmon-forceselect"}
_HTML_ASSET = re.compile(r"style\.css|.*_\d+_\d+\.\w+")
_REPORT_WORDS = re.compile(
    r"--([a-z0-9]+[-_])*(report|output|results?)([-_](file|path|dir|json|xml|html|csv))?"
)
# These choose tests, or are ours. Their values are names that a test's scratch file may well have too.
_NAMES_NO_OUTPUT = re.compile(
    r"(isolate|ignore|deselect|python_|norecursedirs|testpaths|pythonpath|addopts|doctest).*|tb|cov|co"
)
_MAX_NAMED, _MAX_NAME_CHARACTERS = 100, 400


def output(path: str, kind: Kind, base: str = "") -> Output:
    """Symlinks are resolved now and never again, so that those which a test plants lead nowhere."""
    given = os.path.abspath(os.path.join(base, os.path.expanduser(os.path.expandvars(path))))
    is_stream = given.startswith(("/dev/std", "/dev/fd/", "/proc/self/"))
    return Output(given if is_stream else os.path.realpath(given), kind, given, path)


def defaults(project: str, coverage: bool) -> Iterator[Output]:
    """Nobody asked for these, so a symlink that the tree has in their place is not followed."""
    found = [output(".pytest_cache", Kind.CACHE, project), output(".hypothesis", Kind.CACHE)]
    if coverage:
        found.append(output(os.environ.get("COVERAGE_FILE") or ".coverage", Kind.COVERAGE))
        found += (output(name, Kind.REPORT) for name in COVERAGE_REPORTS)
    return (one for one in found if not os.path.islink(one.given))


def junit(path: str, project: str) -> Output:
    """A symlink in the project at the report's own name is replaced by the report."""
    named = output(path, Kind.JUNIT)
    unresolved = os.path.join(os.path.realpath(os.path.dirname(named.given)), os.path.basename(named.given))
    is_in_project = paths.is_within(unresolved, os.path.realpath(project))
    return named._replace(path=unresolved) if is_in_project else named


def refuse_links_of_the_tree(named: Iterable[Output], others: Iterable[str], project: str) -> None:
    """An unread tree must not choose where on the host the operator's paths lead, or block a report."""
    named = list(named)
    places = [os.path.dirname(one.given) if one.kind is Kind.JUNIT else one.given for one in named]
    for place in (*places, *others):
        if link := paths.link_within(place, project):
            raise BadTree(
                f"{link} is a symlink in the tree, which run does not follow; name its target instead"
            )
    for report in (one.path for one in named if one.kind is Kind.JUNIT):
        place = next(filter(os.path.lexists, (report, *paths.ancestors(report))))
        is_folder = os.path.isdir(place) and not os.path.islink(place)
        if place.startswith(f"{project}/") and is_folder == (place == report):
            raise BadTree(
                f"cannot write {report}: the tree has a {'folder' if is_folder else 'file'} at {place}"
            )


def from_arguments(arguments: Sequence[str], project: str) -> Iterator[Output]:
    """The outputs that a pytest command line names."""
    given = {argument.partition("=")[0] for argument in arguments}
    flags = {*_JUNIT_FLAGS, *_FILE_FLAGS.split(), *_FOLDER_FLAGS, *_OTHER_FLAGS}
    # In `uv run -- pytest ...`, the flags come after the separator.
    words = [argument for argument in arguments if argument != "--"]
    yield from _state_of_plugins(words, given, project)
    yield from _measurements(words, given, project)
    for flag, value in options.scan(words, flags.union(filter(_REPORT_WORDS.fullmatch, given))):
        if flag == "--debug":
            yield output(value or "pytestdebug.log", Kind.FILE)
        elif flag == "--json-report":
            yield output(".report.json", Kind.REPORT)
        elif not value:
            continue
        elif flag in _JUNIT_FLAGS:
            yield junit(value, project)
        elif flag == "--basetemp":
            yield output(value, Kind.BASETEMP)
        elif flag == "--log-file":
            yield output(value, Kind.LOG)
        elif flag == "--cov-report":
            style, _, destination = value.partition(":")
            if destination and not style.startswith("term"):
                yield output(destination, Kind.REPORT)
            elif style in _COVERAGE_STYLES and not os.path.islink(_COVERAGE_STYLES[style]):
                yield output(_COVERAGE_STYLES[style], Kind.REPORT)
        elif flag in ("-o", "--override-ini") and value.startswith("cache_dir="):
            yield output(value.removeprefix("cache_dir="), Kind.CACHE, project)
        elif flag in ("-o", "--override-ini") and re.match("log_file=.", value):
            yield output(value.removeprefix("log_file="), Kind.LOG)
        elif flag in _FILE_FLAGS.split():
            yield output(value, Kind.FILE)
            if flag == "--html" and "--self-contained-html" not in given:
                yield _html_assets(os.path.dirname(value))
        elif flag in _FOLDER_FLAGS:
            yield output(value, Kind.REPORT)
        elif _REPORT_WORDS.fullmatch(flag) and _is_report_path(value, f"{flag}={value}" in arguments):
            yield output(value, Kind.REPORT)._replace(guessed_from=flag)


def _state_of_plugins(words: Sequence[str], given: set[str], project: str) -> Iterator[Output]:
    """What plugins hand from one run to the next, in places that no flag need name."""
    named = [value for _, value in options.scan(words, ["--durations-path"]) if value]
    yield from (output(path, Kind.STATE) for path in named)
    found = [output(".test_durations", Kind.STATE)] if "--store-durations" in given and not named else []
    if given & _TESTMON_FLAGS:
        database = os.environ.get("TESTMON_DATAFILE") or ".testmondata"
        found += (
            output(database + suffix, Kind.STATE, project) for suffix in ("", "-wal", "-shm", "-journal")
        )
    yield from (one for one in found if not os.path.islink(one.given))


def _measurements(words: Sequence[str], given: set[str], project: str) -> Iterator[Output]:
    """The folders in which pytest-benchmark, pytest-codspeed and pytest-profiling save theirs."""
    found = [output(".codspeed", Kind.REPORT, project)] if "--codspeed" in given else []
    named = dict(options.scan(words, ["--benchmark-storage", "--pstats-dir"]))
    if given & {"--benchmark-save", "--benchmark-autosave"}:
        storage = (named.get("--benchmark-storage") or ".benchmarks").removeprefix("file://")
        found += [] if "://" in storage else [output(storage, Kind.REPORT)]
    # Projects define a --profile of their own too.
    if given & {"--profile", "--profile-svg"} and "pytest_profiling" in sys.modules:
        found.append(output(named.get("--pstats-dir") or "prof", Kind.REPORT))
    yield from (one for one in found if not os.path.islink(one.given))


def _html_assets(base: str) -> Output:
    """A folder of this name that holds other files is the project's own, and tests must not change it."""
    folder = output("assets", Kind.REPORT, base)
    try:
        is_the_reports = all(map(_HTML_ASSET.fullmatch, os.listdir(folder.path)))
    except OSError as error:
        is_the_reports = isinstance(error, FileNotFoundError)
    return folder if is_the_reports else output("assets/style.css", Kind.FILE, base)


def _is_report_path(value: str, is_attached: bool) -> bool:
    """After a flag that we know only by its name, a word may as well be a format or a path to test."""
    if value.endswith(".py") or "::" in value:
        return False
    return bool(os.path.splitext(value)[1]) or (is_attached and "/" in value)


def named_files(arguments: Sequence[str], settings: Mapping[str, object], project: str) -> tuple[str, ...]:
    """Each file that an option or ini key may name. Most are no file, and nothing is ever written there."""
    values = []
    for argument, following in zip(arguments, [*arguments, "-"][1:], strict=True):
        name, is_attached, value = argument.partition("=")
        if name.startswith("--") and (is_attached or not following.startswith("-")):
            values.append((name[2:], value if is_attached else following, ""))
    overrides = (entry.partition("=") for _, entry in options.scan(arguments, ["-o", "--override-ini"]))
    for key, setting in (*((key, text) for key, _, text in overrides), *settings.items()):
        # A plugin may take it from either folder.
        values += [(key, setting, base) for base in ("", project) if isinstance(setting, str)]
    found = (
        output(value, Kind.FILE, base).path
        for name, value, base in values
        if value.isprintable()
        and value.strip("0123456789.")
        and "::" not in value
        and not _NAMES_NO_OUTPUT.fullmatch(name)
    )
    files = (
        path
        for path in dict.fromkeys(found)
        if len(path) < _MAX_NAME_CHARACTERS
        and not path.endswith(SOURCE_SUFFIXES)
        and (path.startswith("/dev/shm/") or not paths.is_within_any(path, ("/dev", "/proc", "/sys")))
        and (os.path.isfile(path) or not os.path.lexists(path))
    )
    return tuple(files)[:_MAX_NAMED]


def from_command(command: Sequence[str], project: str) -> Iterator[Output]:
    """The same for any command, which may hold pytest's as one argument of a shell."""
    for words in commands.command_lines(command):
        yield from from_arguments(words, project)


def distinct(found: Iterable[Output], project: str) -> tuple[Output, ...]:
    """An output is never the project or a folder above it, as then everything would be kept."""
    above = (os.path.realpath(project) + "/", os.getcwd() + "/")
    return tuple(
        one
        for one in {one[:2]: one for one in found}.values()
        if one.kind is Kind.JUNIT
        or not any(folder.startswith(one.path.rstrip("/") + "/") for folder in above)
    )
