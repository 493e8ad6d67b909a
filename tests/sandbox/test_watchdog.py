"""Memory and tasks on a host without cgroups. Every hog is bounded, and ends by itself."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from helpers.harness import MIB, finish, wait_for

from pytest_isolate._linux import process_usage, processes
from pytest_isolate._linux.process_usage import Footprint
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol.watchdog_messages import Forget, Read, Watch
from pytest_isolate._sandbox.limits.memory import AddedMemory
from pytest_isolate._sandbox.limits.watchdog import Watchdog

HELPERS = """
import mmap, threading
MIB = 2**20
def holder(mib, seconds=5):
    return [sys.executable, "-Sc", f"import time; held = b'x' * ({mib} << 20); time.sleep({seconds})"]
def forks(count, work=lambda: time.sleep(0.3)):
    pids = []
    for _ in range(count):
        if (pid := os.fork()) == 0: work(); os._exit(0)
        pids.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * count
def threads(count):
    started = [threading.Thread(target=time.sleep, args=(0.3,)) for _ in range(count)]
    for thread in started: thread.start()
    for thread in started: thread.join()
"""
MEMORY = """
pytestmark = pytest.mark.isolated(mem="100M")
INHERITED = b"x" * (150 * MIB)
def test_memory_heap(): held = b"x" * (200 * MIB); time.sleep(5)
def test_memory_shared_mapping():
    area = mmap.mmap(-1, 200 * MIB)
    for _ in range(200): area.write(b"x" * MIB)
    time.sleep(5)
def test_memory_two_helpers(): [one.wait() for one in [subprocess.Popen(holder(70)) for _ in range(2)]]
def test_memory_two_forks(): forks(2, lambda: (b"x" * (70 * MIB + os.getpid()), time.sleep(5)))
def test_memory_detached_daemon(): subprocess.run(["setsid", "--fork", *holder(200)], env={}); time.sleep(5)
def test_completed_idle_threads(): threads(40)
def test_completed_untouched(): held = mmap.mmap(-1, 500 * MIB, mmap.MAP_PRIVATE); time.sleep(0.1)
def test_completed_shared_with_forks(): held = b"x" * (60 * MIB); forks(4)
def test_completed_while_spawning():
    held = b"x" * (70 * MIB)
    for _ in range(100): subprocess.run(["true"])
def test_completed_mapped_file():
    with open("large", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as area:
        assert area.find(b"y") == -1
        time.sleep(0.1)
"""
TASKS = """
pytestmark = pytest.mark.isolated(pids=10)
def test_pids_subprocesses(): [subprocess.Popen(["sleep", "20"]) for _ in range(40)]
def test_pids_threads(): threads(10)
def test_pids_daemons():
    for _ in range(12): subprocess.run(["setsid", "--fork", "sleep", "20"])
def test_pids_bomb(): os.system("f() { for n in $@; do shift; f $@ & done; exec sleep 20; }; f $(seq 8)")
def test_completed_exactly(): threads(9)
def test_completed_one_after_another():
    for _ in range(30): subprocess.run(["true"])
"""


@pytest.fixture(params=["container", "cgroups off"])
def watched(request):
    """In the second, the tests of a caller who is root stay root, in a pid namespace."""
    project = request.getfixturevalue("locked_down" if request.param == "container" else "sandboxed")
    project.environment["PYTEST_ISOLATE_CGROUP"] = "off"
    return project


def assert_ended_as_named(project, count):
    endings = project.report.endings()
    assert len(endings) == count
    assert endings == {name: name.split("_")[1] for name in endings}
    assert (project.report.suite["memory"], project.report.suite["pids"]) == ("watchdog", "watchdog")
    assert project.leftovers() == []


def test_a_tests_own_tree_is_counted_and_nothing_else(watched):
    with open(watched / "large", "wb") as file:
        file.truncate(200 * MIB)
    watched.tests(HELPERS + MEMORY, "test_memory.py")
    watched.tests(HELPERS + TASKS, "test_tasks.py")
    run = watched.isolated("--tb=line")
    assert_ended_as_named(watched, 16)
    run.expect(1, "passed its memory limit of 100 MiB", "it was killed when it had", failed=9, passed=7)
    watched.command("gate", "r.xml", "--require=sandbox,memory,pids").expect(0)
    watched.command("gate", "r.xml", "--require=strict").expect(69, "memory=watchdog, pids=watchdog")


def test_with_the_marker_alone(watched):
    watched.tests(
        HELPERS
        + """
@pytest.mark.isolated(mem="64M")
def test_memory_helper(): subprocess.run(holder(200))
@pytest.mark.isolated(pids=5)
def test_pids_threads(): threads(5)
@pytest.mark.isolated(pids=1, mem="32M")
def test_completed_alone(): time.sleep(0.1)
"""
    )
    watched.pytest("--junitxml=r.xml").expect(1, failed=2, passed=1)
    assert_ended_as_named(watched, 3)


@pytest.mark.parametrize(
    ("ceiling", "script"),
    [
        ("--isolate-session-mem=100M", "for n in 1 2 3; do python -Sc 'import time; a = b\"x\" * 60_000_000; time.sleep(20)' & done; wait"),
        ("--isolate-session-pids=10", "for n in $(seq 30); do sleep 20 & done; wait"),
    ],
)  # fmt: skip
def test_the_ceilings_hold_for_any_command(locked_down, ceiling, script):
    locked_down.command("run", ceiling, "--", "sh", "-c", script).expect(137, ceiling.partition("=")[0])
    assert locked_down.leftovers() == []


def test_past_a_ceiling_the_test_is_killed_and_the_session_goes_on(locked_down):
    locked_down.tests(
        HELPERS
        + """
INHERITED = b"x" * (120 * MIB)
def test_memory_sum(): subprocess.run(holder(150))
def test_completed_next(): forks(3)
"""
    )
    locked_down.isolated("--isolate-session-mem=250M").expect(1, "--isolate-session-mem", failed=1, passed=1)
    assert_ended_as_named(locked_down, 2)


def test_a_neighbours_processes_are_not_ours(locked_down):
    locked_down.tests("""
    @pytest.mark.isolated(pids=5, mem="64M")
    def test_honest():
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
        subprocess.run(["true"], check=True)
    """)
    script = """
    python -m pytest --isolate --isolate-write=out --isolate-session-pids=20 --isolate-timeout=60 & run=$!
    until [ -e out/ready ]; do sleep 0.02; done
    for n in $(seq 40); do sleep 60 & others="$others $!"; done
    touch out/go; wait $run; status=$?
    kill $others && exit $status
    """
    finish(locked_down.start("sh", "-c", script)).expect(0, passed=1)


def test_where_proc_shows_other_pids_rlimits_remain(project, as_root):
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    project.tests("def test_hog(): b'x' * (300 << 20)")
    project.prefix = ["unshare", "--pid", "--fork"]
    flags = ("--isolate=process", "--isolate-cgroup=off", "--isolate-scope=session", "--isolate-mem=64M")
    project.isolated(*flags).expect(1, "memory=rlimit", failed=1)
    assert project.report.endings() == {"test_hog": "memory"}


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_threaded_process_moves_between_groups_and_leaves_its_children_alive(monkeypatch, has_tags):
    if not has_tags:  # as on gVisor
        monkeypatch.setattr(processes, "_TAG_LIMIT", 99)
    script = """
import subprocess, sys, threading, time
held = b"x" * (80 << 20)
for _ in range(5): threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
print(flush=True)
children = []
for line in sys.stdin:
    children.append(subprocess.Popen(["sleep", "60"]))
    print(children[-1].pid, flush=True)
for child in children: child.kill(); child.wait()
"""
    watchdog = Watchdog(Limits())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-Sc", script], **pipes) as session:

        def start_child():
            print(file=session.stdin, flush=True)
            return int(session.stdout.readline())

        session.stdout.readline()
        watchdog.answer(Watch(2**40, session.pid, Limits(memory_bytes=32 * MIB, pids=2)))
        assert watchdog.answer(Read(2**40)).usage.refused_forks == 0
        watchdog.answer(Watch(2**41, session.pid, Limits(memory_bytes=32 * MIB, pids=7)))
        first = start_child()
        assert watchdog.answer(Read(2**41)).usage.tasks == 7
        watchdog.answer(Watch(2**42, session.pid, Limits(pids=7)))
        second = start_child()
        assert watchdog.answer(Forget(2**41)).pids == [first]
        assert set(watchdog.answer(Read(2**42)).pids) == {session.pid, second}
        print(file=session.stdin, flush=True)
        wait_for(lambda: watchdog.answer(Read(2**42)).usage.killed_at_tasks == 8)
        assert session.wait() == -9
        survivor = psutil.Process(first)
        assert survivor.status() != psutil.STATUS_ZOMBIE
        survivor.kill()


def test_shared_pages_are_not_counted_again_as_their_holders_end_during_the_count(monkeypatch):
    script = """
import os, sys
held = b"x" * (60 << 20)
os.fork(), os.fork()
touched = b"y" * (1 << 20)
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
"""
    read_share, seen = process_usage.share, []

    def read_then_end(pid):
        share = read_share(pid)
        if share:
            seen.append(share.proportional_bytes)
            processes.send(pid, signal.SIGKILL)
            wait_for(lambda: not ((left := process_usage.footprint(pid)) and left.is_alive))
        return share

    monkeypatch.setattr(process_usage, "share", read_then_end)
    with subprocess.Popen(
        [sys.executable, "-Sc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        pids = [int(first.stdout.readline()) for _ in range(4)]
        counted = AddedMemory(0, Footprint(1, 0, 0, True)).at_least(pids, suspect_bytes=100 * MIB)
    assert counted < 100 * MIB < sum(seen)
