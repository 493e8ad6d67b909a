"""Real PostgreSQL and Redis servers of the tests' own, each on a free loopback port."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from helpers.harness import wait_for


class Postgres(NamedTuple):
    """The user and the database are both `postgres`. `folder` holds the Unix socket."""

    port: int
    password: str
    folder: Path

    def url(self, scheme="postgresql", host="127.0.0.1"):
        return f"{scheme}://postgres:{self.password}@{host}:{self.port}/postgres"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _serving(command, is_ready, stop=signal.SIGTERM, **keywords):
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, **keywords) as server,
    ):
        try:
            wait_for(lambda: server.poll() is not None or is_ready())
            assert server.poll() is None, os.pread(log.fileno(), 4000, 0).decode()
            yield
        finally:
            server.send_signal(stop)


@contextlib.contextmanager
def running_postgres(tls=False):
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not found:
        pytest.skip("needs PostgreSQL")
    programs = Path(found).resolve().parent
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's temp folder.
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="postgres-") as name:
        folder = Path(name)
        server = Postgres(free_port(), secrets.token_hex(8), folder / "run")
        server.folder.mkdir()
        (folder / "password").write_text(server.password)
        for path in (server.folder, folder / "password", folder) if user else ():
            shutil.chown(path, "nobody")
        # The user namespace of the locked-down container leaves root no power over another user's folders.
        folder.chmod(0o711)
        (folder / "password").chmod(0o600)
        initdb = [programs / "initdb", "--no-sync", "-Upostgres", "-Apassword", "--pwfile=password", "-EUTF8"]
        subprocess.run([*initdb, "--locale=C", "data"], cwd=folder, check=True, capture_output=True, **user)
        if tls:
            certify = (
                "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout server.key -out server.crt"
            )
            subprocess.run(certify.split(), cwd=folder / "data", check=True, capture_output=True, **user)
        address = ["-h", "127.0.0.1", "-p", str(server.port)]
        with _serving(
            [programs / "postgres", "-D", "data", "-F", f"--ssl={tls}", "-k", server.folder, *address],
            lambda: subprocess.run([programs / "pg_isready", "-q", "-Upostgres", *address]).returncode == 0,
            signal.SIGQUIT,
            cwd=folder,
            **user,
        ):
            yield server


@contextlib.contextmanager
def running_redis():
    """Gives the port."""
    if not shutil.which("redis-server"):
        pytest.skip("needs Redis")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="redis-") as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        with _serving(command, lambda: is_listening(port), cwd=folder):
            yield port
