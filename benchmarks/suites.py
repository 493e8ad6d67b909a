"""Time the test suites of six real projects, plain and isolated, and print ratios.

    sudo python benchmarks/suites.py [SUITE ...] [--rounds N] [--keep FOLDER]

It downloads each project's sdist. Their tests then run in a network namespace that has only loopback.
"""

import argparse
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import timing
from timing import CHECKOUT, PLAIN, SESSION, STRICT
from workloads import WAYS

OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Suite(NamedTuple):
    version: str
    requirements: str
    arguments: list[str]


def _files(names: str) -> list[str]:
    return [f"tests/test_{name}.py" for name in names.split()]


SUITES = {
    "toolz": Suite("1.2.0", "-e .", ["--doctest-modules", "toolz"]),
    "attrs": Suite(
        "26.1.0",
        ". cloudpickle hypothesis pympler",
        [*_files("funcs converters config slots annotations"), "-k", "not test_wrapped_annotation"],
    ),
    "async-lru": Suite(
        "2.4.0",
        "async-lru==2.4.0 pytest-asyncio pytest-cov pytest-timeout",
        ["-o", "asyncio_default_fixture_loop_scope=function"],
    ),
    "pyproject-hooks": Suite("1.3.3", ". setuptools testpath", ["tests"]),
    "alembic": Suite(
        "1.20.1", "-e . tzdata", _files("batch environment script_production version_table version_traversal")
    ),
    "requests": Suite(
        "2.34.2",
        ". httpbin==0.10.4 pysocks pytest-httpbin pytest-mock trustme",
        # These need a network, or mostly wait.
        [*_files("requests"), "-k", "not (test_errors or proxy_error or respect_proxy_env or TestTimeout)"],
    ),
}


def prepare(name: str, home: Path) -> Path:
    """Returns the project's folder. Its environment is beside it."""
    suite, pip = SUITES[name], [home / "environment/bin/pip", "--quiet"]
    timing.make_environment(home / "environment", str(CHECKOUT))
    if not (home / "source").exists():
        wanted = [f"--no-binary={name}", f"--dest={home}", f"{name}=={suite.version}"]
        subprocess.run([*pip, "download", "--no-deps", *wanted], check=True)
        with tarfile.open(next(home.glob("*.tar.gz"))) as archive:
            archive.extractall(home / "source", filter="data")
    project = next(path for path in (home / "source").iterdir() if path.is_dir())
    subprocess.run([*pip, "install", *suite.requirements.split()], check=True, cwd=project)
    return project


def measure(name: str, project: Path, home: Path, rounds: int) -> dict[str, list[timing.Cost]]:
    pytest = [
        *OFFLINE,
        home / "environment/bin/python",
        "-m",
        "pytest",
        "-q",
        f"--junitxml={home}/report.xml",
    ]
    ways = {way: [*pytest, *SUITES[name].arguments, *WAYS[way]] for way in (PLAIN, STRICT, SESSION)}
    timing.run_once(ways[PLAIN], project)  # for byte code
    costs = timing.in_turns(ways, project, rounds)
    timing.report(name, costs)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=3, help="0 only installs them")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="install them here, for later runs too")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        homes = {name: (options.keep or Path(scratch)).absolute() / name for name in options.names or SUITES}
        projects = {name: prepare(name, home) for name, home in homes.items()}
        if not options.rounds:
            return
        every = [measure(name, projects[name], home, options.rounds) for name, home in homes.items()]
    print("\nGeometric means, times plain")
    for way in (STRICT, SESSION):
        for kind in timing.Cost._fields:
            medians = [statistics.median(timing.against_plain(costs, way, kind)) for costs in every]
            print(f"  {way:<24} {kind:<4} {statistics.geometric_mean(medians):.2f}")


if __name__ == "__main__":
    main()
