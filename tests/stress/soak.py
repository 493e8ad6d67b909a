"""Many runs at once, mixing crashes, hogs and kills at random moments, must leave nothing behind.

PYTHONPATH=tests python -m stress.soak [RUNS]
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers.harness import COMMAND, Project, finish

AT_ONCE = 4
BODIES = [
    "pass",
    "os.abort()",
    "os._exit(0)",
    "b'x' * (300 << 20)",
    "time.sleep(20)",
    "[subprocess.Popen(['sleep', '20'], start_new_session=True) for _ in range(30)]",
]
LIMITS = ["--isolate-mem=64M", "--isolate-pids=10", "--isolate-timeout=1", "--isolate-session-mem=250M"]
PYTEST = [sys.executable, "-m", "pytest", "--junitxml=r.xml"]
WAYS = [
    [*PYTEST, "--isolate", *LIMITS],
    [*PYTEST, "--isolate=process", *LIMITS],
    [*PYTEST, "--isolate", "--isolate-scope=module", *LIMITS],
    [*PYTEST, *LIMITS],
    [COMMAND, "run", *LIMITS, "--", *PYTEST],
]


def one_run(base, seed):
    """Returns what it left, two seconds after it ended at the latest."""
    dice, project = random.Random(seed), Project(base / str(seed) / "run")
    tests = (f"@pytest.mark.isolated\ndef test_{number}(): {dice.choice(BODIES)}" for number in range(4))
    project.tests("\n".join(tests))
    command = dice.choice(WAYS)
    if dice.random() < 0.2 and command is not WAYS[3]:
        project.conftest(dice.choice(BODIES))
    process = project.start(*command)
    if dice.random() < 0.6:
        time.sleep(dice.uniform(0.1, 1.5))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
    finish(process)
    deadline = time.monotonic() + 2
    while project.processes() and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = project.processes()
    # Killed before it has a keeper, a run leaves an empty folder for the next one to clear.
    if project.leftovers():
        project.command("doctor")
    return [(seed, left) for left in (*survivors, *project.leftovers())]


def cgroups():
    return {folder for folder, _, _ in os.walk("/sys/fs/cgroup") if "pytest-isolate-" in folder}


def soak(runs):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(AT_ONCE) as pool:
        return [
            left
            for found in pool.map(lambda seed: one_run(Path(folder), seed), range(runs))
            for left in found
        ]


if __name__ == "__main__":
    count, before = int(sys.argv[1]) if sys.argv[1:] else 200, cgroups()
    leftovers = [*soak(count), *(cgroups() - before)]
    print(f"{count} runs left {len(leftovers)} things behind", *leftovers, sep="\n")
    sys.exit(bool(leftovers))
