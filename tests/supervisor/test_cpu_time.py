"""--isolate-cpu-time counts what a test computes, and not how long it takes."""

import sys

import pytest
from helpers.results import by_name, make_own_environment, read_result

TESTS = """
    BURN = "import time\\nend = time.process_time() + %s\\nwhile time.process_time() < end: pass"

    @pytest.fixture(scope="module")
    def costly():
        exec(BURN % 0.5)
        yield
        exec(BURN % 0.5)

    def test_spins(): exec(BURN % 20)
    def test_subprocesses():
        for _ in range(200):
            subprocess.run([sys.executable, "-S", "-c", BURN % 0.05])
    def test_waits(): time.sleep(0.7)
    def test_fixture(costly): pass
"""


@pytest.mark.parametrize(
    ("host", "kind"),
    [("strict", "session"), ("locked_down", "own"), ("locked_down", "auto")],
)
def test_only_a_tests_own_work_counts(request, host, kind):
    project = request.getfixturevalue(host)
    project.tests(TESTS)
    flags, python = [f"--isolate-scope={kind}"], sys.executable
    if kind == "own":
        project.load_installed_plugins()
        python = make_own_environment(project.base / "own")
        flags = [f"--isolate-read={python.parent.parent}", f"--isolate-read={sys.prefix}"]
    # The tree cannot lift it.
    project.write("pytest.ini", "[pytest]\n" + "isolate_cpu_time = 100" * (kind != "own"))
    flags += ["--isolate-cpu-time=0.35", "--isolate-json=../r.json"]
    run = project.command("run", *flags, "--", python, "-m", "pytest")
    result = read_result(project.base / "r.json")
    assert by_name(result, "ending") == {
        "test_spins": "timeout",
        "test_subprocesses": "timeout",
        "test_waits": "completed",
        "test_fixture": "completed",
    }, run.output
    assert result["status"] == "ran_away"
    assert all("of CPU time" in test["message"] for test in result["tests"][:2]), result["tests"]
