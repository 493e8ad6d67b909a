"""Loopback and signals without namespaces. Older kernels are simulated by their Landlock version."""

import errno
import os
import platform
import shutil
import socket
import subprocess
import sys

import pytest
from helpers.harness import COMMAND, finish, wait_for
from helpers.hosts import on

LINUX_6_1 = "from pytest_isolate._linux import libc\nlibc.landlock_abi = lambda: 2\n"
NO_SOCK_DIAG = "from pytest_isolate._linux import socket_table\nsocket_table._NETLINK_SOCK_DIAG = 31\n"

OWN_SERVERS = """
import asyncio, errno, http.server, socket, threading
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM

@pytest.fixture(scope="session")
def web():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()

def test_a_wide_fixtures_server_from_a_subprocess(web):
    code = f"import http.client as h; c = h.HTTPConnection('localhost', {web}); c.request('GET', '/'); print(c.getresponse().status)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"501\\n"

@pytest.mark.parametrize("kind", [SOCK_STREAM, SOCK_DGRAM])
@pytest.mark.parametrize("family, bound, dialled", [
    (AF_INET, "127.0.0.1", "127.0.0.1"), (AF_INET, "0.0.0.0", "127.0.0.9"), (AF_INET, "127.0.0.1", "0.0.0.0"),
    (AF_INET6, "::1", "::1"), (AF_INET6, "::", "::ffff:127.0.0.1"),
    (AF_UNIX, "{tmp}/s", "{tmp}/s"), (AF_UNIX, "s", "{tmp}/s"), (AF_UNIX, "\\0a\\0{pid}", "\\0a\\0{pid}"), (AF_UNIX, "", None),
])
def test_both_ways(family, kind, bound, dialled, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("s"))
    fill = lambda text: text.format(tmp="/proc/self/cwd", pid=os.getpid())
    with socket.socket(family, kind) as server, socket.socket(family, kind) as client:
        server.settimeout(20), client.settimeout(20)
        if family == AF_UNIX:
            server.bind(fill(bound)), client.bind("")
            address = fill(dialled) if dialled else server.getsockname()
        else:
            server.bind((bound, 0))
            address = (dialled, server.getsockname()[1])
        if kind == SOCK_STREAM:
            server.listen(), client.connect(address)
            server.accept()[0].sendall(b"pong")
        else:
            client.sendto(b"ping", address)
            server.sendmsg([b"po", b"ng"], [], 0, server.recvfrom(9)[1])
        assert client.recv(9) == b"pong"

def test_a_closed_port_refuses_as_the_kernel_does():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
    with pytest.raises(ConnectionRefusedError, match="Connect call failed"):
        asyncio.run(asyncio.open_connection(*address))

def test_flags_and_errors_are_the_kernels(tmp_path):
    with socket.socket(type=SOCK_STREAM | socket.SOCK_NONBLOCK) as made:
        assert not os.get_blocking(made.fileno()) and not made.get_inheritable()
    assert socket.socket(AF_UNIX).connect_ex("/nowhere/s") == errno.ENOENT
    assert socket.socket(AF_UNIX).connect_ex("/etc/passwd") in (errno.ECONNREFUSED, errno.EACCES)
    assert "lo" in dict(socket.if_nameindex()).values()

def test_the_forkserver():
    code = "import multiprocessing as m, os; p = m.get_context('forkserver').Process(target=os._exit, args=[7]); p.start(); p.join(); print(p.exitcode)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"7\\n"

def test_a_caller_that_blocks_holds_up_nobody():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        first = socket.create_connection(full.getsockname())
        threading.Thread(target=socket.socket().connect_ex, args=[full.getsockname()], daemon=True).start()
        time.sleep(0.1)
        with socket.create_server(("127.0.0.1", 0)) as other:
            socket.create_connection(other.getsockname(), 5).close()

def test_a_process_that_closes_its_memory():
    import ctypes
    assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname(), 5).close()
"""


@pytest.fixture
def short_temp(locked_down):
    """A socket's path holds about a hundred bytes."""
    del locked_down.environment["TMPDIR"]
    return locked_down


@pytest.mark.parametrize(
    ("host", "flags"),
    [
        ("", []),
        (LINUX_6_1 + NO_SOCK_DIAG, ["-p", "xdist.plugin", "-p", "pytest_rerunfailures", "-n2", "--reruns=1"]),
    ],
    ids=["new", "old-with-xdist"],
)
def test_tests_reach_their_own_servers(short_temp, host, flags):
    on(short_temp, host).tests(OWN_SERVERS)
    short_temp.isolated("--isolate=sandbox", *flags).expect(0, passed=24)


def test_the_marker_alone_and_run_get_a_loopback_too(locked_down):
    code = (
        "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    )
    locked_down.tests(f"@pytest.mark.isolated\ndef test_it(): {code}")
    locked_down.pytest("--isolate-require=sandbox").expect(0, passed=1)
    locked_down.command("run", "--isolate=sandbox", "--", sys.executable, "-c", code).expect(0)


def test_no_server_of_the_hosts_is_reached(locked_down, server):
    abstract = f"\0isolate-{os.getpid()}"
    listeners = [
        server(family, kind, address)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        for family, address in [
            (socket.AF_INET, ("127.0.0.1", 0)),
            (socket.AF_INET6, ("::1", 0)),
            (socket.AF_INET6, ("::ffff:127.0.0.1", 0)),
            (socket.AF_UNIX, abstract),
            (socket.AF_UNIX, str(locked_down.base / f"s{kind:d}")),
        ]
    ]
    targets = [(int(one.family), int(one.type), one.getsockname()) for one in listeners]
    on(locked_down, LINUX_6_1).tests(f"""
    import contextlib, socket
    def test_attempts():
        for family, kind, address in {targets}:
            attempts = [lambda s: (s.connect(address), s.send(b"x"))]
            if kind == socket.SOCK_DGRAM:
                attempts += [lambda s: s.sendto(b"x", address), lambda s: s.sendmsg([b"x"], [], 0, address)]
            elif family != socket.AF_UNIX:
                attempts += [lambda s: s.sendto(b"x", socket.MSG_FASTOPEN, address)]
            # Failing to take an address does not make it ours.
            with contextlib.suppress(OSError):
                (rival := socket.socket(family, kind)).bind(address)
            for attempt in attempts:
                with contextlib.suppress(OSError), socket.socket(family, kind) as client:
                    attempt(client)
    """)

    def reached(listener):
        try:
            return bool(
                listener.recv(1) if listener.type == socket.SOCK_DGRAM else [listener.accept()[0].close()]
            )
        except TimeoutError:
            return False

    locked_down.isolated("--isolate=sandbox").expect(0, passed=1)
    assert not any(map(reached, listeners))
    locked_down.pytest().expect(0, passed=1)
    assert all(map(reached, listeners))


def test_a_unix_socket_is_ours_by_its_file_and_not_by_its_name(locked_down, server):
    locked_down.tests("""
    import socket
    def reaches(path, kind=socket.SOCK_STREAM): return socket.socket(socket.AF_UNIX, kind).connect_ex(path) == 0
    def test_moved():
        with socket.create_server("draft", family=socket.AF_UNIX):
            os.link("draft", "linked"), os.rename("draft", "renamed")
            assert reaches("linked") and reaches("renamed")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
            receiver.bind("draft"), os.rename("draft", "datagrams")
            assert reaches("datagrams", socket.SOCK_DGRAM)
    def test_taken_over():
        socket.create_server("taken", family=socket.AF_UNIX).close()
        os.remove("taken"), open("ready", "w").close()
        while not os.path.exists("go"): time.sleep(0.01)
        assert not reaches("taken")
    """)
    running = locked_down.start_pytest("--isolate=sandbox", "--isolate-timeout=60")
    wait_for((locked_down / "ready").exists)
    server(socket.AF_UNIX, socket.SOCK_STREAM, str(locked_down / "taken"))
    (locked_down / "go").touch()
    finish(running).expect(0, passed=2)


def test_signals_are_held_before_linux_6_12(locked_down):
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as bystander:
        on(locked_down, LINUX_6_1).tests(f"""
        import ctypes, fcntl, socket, struct, threading
        def by_queue(pid):
            if ctypes.CDLL(None, use_errno=True).sigqueue(pid, signal.SIGCONT, None):
                raise OSError(ctypes.get_errno(), "sigqueue")
        WAYS = [
            lambda pid: os.kill(pid, signal.SIGCONT),
            lambda pid: os.killpg(pid, signal.SIGCONT),
            lambda pid: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGCONT),
            lambda pid: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid),
            lambda pid: fcntl.fcntl(os.pipe()[0], 15, struct.pack("ii", 1, pid)),
            lambda pid: fcntl.ioctl(socket.socket(socket.AF_UNIX), 0x8901, struct.pack("i", -pid)),
            by_queue,
        ]
        @pytest.mark.parametrize("way", WAYS)
        def test_outside(way): way({bystander.pid})

        def test_inside():
            with subprocess.Popen(["sleep", "20"], start_new_session=True) as child:
                for way in WAYS:
                    way(child.pid)
                child.terminate()
            with pytest.raises(ProcessLookupError): os.kill(child.pid, 0)
            # An orphan, in a group whose leader has gone.
            leader = subprocess.Popen(["sh", "-c", "sleep 20 &"], start_new_session=True)
            leader.wait()
            os.killpg(leader.pid, signal.SIGKILL)
            signal.pthread_kill(threading.get_ident(), signal.SIGCONT)
        """)
        try:
            locked_down.isolated("--isolate=sandbox").expect(1, passed=1, failed=7)
            locked_down.pytest().expect(0, passed=8)
        finally:
            bystander.kill()
    report = locked_down.report
    assert (report.suite["level"], report.suite["processes"]) == ("sandbox", "seccomp")
    assert all(
        "not permitted" in case.text or "Errno 1]" in case.text
        for name, case in report.cases.items()
        if "outside" in name
    )


def test_a_nested_run_says_what_will_fail(locked_down):
    locked_down.tests("import socket\ndef test_it(): socket.socket()")
    inner = ["env", "-u", "_PYTEST_ISOLATE_SUPERVISOR", sys.executable, "-m", "pytest", "--isolate"]
    header = locked_down.command("run", "--", *inner).expect(1, failed=1).output.partition("collected")[0]
    assert "taken by a sandbox around this one, so tests cannot use loopback" in header


@pytest.mark.parametrize(
    "python",
    [
        "import ctypes.util\nctypes.util.find_library = lambda name: None",
        "import os\nvars(os).pop('memfd_create', None)",
    ],
    ids=["alpine", "conda"],
)
def test_other_builds_of_python_get_a_loopback(locked_down, python):
    on(locked_down, python)
    locked_down.tests("import socket\ndef test_it(): socket.socket()")
    locked_down.isolated("--isolate=sandbox").expect(0, passed=1)


def test_a_32_bit_program_runs_and_is_held(locked_down, server):
    if platform.machine() != "x86_64" or not shutil.which("gcc"):
        pytest.skip("needs gcc on x86-64")
    port = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
    source = locked_down.write(
        "dial.c",
        f"""
        static int call(int number, int first, void *second) {{
            int result;
            __asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(first), "c"(second) : "memory");
            return result;
        }}
        void _start(void) {{
            unsigned char address[16] = {{2, 0, {port >> 8}, {port & 255}, 127, 0, 0, 1}};
            int make[] = {{2, 1, 0}}, dial[] = {{call(102, 1, make), (int)address, 16}};
            call(1, -call(102, 3, dial), 0);
        }}
        """,
    )
    program = locked_down / "dial"
    subprocess.run(
        ["gcc", "-m32", "-static", "-nostdlib", "-fno-pie", "-fno-stack-protector", "-o", program, source],
        check=True,
    )
    locked_down.run(program).expect(0)
    locked_down.command("run", "--isolate=sandbox", "--", program).expect(errno.ECONNREFUSED)
    # A nested run has no broker, and its filter refuses the socket itself.
    locked_down.command("run", "--", COMMAND, "run", "--", program).expect(errno.EBADF)
