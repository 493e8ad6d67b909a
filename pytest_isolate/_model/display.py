"""Values as people read them."""

import contextlib
import os
import select
import signal
import sys

from pytest_isolate._model.levels import CGROUPS, GUARANTEES, RESOURCES, WALLS, Achieved, Requirement

_READER_PATIENCE_SECONDS = 2
_CHARACTERS_PER_WRITE = 1024  # what a writable pipe is sure to take


def size(amount_bytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if amount_bytes >= 2**power:
            return f"{amount_bytes / 2**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{amount_bytes} bytes"


def seconds(amount: float) -> str:
    return f"{amount:g}s"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"


def printable(text: str, keep: str = "") -> str:
    """Spell out whatever a terminal would obey or XML would refuse."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def header(achieved: Achieved) -> str:
    names = dict.fromkeys(achieved.mechanisms[guarantee].name for guarantee in GUARANTEES)
    held = ", ".join(name for name in names if name != "none")
    return f"{achieved.level} ({held})" if held else str(achieved.level)


def shortfalls(achieved: Achieved, only: list[str] | None = None) -> list[str]:
    """One line for each cause, and one for its remedy."""
    causes: dict[tuple[str, str], list[str]] = {}
    for held, guarantees in achieved.shortfalls().items():
        for guarantee in guarantees:
            if only is None or guarantee in only:
                causes.setdefault((held.reason, held.remedy), []).append(f"{guarantee}={held.name}")
    lines = []
    for (reason, remedy), names in causes.items():
        lines.append(printable(f"  {', '.join(names)}: {reason}"))
        if remedy:
            lines.append(printable(f"    remedy: {remedy}"))
    return lines


def shortfalls_in_brief(achieved: Achieved) -> str:
    """The end of a line, or nothing."""
    held, lacks = achieved.mechanisms, []
    weaker = [guarantee for guarantee in GUARANTEES if held[guarantee].reason]
    for name, is_missing, explained in (
        ("namespaces", held["filesystem"].name != "overlay", WALLS[1:]),
        ("cgroups", held["memory"].name not in CGROUPS, RESOURCES),
    ):
        if is_missing:
            lacks.append(name)
            weaker = [guarantee for guarantee in weaker if guarantee not in explained]
    lacks += [f"a full limit on {guarantee}" for guarantee in weaker]
    return f"; without {' or '.join(lacks)} (see pytest-isolate doctor)" if lacks else ""


def why_no_private_workers(achieved: Achieved) -> str | None:
    held = achieved.mechanisms["filesystem"]
    if held.name == "overlay":
        return None
    cure = f"{held.remedy}, or pass" if held.remedy else "pass"
    return (
        f"--isolate-workers=private needs namespaces, and this run has none: {held.reason}. "
        f"To go on, {cure} --isolate-workers=shared"
    )


def why_no_fresh_files(achieved: Achieved) -> str | None:
    held = achieved.mechanisms["filesystem"]
    if held.name != "none":
        return None
    cure = f"{held.remedy}, or pass" if held.remedy else "pass"
    return (
        f"--isolate-files=fresh needs a sandbox around the files, and this run has none: {held.reason}. "
        f"To go on, {cure} --isolate-files=shared"
    )


def refusal(required: Requirement, achieved: Achieved, where: str = "this run") -> str:
    return "\n".join(
        [
            f"cannot isolate as required: {required} is required, but {where} gets {achieved.level}",
            *shortfalls(achieved, only=required.unmet(achieved) or None),
            "To run with what there is, set PYTEST_ISOLATE_REQUIRE=none (or pass --isolate-require=none).",
        ]
    )


def refusal_in_a_sentence(required: Requirement, achieved: Achieved) -> str:
    """For a result, which a program shows without our other lines."""
    causes = dict.fromkeys(achieved.mechanisms[guarantee].reason for guarantee in required.unmet(achieved))
    headline, cause = refusal(required, achieved).partition("\n")[0], "; ".join(filter(None, causes))
    return (
        f"{headline}{f' ({printable(cause)})' if cause else ''}; "
        'to run with what there is, pass require="none" or --isolate-require=none'
    )


def file_names(paths: list[str], here: str, count: int = 0, shown: int = 5) -> str:
    """The first few of `count` paths."""
    names = [path.removeprefix(f"{here}/") for path in paths[:shown]]
    more = (count or len(paths)) - len(names)
    return printable(", ".join(names) + f" and {more} more" * (more > 0))


def discarded(paths: list[str], count: int, are_saved: bool, here: str, shown: int = 5) -> str:
    cure = "`pytest-isolate apply` now, or " * are_saved + "--isolate-write=PATH"
    names = file_names(paths, here, count, shown)
    return f"discarded changes to {counted(count, 'file')}: {names} (keep them with {cure})"


def say(text: str) -> None:
    """Give up on a reader that has gone, or that waits for our exit before it reads."""
    text = f"pytest-isolate: {text}\n"
    with contextlib.suppress(OSError, AttributeError):
        for start in range(0, len(text), _CHARACTERS_PER_WRITE):
            with contextlib.suppress(OSError, ValueError):
                if not select.select([], [sys.stderr], [], _READER_PATIENCE_SECONDS)[1]:
                    return
            try:
                sys.stderr.write(text[start : start + _CHARACTERS_PER_WRITE])
                sys.stderr.flush()
            except OSError:
                # Python would try again as it exits, and replace our exit status with 120.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), sys.stderr.fileno())
                return
