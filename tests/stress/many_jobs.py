"""Many jobs through run_async, some cancelled and some running away, must be right and leave nothing.

PYTHONPATH=tests python -m stress.many_jobs [JOBS]
"""

import asyncio
import collections
import os
import random
import sys
import tempfile
from pathlib import Path

import psutil
from helpers.harness import Project

import pytest_isolate
from stress.soak import cgroups

AT_ONCE = 8
KINDS = [
    ("passed", "pass", {}),
    ("failed", "assert False", {}),
    ("cancelled", "time.sleep(60)", {}),
    ("ran_away", "time.sleep(60)", {"session_timeout": 2}),
    ("failed", "os.abort()", {}),
    ("passed", "subprocess.Popen(['sleep', '60'], start_new_session=True)", {}),
    ("ran_away", "kept = b'x' * (200 << 20); time.sleep(1)", {"mem": "64M"}),
    ("ran_away", "os.system('head -c 20M /dev/zero > big'); time.sleep(60)", {"session_disk": "5M"}),
]


async def one_job(project, number, slots):
    """Returns its status, and the one that it should have."""
    expected, body, options = KINDS[number % len(KINDS)]
    project.tests(f"def test_{number}(): {body}", f"{number}/test_it.py")
    async with slots:
        command = [sys.executable, "-m", "pytest", "--rootdir=."]
        expect = f"test_it.py::test_{number}"
        job = pytest_isolate.run_async(command, project / str(number), expect=expect, **options)
        try:
            patience = random.Random(number).uniform(0, 4) if expected == "cancelled" else None
            return (await asyncio.wait_for(job, patience)).status, expected
        except TimeoutError:
            return "cancelled", expected


async def all_jobs(project, count):
    slots = asyncio.Semaphore(AT_ONCE)
    return await asyncio.gather(*(one_job(project, number, slots) for number in range(count)))


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        project, me = Project(Path(folder)), psutil.Process()
        (project / "pytest.ini").unlink()
        os.environ.update(project.environment)
        descriptors, earlier = me.num_fds(), cgroups()
        outcomes = asyncio.run(all_jobs(project, count))
        left = [*project.leftovers(), *project.temp.iterdir(), *me.children(), *(cgroups() - earlier)]
        left += ["a descriptor"] * (me.num_fds() - descriptors)
    wrong = [(number, *pair) for number, pair in enumerate(outcomes) if pair[0] != pair[1]]
    print(dict(collections.Counter(status for status, _ in outcomes)))
    print(f"{count} jobs: {len(wrong)} wrong, {len(left)} things left behind", *wrong, *left, sep="\n")
    return bool(wrong or left)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 500))
