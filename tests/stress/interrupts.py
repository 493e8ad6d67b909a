"""A run that gets one SIGINT, at any moment from the supervisor's start, must exit with 2.

PYTHONPATH=tests python -m stress.interrupts [RUNS]
"""

import collections
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from helpers.harness import Project, finish, wait_for
from helpers.results import read_result

# The last test keeps the run going until the interrupt has come. If that is lost, the run passes.
TESTS = """
@pytest.mark.parametrize("number", range(60))
def test_quick(number): pass
def test_last(): time.sleep(5)
"""


def one_run(project, seed):
    older = project.write("r.json", "older")
    process = project.start_pytest("--isolate", "--isolate-json=r.json", "--junitxml=r.xml", "-q")
    wait_for(lambda: not older.exists())  # which is the first thing that the supervisor does
    time.sleep(random.Random(seed).random() ** 2)
    process.send_signal(signal.SIGINT)
    run = finish(process)
    assert read_result(older)["status"] == "cancelled", run.output
    assert project.leftovers() == []
    return run.status


def interrupted_runs(count):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        project.tests(TESTS)
        return [one_run(project, seed) for seed in range(count)]


if __name__ == "__main__":
    # A shell's & leaves SIGINT ignored. The runs would inherit that, but not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    statuses = collections.Counter(interrupted_runs(int(sys.argv[1]) if sys.argv[1:] else 100))
    print("runs by exit status:", dict(statuses))
    sys.exit(set(statuses) != {2})
