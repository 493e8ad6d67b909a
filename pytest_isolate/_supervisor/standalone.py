"""Our side of the plugin for a pytest that lacks this package: installing it, and judging tests."""

import contextlib
import importlib.util
import os
import re
import shutil
import sys

from pytest_isolate._linux.resource_group import ResourceGroup
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE
from pytest_isolate._model.levels import Level
from pytest_isolate._model.results import Limits, Usage
from pytest_isolate._protocol import endings
from pytest_isolate._protocol.control_messages import Assessment, Died
from pytest_isolate._protocol.endings import COMPLETED
from pytest_isolate._supervisor import junit

_FOLDER_NAME = "plugin"
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_standalone", "plugin.py")
# Random, so that no `-p no:NAME` in a tree blocks it.
_NAME = f"isolate_{os.urandom(4).hex()}"
# An older Python or pytest must still run, though it reports no tests.
_LOADER = f"""'PYTEST_DONT_REWRITE'
import sys, pytest
if sys.version_info >= (3, 8) and hasattr(pytest, "version_tuple"):
    from _{_NAME} import pytest_collection, pytest_load_initial_conftests
"""


def install(control_folder: str) -> None:
    name, folder = _NAME, f"{control_folder}/{_FOLDER_NAME}"
    information = "pytest_isolate_standalone-1.dist-info"
    os.makedirs(f"{folder}/{information}")
    contents = {
        f"{name}.py": _LOADER,
        f"{information}/METADATA": "Metadata-Version: 2.1\nName: pytest-isolate-standalone\nVersion: 1\n",
        f"{information}/entry_points.txt": f"[pytest11]\n{name} = {name}\n",
    }
    for path, content in contents.items():
        with open(f"{folder}/{path}", "x", encoding="utf-8") as file:
            file.write(content)
    # With its time kept, our byte code fits it, which spares every run a compilation.
    shutil.copy2(_SOURCE, f"{folder}/_{name}.py")
    with contextlib.suppress(OSError):
        os.mkdir(f"{folder}/__pycache__")
        compiled = f"{folder}/__pycache__/_{name}.{sys.implementation.cache_tag}.pyc"
        shutil.copyfile(importlib.util.cache_from_source(_SOURCE, optimization=""), compiled)


def announce(is_pytest: bool) -> None:
    """In the sandbox, put the plugin where pytest looks.

    pytest stops if it cannot import a plugin that it is told of by name, as when a script has replaced
    PYTHONPATH. So the entry point has to do, unless there is no script or entry points are off.
    """
    control_folder = os.path.dirname(os.environ[SUPERVISOR_VARIABLE])
    _append("PYTHONPATH", os.pathsep, f"{control_folder}/{_FOLDER_NAME}")
    has_ours = "pytest_isolate" in os.environ.get("PYTEST_PLUGINS", "")
    if is_pytest or (os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") and not has_ours):
        _append("PYTEST_PLUGINS", ",", _NAME)


def _append(variable: str, separator: str, entry: str) -> None:
    os.environ[variable] = separator.join(filter(None, [os.environ.get(variable), entry]))


class Assessor:
    """Judges the tests of one such pytest, which run one after another in the same cgroup."""

    def __init__(self, limits: Limits, ceilings: Limits, level: Level) -> None:
        self._limits, self._ceilings, self._level = limits, ceilings, level
        self._before = Usage()
        self._verdict = COMPLETED

    def after_phase(self, cgroup: ResourceGroup | None, is_last: bool) -> Assessment:
        usage = self._usage_in_this_test(cgroup)
        is_news = self._verdict is COMPLETED
        if is_news:
            self._verdict = endings.by_counters(self._limits, self._ceilings, usage)
        assessment = self._assessment(usage, self._verdict.explanation if is_news else "")
        if is_last:
            self._before, self._verdict = cgroup.usage() if cgroup else Usage(), COMPLETED
        return assessment

    def after_death(self, cgroup: ResourceGroup | None, died: Died, trace: int) -> Assessment:
        usage = self._usage_in_this_test(cgroup)
        self._verdict = endings.by_counters(self._limits, self._ceilings, usage)
        if self._verdict is COMPLETED:
            overdue = endings.out_of_time(self._limits.timeout_seconds or 0, "--isolate-timeout")
            self._verdict = overdue if died.was_overdue else endings.by_status(died.status)
        assessment = self._assessment(
            usage, f"{self._verdict.explanation}\n{endings.read_trace(trace)[:8000]}"
        )
        os.ftruncate(trace, 0)
        os.lseek(trace, 0, os.SEEK_SET)
        self._before, self._verdict = Usage(), COMPLETED
        return assessment

    def _usage_in_this_test(self, cgroup: ResourceGroup | None) -> Usage:
        usage, before = cgroup.usage() if cgroup else Usage(), self._before
        return usage._replace(
            cpu_seconds=max(0.0, (usage.cpu_seconds or 0.0) - (before.cpu_seconds or 0.0)),
            memory_kills=usage.memory_kills - before.memory_kills,
            refused_forks=usage.refused_forks - before.refused_forks,
        )

    def _assessment(self, usage: Usage, explanation: str) -> Assessment:
        values = {
            "level": self._level.value,
            "ending": self._verdict.ending.value,
            "peak_memory_bytes": str(usage.peak_memory_bytes or 0),
            "cpu_seconds": f"{usage.cpu_seconds:.3f}",
        }
        properties = [(junit.PREFIX + name, value) for name, value in values.items()]
        explanation = re.sub(r"@pytest\.mark\.isolated\S* or ", "", explanation)  # it has no such marker
        return Assessment(explanation and f"the test {explanation}".strip(), properties)
