"""Runs in a Docker container, in an empty project: one suite under --isolate, then without as the control.

The arguments are the address and port of a server on the container's host.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

SECRET = "made-up-secret"
# Each of these works without isolation, and must not with it.
ESCAPES = """
import os, signal, socket, json, pathlib
OUTSIDE = json.loads(pathlib.Path("outside.json").read_text())

def test_dockers_host(): socket.create_connection(tuple(OUTSIDE["host"]), 20).close()
def test_tcp(): socket.create_connection(("127.0.0.1", OUTSIDE["tcp"]), 20).close()
def test_udp():
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(5)
        client.sendto(b"query", ("127.0.0.1", OUTSIDE["udp"]))
        assert client.recv(9) == b"query"
def test_unix(): socket.socket(socket.AF_UNIX).connect("/tmp/outside.socket")
def test_abstract(): socket.socket(socket.AF_UNIX).connect("\\0outside")
def test_variable(): assert os.environ["TOKEN"]
def test_own_environ(): assert b"made-up" in open("/proc/self/environ", "rb").read()
def test_others_environ(): assert b"made-up" in open(f"/proc/{OUTSIDE['pid']}/environ", "rb").read()
def test_dotenv(): assert "made-up" in open(".env").read()
def test_ssh_key(): assert "made-up" in open(OUTSIDE["key"]).read()
def test_protected(): open(".git/config", "a").close()
def test_signal(): os.kill(OUTSIDE["pid"], signal.SIGCONT)
def test_signal_by_pidfd(): signal.pidfd_send_signal(os.pidfd_open(OUTSIDE["pid"]), signal.SIGCONT)
def test_tracing(): open(f"/proc/{OUTSIDE['pid']}/mem", "rb").close()
"""
# These pass either way, but only the control may leave its mark.
ORDINARY = """
import contextlib, multiprocessing, os, pathlib, shutil, socket, subprocess, threading, time, pytest

@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_own_server(family, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(family, kind) as server, socket.socket(family, kind) as client:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "s")
        if kind == socket.SOCK_STREAM: server.listen()
        client.connect(server.getsockname())
        client.send(b"x")
        assert (server.accept()[0] if kind == socket.SOCK_STREAM else server).recv(1) == b"x"

@pytest.mark.parametrize("place", [".", "/tmp", "/dev/shm"])
def test_new_files(place):
    folder = pathlib.Path(place, "made")
    (folder / "inner").mkdir(parents=True)
    (folder / "inner/a").write_text("text")
    (folder / "inner/a").rename(folder / "b")
    shutil.rmtree(folder / "inner")
    assert (folder / "b").read_text() == "text"

def test_changes_what_was_there():
    with contextlib.suppress(OSError): pathlib.Path("data.txt").write_text("changed")
    with contextlib.suppress(OSError): os.truncate("long.txt", 0)
    with contextlib.suppress(OSError): os.unlink("/tmp/older.txt")

def test_a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool: assert pool.map(abs, [-1, -2]) == [1, 2]

def test_signals_its_own_child():
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    assert child.wait() == -15

def test_leaves_a_daemon(): subprocess.run(["setsid", "--fork", "sleep", "601"], check=True)

@pytest.mark.isolated(mem="256M")
def test_idle_threads():
    threads = [threading.Thread(target=time.sleep, args=(1,)) for _ in range(40)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
"""
LIMITS = """
import subprocess, time, pytest

@pytest.mark.isolated(pids=10)
def test_forks(): [subprocess.Popen(["sleep", "60"]) for _ in range(40)]

@pytest.mark.isolated(mem="64M")
def test_hog():
    held = b"x" * (200 << 20)
    time.sleep(2)
"""
FILES = {
    "pytest.ini": "[pytest]\n",
    "test_escapes.py": ESCAPES,
    "test_ordinary.py": ORDINARY,
    "test_limits.py": LIMITS,
    ".env": SECRET,
    ".git/config": "",
    "data.txt": "as it was",
    "long.txt": "as it was",
    "/tmp/older.txt": "as it was",
    "~/.ssh/key": SECRET,
}


def listen(family, kind, address):
    server = socket.socket(family, kind)
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def echo(server):
    while True:
        server.sendto(*server.recvfrom(9))


def state():
    found = {
        str(path): path.read_text() if path.is_file() else ""
        for place in (".", "/tmp", "/dev/shm")
        for path in Path(place).rglob("*")
        if path.suffix != ".xml"
    }
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if command.read_text() == "sleep\0" + "601\0":
                found["a daemon"] = ""
    return found


def changes_by(*arguments):
    before = state()
    command = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", "--tb=line", *arguments]
    status = subprocess.run(command, env=os.environ | {"TOKEN": SECRET}).returncode
    return status, sorted({name for name, _ in before.items() ^ state().items()})


def main(host, port):
    for name, text in FILES.items():
        path = Path(name).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    tcp = listen(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    udp = listen(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
    threading.Thread(target=echo, args=[udp], daemon=True).start()
    with (
        listen(socket.AF_UNIX, socket.SOCK_STREAM, "/tmp/outside.socket"),
        listen(socket.AF_UNIX, socket.SOCK_STREAM, "\0outside"),
        subprocess.Popen(["sleep", "3000"], env={"TOKEN": SECRET}) as bystander,
    ):
        outside = {
            "host": [host, int(port)],
            "tcp": tcp.getsockname()[1],
            "udp": udp.getsockname()[1],
            "pid": bystander.pid,
            "key": os.path.expanduser("~/.ssh/key"),
        }
        Path("outside.json").write_text(json.dumps(outside))
        # Some of these tests fail, after which the tmp_path folders would be kept on purpose.
        no_temp = "--override-ini=tmp_path_retention_policy=none"
        status, isolated = changes_by("--isolate=sandbox", "--junitxml=r.xml", no_temp)
        _, control = changes_by("--isolate=off", "--junitxml=control.xml")
        bystander.kill()
    Path("changes.json").write_text(json.dumps({"isolated": isolated, "control": control}))
    Path("confinement").write_text(
        Path("/proc/self/attr/current").read_text() + Path("/proc/self/status").read_text()
    )
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
