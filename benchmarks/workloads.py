"""The suites that are timed, and the ways in which each is run."""

from typing import NamedTuple

PLAIN, FORKED, STRICT, NOT_INSTALLED = "plain", "forked", "strict", "plain, not installed"
WAYS = {
    PLAIN: [],
    NOT_INSTALLED: [],
    FORKED: ["--forked"],
    STRICT: ["--isolate=strict"],
    "sandbox, no cgroup": ["--isolate=sandbox", "--isolate-cgroup=off"],
    "process": ["--isolate=process"],
    "strict, module scope": ["--isolate=strict", "--isolate-scope=module"],
    "strict, session scope": ["--isolate=strict", "--isolate-scope=session"],
}
TESTS_PER_FILE = 50


class Workload(NamedTuple):
    """Tests take their bodies from `bodies` in turn."""

    tests: int
    rounds: int
    ways: tuple[str, ...] = (PLAIN, FORKED, STRICT)
    bodies: tuple[str, ...] = ("pass",)
    conftest: str = ""
    arguments: tuple[str, ...] = ()
    shows_footprint: bool = False

    def files(self) -> dict[str, str]:
        files = {"pytest.ini": "[pytest]\n", "conftest.py": self.conftest}
        for number in range(self.tests):
            name = f"test_{number // TESTS_PER_FILE:03}.py"
            body = self.bodies[number % len(self.bodies)]
            files[name] = files.get(name, "import time\n") + f"def test_{number}(): {body}\n"
        return files


WORKLOADS = {
    "trivial": Workload(
        1000, 15, ways=tuple(way for way in WAYS if way != NOT_INSTALLED), shows_footprint=True
    ),
    "alternating": Workload(100, 5, bodies=("pass", "time.sleep(0.05)")),
    "slow-fixture": Workload(
        100,
        5,
        conftest="import pytest, time\n"
        "@pytest.fixture(scope='session', autouse=True)\ndef slow(): time.sleep(0.1)\n",
    ),
    "large-parent": Workload(200, 5, conftest="HELD = [str(number) * 10 for number in range(3_000_000)]\n"),
    "two-workers": Workload(1000, 5, arguments=("-p", "xdist.plugin", "-n2")),
    "one-test": Workload(1, 100, ways=(PLAIN, NOT_INSTALLED, STRICT)),
    "ten-thousand": Workload(10_000, 1, ways=(PLAIN, STRICT), shows_footprint=True),
}
