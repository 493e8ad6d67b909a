"""--isolate-allow: one service of the host's world, and nothing else."""

import contextlib
import json
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading

import pytest
from helpers.docs import blocks
from helpers.harness import COMMAND, ROOT, finish, wait_for
from helpers.hosts import NO_NOTIFICATION, on
from helpers.servers import free_port

XDIST = ("-p", "xdist.plugin", "-n2")


def allowed(project):
    return json.loads(project.report.suite["network.allowed"])


def listen_beside(port, server):
    for neighbour in (port + 1, port - 1, port + 2):
        with contextlib.suppress(OSError):
            return server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", neighbour)).getsockname()
    raise AssertionError("no neighbouring port is free")


@pytest.mark.parametrize(("host", "level"), [("strict", "strict"), ("locked_down", "sandbox")])
def test_django_and_sqlalchemy_suites_reach_postgres_and_redis(
    request, host, level, postgres, redis_port, server
):
    project = request.getfixturevalue(host)
    project.write("pytest.ini", "[pytest]\nDJANGO_SETTINGS_MODULE = settings\n")
    project.write(
        "settings.py",
        f"""
        SECRET_KEY, USE_TZ, INSTALLED_APPS = "made-up", True, ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {{"default": dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres",
                                     PASSWORD={postgres.password!r}, HOST="localhost", PORT={postgres.port})}}
        CACHES = {{"default": dict(BACKEND="django.core.cache.backends.redis.RedisCache", LOCATION="redis://localhost:{redis_port}")}}
        """,
    )
    project.tests(f"""
    import asyncio, socket, sqlalchemy

    @pytest.mark.parametrize("again", range(2))
    def test_django(db, again):
        from django.contrib.auth.models import Group
        from django.core.cache import cache
        cache.set("group", Group.objects.create(name="staff").name)
        assert cache.get("group") == Group.objects.get().name

    @pytest.fixture(scope="session")
    def engine():
        return sqlalchemy.create_engine({postgres.url("postgresql+psycopg")!r})

    def test_a_killed_test_holds_a_lock(engine):
        connection = engine.connect()
        connection.exec_driver_sql("select pg_advisory_lock(7)")
        os.kill(os.getpid(), signal.SIGKILL)

    def test_sqlalchemy_gets_that_lock(engine):
        with engine.begin() as connection:
            connection.exec_driver_sql("set lock_timeout = '10s'")
            assert connection.exec_driver_sql("select 1 from pg_advisory_xact_lock(7)").scalar() == 1

    def test_a_subprocess():
        assert subprocess.check_output(["redis-cli", "-p", "{redis_port}", "ping"]) == b"PONG\\n"

    def test_asyncio():
        async def ping():
            reader, writer = await asyncio.open_connection("localhost", {redis_port})
            writer.write(b"PING\\r\\n")
            return await reader.readline()
        assert asyncio.run(ping()) == b"+PONG\\r\\n"

    def test_the_next_port():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection({listen_beside(postgres.port, server)})
    """)
    flags = [f"--isolate-allow={postgres.url(host='localhost')}", f"--isolate-allow={redis_port}"]
    run = project.isolated(f"--isolate={level}", "-p", "pytest_django.plugin", *flags)
    run.expect(1, "SIGKILL", passed=6, failed=1)
    assert project.report.suite["level"] == level
    assert allowed(project) == [f"localhost:{postgres.port}", f"localhost:{redis_port}"]
    assert postgres.password not in run.output + str(project.report.suite)
    assert project.leftovers() == []

    gate = ["gate", "r.xml", "--allow", postgres.url()]
    project.command(*gate, "--require", level).expect(69, f"--allow localhost:{redis_port} accepts that")
    project.command(*gate, "--require", "network").expect(69)
    project.command(*gate, "--require", "process").expect(0)
    project.command(*gate, "--require", level, "--allow", redis_port).expect(0)


class Misbehaving(socketserver.BaseRequestHandler):
    """The first byte says what to do."""

    def handle(self):
        peer, wish = self.request, self.request.recv(1)
        if wish == b"c":  # count, and answer after the end of the input
            peer.sendall(b"%d" % sum(map(len, iter(lambda: peer.recv(1 << 20), b""))))
        elif wish == b"r":
            peer.sendall(b"last words")
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            peer.close()
        elif wish == b"s":  # stall
            self.server.is_over.wait(60)
        elif wish == b"h":  # end our half first
            peer.shutdown(socket.SHUT_WR)
            self.server.heard.append(b"".join(iter(lambda: peer.recv(1 << 20), b"")))
        elif wish == b"w":  # wait for a reset
            peer.sendall(b".")
            try:
                peer.recv(1)
            except ConnectionResetError:
                self.server.heard.append(b"reset")


@pytest.fixture
def service():
    class Server(socketserver.ThreadingTCPServer):
        request_queue_size, is_over = 1024, threading.Event()

    with Server(("127.0.0.1", 0), Misbehaving) as running:
        running.heard, running.port = [], running.server_address[1]
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.is_over.set()
        running.shutdown()


@pytest.mark.parametrize("flags", [[], ["--isolate=sandbox"]], ids=["direct", "relayed"])
def test_the_relay_behaves_like_the_real_connection(sandboxed, service, flags):
    sandboxed.tests(f"""
    import socket, struct
    def dial(wish):
        connection = socket.create_connection(("127.0.0.1", {service.port}), 30)
        connection.sendall(wish)
        return connection

    def test_many_at_once_each_half_closed():
        connections = [dial(b"c" + bytes(size * 300)) for size in range(300)]
        for connection in connections:
            connection.shutdown(socket.SHUT_WR)
        assert [int(connection.makefile().read()) for connection in connections] == [*range(0, 90_000, 300)]

    def test_a_reset_by_the_service():
        connection = dial(b"r")
        assert connection.recv(99) == b"last words"
        with pytest.raises(ConnectionResetError): connection.recv(1)

    def test_a_reset_by_the_test():
        with dial(b"w") as connection:
            connection.recv(1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def test_back_pressure_holds_up_only_its_own_connection():
        stalled = dial(b"s")
        stalled.settimeout(0.3)
        with pytest.raises(TimeoutError): stalled.sendall(bytes(100 << 20))
        assert dial(b"w").recv(1) == b"."

    def test_the_last_write_of_the_run_arrives():
        connection = dial(b"h")
        assert connection.recv(1) == b""
        connection.sendall(bytes(range(256)) * 40_000)
    """)
    sandboxed.pytest(f"--isolate-allow={service.port}", *flags).expect(0, passed=5)
    wait_for(lambda: len(service.heard) == 2, 10)
    assert service.heard == [b"reset", bytes(range(256)) * 40_000]


def test_a_busy_service_does_not_delay_a_deadline(sandboxed, service):
    code = f"import socket\ns = socket.create_connection(('127.0.0.1', {service.port}))\nfor _ in range(10**5): s.sendall(b'c' * 2**20)"
    flags = [f"--isolate-allow={service.port}", "--isolate-session-timeout=1"]
    sandboxed.command("run", *flags, "--", sys.executable, "-c", code).expect(124)
    assert sandboxed.leftovers() == []


def test_connections_end_with_a_killed_supervisor(sandboxed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        address = listener.getsockname()
        code = f"import socket; socket.create_connection({address}, 60).recv(1)"
        process = sandboxed.start(
            COMMAND, "run", f"--isolate-allow={address[1]}", "--", sys.executable, "-c", code
        )
        with listener.accept()[0] as connection:
            process.kill()
            connection.settimeout(30)
            assert connection.recv(1) == b""
    finish(process)
    wait_for(lambda: not sandboxed.leftovers())


def test_a_service_that_is_down_is_named_and_may_come_up(walled, server):
    port, folder = free_port(), walled.base / "signs"
    walled.tests(f"""
    import socket
    def test_down(): socket.create_connection(("localhost", {port}))
    def test_comes_up():
        open("{folder}/waiting", "w").close()
        for _ in range(1000):
            if socket.socket().connect_ex(("127.0.0.1", {port})) == 0:
                return
            time.sleep(0.02)
        assert False
    """)
    flags = [f"--isolate-allow={port}", "--isolate-allow=/nowhere/s", f"--isolate-write={folder}"]
    process = walled.start_pytest("--isolate", "--junitxml=r.xml", "-q", *flags)
    wait_for(lambda: (folder / "waiting").exists() or process.poll() is not None)
    server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port))
    finish(process).expect(1, "/nowhere/s is down: no socket is there", passed=1, failed=1)
    text = walled.report.cases["test_down"].text
    assert f"the allowed service localhost:{port} is down: Connection refused" in text
    assert "--isolate-network" not in text


@pytest.mark.parametrize("scope", ["test", "session"])
def test_an_outage_is_named_only_to_the_tests_that_needed_the_service(walled, scope):
    port, other = free_port(), free_port()
    walled.tests(f"""
    import socket
    def need(address, family=socket.AF_INET): assert not socket.socket(family).connect_ex(address), "down"
    @pytest.fixture(scope="session")
    def database(): need(("127.0.0.1", {port}))
    @pytest.fixture(scope="session")
    def pool(): socket.socket().connect_ex(("127.0.0.1", {port}))
    def test_needs_port(): need(("127.0.0.1", {port}))
    def test_needs_path(): need("/nowhere/s", socket.AF_UNIX)
    def test_needs_fixture(database): pass
    def test_needs_pool(pool):
        try: raise ConnectionResetError(104, os.strerror(104))
        except OSError as error: raise RuntimeError("no rows") from error
    def test_source(pool):
        connection = "a socket that timed out"
        assert len(connection) == 0
    def test_message(): raise ValueError("disconnect() timed out")
    def test_own_port():
        with socket.socket() as own:
            own.bind(("127.0.0.1", 0))
            socket.create_connection(own.getsockname())
    """)
    flags = [f"--isolate-allow={one}" for one in (port, other, "/nowhere/s")]
    walled.isolated(*flags, f"--isolate-scope={scope}").expect(1, failed=6, error=1)
    named = {
        name: re.findall(r"the allowed service (\S+) is down", case.text)
        for name, case in walled.report.cases.items()
    }
    assert {name: services for name, services in named.items() if services} == {
        **{f"test_needs_{what}": [f"localhost:{port}"] for what in ("port", "fixture", "pool")},
        "test_needs_path": ["/nowhere/s"],
    }


@pytest.mark.parametrize(
    ("host", "hint"), [("sandboxed", "is down"), ("locked_down", "seccomp refuses all network sockets")]
)
def test_where_nothing_watches_only_the_exception_gives_a_network_hint(request, host, hint):
    project = request.getfixturevalue(host)
    port = free_port()
    project.tests(f"""
    import socket
    def test_connects(): socket.create_connection(("127.0.0.1", {port}))
    def test_source():
        error = "Connection refused"
        assert len(error.split()) + 1 == 0, "unrelated"
    """)
    on(project, NO_NOTIFICATION)
    project.isolated(f"--isolate-allow={port}", "--assert=plain").expect(1, failed=2)
    cases = project.report.cases
    assert hint in cases["test_connects"].text
    assert "pytest-isolate:" not in cases["test_source"].text


def test_a_service_that_goes_down_is_named_and_then_refuses(sandboxed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        code = f"""if True:
        import contextlib, socket
        with contextlib.suppress(ConnectionResetError):
            for _ in range(2):
                socket.create_connection({address}).recv(1)
        socket.create_connection({address})
        """
        process = sandboxed.start(
            COMMAND, "run", f"--isolate-allow={address[1]}", "--", sys.executable, "-c", code
        )
        listener.settimeout(60)
        connection = listener.accept()[0]
    connection.close()
    finish(process).expect(1, "ConnectionRefusedError", f"localhost:{address[1]} is down")


def test_unix_sockets_by_file_and_by_folder(walled, postgres, server):
    for name in ("docker.sock", "beside.sock"):
        server(socket.AF_UNIX, socket.SOCK_STREAM, str(walled.home / name))
    server(socket.AF_UNIX, socket.SOCK_STREAM, str(walled.temp / "s"))
    (walled.temp / "token").write_text("made-up-secret")
    server(socket.AF_UNIX, socket.SOCK_STREAM, str(walled / "own.sock"))
    opened = [walled.home / "docker.sock", walled.temp / "s", walled / "own.sock"]
    walled.tests(f"""
    import psycopg, socket
    def reaches(path): return socket.socket(socket.AF_UNIX).connect_ex(path) == 0
    def test_open():
        psycopg.connect(host="{postgres.folder}", port={postgres.port}, user="postgres", password="{postgres.password}")
        assert all(map(reaches, {list(map(str, opened))}))
    def test_nothing_else():
        assert not reaches("{walled.home}/beside.sock")
        with pytest.raises(OSError): open("{walled.temp}/token")
    @pytest.mark.isolated(network=False)
    def test_closed(): assert not any(map(reaches, {list(map(str, opened))}))
    """)
    flags = [
        f"--isolate-allow={one}" for one in (postgres.folder, f"unix://{opened[0]}", walled.temp, "own.sock")
    ]
    walled.isolated("--isolate=sandbox", *flags).expect(
        0, f"allowing {opened[0]} opens the whole host", passed=3
    )


def test_the_hint_for_a_unix_socket_opens_it(walled, postgres):
    walled.tests(f"""
    import psycopg
    def test_it():
        psycopg.connect(host="{postgres.folder}", port={postgres.port}, user="postgres", password="{postgres.password}")
    """)
    (flag,) = set(re.findall(r"--isolate-allow=\S+", walled.isolated().expect(1, failed=1).output))
    walled.isolated(flag).expect(0, passed=1)


MARKED = """
import socket
def reaches(port): return socket.socket().connect_ex(("127.0.0.1", port)) == 0

@pytest.mark.isolated(network=["localhost:{0}"])
def test_within(): assert reaches({0}) and not reaches({1})

@pytest.mark.isolated(network=[{1}])
def test_another(): assert reaches({1})

@pytest.fixture(scope="session")
def connection(): return socket.create_connection(("127.0.0.1", {0}))

@pytest.mark.isolated(network=False)
def test_closed(connection):
    with pytest.raises(OSError): connection.send(b"x")
    assert not reaches({0})
    with pytest.raises(OSError): socket.socket().sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", {0}))
    with pytest.raises(OSError): socket.socket().sendmsg([b"x"], [], socket.MSG_FASTOPEN, ("127.0.0.1", {0}))
    assert subprocess.run([sys.executable, "-c", "import socket; socket.create_connection(('localhost', {0}))"]).returncode
    with socket.create_server(("127.0.0.1", 0)) as own:
        assert reaches(own.getsockname()[1])

@pytest.mark.isolated(network=["{0}"])
def test_still_open(connection): assert connection.send(b"x") and reaches({0})
"""


def test_the_marker_stays_within_the_flag_or_grants_by_itself(walled, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(2)]
    walled.tests(MARKED.format(*ports))
    walled.isolated(f"--isolate-allow={ports[0]}", *XDIST).expect(
        1, f"pass --isolate-allow=localhost:{ports[1]}", passed=3, error=1
    )
    assert allowed(walled) == [f"localhost:{ports[0]}"]
    walled.pytest("--junitxml=r.xml", "--isolate-require=sandbox").expect(0, passed=4)
    assert allowed(walled) == [f"localhost:{port}" for port in ports]
    assert walled.leftovers() == []


def test_under_run_only_the_operator_names_services(walled, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(2)]
    walled.tests(MARKED.format(*ports))
    walled.write("pytest.ini", f"[pytest]\nisolate_allow = {ports[1]}\n")
    walled.command("run", f"--isolate-allow={ports[0]}", "--", "pytest", "--junitxml=r.xml").expect(
        1, "--isolate-allow: ignored here", passed=3, error=1
    )
    assert allowed(walled) == [f"localhost:{ports[0]}"]
    (walled / "db.sock").symlink_to(walled.home / "docker.sock")
    walled.command("run", "--isolate-allow=db.sock", "--", "true").expect(4, "symlink in the tree")


def test_a_bad_endpoint_is_a_usage_error_without_the_password(project):
    runs = [
        project.isolated("--isolate-allow=what://me:made-up@db").expect(4, "[::1]:6379"),
        project.isolated(env={"PYTEST_ISOLATE_ALLOW": "redis://me:made-up'@db"}).expect(4, "quotation"),
        project.command("gate", "r.xml", "--require=sandbox", "--allow=me:made-up@db").expect(
            4, "[::1]:6379"
        ),
    ]
    assert not any("made-up" in run.output for run in runs)


def test_without_notification_the_run_says_that_a_service_stays_closed(locked_down, service):
    on(locked_down, NO_NOTIFICATION).tests("def test_it(): pass")
    locked_down.isolated(f"--isolate-allow={service.port}").expect(0, f"{service.port} cannot be opened here")
    assert "network.allowed" not in locked_down.report.suite


def test_without_notification_network_false_refuses_all_sockets(sandboxed, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(2)]
    on(sandboxed, NO_NOTIFICATION).tests(MARKED.format(*ports))
    sandboxed.isolated(f"--isolate-allow={ports[0]}").expect(
        1, "network=False closes the allowed services", passed=2, failed=1, error=1
    )
    assert "PermissionError" in sandboxed.report.cases["test_closed"].text


def test_the_how_tos_commands(sandboxed, service, server):
    other = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
    sandboxed.tests(f"import socket\ndef test_it(): socket.create_connection(('localhost', {other})).close()")
    (script,) = blocks("docs/services.md", "sh")
    script = re.sub("5432|6379", lambda port: str(service.port if port[0] == "5432" else other), script)
    sandboxed.run("sh", "-ec", script).expect(0, "gate passed", passed=1)


@pytest.mark.usefixtures("as_root")
def test_a_name_on_another_machine(walled):
    if not (shutil.which("ip") and shutil.which("openssl")):
        pytest.skip("needs ip and openssl")
    certify = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=db -addext subjectAltName=DNS:db"
    walled.run(*certify.split(), "-keyout", "key.pem", "-out", "cert.pem").expect(0)
    walled.tests("""
    import socket, ssl
    @pytest.mark.parametrize("host", ["db", "2001:db8::2"])
    def test_allowed(host):
        connection = ssl.create_default_context(cafile="cert.pem").wrap_socket(socket.create_connection((host, 443), 20), server_hostname="db")
        assert connection.recv(9) == b"hello"
    def test_allowed_lookup_for_any_port(): assert len(socket.getaddrinfo("db", 80, type=socket.SOCK_STREAM)) == 2
    def test_allowed_from_a_subprocess(): subprocess.run(["getent", "ahosts", "db"], check=True)
    def test_allowed_options_survive():
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            client.connect(("db", 443))
            assert client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    def test_allowed_own_server():
        with socket.create_server(("0.0.0.0", 0)) as own:
            socket.create_connection(own.getsockname())

    def test_another_name(): socket.gethostbyname("other")
    def test_another_port(): socket.create_connection(("db", 444), 20)
    def test_another_machine(): socket.create_connection(("198.51.100.3", 443), 20)
    def test_another_protocol(): socket.socket(type=socket.SOCK_DGRAM).connect(("198.51.100.3", 53))
    @pytest.mark.isolated(network=False)
    def test_another_test(): socket.create_connection(("db", 443), 20)
    """)
    first = ["unshare", "--net", "--mount", sys.executable, str(ROOT / "tests/helpers/two_machines.py")]
    walled.pytest("--isolate=off", first=first).expect(0, passed=11)
    flags = ["--isolate=sandbox", "--isolate-allow=https://db", "--isolate-allow=[2001:db8::2]:443"]
    walled.isolated(*flags, "--isolate-allow=gone:1", "--isolate-fail-on=network", first=first).expect(
        1, "gone:1 is down: its name does not resolve", passed=6, failed=5
    )
    assert all(("allowed" in name) == (how == "passed") for name, how in walled.report.outcomes().items())


@pytest.mark.usefixtures("as_root")
@pytest.mark.parametrize(
    ("host", "servers"), [("sandboxed", ["192.0.2.1", "2001:db8::1"]), ("locked_down", ["127.0.0.11"])]
)
def test_musl_gets_an_answer_to_a_refused_lookup(request, host, servers):
    if not (shutil.which("musl-gcc") and shutil.which("ip")):
        pytest.skip("needs musl-gcc and ip")
    project = request.getfixturevalue(host)
    project.write(
        "look.c",
        """
        #include <netdb.h>
        #include <stdio.h>
        int main(int count, char **words) {
            struct addrinfo *found;
            puts(gai_strerror(getaddrinfo(words[1], 0, 0, &found)));
        }
        """,
    )
    subprocess.run(["musl-gcc", "-o", "look", "look.c"], cwd=project.path, check=True)
    project.write("resolv.conf", "".join(f"nameserver {one}\n" for one in servers) + "search corp.invalid\n")
    # Once it has waited in vain, musl says "Try again".
    project.tests("""
    def test_it(): assert subprocess.check_output(["./look", "api"]) == b"Name does not resolve\\n"
    """)
    script = 'mount --bind resolv.conf /etc/resolv.conf && ip link set lo up && exec "$@"'
    project.isolated(first=["unshare", "--net", "--mount", "sh", "-c", script, "sh"]).expect(0, passed=1)
    assert json.loads(project.report.cases["test_it"].isolation["refused_connections"]) == ["api"]
