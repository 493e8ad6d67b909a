"""The result of a job explains itself, with this package in the tree's environment and without it."""

from helpers.harness import MIB
from helpers.results import read_result

JSON = "--isolate-json=../result.json"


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
