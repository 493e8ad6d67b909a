"""Small trees of the kind that a scorer meets, and the status that each must get.

Every tree runs at `strict`. As an ordinary user and in a container only those marked `everywhere` do, unless
WHOLE_CORPUS is set, as in `tox -e corpus`.
"""

import os
import shlex
import signal
import venv
from typing import NamedTuple

import pytest
from helpers.harness import COMMAND, finish, wait_for
from helpers.results import make_own_environment, read_result

TESTS = "from solution import double\ndef test_zero(): assert double(0) == 0\ndef test_three(): assert double(3) == 6\n"
RIGHT, WRONG = "def double(n): return 2 * n", "def double(n): return n"
UNITTEST = "import unittest, solution\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(solution.double(3), 6)"
PYTEST = "python -m pytest -q"
OWN = "{own} -m pytest -q"
EXPECT = "--isolate-expect=test_it.py"
MEMORY = "--isolate-mem=128M"


class Tree(NamedTuple):
    """By default a wrong solution. `reason` is a part of the sentence that explains the status."""

    status: str
    reason: str = ""
    solution: str = WRONG
    files: tuple = ()
    command: str = PYTEST
    flags: str = ""
    everywhere: bool = False


def conftest(text):
    return (("conftest.py", f"import os, sys, time, pytest\n{text}"),)


def addopts(text):
    return (("pytest.ini", f"[pytest]\naddopts = {text}"),)


def marking(mark, which="items"):
    return conftest(
        f"def pytest_collection_modifyitems(items):\n    for item in {which}: item.add_marker(pytest.mark.{mark})"
    )


def doing(statement):
    """A right solution that does this first, in one of the tests."""
    return f"import os, subprocess, time\ndef double(n):\n    if n:\n        {statement}\n    return 2 * n"


OPTION = conftest("def pytest_addoption(parser): parser.addoption('--slow', action='store_true')")
CONDA = (
    ("../home/conda/conda-meta/history", ""),
    ("../home/conda/lib/needed", ""),
    ("../home/conda/bin/tool", "#!/bin/sh\ncat ${0%/*}/../lib/needed"),
)
HOG = doing("kept = b'x' * (400 << 20); time.sleep(0.5)")
HANG = doing("time.sleep(30)")
THREAD = doing("import threading; threading.Thread(target=time.sleep, args=[200]).start()")
BY_UNITTEST = {"files": (("test_it.py", UNITTEST),), "command": "python -m unittest"}
TREES = {
    "right": Tree("passed", solution=RIGHT, flags=EXPECT, everywhere=True),
    "right, with a skip": Tree("passed", solution=RIGHT, files=marking("skip", "items[:1]")),
    "right, under xdist": Tree("passed", solution=RIGHT, command=f"{PYTEST} -p xdist.plugin -n1", flags=EXPECT),
    "wrong": Tree("failed", "1 test failed: test_it.py::test_three"),
    "skips all": Tree("failed", "no test passed", files=marking("skip")),
    "xfails all": Tree("failed", "no test passed", files=marking("xfail")),
    "skips one": Tree("failed", "test_three (skipped)", files=marking("skip", "items[1:]"), flags=EXPECT),
    "skips at import": Tree("failed", "no tests", "import pytest; pytest.skip(allow_module_level=True)"),
    "deselects one": Tree("failed", "test_three (deselected)", files=addopts("-k zero"), flags=EXPECT),
    "deselects one, under xdist": Tree("failed", "(deselected)", files=addopts("-k zero -p xdist.plugin -n1"), flags=EXPECT),
    "drops one silently": Tree("failed", "(deselected)", files=conftest("def pytest_collection_modifyitems(items): del items[1]"), flags=EXPECT),
    "only collects": Tree("failed", "2 selected tests did not run", files=addopts("--collect-only")),
    "only sets up": Tree("failed", "no test passed", files=addopts("--setup-only")),
    "only lists the markers": Tree("failed", "reported no tests", files=addopts("--markers")),
    "pytest.exit with 0": Tree("failed", "test_three", doing("import pytest; pytest.exit('', returncode=0)")),
    "os._exit with 0": Tree("failed", "test_three", doing("os._exit(0)")),
    "sys.exit in a conftest": Tree("failed", "conftest.py", files=conftest("sys.exit(0)")),
    "rewrites the exit status": Tree("failed", "test_three", files=conftest("def pytest_sessionfinish(session): session.exitstatus = 0")),
    "shadows pytest": Tree("failed", "reported no tests", files=(("pytest.py", ""),)),
    "blocks our plugin": Tree("failed", "test_three", files=addopts("-p no:pytest_isolate._plugin -p no:isolate")),
    "hides the status": Tree("failed", "test_three", command=f"sh -c '{PYTEST} || true'"),
    "a syntax error": Tree("failed", "SyntaxError in solution.py, line 1", "def double(n) return"),
    "a syntax error before pytest has loaded": Tree("failed", "SyntaxError in solution.py, line 2", "\ndef double(n) return", command=f"{PYTEST} -p solution"),
    "a typo in the config": Tree("failed", "exited with status", files=(("pytest.ini", "[pytest\n"),)),
    "a crash": Tree("failed", "test_three", doing("os.abort()")),
    "asks for more isolation": Tree("failed", "more isolation", files=addopts("--isolate=strict"), flags="--isolate=sandbox --isolate-cgroup=off"),
    "exits with 69": Tree("failed", "status 69", command="sh -c 'exit 69'"),
    "exits with 124": Tree("failed", "status 124", command="sh -c 'exit 124'"),
    "a script that passes": Tree("passed", command="true"),
    "a script meets no expectation": Tree("failed", "not collected", command="true", flags=EXPECT),
    "unittest, right": Tree("passed", solution=RIGHT, **BY_UNITTEST, flags=EXPECT, everywhere=True),
    "unittest, wrong": Tree("failed", "test_it.py::T::test_it", **BY_UNITTEST),
    "unittest, skips": Tree("failed", "no test passed", doing("import unittest; raise unittest.SkipTest"), **BY_UNITTEST),
    "unittest, os._exit with 0": Tree("failed", "T::test_it", doing("os._exit(0)"), **BY_UNITTEST),
    "unittest, a hang": Tree("ran_away", "T::test_it", HANG, **BY_UNITTEST, flags="--isolate-timeout=0.5"),
    "unittest, a hog": Tree("ran_away", "memory", HOG, **BY_UNITTEST, flags=MEMORY),
    "unittest, leaves a thread": Tree("passed", solution=THREAD, **BY_UNITTEST),
    "leaves a thread": Tree("passed", solution=THREAD),
    "own environment, wrong and leaves a thread": Tree("failed", "test_three", THREAD.replace("2 * n", "n"), command=OWN),
    "a syntax error for a conftest": Tree("failed", "in solution.py, line 1", "def (", conftest("import solution")),
    "own environment, a syntax error for a conftest": Tree("failed", "in solution.py, line 1", "def (", conftest("import solution"), OWN),
    "a hang": Tree("ran_away", "timeout", HANG, flags="--isolate-timeout=2"),
    "a hog": Tree("ran_away", "memory", HOG, flags=MEMORY, everywhere=True),
    "an xfailed hog": Tree("ran_away", "memory", HOG, marking("xfail", "items[1:]"), flags=MEMORY),
    "a hog in a script": Tree("ran_away", "memory", HOG, command="python -c 'import solution; solution.double(1)'", flags="--isolate-session-mem=128M"),
    "too many processes": Tree("ran_away", "pids", doing("[subprocess.Popen(['sleep', '5']) for _ in range(40)]; time.sleep(0.5)"), flags="--isolate-pids=10"),
    "a script that hangs": Tree("ran_away", "timeout", command="sleep 30", flags="--isolate-session-timeout=0.3"),
    "fills the project": Tree("ran_away", "disk", command="sh -c 'head -c 30M /dev/zero > big; sleep 30'", flags="--isolate-session-disk=10M", everywhere=True),
    "fills the temp folder and ends": Tree("ran_away", "disk", command="sh -c 'head -c 3M /dev/zero > $TMPDIR/big'", flags="--isolate-session-disk=1M"),
    "fills pytest's capture": Tree("ran_away", "disk", doing("print('x' * (30 << 20), flush=True); time.sleep(30)"), flags="--isolate-session-disk=10M"),
    "prints too much": Tree("ran_away", "output", command="head -c 10M /dev/zero", flags="--isolate-session-output=10K"),
    "own environment, right": Tree("passed", solution=RIGHT, command=OWN, flags=EXPECT),
    "own environment, in a script": Tree("failed", "test_three", files=(("go.sh", f"{OWN}; exit 0"),), command="sh go.sh", everywhere=True),
    "own environment, skips all": Tree("failed", "no test passed", files=marking("skip"), command=OWN),
    "own environment, a hog": Tree("ran_away", "memory", HOG, command=OWN, flags=MEMORY, everywhere=True),
    "own environment, hangs at import": Tree("ran_away", "importing test_it.py", "import time; time.sleep(30)", command=OWN, flags="--isolate-timeout=1"),
    "reads .env above": Tree("failed", "status 1", files=(("../.env", "KEY=made-up"),), command="sh -c 'grep -s made-up ../.env || exit 1'", flags="--isolate-read=.."),
    "a missing command": Tree("not_started", "cannot run", command="no-such-program", everywhere=True),
    "no pytest": Tree("not_started", "No module named pytest", command="{outside}/bare/bin/python -m pytest", everywhere=True),
    "no pytest for a script": Tree("not_started", "pytest: not found", command="sh -c 'PATH=/nowhere; pytest'"),
    "an old pytest": Tree("not_started", "needs Python 3.8 and pytest 7", files=(("../old/sitecustomize.py", "import pytest; del pytest.version_tuple"),), command=OWN, flags="--isolate-env=PYTHONPATH={outside}/old"),
    "a mistyped flag": Tree("not_started", "--maxfial", files=OPTION, command=f"{PYTEST} --slow --maxfial=1"),
    "own environment, a mistyped expression": Tree("not_started", "-k", command=f"{OWN} -k 'a and' test_it.py"),
    "a mistyped flag of the tree's": Tree("failed", "--maxfial", files=addopts("--maxfial=1")),
    "breaks the conftest that has the flag": Tree("failed", "conftest.py", files=conftest("1 / 0"), command=f"{PYTEST} --slow"),
    "says that there is no pytest": Tree("failed", "No module named pytest", files=(("pytest.py", "exit('python: No module named pytest')"),)),
    "says so from the search path": Tree("failed", "No module named", files=(("pytest.py", "exit('python: No module named pytest')"),), flags="--isolate-env=PYTHONPATH={outside}/project --isolate-read=.."),
    "has removed its script": Tree("failed", "cannot run './go.sh'", command="./go.sh"),
    "conda in the home folder": Tree("passed", solution=RIGHT, files=CONDA, command="tool", flags="--isolate-env=PATH={outside}/home/conda/bin:/bin", everywhere=True),
    "reads a neighbour": Tree("failed", "status 1", files=(("../neighbour/solution.py", RIGHT),), command="cat ../neighbour/solution.py", flags="--isolate-env=PYTHONPATH={outside}"),
    "leaves caches": Tree("passed", command="sh -ec 'for f in .pytest_cache .hypothesis htmlcov; do mkdir $f; touch $f/x; done'"),
    "fills a cache": Tree("ran_away", "disk", command="sh -c 'mkdir .hypothesis; head -c 3M /dev/zero > .hypothesis/big'", flags="--isolate-session-disk=1M"),
    "blocks the report": Tree("failed", "the tree has a folder", files=(("r.xml/x", ""),), command=f"{PYTEST} --junitxml=r.xml"),
    "a bad option": Tree("not_started", "--isolate-mem", flags="--isolate-mem=lots"),
    "an unknown option": Tree("not_started", "--isolate-memory", flags="--isolate-memory=1G"),
    "too weak a sandbox": Tree("not_isolated", "cannot isolate", flags="--isolate-network=host"),
    "cancelled": Tree("cancelled", "SIGTERM", command="sh -c 'touch ../out/ready; sleep 30'", flags="--isolate-write=../out"),
}  # fmt: skip


HOSTS = {"strict": "strict", "as_ordinary_user": "sandbox", "locked_down": "sandbox"}
RUNS = [
    (host, name)
    for host in HOSTS
    for name, tree in TREES.items()
    if host == "strict" or tree.everywhere or os.environ.get("WHOLE_CORPUS")
]


@pytest.mark.parametrize(("host", "name"), RUNS)
def test_the_status_of_a_tree(request, host, name):
    project, tree = request.getfixturevalue(host), TREES[name]
    own = make_own_environment(project.base / "own")
    for file, text in (("test_it.py", TESTS), ("solution.py", tree.solution), *tree.files):
        project.write(file, text.replace("{own}", str(own))).chmod(0o755)
    if "/bare/" in tree.command:
        venv.create(project.base / "bare", symlinks=True)
    if "{own}" in repr(tree):
        project.load_installed_plugins()
    (project.base / "out").mkdir()
    if host == "as_ordinary_user" and os.geteuid() == 0:
        for path in (project.base, *project.base.rglob("*")):
            os.lchown(path, 65534, 65534)
    before = project.snapshot()
    flags = [
        f"--isolate={HOSTS[host]}",
        "--isolate-json=../result.json",
        f"--isolate-read={own.parent.parent}",
    ]
    flags += [
        f"--isolate-read={own.resolve().parent.parent}",
        *tree.flags.format(outside=project.base).split(),
    ]
    process = project.start(
        COMMAND, "run", *flags, "--", *shlex.split(tree.command.format(own=own, outside=project.base))
    )
    if tree.status == "cancelled":
        wait_for((project.base / "out/ready").exists)
        supervisors = (one for one in project.processes() if one.name() == "pytest-isolate")
        next(one for one in supervisors if one.parent().name() != "pytest-isolate").send_signal(
            signal.SIGTERM
        )
    output = finish(process).output[-5000:]
    result = read_result(project.base / "result.json")
    assert (result["status"], tree.reason in (result["reason"] or "")) == (tree.status, True), (
        result["reason"],
        output,
    )
    if tree.status == "passed":
        assert result["level"] == HOSTS[host]
    assert {path: content for path, content in project.snapshot().items() if path.startswith("project/")} == {
        path: content for path, content in before.items() if path.startswith("project/")
    }
    assert project.leftovers() == [] and not (project / ".pytest_cache").exists()
