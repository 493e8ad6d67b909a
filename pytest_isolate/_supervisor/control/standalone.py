"""Installing the one-file plugin, for a pytest that lacks this package."""

import contextlib
import importlib.util
import os
import shutil
import sys

from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE, TRIAL_VARIABLE

_FOLDER_NAME = "plugin"
_SOURCE = os.path.join(
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "_standalone", "plugin.py"
)
_PREFIX = "isolate_"
# An old Python has to be able to read this.
_LOADER = """'PYTEST_DONT_REWRITE'
import os, sys, pytest
if sys.version_info < (3, 8) or not hasattr(pytest, "version_tuple"):
    raise pytest.UsageError(
        "pytest-isolate needs Python 3.8 and pytest 7, and this is Python %d.%d with pytest %s"
        % (sys.version_info[:2] + (pytest.__version__,))
    )
from _{name} import pytest_collection, pytest_load_initial_conftests
if "{trial}" in os.environ:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(session):
        # This is where pytest reads -k and -m.
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=[])
        pytest.exit("", 0)
"""


def install(control_folder: str) -> None:
    # Random, so that no `-p no:NAME` in a tree blocks it.
    name, folder = _PREFIX + os.urandom(4).hex(), f"{control_folder}/{_FOLDER_NAME}"
    information = "pytest_isolate_standalone-1.dist-info"
    os.makedirs(f"{folder}/{information}")
    contents = {
        f"{name}.py": _LOADER.format(name=name, trial=TRIAL_VARIABLE),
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
    folder = f"{os.path.dirname(os.environ[SUPERVISOR_VARIABLE])}/{_FOLDER_NAME}"
    _append("PYTHONPATH", os.pathsep, folder)
    has_ours = "pytest_isolate" in os.environ.get("PYTEST_PLUGINS", "")
    if is_pytest or (os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") and not has_ours):
        loader = next(file for file in os.listdir(folder) if file.startswith(_PREFIX))
        _append("PYTEST_PLUGINS", ",", loader.removesuffix(".py"))


def _append(variable: str, separator: str, entry: str) -> None:
    os.environ[variable] = separator.join(filter(None, [os.environ.get(variable), entry]))
