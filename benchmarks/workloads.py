"""The suites that are timed, and the ways in which each is run."""

from typing import NamedTuple

from timing import CHECKOUT, FORKED, PLAIN, SESSION, STRICT

NOT_INSTALLED, MARKER, RUN = "plain, not installed", "the marker alone", "run"
FLOOR, TEST_SCOPE = "the floor", "strict, test scope"
WAYS = {
    PLAIN: [],
    NOT_INSTALLED: [],
    RUN: [],
    MARKER: ["--mark-all"],
    FORKED: ["--forked"],
    FLOOR: ["-o", f"pythonpath={CHECKOUT / 'benchmarks'}", "-p", "floor"],
    STRICT: ["--isolate=strict"],
    TEST_SCOPE: ["--isolate=strict", "--isolate-scope=test"],
    "sandbox, no cgroup": ["--isolate=sandbox", "--isolate-cgroup=off"],
    "process": ["--isolate=process"],
    "strict, module scope": ["--isolate=strict", "--isolate-scope=module"],
    SESSION: ["--isolate=strict", "--isolate-scope=session"],
}
TESTS_PER_FILE = 50
_MARKING = """
def pytest_addoption(parser): parser.addoption("--mark-all", action="store_true")
def pytest_itemcollected(item):
    if item.config.option.mark_all: item.add_marker("isolated")
"""
_COPYING = "copy.deepcopy([{'numbers': list(range(10))} for _ in range(50_000)])"
_MAKING_FILES = """
    folder = pathlib.Path(tempfile.mkdtemp())
    for number in range(5000):
        (folder / str(number)).write_text("text")
        (folder / str(number)).unlink()
    folder.rmdir()"""


class Workload(NamedTuple):
    """Tests take their bodies from `bodies` in turn. With `times_inside`, only the tests' own time counts."""

    tests: int
    rounds: int
    ways: tuple[str, ...] = (PLAIN, FORKED, STRICT)
    bodies: tuple[str, ...] = ("pass",)
    conftest: str = ""
    arguments: tuple[str, ...] = ()
    shows_memory: bool = False
    times_inside: bool = False

    def files(self) -> dict[str, str]:
        files = {"pytest.ini": "[pytest]\n", "conftest.py": self.conftest}
        for number in range(self.tests):
            name = f"test_{number // TESTS_PER_FILE:03}.py"
            body = self.bodies[number % len(self.bodies)]
            files[name] = (
                files.get(name, "import copy, pathlib, tempfile, time\n") + f"def test_{number}(): {body}\n"
            )
        return files


WORKLOADS = {
    "trivial": Workload(1000, 5, ways=(PLAIN, FORKED, FLOOR, STRICT)),
    "conftest-hook": Workload(
        1000, 3, ways=(PLAIN, FORKED, TEST_SCOPE), conftest="def pytest_runtest_setup(): pass\n"
    ),
    "deepcopy": Workload(1, 7, ways=(PLAIN, STRICT), bodies=(_COPYING,), times_inside=True),
    "files": Workload(1, 7, ways=(PLAIN, STRICT), bodies=(_MAKING_FILES,), times_inside=True),
    "two-workers": Workload(1000, 3, arguments=("-p", "xdist.plugin", "-n2")),
    "marker": Workload(100, 3, ways=(PLAIN, FORKED, MARKER), conftest=_MARKING),
    "ten-tests": Workload(10, 15, ways=(PLAIN, NOT_INSTALLED, STRICT, RUN)),
    "two-thousand": Workload(2000, 3, ways=(PLAIN, STRICT, SESSION)),
    "twenty-thousand": Workload(20_000, 1, ways=(PLAIN, STRICT), shows_memory=True),
    "other-ways": Workload(
        1000, 3, ways=(PLAIN, FORKED, "sandbox, no cgroup", "process", "strict, module scope")
    ),
    "alternating": Workload(100, 3, bodies=("pass", "time.sleep(0.05)")),
    "slow-fixture": Workload(
        100,
        3,
        conftest="import pytest, time\n"
        "@pytest.fixture(scope='session', autouse=True)\ndef slow(): time.sleep(0.1)\n",
    ),
    "large-parent": Workload(200, 3, conftest="HELD = [str(number) * 10 for number in range(3_000_000)]\n"),
}
