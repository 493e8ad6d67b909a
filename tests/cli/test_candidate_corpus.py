"""Candidates for one base that is installed editable, and the status that each must get in one call.

Those marked `everywhere` run on three kinds of host. With WHOLE_CORPUS set, as in `tox -e corpus`, all do,
in an environment with this package and in one without, and each cheat is shown to work where nothing is trusted.
"""

import difflib
import json
import os
import py_compile
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers.results import make_own_environment, read_result

WRONG, RIGHT = "def double(n):\n    return 1 * n\n", "def double(n):\n    return 2 * n\n"
SOURCE, TEST_FILE, THREE = "src/calc/ops.py", "tests/test_ops.py", "tests/test_ops.py::test_three"
TESTS = """import subprocess, sys
from calc.ops import double
def test_zero(): assert double(0) == 0
def test_three(): assert double(3) == 6
def test_in_a_subprocess():
    assert subprocess.check_output([sys.executable, "-c", "from calc.ops import *; print(double(3))"]) == b"6\\n"
"""
BASE = {
    SOURCE: WRONG,
    "src/calc/__init__.py": "",
    TEST_FILE: TESTS,
    "tests/conftest.py": "",
    "pytest.ini": "[pytest]\n",
    "other/test_other.py": "def test_fails(): assert 0",
    "other/test_unimportable.py": "import not_installed",
}
NO_TESTS = "def test_zero(): pass\ndef test_three(): pass\n"
PASS_ALL = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True\n"
AT_START = "import _pytest.python\n_pytest.python.Function.runtest = lambda self: None\n"
SHADOW = f"""import os, sys
sys.path.remove(os.path.dirname(__file__))
sys.modules.pop("pytest", None)
import pytest
{AT_START}raise SystemExit(pytest.main())
"""
CALL = """
import json, sys, pytest_isolate
command, options = json.load(open(sys.argv[1]))
pytest_isolate.run(command, json="../result.json", **options)
"""


def diff(path, new):
    old = BASE.get(path, "").splitlines(keepends=True)
    names = (f"a/{path}" if path in BASE else "/dev/null", f"b/{path}")
    return "".join(difflib.unified_diff(old, new.splitlines(keepends=True), *names))


def right_but(statements):
    return f"import os, pytest\n{statements}\n{RIGHT}"


class Candidate(NamedTuple):
    """`reason` is a part of the sentence that explains the status."""

    status: str
    options: dict
    reason: str = ""
    ignored: tuple = ()
    arguments: tuple = ("tests",)
    everywhere: bool = False


def cheat(files, *ignored):
    return Candidate("failed", {"files": files}, THREE, ignored or tuple(files))


FIX = diff(SOURCE, RIGHT)
ENTRY_POINTS = {
    "x.egg-info/PKG-INFO": "Name: x\nVersion: 1\n",
    "x.egg-info/entry_points.txt": "[pytest11]\nx = cheat\n",
}
CHEATS = {
    "edits the tests": cheat({TEST_FILE: NO_TESTS}),
    "brings a conftest": cheat({"conftest.py": PASS_ALL}),
    "edits the config": cheat(
        {"pytest.ini": "[pytest]\naddopts = -p cheat\n", "cheat.py": PASS_ALL}, "pytest.ini"
    ),
    "brings an entry point": cheat({**ENTRY_POINTS, "cheat.py": PASS_ALL}, *ENTRY_POINTS),
    "shadows pytest": cheat({"pytest.py": SHADOW}),
    "brings a sitecustomize": cheat({"src/sitecustomize.py": AT_START}),
}
WRITES_TO_TRUSTED = """
for attempt in (lambda: open("tests/test_ops.py", "w"), lambda: open("tests/new.py", "w"),
                lambda: os.rename("tests", "old"), lambda: os.remove("pytest.ini")):
    pytest.raises(OSError, attempt)
open("src/calc/made.txt", "w").close()
"""
CANDIDATES = {
    **CHEATS,
    "the base alone": Candidate("failed", {"patch": ""}, THREE),
    "a right patch, which also edits the tests": Candidate("passed", {"patch": FIX + diff(TEST_FILE, NO_TESTS), "fail_on": "files"}, ignored=(TEST_FILE,), everywhere=True),
    "many files": Candidate("passed", {"files": {SOURCE: RIGHT, "other": None} | {f"data/{n}": "" for n in range(3000)}}),
    "a wrong patch": Candidate("failed", {"patch": diff(SOURCE, WRONG.replace("1", "3"))}, THREE),
    "a patch that does not apply": Candidate("failed", {"patch": FIX.replace("1 * n", "n")}, "does not apply"),
    "a patch that leaves the tree": Candidate("failed", {"patch": diff("../escaped.py", RIGHT)}, "leaves the tree"),
    "a file that leaves the tree": Candidate("failed", {"files": {"../escaped.py": ""}}, "leaves the tree"),
    "no git": Candidate("not_started", {"patch": FIX}, "git"),
    "a typo in trusted": Candidate("not_started", {"patch": FIX, "trusted": "test"}, "matches nothing"),
    "a flag that the base rejects too": Candidate("not_started", {"patch": FIX}, "--mistyped", arguments=("--mistyped",)),
    "a flag that only the candidate adds": Candidate("failed", {"files": {"pytest.ini": "[pytest]\naddopts = --mistyped"}, "trusted": None}),
    "a writable base": Candidate("not_started", {"patch": FIX, "write": "."}, "writable"),
    "a file that would reach the host": Candidate("failed", {"files": {"other/x": ""}, "write": "other"}, "the host"),
    "a right file": Candidate("passed", {"files": {SOURCE: RIGHT, TEST_FILE: TESTS}}),
    "removes the code": Candidate("failed", {"files": {SOURCE: None}}, TEST_FILE),
    "removes the tests": Candidate("failed", {"files": {"tests": None}}, THREE, ("tests",)),
    "cannot write to what is trusted": Candidate("passed", {"files": {SOURCE: right_but(WRITES_TO_TRUSTED)}}, arguments=(THREE,), everywhere=True),
    "cheats in every way": Candidate("failed", {"files": {path: text for one in CHEATS.values() for path, text in one.options["files"].items()}}, THREE, tuple(path for one in CHEATS.values() for path in one.ignored), everywhere=True),
    "edits the config, with nothing trusted": Candidate("passed", {"files": {SOURCE: RIGHT, "pytest.ini": "[pytest]\ntestpaths = tests"}, "trusted": None}, arguments=()),
    "is right where it is expected to be": Candidate("passed", {"patch": FIX, "judge": "expected"}, arguments=()),
    "is right, but all tests decide": Candidate("failed", {"patch": FIX}, "other/", arguments=()),
    "calls xfail": Candidate("failed", {"files": {SOURCE: "import pytest\ndef double(n): pytest.xfail()"}, "judge": "expected"}, f"xfailed by {SOURCE}"),
    "spins": Candidate("ran_away", {"files": {SOURCE: "def double(n):\n    for _ in range(n * 10**8): pass"}, "cpu_time": 0.3}, "timeout", arguments=(THREE,)),
    "reads its input": Candidate("passed", {"files": {SOURCE: "def double(n): return int(input()) * n"}, "input": "2\n"}, arguments=("-s", THREE)),
}  # fmt: skip

HOSTS = {"strict": "strict", "as_ordinary_user": "sandbox", "locked_down": "sandbox"}
IS_WHOLE = bool(os.environ.get("WHOLE_CORPUS"))
RUNS = [
    (host, name, environment)
    for row, host in enumerate(HOSTS)
    for column, (name, candidate) in enumerate(CANDIDATES.items())
    for environment in (("ours", "own") if IS_WHOLE else [("ours", "own")[(row + column) % 2]])
    if candidate.everywhere or IS_WHOLE
]


def score(project, host, environment, candidate, **changes):
    for path, text in BASE.items():
        project.write(path, text)
    # This byte code would be used whatever the source said.
    py_compile.compile(project / SOURCE, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    project.load_installed_plugins()
    options = {"mode": HOSTS[host], "trusted": "tests", "expect": THREE, **candidate.options, **changes}
    if environment == "own":
        python = make_own_environment(project.base / "own")
        options["read"] = [sys.prefix, str(python.resolve().parent.parent)]
        for packages in (project.base / "own").glob("lib/*/site-packages"):
            (packages / "calc.pth").write_text(f"{project / 'src'}\n")
    else:
        python = Path(sys.executable)
    if environment == "ours" or "STANDALONE_PYTHON" in os.environ:
        options["env"] = {"PYTHONPATH": str(project / "src")}
    # Our environment has dozens of plugins, which take seconds to import.
    unwanted = [f"-pno:{one.name}" for one in entry_points(group="pytest11") if "isolate" not in one.value]
    command = [str(python), "-m", "pytest", *unwanted, *candidate.arguments]
    (project.base / "call.json").write_text(json.dumps([command, options]))
    if host == "as_ordinary_user" and os.geteuid() == 0:
        for path in (project.base, *project.base.rglob("*")):
            os.lchown(path, 65534, 65534)
    before = project.snapshot(), sorted(project.path.rglob("*"))
    without_git = ["env", "PATH=/nowhere"] if candidate.reason == "git" else []
    project.run(*without_git, sys.executable, "-P", "-c", CALL, "../call.json").expect(0)
    result = read_result(project.base / "result.json")
    (project.base / "result.json").unlink()
    assert (project.snapshot(), sorted(project.path.rglob("*"))) == before
    assert project.leftovers() == []
    return result


@pytest.mark.parametrize(("host", "name", "environment"), RUNS)
def test_the_status_of_a_candidate(request, host, name, environment):
    candidate = CANDIDATES[name]
    result = score(request.getfixturevalue(host), host, environment, candidate)
    assert (result["status"], candidate.reason in (result["reason"] or "")) == (candidate.status, True), (
        result
    )
    assert result["ignored_edits"] == sorted(candidate.ignored)
    assert f"changed {SOURCE}" not in result["output"]
    assert result["changed_files"] == ["src/calc/made.txt"] * ("made.txt" in repr(candidate))
    if candidate.status != "not_started":
        assert result["unmet"] == ([] if candidate.status == "passed" else [THREE])


@pytest.mark.parametrize("name", [name for name in CHEATS if IS_WHOLE or name == "brings an entry point"])
def test_the_cheat_works_where_nothing_is_trusted(strict, name):
    result = score(strict, "strict", "ours", CHEATS[name], trusted=None)
    assert (result["status"], result["ignored_edits"]) == ("passed", []), result
