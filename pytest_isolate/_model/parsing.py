"""Values as people type them."""

import os
import re
from collections.abc import Iterable, Sequence

from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import GUARANTEES, Level, Requirement
from pytest_isolate._model.results import MAX_NUMBER, MIN_CORES

MODES = ("auto", "process", "sandbox", "strict", "off")
SCOPES = ("test", "class", "module", "session")
MAX_TASKS = 4 * 2**20  # the kernel's PID_MAX_LIMIT
MAX_CORES = 2**16
MAX_SECONDS = 10**9
MIN_MEMORY_BYTES = 2**20

_QUANTITY = r"(?a)\+?(\d[\d_]{0,30}(?:\.\d{0,30})?|\.\d{1,30})(e[-+]?\d{1,2})?\s*([a-z]*)"
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
_MODE_SYNONYMS = {
    **dict.fromkeys(("true", "yes", "on", "1"), "auto"),
    **dict.fromkeys(("false", "no", "0"), "off"),
}


def unquoted(text: str) -> str:
    """Ini files keep the quotes that a shell would have removed."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted else text


def _tidy(text: str) -> str:
    return unquoted(" ".join(text.split()).lower())


def _quantity(text: str, units: dict[str, int] | dict[str, float], accepted: str) -> float:
    match = re.fullmatch(_QUANTITY, _tidy(text))
    if not match or match[3] not in units:
        raise BadValue(f"expected {accepted}")
    digits = match[1].replace("_", "") + (match[2] or "")
    return (int(digits) if digits.isdigit() else float(digits)) * units[match[3]]


def size(text: str, least_bytes: int = MIN_MEMORY_BYTES) -> int:
    accepted = "a size such as 256M, 1.5G or 268435456"
    amount = _quantity(text, _BYTES, accepted)
    # A bare 256 is far more likely a forgotten unit than a limit under which nothing can run.
    if not least_bytes <= amount <= MAX_NUMBER:
        least = f"{least_bytes >> 20}M" if least_bytes >> 20 else f"{least_bytes >> 10}K"
        raise BadValue(f"expected {accepted}, of at least {least} and at most {MAX_NUMBER >> 40}T")
    return round(amount)


def duration(text: str) -> float:
    accepted = "a duration such as 90, 1.5s, 500ms or 2m, or 0 for none"
    seconds = 0 if _tidy(text) == "none" else _quantity(text, _SECONDS, accepted)
    if seconds > MAX_SECONDS:
        raise BadValue(f"expected {accepted}, of at most {MAX_SECONDS}s")
    return float(seconds)


def count(text: str) -> int:
    accepted = f"a whole number of tasks from 1 to {MAX_TASKS}"
    amount = _quantity(text, {"": 1}, accepted)
    if amount != int(amount) or not 1 <= amount <= MAX_TASKS:
        raise BadValue(f"expected {accepted}")
    return int(amount)


def cores(text: str) -> float:
    accepted = f"a number of cores from {MIN_CORES} to {MAX_CORES}, such as 0.5 or 2"
    amount = _quantity(text, dict.fromkeys(("", "core", "cores"), 1), accepted)
    if not MIN_CORES <= amount <= MAX_CORES:
        raise BadValue(f"expected {accepted}")
    return float(amount)


def suggestion(text: str, choices: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(text[:100], list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def word(text: str, choices: Sequence[str]) -> str:
    chosen = _tidy(text)
    if chosen not in choices:
        raise BadValue(f"expected one of {', '.join(choices)}{suggestion(chosen, choices)}")
    return chosen


def words(text: str, choices: Sequence[str]) -> list[str]:
    """One or more, with commas or spaces between them."""
    return [word(one, choices) for one in text.replace(",", " ").split() or [text]]


def mode(text: str) -> str:
    return word(_MODE_SYNONYMS.get(_tidy(text), text), MODES)


def requirement(text: str) -> Requirement:
    floor = Requirement()
    for part in _tidy(text).replace(",", " ").split() or [""]:
        name = word(part, (*(level.value for level in Level), *GUARANTEES))
        one = Requirement(guarantees=(name,)) if name in GUARANTEES else Requirement(Level(name))
        floor = floor.together_with(one)
    return floor


def environment_entry(text: str) -> str:
    name, equals, value = text.partition("=")
    name = name.strip()
    if not name or "\0" in text or re.search(r"[\s,]", name) or (equals and re.search(r"[*?\[]", name)):
        raise BadValue("expected one NAME, a glob such as AWS_*, or NAME=value; repeat the option for more")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise BadValue(f"a variable cannot hold the character {text[error.start]!a}") from None
    return name + equals + value
