"""The allowlist of environment variables."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from pytest_isolate._linux import host, libc
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.levels import Mechanism

_NAMES = """
    PATH HOME USER LOGNAME SHELL PWD TZ LANG LANGUAGE TMPDIR TEMP TMP
    TERM TERMINFO COLORTERM COLUMNS LINES NO_COLOR FORCE_COLOR PY_COLORS
    VIRTUAL_ENV CONDA_PREFIX LD_LIBRARY_PATH DYLD_LIBRARY_PATH
    PYTHONPATH PYTHONHOME PYTHONSAFEPATH PYTHONPLATLIBDIR PYTHONUSERBASE PYTHONNOUSERSITE PYTHONHASHSEED
    PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONUNBUFFERED PYTHONIOENCODING PYTHONUTF8
    PYTHONCOERCECLOCALE PYTHONWARNINGS PYTHONWARNDEFAULTENCODING PYTHONDEVMODE PYTHONOPTIMIZE
    PYTHONFAULTHANDLER PYTHONTRACEMALLOC PYTHONMALLOC PYTHONASYNCIODEBUG PYTHONBREAKPOINT
    PYTHONINTMAXSTRDIGITS PYTHONNODEBUGRANGES PYTHON_COLORS PYTHON_GIL PYTHON_JIT PYTHON_CPU_COUNT
    CI BUILD_NUMBER TOX_ENV_DIR PY_IGNORE_IMPORTMISMATCH DJANGO_SETTINGS_MODULE
    PYTEST_ADDOPTS PYTEST_PLUGINS PYTEST_VERSION PYTEST_CURRENT_TEST PYTEST_DISABLE_PLUGIN_AUTOLOAD
    PYTEST_DEBUG PYTEST_THEME PYTEST_THEME_MODE PYTEST_TIMEOUT
    COVERAGE_FILE COVERAGE_RCFILE COVERAGE_RUN COVERAGE_CORE COVERAGE_DEBUG
    COVERAGE_PROCESS_START COVERAGE_PROCESS_CONFIG TESTMON_DATAFILE
"""
_THREAD_COUNTS = """
    OMP_THREAD_LIMIT OMP_DYNAMIC MKL_DYNAMIC VECLIB_MAXIMUM_THREADS TF_NUM_INTRAOP_THREADS
    TF_NUM_INTEROP_THREADS LOKY_MAX_CPU_COUNT TOKENIZERS_PARALLELISM GOMAXPROCS
"""
# Named one by one, as each CI system's prefix also covers its tokens.
_CI_IDENTIFIERS = """
    CONTINUOUS_INTEGRATION BUILD_ID
    GITHUB_ACTIONS GITHUB_WORKSPACE GITHUB_WORKFLOW GITHUB_JOB GITHUB_EVENT_NAME GITHUB_REPOSITORY GITHUB_SHA
    GITHUB_REF GITHUB_REF_NAME GITHUB_REF_TYPE GITHUB_HEAD_REF GITHUB_BASE_REF GITHUB_SERVER_URL
    GITHUB_RUN_ID GITHUB_RUN_NUMBER GITHUB_RUN_ATTEMPT RUNNER_OS RUNNER_ARCH PYTEST_RUN_PATH
    GITLAB_CI CI_PROJECT_DIR CI_PROJECT_PATH CI_PIPELINE_ID CI_PIPELINE_SOURCE CI_JOB_ID CI_JOB_NAME
    CI_COMMIT_SHA CI_COMMIT_REF_NAME CI_COMMIT_BRANCH CI_COMMIT_TAG CI_NODE_INDEX CI_NODE_TOTAL
    CIRCLECI CIRCLE_BUILD_NUM CIRCLE_JOB CIRCLE_SHA1 CIRCLE_BRANCH CIRCLE_NODE_INDEX CIRCLE_NODE_TOTAL
    BUILDKITE BUILDKITE_BUILD_ID BUILDKITE_BUILD_NUMBER BUILDKITE_JOB_ID BUILDKITE_COMMIT BUILDKITE_BRANCH
    BUILDKITE_PARALLEL_JOB BUILDKITE_PARALLEL_JOB_COUNT
    TRAVIS TRAVIS_BUILD_NUMBER TRAVIS_COMMIT TRAVIS_BRANCH TRAVIS_OS_NAME
    TF_BUILD BUILD_BUILDID BUILD_BUILDNUMBER BUILD_SOURCEVERSION BUILD_SOURCEBRANCH
    JENKINS_HOME JOB_NAME BUILD_TAG GIT_COMMIT GIT_BRANCH TEAMCITY_VERSION
    BITBUCKET_BUILD_NUMBER BITBUCKET_COMMIT BITBUCKET_BRANCH CODEBUILD_BUILD_ID APPVEYOR CIRRUS_CI DRONE
"""
_DEFAULT_NAMES = frozenset(f"{_NAMES} {_THREAD_COUNTS} {_CI_IDENTIFIERS}".split())
_DEFAULT_SUFFIXES = ("_NUM_THREADS", "_MAX_THREADS")
_DEFAULT_PREFIXES = ("LC_", "PYTEST_XDIST_", "COV_CORE_")


def is_allowed(name: str, entries: Iterable[str]) -> bool:
    """An entry that sets a value does not allow the host's."""
    if name in _DEFAULT_NAMES or name.startswith(_DEFAULT_PREFIXES) or name.endswith(_DEFAULT_SUFFIXES):
        return True
    names, patterns = _names_and_patterns(tuple(entries))
    return name in names or any(fnmatchcase(name, pattern) for pattern in patterns)


@functools.lru_cache(maxsize=32)
def _names_and_patterns(entries: tuple[str, ...]) -> tuple[set[str], set[str]]:
    """Most entries are plain names, and a pattern is slow to compile."""
    allowing = {entry for entry in entries if "=" not in entry}
    names = {entry for entry in allowing if entry.isidentifier()}
    return names, allowing - names


def assignments(entries: Iterable[str]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def hidden_names(inherited: Mapping[str, str], entries: tuple[str, ...]) -> list[str]:
    """What must go. A value that this process has set since it started is its own, and stays."""
    return [
        name
        for name, value in os.environ.items()
        if inherited.get(name) == value and not is_allowed(name, entries)
    ]


def mechanism(entries: tuple[str, ...]) -> Mechanism:
    if any(set(entry) <= {"*", "?"} and "*" in entry for entry in entries):
        return Mechanism("none", "--isolate-env='*' allows every variable", "name the variables instead")
    return Mechanism("allowlist")


def scrub(hidden: Iterable[str], changes: Mapping[str, str]) -> None:
    """Remove variables from Python, from libc and from /proc/self/environ."""
    hidden = set(hidden)
    kept = {name: value for name, value in os.environ.items() if name and name not in hidden}
    for name in filter(None, hidden):
        os.environ.pop(name, None)
    if host.is_linux():
        libc.clear_environment()
        _wipe_original_block()
    os.environ.update({**kept, **changes})


def _wipe_original_block() -> None:
    """Of the variables that exec put on the stack, which is what /proc shows."""
    if bounds := _stated_bounds("/proc/self/stat"):
        libc.zero_memory(*bounds)
    elif bounds := _stated_bounds("/proc/thread-self/stat"):
        # QEMU's user emulation makes up the first file. The block is the emulator's, outside our own memory.
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), bytes(bounds[1] - bounds[0]), bounds[0])
    else:
        libc.zero_memory(*_find_block())


def _stated_bounds(stat: str) -> list[int]:
    bounds = [*map(int, host.read_or(stat, "").rpartition(")")[2].split()[47:49])]
    return bounds if all(bounds) else []


def _find_block() -> tuple[int, int]:
    """gVisor states zeros as its bounds."""
    block = os.fsencode(host.read("/proc/self/environ"))
    stack = re.search(r"^(\w+)-(\w+) .*\[stack\]$", host.read("/proc/self/maps"), re.MULTILINE)
    low, high = (int(stack[1], 16), int(stack[2], 16)) if stack else (0, 0)
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        offset = os.pread(memory.fileno(), high - low, low).rfind(block)
    if offset < 0:
        raise Fault("cannot find the variables that /proc/self/environ shows, so they cannot be hidden")
    return low + offset, low + offset + len(block)
