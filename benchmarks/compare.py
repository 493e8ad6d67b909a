"""Time plain pytest, pytest-forked and pytest-isolate on made-up suites, and print ratios.

    python benchmarks/compare.py [WORKLOAD ...] [--rounds N]

It makes its own environments. Run it on a machine that is doing nothing else.
"""

import argparse
import resource
import statistics
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import footprint
import timing
from timing import CHECKOUT, STRICT, Command
from workloads import NOT_INSTALLED, RUN, WAYS, WORKLOADS, Workload

# pytest-forked fails on newer releases of pytest.
PACKAGES = ["pytest==9.1.1", "pytest-forked", "pytest-xdist"]
DESCRIPTOR_LIMIT = 256


def command_for(way: str, workload: Workload, environments: Path) -> Command:
    """Only the plugins that a row is about are loaded."""
    programs = environments / ("bare" if way == NOT_INSTALLED else "with") / "bin"
    unloaded = ["xdist", "xdist.looponfail", *["pytest_forked"] * ("--forked" not in WAYS[way])]
    return [
        *([programs / "pytest-isolate", "run", "--"] if way == RUN else []),
        programs / "pytest",
        "-q",
        "--junitxml=report.xml",
        *(f"-pno:{name}" for name in unloaded),
        *workload.arguments,
        *WAYS[way],
    ]


def time_inside(command: Command, project: Path) -> timing.Cost:
    """The test's own time, as its report gives it, stands for both kinds."""
    timing.run_once(command, project)
    seconds = sum(
        float(case.attrib["time"]) for case in ElementTree.parse(project / "report.xml").iter("testcase")
    )
    return timing.Cost(seconds, seconds)


def report_memory(ways: dict[str, Command], project: Path) -> None:
    """In runs of their own, as sampling takes time."""
    peaks = {}
    for way, command in ways.items():
        process = timing.start(command, project)
        peaks[way] = footprint.peak_bytes(process)
        timing.finish(process, project)
        ratio = peaks[way] / peaks[timing.PLAIN]
        print(f"  {way:<24} peak {peaks[way] / 2**20:.0f} MiB, {ratio:.2f} times plain")


def measure(name: str, rounds: int | None, scratch: Path) -> float | None:
    """Returns the seconds that a test takes at `strict`."""
    workload, project = WORKLOADS[name], scratch / name
    project.mkdir()
    for file, text in workload.files().items():
        (project / file).write_text(text)
    ways = {way: command_for(way, workload, scratch) for way in workload.ways}
    for command in ways.values():
        timing.run_once([*command, "-k", "test_0 and test_000"], project)  # for byte code
    run = time_inside if workload.times_inside else timing.run_once
    costs = timing.in_turns(ways, project, rounds or workload.rounds, run)
    timing.report(f"{name}: {workload.tests} tests", costs)
    if workload.shows_memory:
        report_memory(ways, project)
    return (
        statistics.median(cost.wall for cost in costs[STRICT]) / workload.tests if STRICT in costs else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, help="instead of each workload's own number")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(unknown)}")
    names = dict.fromkeys(options.names or WORKLOADS)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        timing.make_environment(scratch / "with", *PACKAGES, str(CHECKOUT))
        if any(NOT_INSTALLED in WORKLOADS[name].ways for name in names):
            timing.make_environment(scratch / "bare", *PACKAGES, "psutil", "jeepney", "pyseccomp")
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
        each = {name: measure(name, options.rounds, scratch) for name in names}
    if (small := each.get("two-thousand")) and (large := each.get("twenty-thousand")):
        print(f"\nAmong 20,000, a test takes {large / small:.2f} times what it does among 2,000.")


if __name__ == "__main__":
    main()
