"""`baseline`: entries for --isolate-accept that cover what a run touched, and the same deeds in the next."""

import os
import platform
import re
from collections.abc import Iterator, Sequence

from pytest_isolate._cli import results
from pytest_isolate._model import accepted, display, touched
from pytest_isolate._model.accepted import NETWORK, PROCESS, Entry
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.run_result import RunResult

_MAX_NAME_CHARACTERS = 500
_FIRST_CHANGING_PORT = 10_000
_RANDOM_CHARACTERS = 8  # that tempfile adds to a prefix
_ANY = "\0"  # stands for * until the rest has been escaped
_HASH = r"(?i)(?<![a-z\d])([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]*\d)[\da-f]{6,})(?![a-z\d])"
_TEMP_NAME = r".*/pytest-of-.*(?=/)|(?<=tmp)[a-z\d_]{8}"
_OF_THIS_RUN = rf"(?<![a-z])(gw\d+|master)(?![a-z\d])|(?<=\.){re.escape(platform.node())}(?=\.)"
_MIXED_CASE = r"(?<![A-Za-z\d])(?=[A-Za-z\d]*?([a-z][A-Z][a-z]?[A-Z\d]|\d[a-z]+[A-Z]))[A-Za-z\d]{6,}"
# Random letters seldom read as words, and a number with a name has nothing after its digits.
_RANDOM = r"(?=.*(\d.*[a-z_]|[a-z]\d+$|[^aeiou\d_]{5}|[^aeiou\d]{6}))[a-z\d_]+"


def execute(paths: Sequence[str]) -> int:
    entries = {entry for path in paths for entry in _entries(path)}
    for entry in sorted(entries, key=lambda one: (one.nodeid, one)):
        print(entry)
    return 0


def _entries(path: str) -> Iterator[Entry]:
    result = results.read(path)
    if result.ending != "completed" or result.level in ("none", "process"):
        why = result.reason if result.ending != "completed" else f"its level was only {result.level}."
        display.say(display.printable(f"the run in {path} may have touched more than it shows: {why}"))
    return covering(result)


def covering(result: RunResult) -> Iterator[Entry]:
    for kind, names, _, nodeid in results.deeds(result, os.getcwd()):
        is_capped = len(names) > touched.MAX_LISTED
        yield from (_entry(kind, name, nodeid) for name in ([_ANY] if is_capped else names))


def _entry(kind: str, name: str, nodeid: str) -> Entry:
    """For a test without its parameters, or for its class, whose set-up goes to any test that is first."""
    parts = _stable(kind, name).split(_ANY)
    glob = "*".join(map(accepted.literal, parts))
    file, _, rest = nodeid.partition("::")
    outermost = re.split(r"::|@|\[", rest)[0]
    for node in (f"{file}::{outermost}" if rest else file, file):
        entry = Entry(kind, glob, node)
        if node != accepted.ANYWHERE and not re.search(r"\s#|\sin\s", node) and node.isprintable():
            try:
                return accepted.parse(str(entry))._replace(glob=glob)
            except BadValue:
                continue
    return Entry(kind, glob)


def _stable(kind: str, name: str) -> str:
    """Without the process ids, ports, times and temp names of one run."""
    if len(name) > _MAX_NAME_CHARACTERS:
        name = name[:_MAX_NAME_CHARACTERS] + _ANY
    if kind == NETWORK and not name.startswith("/"):
        host, colon, port = name.removesuffix(" (UDP)").rpartition(":")
        if not (colon and port.isdecimal()):
            return re.sub(_HASH, _ANY, name)
        host = "localhost" if host in accepted.LOOPBACK else re.sub(_HASH, _ANY, host)
        return re.sub(r"[\s,=]", _ANY, f"{host}:{port if int(port) < _FIRST_CHANGING_PORT else _ANY}")
    if kind == PROCESS:  # its folders differ between machines, and a long one has been cut
        name = re.sub(r"(?<!\S)'?/\S*(?=/)|\.\.\.$", _ANY, name)
    for pattern in (_TEMP_NAME, _OF_THIS_RUN, _HASH, _MIXED_CASE):
        name = re.sub(pattern, _ANY, name)
    name = re.sub(r"\d", _ANY, re.sub(r"(?a)\w{8,}", _without_random_end, name))
    # What follows one such part in a file's name is often another, up to the extension.
    return re.sub(rf"{_ANY}[^/\s]*?(?=(\.[a-z]{{1,7}})?'?(?![^/\s]))", _ANY, name)


def _without_random_end(word: re.Match[str]) -> str:
    start, end = word[0][:-_RANDOM_CHARACTERS], word[0][-_RANDOM_CHARACTERS:]
    return start + _ANY if re.fullmatch(_RANDOM, end) else word[0]
