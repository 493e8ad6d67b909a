"""Measure how far a fast hog gets past its limit before the watchdog has killed it.

    python benchmarks/overshoot.py [--rounds N] [--busy N]

Each hog records its own progress, and stops by itself at 2 GiB or 2,048 processes.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = """
import mmap, os, time, pytest

pytestmark = pytest.mark.parametrize("n", range({rounds}))

def fill(progress, advice):
    area = mmap.mmap(-1, 2 << 30, mmap.MAP_PRIVATE)
    area.madvise(advice)
    for start in range(0, len(area), 1 << 20):
        area[start : start + (1 << 20) : mmap.PAGESIZE] = bytes((1 << 20) // mmap.PAGESIZE)
        os.write(progress, b".")

@pytest.fixture
def progress(request):
    return os.open("out/" + request.node.name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

@pytest.mark.isolated(mem="256M")
def test_pages(progress, n): fill(progress, mmap.MADV_NOHUGEPAGE)

@pytest.mark.isolated(mem="256M")
def test_huge_pages(progress, n): fill(progress, mmap.MADV_HUGEPAGE)

@pytest.mark.isolated(pids=50)
def test_loop(progress, n):
    for _ in range(2047):
        os.posix_spawnp("sleep", ["sleep", "3"], {{}})
        os.write(progress, b".")

def bomb(progress):
    os.dup2(progress, 9)
    os.system("f() {{ for n in $@; do shift; f $@ & printf . >&9; done; exec sleep 3; }}; f $(seq 11)")

@pytest.mark.isolated(pids=50)
def test_bomb(progress, n): bomb(progress)

@pytest.mark.isolated(pids=500)
def test_larger_bomb(progress, n): bomb(progress)
"""
# For each test: what it does, its limit, and the unit of both the limit and its progress.
HOGS = {
    "test_pages": ("touches memory", 256, "MiB"),
    "test_huge_pages": ("touches huge pages", 256, "MiB"),
    "test_loop": ("starts processes in a loop", 50, "tasks"),
    "test_bomb": ("doubles its processes", 50, "tasks"),
    "test_larger_bomb": ("doubles its processes", 500, "tasks"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--busy", type=int, default=0, help="processes that keep a core busy meanwhile")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        project = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        (project / "test_hogs.py").write_text(SUITE.format(rounds=arguments.rounds))
        for _ in range(arguments.busy):
            spin = "import time\nwhile time.process_time() < 600: pass"
            cleanup.callback(cleanup.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        flags = ["--isolate", "--isolate-cgroup=off", "--isolate-write=out", "-q", "--tb=no"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *flags], cwd=project, capture_output=True, text=True
        )
        if f"{len(HOGS) * arguments.rounds} failed" not in done.stdout:
            sys.exit(f"not every hog was stopped:\n{done.stdout}{done.stderr}")
        for name, (words, limit, unit) in HOGS.items():
            past = [path.stat().st_size - limit for path in project.glob(f"out/{name}[[]*")]
            print(
                f"{words}, limit {limit} {unit}: median {statistics.median(past):+.0f}, worst {max(past):+}"
            )


if __name__ == "__main__":
    main()
