"""Change one operator or constant of a file at a time, and list the changes that no test notices.

python mutate.py FILE [--jobs N] [--limit N] [-- PYTEST ARGUMENTS]
"""

import argparse
import ast
import itertools
import sys
from pathlib import Path

import pytest_isolate

SWAPS = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.FloorDiv),
    (ast.Eq, ast.NotEq),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.And, ast.Or),
]
OPPOSITES = dict(SWAPS) | {second: first for first, second in SWAPS}
BAR_WIDTH = 30


def changes(node):
    """Each is a field of the node, and another value for it."""
    if type(getattr(node, "op", None)) in OPPOSITES:
        yield "op", OPPOSITES[type(node.op)]()
    if isinstance(node, ast.Compare) and type(node.ops[0]) in OPPOSITES:
        yield "ops", [OPPOSITES[type(node.ops[0])](), *node.ops[1:]]
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield "value", (not node.value) if isinstance(node.value, bool) else node.value + 1
    if isinstance(node, ast.If | ast.IfExp):
        yield "test", ast.UnaryOp(ast.Not(), node.test)
    if isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None":
        yield "value", ast.Constant(None)


def mutants(source):
    """Each is a line's number, what that line has become, and the whole new source."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field, value in changes(node):
            original = getattr(node, field)
            setattr(node, field, value)
            yield node.lineno, ast.unparse(node).partition("\n")[0], ast.unparse(tree)
            setattr(node, field, original)


def show_progress(done, total):
    bar = "#" * (BAR_WIDTH * done // total)
    print(f"\r[{bar:<{BAR_WIDTH}}] {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True)


def main(file, pytest_arguments, jobs, limit):
    found = list(itertools.islice(mutants(Path(file).read_bytes()), limit))
    command, survivors = [sys.executable, "-m", "pytest", "-qx", *pytest_arguments], []
    with pytest_isolate.Pool(command, jobs=jobs, cpu_time=10) as pool:
        if (unchanged := pool.run()).status != "passed":
            sys.exit(f"The tests must pass without a change: {unchanged.reason}\n{unchanged.output}")
        results = pool.map({"files": {file: source}} for _, _, source in found)
        for done, (index, result) in enumerate(results, 1):
            show_progress(done, len(found))
            if result.status == "passed":
                survivors.append(found[index][:2])
            elif result.status not in ("failed", "ran_away"):
                sys.exit(f"\nA mutant could not be tested: {result.reason}")
    for line, text in sorted(survivors):
        print(f"{file}:{line}: no test noticed: {text}")
    print(f"{len(found) - len(survivors)} of {len(found)} mutants were caught")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", metavar="FILE", help="a path from the working folder, which is the project")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--limit", type=int, help="the most mutants to try")
    own = list(itertools.takewhile("--".__ne__, sys.argv[1:]))
    given = parser.parse_args(own)
    main(given.file, sys.argv[len(own) + 2 :], given.jobs, given.limit)
