"""xdist workers behind a real sshd on loopback, with throwaway keys."""

import contextlib
import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from helpers.harness import LOCKED_DOWN, finish, wait_for

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin:/usr/bin")
PLUGINS = "pytest_isolate._plugin,xdist.plugin,pytest_cov.plugin"


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    if not SSHD or not shutil.which("ssh"):
        pytest.skip("needs OpenSSH's server and client")
    if os.geteuid() == 0 and not os.path.isdir("/run/sshd"):
        pytest.skip("needs /run/sshd, without which sshd does not start as root")
    # In the host's temp folder, a worker would spend minutes on removing what earlier pytests left.
    folder, temp = tmp_path_factory.mktemp("ssh"), tmp_path_factory.mktemp("temp")
    for key in ("host", "client"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/client.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv MADE_UP=made-up-secret HOME={folder} TMPDIR={temp} "
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS={PLUGINS}\n"
    )
    (folder / "config").write_text(
        f"Host alpha beta\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/client\n"
        "IdentitiesOnly yes\nIdentityAgent none\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
        "LogLevel error\nBatchMode yes\n"
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([SSHD, "-D", "-E", folder / "log", "-f", folder / "sshd_config"]) as daemon:
        try:
            wait_for(is_listening, 20)
            yield folder / "config"
        finally:
            daemon.terminate()


@pytest.fixture
def workers(strict, ssh_config):
    """Gives each host its own copy of the project, and returns the arguments that use them."""
    strict.environment["PYTEST_PLUGINS"] = PLUGINS

    def arguments(beta_python=sys.executable):
        specs = []
        for host, python in (("alpha", sys.executable), ("beta", beta_python)):
            copy = strict.base / f"{host}'s $copy"
            shutil.copytree(strict.path, copy, dirs_exist_ok=True)
            specs.append(f"--tx=ssh={host}//ssh_config={ssh_config}//python={python}//chdir={copy}")
        return ["-d", *specs]

    return arguments


IN_CONTAINER = shlex.join([*LOCKED_DOWN, sys.executable])
MANY = "@pytest.mark.parametrize('n', range(8))\ndef test_it(n, tmp_path): pass\n"


def test_every_worker_is_behind_walls_from_import_onwards(strict, workers, server):
    address = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()
    strict.tests(f"""
    import socket
    REACHED = os.environ.get("MADE_UP"), socket.socket().connect_ex({address}) == 0
    @pytest.mark.parametrize("n", range(4))
    def test_cut_off(n): assert REACHED == (None, False)
    def test_values_arrive_as_typed():
        assert os.environ["ODD"] == "a 'b' $HOME; `c`"
        open("out dir/file", "w").close()
    def test_aborts(): os.abort()
    @pytest.mark.isolated(mem="64M")
    def test_hog(): b"x" * (300 << 20)
    def test_hangs(): time.sleep(60)
    """)
    strict.pytest(*workers(), "-k", "cut_off").expect(1, "('made-up-secret', True)", failed=4)
    flags = [
        "--isolate=strict",
        "--isolate-env=ODD=a 'b' $HOME; `c`",
        "--isolate-write=out dir",
        "--isolate-timeout=4",
    ]
    assert "node down" not in strict.isolated(*workers(), *flags).expect(1, passed=5, failed=3).output
    endings = strict.report.endings()
    assert [endings[name] for name in ("test_aborts", "test_hog", "test_hangs")] == [
        "signal",
        "memory",
        "timeout",
    ]
    assert len(list(strict.base.glob("*copy/out dir/file"))) == 1
    strict.command("gate", "r.xml", "--require=strict", "--tests-only").expect(0)
    strict.command("gate", "r.xml", "--require=strict").expect(69, "collection ran on the host")
    wait_for(lambda: not strict.processes(), 5)


def test_each_test_has_the_level_of_its_own_host(strict, locked_down, workers):
    strict.prefix = []
    strict.tests(MANY)
    refused = strict.isolated(*workers(IN_CONTAINER), "--isolate=strict").expect(
        69, "on beta gets sandbox", "remedy:"
    )
    assert "alpha" not in refused.output
    assert (strict.report.cases, strict.report.suite["level"]) == ({}, "sandbox")
    strict.isolated(*workers(IN_CONTAINER)).expect(0, passed=8)
    assert set(strict.report.levels().values()) == {"strict", "sandbox"}
    assert strict.report.suite["level"] == "sandbox"
    assert list(strict.base.glob("*copy/_pytest")) == []


def test_coverage_arrives(strict, locked_down, workers):
    strict.prefix = []
    strict.write(
        "shapes.py",
        "def kind(n):\n"
        + "".join(f"    if n == {n}:\n        return {n}\n" for n in range(7))
        + "    return None\n",
    )
    strict.tests("import shapes\n" + MANY.replace("pass", "shapes.kind(n)"))
    for arguments in ([*workers(IN_CONTAINER), "--isolate"], workers()):
        strict.pytest(*arguments, "--cov=shapes", "--cov-report=json").expect(0, passed=8)
        # Each host's copy is a file of its own, and which tests it gets varies.
        copies = json.loads((strict / "coverage.json").read_text())["files"].values()
        assert {line for copy in copies for line in copy["executed_lines"]} == set(range(1, 17))


@pytest.mark.parametrize(
    "stand_in", [None, "import sys; sys.exit('this release speaks worker protocol 2, not 1')"]
)
def test_a_worker_without_a_fitting_plugin_is_refused(strict, workers, stand_in):
    strict.tests(MANY)
    bare = strict.base / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    if stand_in:
        (next(bare.glob("lib/*/site-packages")) / "pytest_isolate.py").write_text(stand_in)
    words = "worker protocol 2" if stand_in else "No module named pytest_isolate"
    strict.isolated(*workers(bare / "bin/python")).expect(69, "on beta", words, "remedy: install")


def name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()


def test_a_lost_connection_leaves_nothing_running(strict, workers):
    strict.tests(
        "def test_it():\n    subprocess.Popen(['sleep', '90'], start_new_session=True)\n    time.sleep(90)"
    )
    controller = strict.start_pytest(*workers(), "--isolate", "--max-worker-restart=0")

    def named(name):
        return [process for process in strict.processes() if name_of(process) == name]

    wait_for(lambda: named("sleep"))
    for process in named("ssh"):
        process.kill()
    assert finish(controller).status != 0
    wait_for(lambda: not strict.processes(), 10)


def test_each_worker_opens_the_allowed_services(strict, workers, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(2)]
    strict.tests(f"""
    import socket
    def test_it():
        assert [socket.socket().connect_ex(("127.0.0.1", port)) == 0 for port in {ports}] == [True, False]
    """)
    allow = f"--isolate-allow=redis://:made-up@localhost:{ports[0]}"
    run = strict.isolated(*workers(IN_CONTAINER)[1:], "--dist=each", "-v", allow).expect(0, passed=2)
    assert strict.report.suite["network.allowed"] == f'["localhost:{ports[0]}"]'
    assert "made-up" not in run.output


def test_a_socket_gateway_is_a_usage_error(project):
    project.isolated("-p", "xdist.plugin", "-d", "--tx=2*socket=127.0.0.1:1").expect(4, "--tx ssh=")


def test_the_session_deadline_is_not_begun_anew_by_restarted_workers(strict, workers):
    strict.tests(MANY.replace("pass", "time.sleep(60)"))
    assert (
        "replacing crashed worker"
        not in strict.isolated(*workers(), "--isolate-session-timeout=8")
        .expect(2, "--isolate-session-timeout=8s")
        .output
    )
    assert strict.report.suite["ending"] == "timeout"
