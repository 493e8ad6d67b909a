"""Time jobs in a pool against bare pytest, and print ratios.

    sudo python benchmarks/pool.py [ten-tests] [container] [pandas] [mutants]

It makes its own environments, and the one that the tests run in lacks this package.
The mutants are toolz's, from its sdist. They run in a network namespace that has only loopback.
"""

import argparse
import collections
import itertools
import os
import resource
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timing
from container import CONTAINER
from suites import OFFLINE, SUITES
from timing import CHECKOUT, PLAIN

JOBS_A_ROUND, ROUNDS, MUTANTS = 10, 7, 300
MUTANT_SECONDS, MUTANT_BYTES = 3, 2**30
MUTATED = ("itertoolz", "functoolz", "dicttoolz")
PREFIXES = {"ten-tests": [], "container": CONTAINER.split(), "pandas": [], "mutants": OFFLINE}


def small_jobs(name: str, command: list[str], project: Path) -> None:
    import pytest_isolate

    preload = ["pandas"] * (name == "pandas")
    lines = [*(f"import {module}" for module in preload), *(f"def test_{n}(): pass" for n in range(10))]
    (project / "pytest.ini").write_text("[pytest]\n")
    (project / "test_it.py").write_text("\n".join(lines))
    with pytest_isolate.Pool(command, project, jobs=1, preload=preload) as pool:

        def in_pool() -> None:
            if (result := pool.run()).status != "passed" or pool.cold_reason:
                sys.exit(f"{pool.cold_reason or result.reason}\n{result.output}")

        def cold() -> None:
            if (result := pytest_isolate.run(command, project)).status != "passed":
                sys.exit(result.output)

        # Bare pytest leaves byte code and a cache, so it has a project of its own.
        bare = Path(shutil.copytree(project, f"{project}-bare"))
        ways = {PLAIN: lambda: timing.run_once(command, bare), "run": cold, "pool": in_pool}
        costs = collections.defaultdict(list)
        for job in ways.values():
            job()
        for _, (way, job) in itertools.product(range(ROUNDS), ways.items()):
            costs[way].append(timing.cost_of(lambda job=job: [job() for _ in range(JOBS_A_ROUND)]))
    timing.report(f"{name}: {JOBS_A_ROUND} jobs of 10 tests", costs)


def mutants(command: list[str], scratch: Path) -> None:
    import pytest_isolate

    project, mutate = next(scratch.glob("toolz-*/")), runpy.run_path(str(CHECKOUT / "examples/mutate.py"))
    every = (
        (f"toolz/{name}.py", source, ["-x", f"toolz/tests/test_{name}.py"])
        for name in MUTATED
        for _, _, source in mutate["mutants"]((project / f"toolz/{name}.py").read_bytes())
    )
    found, jobs = list(itertools.islice(every, MUTANTS)), os.cpu_count()

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (MUTANT_SECONDS, MUTANT_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (MUTANT_BYTES, MUTANT_BYTES))

    def bare(file: str, source: str, arguments: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(compiled / "toolz", f"{folder}/toolz")
            shutil.copy(project / "pyproject.toml", folder)
            Path(folder, file).write_text(source)
            done = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, preexec_fn=limit)
            return done.returncode == 0

    def in_pool() -> list[bool]:
        limits = {"cpu_time": MUTANT_SECONDS, "session_mem": MUTANT_BYTES}
        with pytest_isolate.Pool(command, project, jobs=jobs, **limits) as pool:
            results = pool.map({"files": {file: text}, "arguments": words} for file, text, words in found)
            return [passed for _, passed in sorted((index, one.status == "passed") for index, one in results)]

    def timed(way: str, run: Callable[[], list[bool]]) -> list[bool]:
        started, verdicts = time.perf_counter(), run()
        rate = len(found) / (time.perf_counter() - started)
        print(f"  {way:<6} {rate:.1f} jobs a second, {sum(verdicts)} mutants pass", flush=True)
        return verdicts

    compiled = Path(shutil.copytree(project, scratch / "compiled"))
    timing.run_once([*command, *(f"toolz/tests/test_{name}.py" for name in MUTATED)], compiled)
    print(f"\n{len(found)} mutants of toolz, {jobs} at a time")
    with ThreadPoolExecutor(jobs) as threads:
        expected = timed(PLAIN, lambda: list(threads.map(lambda one: bare(*one), found)))
    pairs = enumerate(zip(expected, timed("pool", in_pool), strict=True))
    if different := [index for index, (one, other) in pairs if one != other]:
        sys.exit(f"the verdicts differ for mutants {different}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="ROW", help=", ".join(PREFIXES))
    parser.add_argument("--prepared", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PREFIXES):
        parser.error(f"unknown row: {', '.join(unknown)}")
    if scratch := options.prepared:
        name, command = options.names[0], [str(scratch / "tests/bin/python"), "-m", "pytest", "-q"]
        (scratch / name).mkdir()
        return mutants(command, scratch) if name == "mutants" else small_jobs(name, command, scratch / name)
    with tempfile.TemporaryDirectory() as folder:
        scratch, toolz = Path(folder), f"toolz=={SUITES['toolz'].version}"
        caller = timing.make_environment(scratch / "caller", str(CHECKOUT))
        timing.make_environment(scratch / "tests", "pytest", "pandas")
        download = ["download", "--quiet", "--no-deps", "--no-binary=toolz", f"--dest={scratch}", toolz]
        subprocess.run([caller / "bin/pip", *download], check=True)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": os.environ["HOME"], "LANG": "C.UTF-8"}
        for name in options.names or PREFIXES:
            again = [caller / "bin/python", __file__, name, f"--prepared={scratch}"]
            subprocess.run([*PREFIXES[name], *again], env=variables, check=True)
    return None


if __name__ == "__main__":
    main()
