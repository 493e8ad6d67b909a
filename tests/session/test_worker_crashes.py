"""Under each of xdist's schedulers, a test that ends its worker is reported once, and the rest run."""

from collections import Counter

import pytest
from helpers.results import read_result

CRASHES = """
    def test_before(): pass
    def test_aborts(): os.abort()
    def test_between(): pass
    def test_exits(): os._exit(0)
"""
FLAGS = ["--isolate-scope=session", "--isolate-session-timeout=120", "--isolate-json=r.json"]
XDIST = ["-p", "xdist.plugin", "-n2"]


def listed(project):
    return Counter((test["id"], test["ending"]) for test in read_result(project / "r.json")["tests"])


@pytest.mark.parametrize("scheduler", ["loadfile", "loadscope", "loadgroup", "worksteal", "each"])
def test_each_crash_is_one_failure(project, scheduler):
    project.tests(CRASHES)
    project.tests("def test_alone(): pass", "test_other.py")
    times = 2 if scheduler == "each" else 1
    project.isolated(*FLAGS, *XDIST, f"--dist={scheduler}").expect(1, passed=3 * times, failed=2 * times)
    assert list(listed(project).values()) == [times] * 5
    assert listed(project)["test_it.py::test_aborts", "signal"] == times


@pytest.mark.parametrize("scheduler", ["loadfile", "each"])
def test_a_crash_is_rerun(project, scheduler):
    project.tests("""
    def test_aborts_once():
        if os.environ["PYTEST_XDIST_WORKER"] == "gw0": os.abort()
    def test_after(): pass
    def test_always_aborts(): os.abort()
    """)
    plugins = ["-p", "xdist", "-n1", "-p", "pytest_rerunfailures", "--reruns=1"]
    project.isolated(*FLAGS, *plugins, f"--dist={scheduler}").expect(1, passed=2, failed=1, rerun=2)
    assert list(listed(project).values()) == [1] * 3
