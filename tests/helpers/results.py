"""Reading a run's JSON, and a virtual environment that has pytest but not this package."""

import importlib.metadata
import importlib.util
import json
import os
import venv
from pathlib import Path

import jsonschema

import pytest_isolate

SCHEMA = json.loads(Path(pytest_isolate.__file__).with_name("result.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def read_result(path):
    result = json.loads(path.read_text())
    VALIDATOR.validate(result)
    return result


def by_name(result, key="outcome"):
    return {test["id"].rpartition("::")[2]: test.get(key) for test in result["tests"]}


def make_own_environment(folder):
    """Returns its Python. STANDALONE_PYTHON names one to use instead, such as the oldest that we support."""
    if "STANDALONE_PYTHON" in os.environ:
        return Path(os.environ["STANDALONE_PYTHON"])
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in (
        "pytest",
        "_pytest",
        "py",
        "pluggy",
        "iniconfig",
        "packaging",
        "pygments",
        "xdist",
        "execnet",
    ):
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.name == "__init__.py" else origin
        (packages / source.name).symlink_to(source)
    for name in ("pluggy", "pytest"):
        (packages / f"{name}.egg-info").write_text(
            f"Name: {name}\nVersion: {importlib.metadata.version(name)}\n"
        )
    information = packages / "pytest_xdist-3.dist-info"
    information.mkdir()
    (information / "METADATA").write_text("Name: pytest-xdist\nVersion: 3\n")
    (information / "entry_points.txt").write_text(
        "[pytest11]\nxdist = xdist.plugin\nxdist.looponfail = xdist.looponfail\n"
    )
    return folder / "bin/python"
