"""Time `pytest-isolate why` on 1,000 quick tests, one of which breaks the last, against one plain run.

    python benchmarks/why.py [--rounds N]

It uses the environment that runs it, and no other plugin. Run it on a machine that is doing nothing else.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import timing
from timing import PLAIN, Command

TESTS, POLLUTER = 1000, 617
WHY = "why"
BODIES = {POLLUTER: "settings.DEBUG = True", TESTS - 1: "assert not settings.DEBUG"}


def write_suite(project: Path, files: int) -> tuple[str, str]:
    """Returns the ids of the polluter and of the test that it breaks."""
    project.mkdir()
    (project / "settings.py").write_text("DEBUG = False\n")
    each = TESTS // files
    for file in range(files):
        numbers = range(file * each, (file + 1) * each)
        tests = (f"def test_{n}():\n    {BODIES.get(n, f'assert {n} >= 0')}\n" for n in numbers)
        (project / f"test_{file:02}.py").write_text("import settings\n" + "".join(tests))
    polluter, target = (f"test_{n // each:02}.py::test_{n}" for n in BODIES)
    return polluter, target


def measure(project: Path, files: int, rounds: int) -> None:
    polluter, target = write_suite(project, files)
    programs, ours = (
        Path(sys.executable).parent,
        ["--disable-plugin-autoload", "-p", "pytest_isolate._plugin"],
    )
    ways: dict[str, Command] = {
        PLAIN: ["sh", "-c", '"$@"; test $? = 1', "sh", programs / "pytest", *ours],
        WHY: [programs / "pytest-isolate", "why", target, "--", *ours],
    }
    for command in ways.values():  # for byte code
        timing.run_once(command, project)
    said = Path(f"{project}.log").read_text()
    if f"is broken by\n  {polluter}\n" not in said:
        sys.exit(f"why did not name {polluter}:\n{said}")
    title = f"{TESTS} tests, {TESTS // files} to a file: {said.count(': trial ')} trials"
    timing.report(title, timing.in_turns(ways, project, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        for files in (20, 1):
            measure(Path(folder, str(files)), files, rounds)


if __name__ == "__main__":
    main()
