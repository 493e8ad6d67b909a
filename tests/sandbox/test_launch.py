"""Starting a sandbox: what is refused, what is blamed for it, and what counts against a test."""

import errno
import json
import os
import resource
import shutil
import signal
import sys

import psutil
import pytest
from helpers.harness import COMMAND, finish, wait_for

from pytest_isolate._linux import host, namespaces
from pytest_isolate._model.errors import Unavailable


@pytest.mark.parametrize("where", ["without capabilities", "nested"])
def test_a_refused_uid_map_falls_back_without_waiting(sandboxed, as_root, where):
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    first = {
        "without capabilities": ["setpriv", "--bounding-set=-all", "--inh-caps=-all"],
        "nested": [COMMAND, "run", "--"],
    }[where]
    # With a patience that outlasts the harness's, any wait for the keeper fails this test.
    script = (
        "import sys; from pytest_isolate._linux import processes; processes.PATIENCE_SECONDS = 1000\n"
        "from pytest_isolate._cli.main import main; sys.argv[1:] = ['doctor', '--json']; main()"
    )
    answer = json.loads(sandboxed.run(sys.executable, "-c", script, first=first).expect(0).output)
    assert "uid_map" in answer["guarantees"]["filesystem"]["reason"]
    remedy = "outside that sandbox" if where == "nested" else "CAP_SETFCAP"
    assert remedy in answer["guarantees"]["filesystem"]["remedy"]


@pytest.mark.parametrize("flags", [["--isolate"], []])
def test_an_inherited_descriptor_above_the_limit_is_closed(sandboxed, flags):
    sandboxed.tests("""
    @pytest.mark.isolated
    def test_it():
        with pytest.raises(OSError): os.fstat(900)
    """)

    def inherit():
        os.dup2(os.open("/", os.O_RDONLY), 900)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    run = sandboxed.pytest("--junitxml=r.xml", *flags, preexec_fn=inherit, close_fds=False)
    run.expect(0, passed=1)
    assert sandboxed.report.suite["filesystem"] == "overlay"


def test_with_the_marker_alone_only_the_test_counts_against_its_limits(strict):
    strict.tests(r"""
    import threading
    def start(count):
        for _ in range(count): threading.Thread(target=time.sleep, args=(0.3,)).start()
    @pytest.mark.isolated(pids=1)
    def test_one_task(): pass
    @pytest.mark.isolated(pids=5)
    def test_five_tasks(): start(4)
    @pytest.mark.isolated(pids=5)
    def test_six_tasks(): start(5)
    @pytest.mark.isolated(mem="1M")
    def test_no_room(): b"x" * (8 << 20)
    @pytest.mark.parametrize("", [pytest.param(marks=pytest.mark.isolated(env=[entry])) for entry in ("A=\ud800", "\ud800")])
    def test_surrogate(): pass
    """)
    strict.pytest("--junitxml=r.xml").expect(
        1, r"cannot hold the character '\ud800'", passed=2, failed=2, error=2
    )
    endings = strict.report.endings()
    assert (endings["test_six_tasks"], endings["test_no_room"]) == ("pids", "memory")


def test_a_ceiling_too_low_to_start_under_is_not_blamed_on_namespaces(strict):
    run = strict.isolated("--isolate-session-pids=1").expect(3, "raise --isolate-session-pids")
    assert "namespaces" not in run.output
    assert strict.leftovers() == []


def test_init_dies_with_its_keeper(sandboxed):
    sandboxed.tests("def test_waits(): open('out/ready', 'w').close(); time.sleep(100)")
    process = sandboxed.start_pytest("--isolate", "--isolate-write=out")
    wait_for((sandboxed / "out/ready").exists)
    (keeper,) = psutil.Process(process.pid).children()
    inside = keeper.children(recursive=True)
    # Stopped, the supervisor cannot be the one that ends them.
    process.send_signal(signal.SIGSTOP)
    try:
        keeper.kill()
        wait_for(lambda: not set(inside) & set(sandboxed.processes()), seconds=10)
    finally:
        process.send_signal(signal.SIGCONT)
        run = finish(process)
    assert len(inside) >= 3
    assert run.status == 2


@pytest.mark.parametrize(
    ("release", "error", "remedy"),
    [
        ("6.1.0-9", OSError(errno.EPERM, "unshare: refused"), "seccomp=unconfined"),
        ("5.10.0", OSError(errno.EPERM, "mount: refused", "/project"), "Linux 5.12"),
        ("6.1.0-9", OSError(errno.EINVAL, "overlay mount: invalid", "/project"), "overlayfs"),
        ("6.1.0-9", OSError(errno.EINVAL, "unshare: invalid"), "a Linux kernel that has"),
    ],
)
def test_the_remedy_fits_the_refusal(monkeypatch, release, error, remedy):
    monkeypatch.setattr(namespaces.os, "uname", lambda: os.uname_result(("", "", release, "", "")))
    assert remedy in namespaces.remedy_for(error)


@pytest.mark.parametrize(
    ("status", "has_sysctl", "has_recipe"),
    [
        ("CapEff:\t0000000000000000\nSeccomp:\t0", True, False),
        ("CapEff:\t00000000a80425fb\nSeccomp:\t2", True, True),  # root in a default container
        ("CapEff:\t000001ffffffffff\nSeccomp:\t0", False, False),
    ],
)
def test_ubuntus_restriction_spares_a_capability_and_not_root(monkeypatch, status, has_sysctl, has_recipe):
    files = {"/proc/self/status": status, "/proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}
    monkeypatch.setattr(host, "read_or", files.get)
    remedy = namespaces.diagnose(Unavailable("refused", "another remedy")).remedy
    assert ("sysctl" in remedy, "docker run" in remedy) == (has_sysctl, has_recipe)


@pytest.mark.parametrize("cgroup", ["auto", "off"])
def test_a_session_moves_from_group_to_group_with_its_threads_and_its_children_live_on(strict, cgroup):
    script = """
import os, subprocess, threading, time
from pytest_isolate._linux.cgroups import v1, v2
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE
from pytest_isolate._model.results import Limits
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._protocol.control_messages import OWN_TICKET, Finished

link = ControlClient.join(os.environ[SUPERVISOR_VARIABLE], True, None)
for _ in range(3): threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
for turn in range(1, 60):
    group = link.regroup(OWN_TICKET, Limits(pids=6), "test")
    if turn == 1: server = subprocess.Popen(["sleep", "60"])
    assert group.usage().tasks == (5 if turn == 1 else 4)
assert server.poll() is None
link.send(Finished())
"""
    strict.command("run", f"--isolate-cgroup={cgroup}", "--", sys.executable, "-c", script).expect(0)
    assert strict.leftovers() == []
