"""Time a suite of your choice at `strict` and in a locked-down container, and print the ratio.

    cd SUITE && python CHECKOUT/benchmarks/container.py [--rounds N] -- PYTHON -m pytest [ARGUMENTS]

PYTHON needs this plugin. bubblewrap stands in for the container: it takes away namespaces and cgroups.
"""

import argparse
import statistics
import subprocess
import sys
import time

from timing import spread

CONTAINER = "bwrap --dev-bind / / --ro-bind /sys /sys --unshare-user --disable-userns --uid 1000 --gid 1000"


def run_once(command: list[str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command!r} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    ways = {
        "strict": [*options.command, "--isolate=strict"],
        "container": [*CONTAINER.split(), *options.command, "--isolate=sandbox"],
    }
    run_once(ways["strict"])  # leaves byte code for the installed packages
    times: dict[str, list[float]] = {way: [] for way in ways}
    for number in range(options.rounds):
        for way in reversed(ways) if number % 2 else ways:
            times[way].append(run_once(ways[way]))
    medians = ", ".join(f"{way} {statistics.median(seconds):.2f} s" for way, seconds in times.items())
    ratios = [slow / base for base, slow in zip(times["strict"], times["container"], strict=True)]
    print(f"{medians}; container against strict: {spread(ratios)}")


if __name__ == "__main__":
    main()
