"""`summary`: a result in Markdown, short enough for a pull request."""

import collections
import os
import re
from collections.abc import Callable, Iterator

from pytest_isolate._cli import baseline, results
from pytest_isolate._model import display, touched
from pytest_isolate._model.accepted import ANYWHERE, Accepted
from pytest_isolate._model.results import Ending
from pytest_isolate._model.run_result import ReportedTest, RunResult

# With these, a summary stays below the 65,536 characters that a comment on GitHub may have.
_MAX_LISTED = 10
_MAX_RANKED = 5
_MAX_NAME_CHARACTERS = 200
_LEAST_GROWTH_BYTES = 2**20
_LEAST_GROWTH_SECONDS = 0.1
_LIMITS = (Ending.TIMEOUT, Ending.MEMORY, Ending.PIDS, Ending.DISK, Ending.OUTPUT)


def execute(path: str, older_path: str | None) -> int:
    result = results.read(path)
    older = None if older_path is None else results.read(older_path)
    print("\n\n".join(_blocks(result, older)))
    return 0


def _blocks(result: RunResult, older: RunResult | None) -> Iterator[str]:
    was = f" (was {older.level})" if older and older.level is not result.level else ""
    yield f"### pytest-isolate: {result.status.replace('_', ' ')}, level {result.level}{was}"
    outcomes = collections.Counter(test.outcome for test in result.tests)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "No tests"
    was = f" (was {_seconds(older.usage.wall_seconds)})" if older else ""
    yield f"{counts} in {_seconds(result.usage.wall_seconds)}{was}."
    if result.reason:
        yield f"Reason: {_code(result.reason)}"

    title, lines = "Newly touched" if older else "Touched", [*_touched(result, older)]
    if result.level in ("none", "process"):
        yield f"At level {result.level}, what tests touch may go unseen."
    elif not lines:
        yield f"Nothing was {title.lower()}."
    yield from _section(title, lines, _MAX_LISTED)

    stopped = (test for test in result.tests if test.properties.get("ending") in _LIMITS)
    lines = [f"the run: {result.ending}"] * (result.ending in _LIMITS)
    lines += [f"{_code(test.id)}: {test.ending}" for test in stopped]
    yield from _section("Ended at a limit", lines, _MAX_LISTED)

    title = "Largest growth in" if older else "Most"
    lines = _ranked(result, older, _peak_bytes, _LEAST_GROWTH_BYTES, lambda amount: display.size(int(amount)))
    yield from _section(f"{title} memory", lines, _MAX_RANKED)
    lines = _ranked(result, older, lambda test: test.seconds, _LEAST_GROWTH_SECONDS, _seconds)
    yield from _section(f"{title} time", lines, _MAX_RANKED)


def _section(title: str, lines: list[str], shown: int) -> Iterator[str]:
    if lines:
        more = [f"and {len(lines) - shown} more"] * (len(lines) > shown)
        yield f"**{title}**"
        yield "\n".join(f"- {line}" for line in [*lines[:shown], *more])


def _touched(result: RunResult, older: RunResult | None) -> Iterator[str]:
    """What the older run's baseline would not accept. One line for each kind that an owner touched."""
    here = os.getcwd()
    known = Accepted(baseline.covering(older) if older else (), here)
    new: dict[tuple[str, str], list[str]] = {}
    for kind, names, owner, nodeid in results.deeds(result, here):
        for name in touched.without_count(names):
            if not known.covers_deed(kind, name, nodeid if owner else ANYWHERE):
                new.setdefault((owner, kind), []).append(name)
    verbs = dict(zip(touched.ENTRY_KINDS.values(), touched.VERBS.values(), strict=True))
    for (owner, kind), names in sorted(new.items()):
        is_capped = owner and len(names) >= touched.MAX_LISTED
        more = f" and {'at least ' if is_capped else ''}{len(names) - 3} more" if names[3:] else ""
        yield f"{_code(owner) if owner else 'the run'} {verbs[kind]} {', '.join(map(_code, names[:3]))}{more}"


def _peak_bytes(test: ReportedTest) -> float | None:
    return test.properties.get("peak_memory_bytes")


def _ranked(
    result: RunResult,
    older: RunResult | None,
    measure: Callable[[ReportedTest], float | None],
    least: float,
    shown: Callable[[float], str],
) -> list[str]:
    """A test that is new has grown from nothing. One that was not measured then cannot be compared."""
    before = {test.id: measure(test) for test in older.tests} if older else {}
    grown = []
    for test in result.tests:
        now, then = measure(test), before.get(test.id, 0)
        if now is not None and then is not None and now - then >= least:
            grown.append((now - then, now, then, test.id))
    return [
        f"{_code(name)}: {shown(now)}"
        + (f" (was {shown(then)})" if name in before else " (new)" * bool(older))
        for _, now, then, name in sorted(grown, reverse=True)[:_MAX_RANKED]
    ]


def _seconds(amount: float) -> str:
    return f"{amount:.2f}s"


def _code(text: str) -> str:
    """In a code span, nothing is markup, a link or a mention. Its fence is longer than any run within."""
    text = display.printable(text[: _MAX_NAME_CHARACTERS + 1])
    text = text if len(text) <= _MAX_NAME_CHARACTERS else f"{text[:_MAX_NAME_CHARACTERS]}..."
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (text.strip("` ") != text or not text)
    return f"{fence}{padding}{text}{padding}{fence}"
