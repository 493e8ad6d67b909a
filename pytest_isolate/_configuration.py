"""What a pytest's command line and config file ask of us, before any project code has run."""

import contextlib
import itertools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_isolate._model import catalogue, options, parsing
from pytest_isolate._model.catalogue import OPTIONS, ini_key
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Setting
from pytest_isolate._model.requests import Reason, Requests
from pytest_isolate._plugins import coverage
from pytest_isolate._pytest_api import loaded_modules, pytest_private
from pytest_isolate._sandbox.files import outputs
from pytest_isolate._sandbox.files.outputs import Kind, Output

_FLAGS_WITH_FILES = frozenset(map(catalogue.flag, catalogue.WITH_FILES))
_STEP_SUMMARY = "GITHUB_STEP_SUMMARY"
_COVERAGE_OUTPUTS = ("html:directory", "xml:output", "json:output", "lcov:output")


def _with_files_attached(arguments: list[str]) -> list[str]:
    """After a space, pytest would take all but the first line of @FILE for tests to run."""
    attached: list[str] = []
    for argument in arguments:
        if argument.startswith("@") and attached and attached[-1] in _FLAGS_WITH_FILES:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _expanded(arguments: list[str]) -> list[str]:
    """With the lines of each @file in its place, as pytest reads them."""
    expanded = []
    for argument in _with_files_attached(arguments):
        lines = [argument]
        if argument.startswith("@"):
            with contextlib.suppress(OSError, UnicodeError):
                lines = Path(argument[1:]).read_text(encoding="utf-8").splitlines()
        expanded += lines
    return expanded


def from_project(config: pytest.Config) -> list[Setting]:
    root, source = str(config.rootpath), config.inipath.name if config.inipath else "-o"
    settings: list[Setting] = []
    respelt_keys = catalogue.respelt_ini_keys(config.inipath, _overrides(config))
    for key, name in (respelt_keys | {ini_key(name): name for name in OPTIONS}).items():
        value = pytest_private.raw_ini(config, key)
        if value is not None:
            overridden = any(entry.startswith(f"{key}=") for entry in _overrides(config))
            settings += options.from_ini(name, value, "-o" if overridden else source, root)
    return [*settings, *options.from_arguments(_expanded(config.getini("addopts")), root, "addopts")]


def _overrides(config: pytest.Config) -> list[str]:
    return config.known_args_namespace.override_ini or []


def from_caller(config: pytest.Config) -> list[Setting]:
    here = str(config.invocation_params.dir)
    added = _expanded(shlex.split(os.environ.get("PYTEST_ADDOPTS", "")))
    return [
        *options.from_variables(os.environ, here),
        *options.from_arguments(added, here, "PYTEST_ADDOPTS"),
        *options.from_arguments(
            _expanded([str(argument) for argument in config.invocation_params.args]), here
        ),
    ]


def give_back_path(config: pytest.Config, arguments: list[str]) -> None:
    """In `--isolate tests/`, argparse has taken the path for the mode."""
    # The end of addopts does not take the start of the command line as its value.
    for end in (len(config.getini("addopts")), len(arguments) - len(config.invocation_params.args)):
        if 0 < end < len(arguments) and arguments[end - 1] == "--isolate":
            arguments[end - 1] = "--isolate=auto"
            pytest_private.parse_known_again(config, arguments)
    if "--isolate" in (expanded := _expanded(arguments)) or not _FLAGS_WITH_FILES.isdisjoint(arguments):
        arguments[:] = expanded
        pytest_private.parse_known_again(config, arguments)
    for _, following in options.scan(arguments, ["--isolate"]):
        if not following or options.names_mode(following) or f"--isolate={following}" in arguments:
            continue
        hint = (
            ""
            if os.path.exists(following.partition("::")[0])
            else parsing.suggestion(following, parsing.MODES)
        )
        if hint and not config.known_args_namespace.pyargs:
            raise BadValue(f"{following!r} after --isolate is neither a mode nor a path{hint}")
        arguments[[*itertools.pairwise(arguments)].index(("--isolate", following))] = "--isolate=auto"
        pytest_private.parse_known_again(config, arguments)


def named_paths(config: pytest.Config, arguments: list[str]) -> Iterator[str]:
    """What the command line tells pytest to read."""
    known = config.known_args_namespace
    for argument in known.file_or_dir:
        path = os.path.abspath(argument.partition("::")[0])
        # A test file needs the conftests and helpers beside it.
        yield from (path, os.path.dirname(path)) if os.path.isfile(path) else (path,)
    typed = [*arguments, *map(str, config.invocation_params.args)]  # as xdist's workers will parse them
    yield from (os.path.abspath(argument[1:]) for argument in typed if argument.startswith("@"))
    if getattr(known, "cov_config", None):
        yield os.path.abspath(known.cov_config)
    if config.inipath:
        yield str(config.inipath)


def kept_outputs(config: pytest.Config, arguments: list[str]) -> tuple[Output, ...]:
    root, known = str(config.rootpath), config.known_args_namespace
    covered = bool(getattr(known, "cov_source", None))
    found = [*outputs.defaults(root, coverage=covered or coverage.current() is not None)]
    # Of several, only the last --junitxml and --basetemp count.
    named = outputs.from_arguments(_expanded(arguments), root)
    found += [one for one in named if one.kind not in (Kind.JUNIT, Kind.BASETEMP)]
    found += filter(None, [report(config)])
    if known.basetemp:
        found.append(outputs.output(str(known.basetemp), Kind.BASETEMP))
    for key, kind, base in (("cache_dir", Kind.CACHE, root), ("log_file", Kind.LOG, "")):
        if value := pytest_private.raw_ini(config, key):
            found.append(outputs.output(str(value), kind, base))
    if pytest_private.raw_ini(config, "cache_dir") is None and "TOX_ENV_DIR" in os.environ:
        found.append(outputs.output(".pytest_cache", Kind.CACHE, os.environ["TOX_ENV_DIR"]))
    if summary := os.environ.get(_STEP_SUMMARY):
        found.append(outputs.output(summary, Kind.LOG))
    if covered:
        found += _configured_coverage_outputs(known.cov_config)
    return outputs.distinct(found, root)


def all_arguments(config: pytest.Config) -> list[str]:
    """As pytest put them together at its start."""
    added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    return [*config.getini("addopts"), *added, *map(str, config.invocation_params.args)]


def requests(config: pytest.Config, arguments: list[str], is_whole_run: bool = True) -> Requests:
    """Without `is_whole_run`, for one test's sandbox, in which no report is written."""
    from pytest_isolate._plugins import requested_writes  # which needs a Unix

    words, settings = _expanded(arguments), pytest_private.raw_ini_values(config)
    named = outputs.named_files(words, settings, str(config.rootpath))
    reasons: list[Reason] = [*requested_writes.reasons(config, words)]
    if is_whole_run:
        reasons += ["junit", "html"]
        reasons += ["report", "log"] if any(map(os.path.isfile, named)) else []
    return Requests(tuple(reasons), requested_writes.writers(words), named, (_STEP_SUMMARY,))


def kept_runs(config: pytest.Config) -> int:
    """For how many runs pytest keeps `tmp_path` folders, unless it is told where to put them."""
    with contextlib.suppress(TypeError, ValueError):  # pytest will report it
        if not config.known_args_namespace.basetemp and config.getini("tmp_path_retention_policy") != "none":
            return max(0, int(config.getini("tmp_path_retention_count")))
    return 0


def report(config: pytest.Config) -> Output | None:
    given = getattr(config.known_args_namespace, "xmlpath", None)
    return outputs.junit(given, str(config.rootpath)) if given else None


def report_names(config: pytest.Config) -> tuple[str, str] | None:
    """The JUnit file's real path, and its path as typed."""
    named = report(config)
    return (named.path, named.typed) if named else None


def _configured_coverage_outputs(config_file: str) -> list[Output]:
    from coverage import Coverage, CoverageException

    try:
        # This reads the settings. Coverage's own plugins, which are project code, load only when it starts.
        measurer = Coverage(config_file=config_file)
    except CoverageException:
        return []  # pytest-cov will report it
    reports = [outputs.output(str(measurer.get_option(name)), Kind.REPORT) for name in _COVERAGE_OUTPUTS]
    return [outputs.output(str(measurer.get_option("run:data_file")), Kind.COVERAGE), *reports]


def has_imported_project(config: pytest.Config) -> bool:
    """Through -p, an entry point, or a script that calls pytest.main()."""
    project = os.path.join(config.rootpath, "")
    ours = os.path.join(os.path.dirname(__file__), "")
    installed = (ours, os.path.join(os.path.dirname(os.__file__), ""), os.path.join(sys.prefix, "bin", ""))
    for namespace in loaded_modules.namespaces():
        file = namespace.get("__file__")
        if isinstance(file, str) and "-packages" + os.sep not in file and not file.startswith("<"):
            file = os.path.abspath(file)
            if file.startswith(project) and not file.startswith(installed):
                return True
    return False
