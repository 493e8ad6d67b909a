"""Time small queries and a bulk transfer to an allowed service, against the same without isolation.

    python benchmarks/services.py [--rounds N]

It needs the test extra, PostgreSQL and Redis. Run it on a machine that is doing nothing else.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from timing import spread

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers.harness import COMMAND, LOCKED_DOWN
from helpers.servers import running_postgres, running_redis

QUERIES, BULK_MIB = 10_000, 1024
TIMED = """
import time
{set_up}
start = time.perf_counter()
for _ in range({count}): {step}
print(time.perf_counter() - start)
"""


@contextlib.contextmanager
def running_sink() -> Iterator[int]:
    def swallow() -> None:
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as client:
                    while client.recv(2**20):
                        pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=swallow, daemon=True).start()
        yield server.getsockname()[1]


def ways(port: int) -> dict[str, list[str]]:
    allow = f"--isolate-allow={port}"
    return {
        "direct": [],
        "relayed, at strict": [COMMAND, "run", "--isolate=strict", allow, "--"],
        "in a container": [*LOCKED_DOWN, COMMAND, "run", "--isolate=sandbox", allow, "--"],
    }


def compare(name: str, port: int, code: str, rounds: int) -> None:
    times: dict[str, list[float]] = {way: [] for way in ways(port)}
    for _ in range(rounds):
        for way, prefix in ways(port).items():
            times[way].append(float(subprocess.check_output([*prefix, sys.executable, "-c", code])))
    print(f"\n{name}: best seconds, and times direct")
    for way, own in times.items():
        ratios = [mine / direct for mine, direct in zip(own, times["direct"], strict=True)]
        print(f"  {way:<20} {min(own):>7.3f}  {spread(ratios)}", flush=True)


def report_growth(port: int, code: str) -> None:
    """Of the supervisor and its two children, the keeper and the relay."""
    paused = f"print(flush=True); input()\n{code}"
    command = [*ways(port)["relayed, at strict"], sys.executable, "-c", paused]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        run.stdout.readline()
        ours = [supervisor := psutil.Process(run.pid), *supervisor.children()]
        before = peak = sum(process.memory_info().rss for process in ours)
        run.stdin.write(b"\n")
        with contextlib.suppress(psutil.Error):
            while run.poll() is None:
                peak = max(peak, sum(process.memory_info().rss for process in ours))
                time.sleep(0.01)
    print(f"  the supervisor and the relay grew by {(peak - before) / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        with running_postgres() as postgres:
            set_up = f"import psycopg; db = psycopg.connect({postgres.url()!r})"
            code = TIMED.format(set_up=set_up, count=QUERIES, step="db.execute('select 1').fetchone()")
            compare(f"{QUERIES} PostgreSQL queries", postgres.port, code, rounds)
        with running_redis() as port:
            set_up = f"import redis; db = redis.Redis('127.0.0.1', {port}); db.ping()"
            compare(
                f"{QUERIES} Redis queries",
                port,
                TIMED.format(set_up=set_up, count=QUERIES, step="db.get('a')"),
                rounds,
            )
        with running_sink() as port:
            set_up = f"import socket; sink = socket.create_connection(('127.0.0.1', {port}))"
            set_up += "; data = bytes(2**20)"
            code = TIMED.format(set_up=set_up, count=BULK_MIB, step="sink.sendall(data)")
            compare(f"{BULK_MIB} MiB", port, code, rounds)
            report_growth(port, code)


if __name__ == "__main__":
    main()
