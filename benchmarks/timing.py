"""Timing ways of running one suite, in turns, and printing the ratios."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parent.parent
PLAIN, FORKED, STRICT, SESSION = "plain", "forked", "strict", "strict, session scope"
Command = Sequence[str | Path]


class Cost(NamedTuple):
    """Seconds. CPU time is the whole machine's, as the kernel removes cgroups in threads of its own."""

    wall: float
    cpu: float


def make_environment(folder: Path, *packages: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder


def _machine_cpu_seconds() -> float:
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard + soft) / os.sysconf("SC_CLK_TCK")


def start(command: Command, project: Path) -> subprocess.Popen[bytes]:
    """Byte code is written, whatever the caller's environment says."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))
    }
    with open(f"{project}.log", "wb") as log:
        return subprocess.Popen(
            command, cwd=project, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def finish(process: subprocess.Popen[bytes], project: Path) -> None:
    if process.wait():
        sys.exit(f"{process.args!r} failed:\n{Path(f'{project}.log').read_text()[-4000:]}")


def cost_of(work: Callable[[], object]) -> Cost:
    cpu, wall = _machine_cpu_seconds(), time.perf_counter()
    work()
    return Cost(time.perf_counter() - wall, _machine_cpu_seconds() - cpu)


def run_once(command: Command, project: Path) -> Cost:
    return cost_of(lambda: finish(start(command, project), project))


def in_turns(
    ways: Mapping[str, Command], project: Path, rounds: int, run: Callable[[Command, Path], Cost] = run_once
) -> dict[str, list[Cost]]:
    """Each round starts one way further on, so that none always follows the same other."""
    costs: dict[str, list[Cost]] = {way: [] for way in ways}
    order = list(ways)
    for _ in range(rounds):
        for way in order:
            costs[way].append(run(ways[way], project))
        order.append(order.pop(0))
    return costs


def spread(ratios: list[float]) -> str:
    """The median, and the first and third quartile."""
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def against_plain(costs: Mapping[str, list[Cost]], way: str, kind: str) -> list[float]:
    rounds = zip(costs[way], costs[PLAIN], strict=True)
    return [getattr(own, kind) / getattr(plain, kind) for own, plain in rounds]


def report(title: str, costs: Mapping[str, list[Cost]]) -> None:
    print(f"\n{title}, {len(costs[PLAIN])} rounds")
    print(f"  {'':<29} {'seconds':>8}  {'times plain':<23} added, against forked")
    for way, own in costs.items():
        for kind in Cost._fields:
            ratios, added = against_plain(costs, way, kind), ""
            if FORKED in costs and way not in (PLAIN, FORKED):
                rounds = zip(ratios, against_plain(costs, FORKED, kind), strict=True)
                added = spread([(mine - 1) / (forked - 1) for mine, forked in rounds])
            seconds = statistics.median(getattr(cost, kind) for cost in own)
            print(f"  {way:<24} {kind:<4} {seconds:>8.2f}  {spread(ratios):<23} {added}", flush=True)
