"""Installing `_standalone` in the sandbox, for unittest and for a pytest that lacks this package."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence

from pytest_isolate._model import commands
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, TRIAL_VARIABLE

_FOLDER_NAME = "plugin"
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "_standalone")
_MODULES = ("__init__", "link", "plugin", "startup", "threads", "unittest_results")
_PREFIX = "isolate_"
# An old Python has to be able to read this.
_LOADER = """'PYTEST_DONT_REWRITE'
import os, sys, pytest
if sys.version_info < (3, 8) or not hasattr(pytest, "version_tuple"):
    raise pytest.UsageError(
        "pytest-isolate needs Python 3.8 and pytest 7, and this is Python %d.%d with pytest %s"
        % (sys.version_info[:2] + (pytest.__version__,))
    )
from _{name}.plugin import pytest_collection, pytest_load_initial_conftests
if "{trial}" in os.environ:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(session):
        # This is where pytest reads -k and -m.
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=[])
        pytest.exit("", 0)
"""
_SITECUSTOMIZE = """import os, sys
def start(folder, ours):
    # The one that this shadows runs first, and stays.
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        __import__(ours.__name__)
    except ImportError as error:
        if getattr(error, "name", ours.__name__) != ours.__name__:
            raise
    finally:
        sys.modules.setdefault(ours.__name__, ours)
        sys.path.append(folder)
        if sys.version_info >= (3, 8):
            __import__("_{name}.startup").startup.await_unittest()
        elif {needs_results}:
            os.write(2, b"ERROR: pytest-isolate needs Python 3.8 for a result for each test\\n")
            os._exit(4)
start(os.path.dirname(__file__), sys.modules.pop(__name__))
"""


def install(control_folder: str, command: Sequence[str], expects_tests: bool) -> None:
    # Random, so that no `-p no:NAME` in a tree blocks it.
    name, folder = _PREFIX + os.urandom(4).hex(), f"{control_folder}/{_FOLDER_NAME}"
    information = "pytest_isolate_standalone-1.dist-info"
    os.makedirs(f"{folder}/{information}")
    contents = {
        f"{name}.py": _LOADER.format(name=name, trial=TRIAL_VARIABLE),
        f"{information}/METADATA": "Metadata-Version: 2.1\nName: pytest-isolate-standalone\nVersion: 1\n",
        f"{information}/entry_points.txt": f"[pytest11]\n{name} = {name}\n",
    }
    if commands.may_start_unittest(command):
        needs_results = expects_tests and commands.is_unittest(command)
        contents["sitecustomize.py"] = _SITECUSTOMIZE.format(name=name, needs_results=needs_results)
    for path, content in contents.items():
        with open(f"{folder}/{path}", "x", encoding="utf-8") as file:
            file.write(content)
    os.makedirs(f"{folder}/_{name}/__pycache__")
    for module in _MODULES:
        # With its time kept, our byte code fits it, which spares every run a compilation.
        source, copy = f"{_SOURCE}/{module}.py", f"{folder}/_{name}/{module}.py"
        shutil.copy2(source, copy)
        with contextlib.suppress(OSError):
            compiled = f"{folder}/_{name}/__pycache__/{module}.{sys.implementation.cache_tag}.pyc"
            shutil.copyfile(importlib.util.cache_from_source(source, optimization=""), compiled)


def announce(is_pytest: bool) -> None:
    """In the sandbox, put the plugin where pytest looks.

    pytest stops if it cannot import a plugin that it is told of by name, as when a script has replaced
    PYTHONPATH. So the entry point has to do, unless there is no script or entry points are off.
    """
    folder = f"{os.path.dirname(os.environ[SUPERVISOR_VARIABLE])}/{_FOLDER_NAME}"
    # First, so that no sitecustomize hides ours. Nothing else in it has a name that could hide a module.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    has_ours = "pytest_isolate" in os.environ.get("PYTEST_PLUGINS", "")
    if is_pytest or (os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") and not has_ours):
        loader = next(file for file in os.listdir(folder) if file.startswith(_PREFIX))
        plugins = os.environ.get("PYTEST_PLUGINS"), loader.removesuffix(".py")
        os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, plugins))
