"""Score candidate trees side by side, and print each verdict as it comes.

python score.py TREE... [--expect NODEID] [--jobs N]
"""

import argparse
import asyncio
import collections
import os

import pytest_isolate


async def score(tree, expected, slots):
    async with slots:
        return tree, await pytest_isolate.run_async(
            ["pytest", "-q", "-p", "no:cacheprovider"],
            cwd=tree,
            mode="sandbox",
            expect=expected,
            timeout=10,
            session_timeout="5m",
            session_mem="1G",
            session_disk="1G",
            session_output="10M",
        )


async def score_all(trees, expected, jobs):
    slots, totals = asyncio.Semaphore(jobs), collections.Counter()
    for next_done in asyncio.as_completed([score(tree, expected, slots) for tree in trees]):
        tree, result = await next_done
        totals[result.status] += 1
        print(
            f"[{totals.total()}/{len(trees)}] {result.status:<12} {tree}  {result.reason or ''}", flush=True
        )
    print(", ".join(f"{count} {status}" for status, count in sorted(totals.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Score candidate trees side by side.")
    parser.add_argument("trees", metavar="TREE", nargs="+")
    parser.add_argument("--expect", metavar="NODEID", action="append", help="a test that must pass")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    asyncio.run(score_all(given.trees, given.expect, max(1, given.jobs)))
