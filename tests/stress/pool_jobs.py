"""A pool must give right results through crashes, hogs, cancellations and kills, and must not grow.

PYTHONPATH=tests python -m stress.pool_jobs [JOBS]
"""

import asyncio
import collections
import contextlib
import os
import random
import sys
import tempfile
from pathlib import Path

import psutil
from helpers.harness import MIB, Project

import pytest_isolate
from stress.soak import cgroups

AT_ONCE = 4
JOBS_BETWEEN_KILLS = 500
KINDS = [
    *[("passed", "pass", {}), ("failed", "assert False", {})] * 8,
    ("cancelled", "time.sleep(60)", {}),
    ("ran_away", "time.sleep(60)", {"timeout": 0.2}),
    ("failed", "os.abort()", {}),
    ("passed", "subprocess.Popen(['sleep', '60'], start_new_session=True)", {}),
    ("ran_away", "kept = b'x' * (200 << 20); time.sleep(1)", {"session_mem": "100M"}),
    ("ran_away", "os.system('head -c 8M /dev/zero > big'); time.sleep(60)", {"session_disk": "5M"}),
]


async def one_job(pool, number):
    """Returns its status, the one that it should have, and the reason for the first."""
    expected, body, options = KINDS[number % len(KINDS)]
    source = f"import os, subprocess, time\ndef test_{number}(): {body}"
    job = pool.run_async(files={"test_it.py": source}, expect=f"test_it.py::test_{number}", **options)
    try:
        patience = random.Random(number).uniform(0, 0.6) if expected == "cancelled" else None
        result = await asyncio.wait_for(job, patience)
    except TimeoutError:
        return "cancelled", expected, None
    return result.status, expected, result.reason


def footprint():
    """The memory and descriptors of the caller and of its warm process."""
    both = [psutil.Process(), *psutil.Process().children()]
    living = [one for one in both if one.status() != psutil.STATUS_ZOMBIE]
    return sum(one.memory_info().rss for one in living) // MIB, sum(one.num_fds() for one in living)


async def all_jobs(pool, count):
    numbers, statuses, wrong, footprints = iter(range(count)), collections.Counter(), [], []

    async def worker():
        for number in numbers:
            status, expected, reason = await one_job(pool, number)
            statuses[status] += 1
            wrong.extend([(number, status, expected, reason)] * (status != expected))
            if number % JOBS_BETWEEN_KILLS in (JOBS_BETWEEN_KILLS // 10, JOBS_BETWEEN_KILLS - AT_ONCE):
                footprints.append(footprint())
            if number % JOBS_BETWEEN_KILLS == JOBS_BETWEEN_KILLS - AT_ONCE:
                for warm in psutil.Process().children():
                    with contextlib.suppress(psutil.Error):
                        warm.kill()

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))
    return statuses, wrong, footprints


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        project, me = Project(Path(folder)), psutil.Process()
        os.environ.update(project.environment)
        descriptors, earlier = me.num_fds(), cgroups()
        with pytest_isolate.Pool([sys.executable, "-m", "pytest"], project.path, jobs=AT_ONCE) as pool:
            statuses, wrong, footprints = asyncio.run(all_jobs(pool, count))
        left = [*project.leftovers(), *project.temp.iterdir(), *me.children(), *(cgroups() - earlier)]
        left += ["a descriptor"] * (me.num_fds() - descriptors)
    memory, open_files = zip(*footprints, strict=True)
    has_grown = max(memory) > memory[0] + 10 or max(open_files) > open_files[0] + 8 * AT_ONCE
    print(dict(statuses), f"MiB and descriptors: {footprints}", sep="\n")
    print(f"{count} jobs: {len(wrong)} wrong, {len(left)} things left behind", *wrong, *left, sep="\n")
    return bool(wrong or left or has_grown)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 5000))
