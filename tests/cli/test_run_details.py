"""The result of a job explains itself, with this package in the tree's environment and without it."""

import sys

import pytest
from helpers.harness import MIB
from helpers.results import by_name, make_own_environment, read_result

JSON = "--isolate-json=../result.json"


@pytest.mark.parametrize("has_ours", [True, False])
def test_details_hold_the_traceback_and_the_output_but_no_advice(walled, has_ours):
    python = sys.executable if has_ours else make_own_environment(walled.base / "own")
    if not has_ours:
        walled.load_installed_plugins()
    walled.write("solution.py", "def divide(): return 1 / 0")
    walled.tests("""
    import solution
    def test_quiet(): pass
    def test_fails(): print("x" * 100_000, "printed"); solution.divide()
    def test_wants_a_variable(): os.environ["MADE_UP"]
    def test_hangs(): time.sleep(30)
    """)
    command = [python, "-m", "pytest", "--tb=native", "--show-capture=no"]
    run = walled.command("run", JSON, "--isolate-timeout=1", "--", *command, env={"MADE_UP": "1"})
    run.expect(1, "--isolate-timeout", *["--isolate-env"] * has_ours)
    result = read_result(walled.base / "result.json")
    details = by_name(result, "details")
    assert details.pop("test_quiet") is None
    assert 'File "solution.py", line 1' in details["test_fails"] and "x printed" in details["test_fails"]
    assert "KeyError: 'MADE_UP'" in details["test_wants_a_variable"]
    assert "timeout of 1s" in details["test_hangs"]
    for text in details.values():
        assert not any(part in text for part in ("--isolate", "- isolation -", str(walled.path))), text
        assert len(text) < 40_000
    assert "3 failed, 1 passed" in result["output"]


def test_usage_counts_processes_that_nobody_waited_for(walled):
    walled.write(
        "hog.py",
        """
    import time
    kept = b"x" * (60 << 20)
    while time.process_time() < 0.4: pass
    print(flush=True), time.sleep(30)
    """,
    )
    script = "(python hog.py & python hog.py &) | head -n2; sleep 0.6"
    walled.command("run", JSON, "--", "sh", "-c", script).expect(0)
    usage = read_result(walled.base / "result.json")["usage"]
    assert usage["cpu_seconds"] > 0.7 and 100 * MIB < usage["peak_memory_bytes"] < 300 * MIB


@pytest.mark.parametrize(("script", "left"), [("sleep 20 & sleep 0.3", ["sleep 20"]), ("true", [])])
def test_the_result_names_what_a_command_left_running(walled, script, left):
    walled.command("run", JSON, "--", "sh", "-c", script).expect(0)
    assert read_result(walled.base / "result.json")["leaked_processes"] == left
