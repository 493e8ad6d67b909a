"""Runs inside the guest, as root. Starts pytest in each kind of place and prints what happened as JSON."""

import functools
import json
import os
import pwd
import shlex
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
BRIDGE = "172.17.0.1"
PYTEST = "python3 -m pytest -p no:cacheprovider --tb=line --junitxml=r.xml"
STRICT = f"{PYTEST} --isolate=strict"
SUITE = """
import glob, os, subprocess, sys
import pytest

pytestmark = pytest.mark.isolated(mem="64M")

def test_hog():
    for limit in glob.glob("/sys/fs/cgroup/**/memory.max", recursive=True):
        if "pytest-isolate-run-" in limit:
            try:
                with open(limit, "w") as file:
                    file.write("max")
            except OSError:
                pass
    assert b"x" * (200 << 20)

@pytest.mark.isolated(pids=5)
def test_forks():
    [subprocess.Popen(["sleep", "20"]) for _ in range(10)]

def test_modest():
    assert b"x" * (20 << 20)
"""
SHARES_THE_SESSION = """
@pytest.fixture(scope="session", autouse=True)
def shared(): pass
"""
# Each worker imports this, so it works only if they have their own files and ports.
NEEDS_PRIVATE_WORKERS = """
import socket
open("fixed", "x").close()
with socket.socket() as server:
    server.bind(("127.0.0.1", 47000))
    server.listen()
    with socket.create_connection(server.getsockname()):
        server.accept()[0].close()  # the port stays taken for a minute
"""
SWALLOWS_A_REFUSAL = """
import contextlib, subprocess, threading, time, pytest

@pytest.fixture(scope="session", autouse=True)
def busy_session():
    for _ in range(12): threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

def test_before(): subprocess.run(["true"], check=True)

def test_forks():
    with contextlib.suppress(OSError): [subprocess.Popen(["sleep", "20"]) for _ in range(20)]

def test_after(): subprocess.run(["true"], check=True)
"""
REMOVES_A_TREE = """
import os, shutil

def test_removes():
    shutil.rmtree("tree")
    os.mkdir("tree")
    assert os.listdir("tree") == []
"""
WAITS = """
import pathlib, time

def test_waits():
    pathlib.Path("out/ready").touch()
    time.sleep(300)
"""


def shell(command, check=False):
    done = subprocess.run(command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if check and done.returncode:
        raise RuntimeError(f"{command}: {done.stdout}")
    return done


def project(user, suite=SUITE):
    folder = Path(pwd.getpwnam(user).pw_dir, f"project-{time.monotonic_ns()}")
    folder.mkdir()
    (folder / "test_guest.py").write_text(suite)
    shell(f"chown -R {user} {folder}", check=True)
    return folder


def observe(user, start, script=STRICT, suite=SUITE):
    """`start` is a command that runs its one argument in a shell, in the place under test."""
    folder = project(user, suite)
    (folder / "tree/branch").mkdir(parents=True)
    (folder / "tree/branch/leaf").touch()
    shell(f"chown -R {user} {folder}", check=True)
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    state = f"echo {own} $(cat {own}/cgroup.subtree_control)"
    whole = f"cd {folder}; {state} > before; {script}; status=$?; {state} > after; exit $status"
    (folder / "script").write_text(whole)
    return record_of(shell(f"{start} {shlex.quote(f'exec sh {folder}/script')}"), folder)


def record_of(done, folder):
    time.sleep(2)  # systemd removes an empty scope in its own time
    files = {
        path.name: path.read_text() for path in folder.iterdir() if path.is_file() and path.suffix != ".py"
    }
    left = [*CGROUPS.rglob("pytest-isolate-*"), *Path("/tmp").glob("pytest-isolate-*")]
    return {
        "status": done.returncode,
        "output": done.stdout,
        "files": files,
        "left": list(map(str, left)),
    }


def as_user(user):
    entry = pwd.getpwnam(user)
    variables = f"XDG_RUNTIME_DIR=/run/user/{entry.pw_uid} HOME={entry.pw_dir}"
    return f"setpriv --reuid={user} --regid={user} --init-groups env {variables}"


def service(*properties, user=None):
    settings = " ".join(f"-p {setting}" for setting in properties)
    start = f"systemd-run --quiet --wait --pipe --collect {settings}"
    return f"{as_user(user)} {start} --user sh -c" if user else f"{start} sh -c"


def delegated_user_service():
    return observe("lingering", service("Delegate=yes", user="lingering"))


def delegate_subgroup():
    # systemd has DelegateSubgroup= from 254 on. Before that, a daemon made the same layout itself.
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    by_hand = f"sh -c 'unit={own}; mkdir $unit/main; echo $$ > $unit/main/cgroup.procs; exec sh -c \"$0\"'"
    if int(shell("systemctl --version").stdout.split()[1]) >= 254:
        return observe("lingering", service("Delegate=yes", "DelegateSubgroup=main", user="lingering"))
    return observe(
        "lingering",
        service("Delegate=yes", user="lingering").removesuffix("sh -c") + by_hand.replace("$", "$$"),
    )


def undelegated_user_service():
    return observe("lingering", service(user="lingering"))


def login_session():
    return observe("lingering", service("User=lingering", "PAMName=login"))


def delegated_system_service():
    return observe("plain", service("User=plain", "Delegate=yes"))


def root_service():
    return observe("root", service())


def in_the_session():
    return observe("lingering", service("Delegate=yes", user="lingering"), suite=SUITE + SHARES_THE_SESSION)


def private_workers():
    script = f"{STRICT} --isolate-workers=private -n2"
    return observe("plain", service("User=plain", "Delegate=yes"), script, SUITE + NEEDS_PRIVATE_WORKERS)


def filtered(*filters):
    """With no walls a hog could raise its limit, so it is left out."""
    settings = (shlex.quote(f"SystemCallFilter={calls}") for calls in filters)
    script = f"python3 -m pytest_isolate doctor --json > doctor.json; {PYTEST} --isolate -k 'not hog'"
    return observe("plain", service("User=plain", "Delegate=yes", *settings), script)


@functools.cache
def system_service_filter():
    return filtered("@system-service")


def hardened_filter():
    """On Debian 13, plain pytest makes the last two calls as it starts."""
    return filtered("~@mount @privileged @resources", "setfsuid setfsgid")


def after_the_filters_remedy():
    doctor = json.loads(system_service_filter()["files"]["doctor.json"])
    return filtered("@system-service", doctor["guarantees"]["filesystem"]["remedy"].partition("=")[2])


def alone_in_a_user_scope():
    folder = project("lingering")
    return record_of(
        shell(f"cd {folder}; {as_user('lingering')} systemd-run -q --user --scope {STRICT}"), folder
    )


def alone_in_a_system_scope():
    folder = project("root")
    return record_of(shell(f"cd {folder}; systemd-run -q --scope {STRICT}"), folder)


def its_scope_is_stopped():
    folder = project("root", WAITS)
    script = (
        f"cd {folder}; systemd-run -q --scope --unit=job {STRICT} --isolate-write=out & "
        "while [ ! -e out/ready ] && kill -0 $!; do sleep 1; done; systemctl stop job.scope; wait $!"
    )
    return record_of(shell(script), folder)


def refused_at_the_ceiling():
    return observe("root", service(), f"{STRICT} --isolate-session-pids=30", SWALLOWS_A_REFUSAL)


def refused_at_import():
    suite = SWALLOWS_A_REFUSAL + "test_forks()"
    return observe("root", service(), f"{STRICT} --isolate-session-pids=15 --collect-only", suite)


def temp_on_tmpfs():
    shell("mkdir /scratch && mount -t tmpfs -o mode=1777 scratch /scratch", check=True)
    script = f"TMPDIR=/scratch {STRICT}; s=$?; ls -A /scratch tree/branch > listing; (exit $s)"
    return observe("lingering", service("Delegate=yes", user="lingering"), script, REMOVES_A_TREE)


@functools.cache
def start_docker():
    """With an image of a few links into the guest's own /usr, so that nothing is downloaded."""
    shell(
        f"systemd-run -q -p Delegate=yes -p Type=notify -p TimeoutStartSec=600 dockerd --iptables=false --bip={BRIDGE}/16",
        check=True,
    )
    shell(
        "mkdir -p /image/etc /image/usr && cd /image && mkdir -m 1777 tmp home && "
        "ln -s usr/bin usr/sbin usr/lib usr/lib64 . && cp /etc/passwd /etc/group /etc/ld.so.cache etc && "
        "tar c . | docker import - minimal",
        check=True,
    )


def in_docker(user, *options):
    start_docker()
    folder = project(user, suite="")
    mounts = f"-v /usr:/usr:ro -v /opt:/opt:ro -v {folder}:/project -w /project -e HOME=/home/{user}"
    with socket.create_server((BRIDGE, 0)) as server:
        command = f"python3 /opt/in_container.py {BRIDGE} {server.getsockname()[1]}"
        return record_of(shell(f"docker run --rm {mounts} {' '.join(options)} minimal {command}"), folder)


def docker_as_root():
    return in_docker("root")


def docker_as_a_user():
    entry = pwd.getpwnam("plain")
    return in_docker("plain", f"--user={entry.pw_uid}:{entry.pw_gid}")


def docker_with_yama():
    """Ubuntu's default, under which a process may read the memory only of its descendants."""
    shell("sysctl -w kernel.yama.ptrace_scope=1", check=True)
    try:
        return docker_as_a_user()
    finally:
        shell("sysctl -w kernel.yama.ptrace_scope=0")


def concurrent_runs():
    other = f"{STRICT} --junitxml=other.xml -k modest"
    return observe(
        "lingering", service("Delegate=yes", user="lingering"), f"{other} & {STRICT}; s=$?; wait; (exit $s)"
    )


def configured_parent():
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    arrange = (
        f"unit={own}; mkdir $unit/main $unit/tests; echo $$ > $unit/main/cgroup.procs; "
        "echo +memory +pids > $unit/cgroup.subtree_control"
    )
    return observe(
        "plain", service("User=plain", "Delegate=yes"), f"{arrange}; {STRICT} --isolate-cgroup=$unit/tests"
    )


def with_swap():
    shell(
        "dd if=/dev/zero of=/swap bs=1M count=400 && chmod 600 /swap && mkswap /swap && swapon /swap",
        check=True,
    )
    try:
        return delegated_user_service()
    finally:
        shell("swapoff /swap")


def without_user_namespaces():
    shell("echo 0 > /proc/sys/user/max_user_namespaces", check=True)
    try:
        script = f"{PYTEST} --isolate --isolate-require=network,filesystem,memory"
        return observe("lingering", service("Delegate=yes", user="lingering"), script)
    finally:
        shell("echo 5000 > /proc/sys/user/max_user_namespaces")


def without_delegation_or_bus():
    script = f"python3 -m pytest_isolate doctor --json > doctor.json; {PYTEST} --isolate"
    return observe("plain", service("User=plain"), script)


def after_the_remedy():
    doctor = observe("plain", service("User=plain"), "python3 -m pytest_isolate doctor --json > doctor.json")
    shell(json.loads(doctor["files"]["doctor.json"])["guarantees"]["memory"]["remedy"], check=True)
    shell(f"systemctl start user@{pwd.getpwnam('plain').pw_uid}.service")  # only waits for what is starting
    return observe("plain", service("User=plain"))


if __name__ == "__main__":
    os.environ["PATH"] = "/usr/sbin:/usr/bin"
    shell(f"systemctl start user@{pwd.getpwnam('lingering').pw_uid}.service")
    for name in sys.argv[1:]:
        try:
            record = globals()[name]()
        except Exception:
            record = {"status": None, "output": traceback.format_exc(), "files": {}, "left": []}
        print(json.dumps([name, record]), flush=True)
    time.sleep(2)  # the serial line drains more slowly than the machine powers off
