"""Time plain pytest, pytest-forked and pytest-isolate side by side, and print ratios.

    python benchmarks/compare.py [WORKLOAD ...] [--rounds N]

It makes its own environments. Run it on a machine that is doing nothing else.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import footprint
from workloads import FORKED, NOT_INSTALLED, PLAIN, STRICT, WAYS, WORKLOADS, Workload

CHECKOUT = Path(__file__).parent.parent
# pytest-forked fails on newer releases of pytest.
PACKAGES = ["pytest==9.1.1", "pytest-forked", "pytest-xdist"]
DESCRIPTOR_LIMIT = 256


def make_environment(folder: Path, *packages: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *PACKAGES, *packages], check=True)
    return folder


def start(environment: Path, project: Path, arguments: list[str]) -> subprocess.Popen[bytes]:
    # Only the plugins that a row is about are loaded, and byte code is written.
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))
    }
    unloaded = ["xdist", "xdist.looponfail", *["pytest_forked"] * ("--forked" not in arguments)]
    command = [environment / "bin/pytest", "-q", "--junitxml=report.xml"]
    command += [*(f"-pno:{name}" for name in unloaded), *arguments]
    with open(project.with_suffix(".log"), "wb") as log:
        return subprocess.Popen(
            command, cwd=project, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def finish(process: subprocess.Popen[bytes], project: Path) -> None:
    if process.wait():
        sys.exit(f"{process.args!r} failed:\n{project.with_suffix('.log').read_text()[-4000:]}")


def run_once(environment: Path, project: Path, arguments: list[str]) -> float:
    started = time.perf_counter()
    finish(start(environment, project, arguments), project)
    return time.perf_counter() - started


def report_footprint(environment: Path, project: Path) -> None:
    """In a run of its own, as sampling takes time."""
    process = start(environment, project, WAYS[STRICT])
    running, peak, cgroups = footprint.follow(process)
    finish(process, project)
    report_bytes = (project / "report.xml").stat().st_size
    print(
        f"  supervisor: {running / 2**20:.1f} MiB while tests run, {peak / 2**20:.1f} MiB as it stamps a "
        f"report of {report_bytes / 2**20:.1f} MiB; at most {cgroups} child cgroups at once"
    )


def measure(workload: Workload, rounds: int, project: Path, ours: Path, bare: Path) -> dict[str, list[float]]:
    project.mkdir()
    for name, text in workload.files().items():
        (project / name).write_text(text)
    times: dict[str, list[float]] = {way: [] for way in workload.ways}
    for number in range(-1, rounds):
        # Each round starts one way further on, so that none always follows the same other.
        turn = max(0, number) % len(workload.ways)
        for way in workload.ways[turn:] + workload.ways[:turn]:
            is_warm_up = number < 0
            arguments = [*workload.arguments, *WAYS[way], *["-k", "test_0"] * is_warm_up]
            seconds = run_once(bare if way == NOT_INSTALLED else ours, project, arguments)
            times[way] += [] if is_warm_up else [seconds]
    return times


def spread(ratios: list[float]) -> str:
    """The median, and the first and third quartile."""
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"


def report(name: str, workload: Workload, times: dict[str, list[float]]) -> None:
    plain = times[PLAIN]
    print(f"\n{name}: {workload.tests} tests, {len(plain)} rounds")
    print(f"  {'':<22} {'seconds':>8} {'ms a test':>10}  {'times plain':<22} added, against forked")
    for way, own in times.items():
        against_plain = spread([mine / base for mine, base in zip(own, plain, strict=True)])
        against_forked = ""
        if FORKED in times and way not in (PLAIN, FORKED):
            rounds = zip(own, plain, times[FORKED], strict=True)
            against_forked = spread([(mine - base) / (forked - base) for mine, base, forked in rounds])
        seconds = statistics.median(own)
        absolute = f"{seconds:>8.3f} {1000 * seconds / workload.tests:>10.2f}"
        print(f"  {way:<22} {absolute}  {against_plain:<22} {against_forked}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, help="instead of each workload's own number")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ours = make_environment(scratch / "with", str(CHECKOUT))
        bare = make_environment(scratch / "bare", "psutil", "jeepney", "pyseccomp")
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
        for name in options.names or WORKLOADS:
            workload = WORKLOADS[name]
            times = measure(workload, options.rounds or workload.rounds, scratch / name, ours, bare)
            report(name, workload, times)
            if workload.shows_footprint:
                report_footprint(ours, scratch / name)


if __name__ == "__main__":
    main()
