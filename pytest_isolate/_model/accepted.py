"""--isolate-accept: what stays behind its wall and in the reports, but is not printed and fails nothing."""

import fnmatch
import functools
import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._model import node_ids, parsing
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.node_ids import EVERYWHERE

ENV, FILE, NETWORK, PROCESS = KINDS = ("env", "file", "network", "process")
ANYWHERE = "*"  # stands for a node id that is not known, so that every entry counts
MAX_FILE_CHARACTERS = 8 * 2**20
MAX_ENTRY_CHARACTERS = 4096
_CACHE_FOLDERS = """
    .cache .config/matplotlib .matplotlib .fontconfig .astropy .keras .ipython .numba .cupy .nv .triton
    .pytensor .npm .local/share/virtualenv .python-eggs
"""
_CACHES = tuple(f"~/{folder}/" for folder in _CACHE_FOLDERS.split())
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_SHAPE = "expected KIND:GLOB or KIND:GLOB in NODEID, such as env:CI or 'file:*.log in tests/test_it.py'"
# The path of a node id holds no further " in ". Its parameters may.
_SCOPED = r"(.*?)\sin\s((?:(?!\sin\s).)*?(?:::.*)?)"


class Entry(NamedTuple):
    kind: str
    glob: str
    nodeid: str = EVERYWHERE

    def __str__(self) -> str:
        """As `parse` reads it."""
        glob = re.sub(r"(?<=\s)(#|i(?=n(\s|$)))|^[\s\"']|\s$", r"[\g<0>]", self.glob)
        return f"{self.kind}:{glob}" + ("" if self.nodeid == EVERYWHERE else f" in {self.nodeid}")


def literal(name: str) -> str:
    """A glob for this name, on one printable line."""
    return "".join(f"[{c}]" if c in "*?[" else c if c.isprintable() else "?" for c in name)


def flag_for(kind: str, name: str) -> str:
    return f"--isolate-accept={shlex.quote(str(Entry(kind, literal(name))))}"


def parse(text: str) -> Entry:
    if len(text) > MAX_ENTRY_CHARACTERS:
        raise BadValue(f"expected an entry of at most {MAX_ENTRY_CHARACTERS} characters")
    kind, colon, rest = parsing.unquoted(text).partition(":")
    scoped = re.fullmatch(_SCOPED, rest)
    glob, nodeid = map(parsing.unquoted, scoped.groups() if scoped else (rest, EVERYWHERE))
    if not (colon and glob and nodeid) or re.search(r"[\0\n]|\sin$", rest):
        raise BadValue(_SHAPE)
    kind = parsing.word(kind, KINDS)
    if kind in (ENV, NETWORK) and re.search(r"[\s,=]|://", glob) and not glob.startswith(("/", "@", "*")):
        raise BadValue("expected one NAME after env:, or one HOST:PORT, port or socket after network:")
    return Entry(kind, posixpath.normpath(glob) if kind == FILE else glob, node_ids.parse(nodeid))


def read(path: str) -> list[Entry]:
    """A file with no entries is the baseline of a clean suite."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        raise BadValue(f"expected a UTF-8 file of entries ({getattr(error, 'strerror', error)})") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise BadValue(f"expected a file of at most {MAX_FILE_CHARACTERS} characters")
    entries = []
    for number, line in enumerate(text.split("\n"), start=1):
        # Files that were joined with `cat` have a byte order mark in the middle.
        if entry := re.split(r"(?<!\S)#", line.lstrip("\ufeff"), maxsplit=1)[0].strip():
            try:
                entries.append(parse(entry))
            except BadValue as error:
                raise BadValue(f"{error}; line {number} is {entry[:200]!r}") from None
    return entries


def split(text: str) -> list[str]:
    """The entries of an ini key or a variable. One may hold spaces, so the next starts at its kind."""
    entries = []
    for line in map(str.strip, text.splitlines()):
        if line.startswith(("'", '"')):
            entries += shlex.split(line)
        elif line:
            entries += re.split(rf"""(?i),?\s(?=["']?(?:{"|".join(KINDS)}):|@)""", line)
    return entries


class Accepted:
    """Matches names against entries. A file's name is absolute, starts with ~/, or starts from `project`."""

    def __init__(self, entries: Iterable[Entry], project: str, home: str = "") -> None:
        self._project, self._home = project, home or os.path.expanduser("~")
        self._entries: dict[tuple[str, str], dict[str, Entry]] = {}
        self._patterns: dict[tuple[str, str], list[str]] = {}
        self.used: set[Entry] = set()
        for entry in entries:
            glob = self.shortened(entry.glob) if entry.kind == FILE else entry.glob
            for key in ((entry.kind, entry.nodeid), (entry.kind, ANYWHERE)):
                is_new = glob not in self._entries.setdefault(key, {})
                self._entries[key][glob] = entry
                if is_new and re.search(r"[*?\[]", glob):
                    self._patterns.setdefault(key, []).append(glob)

    def covers(self, kind: str, name: str, *nodeids: str) -> bool:
        """`nodeids` say where it happened. Without one, only an entry that holds everywhere counts."""
        self.used.update(matching := [*self._matching(kind, name, nodeids)])
        return bool(matching)

    def covers_deed(self, kind: str, name: str, *nodeids: str) -> bool:
        """For what was touched. A library's cache in the private home folder needs no entry."""
        return self.covers(kind, name, *nodeids) or (kind == FILE and self._is_cache(name))

    def _is_cache(self, path: str) -> bool:
        return self.shortened(path).startswith(_CACHES)

    def unaccepted_changes(self, paths: Iterable[str]) -> list[str]:
        """Of a whole run, whoever made them."""
        others = (path for path in paths if not self._is_cache(path))
        return [path for path in others if not any(self._matching(FILE, path, [ANYWHERE]))]

    def _matching(self, kind: str, name: str, nodeids: Iterable[str]) -> Iterator[Entry]:
        places = {EVERYWHERE}.union(*map(node_ids.covering, nodeids)) if self._entries else ()
        keys = [(kind, place) for place in places if (kind, place) in self._entries]
        names = self._spellings(kind, name) if keys else []
        for key in keys:
            patterns = (glob for glob in self._patterns.get(key, ()) if any(map(_matcher(glob), names)))
            yield from filter(None, map(self._entries[key].get, itertools.chain(names, patterns)))

    def shortened(self, path: str) -> str:
        for folder, short in ((self._project, ""), (self._home, "~/")):
            if path.startswith(f"{folder}/"):
                return short + path.removeprefix(f"{folder}/")
        return path

    def _spellings(self, kind: str, name: str) -> list[str]:
        """All that an entry may call it: a file's folders, a service's host or port, a command's program."""
        if kind == FILE:
            path = self.shortened(name)
            folders = [path[: slash.start()] for slash in re.finditer("(?<=.)/", path)]
            return [path, *folders, *([] if path.startswith(("/", "~/")) else ["."])]
        if kind == NETWORK:
            target = name.removesuffix(" (UDP)")
            host, colon, port = target.rpartition(":")
            hosts = LOOPBACK if host in LOOPBACK else [host]
            return [target, port, *hosts, *(f"{one}:{port}" for one in hosts)] if colon else [target]
        return [name, name.partition(" ")[0]] if kind == PROCESS else [name]


@functools.cache
def _matcher(glob: str) -> Callable[[str], object]:
    # The brackets of an IPv6 address stand for themselves, and **/ for any folders or none.
    plain = re.sub(r"^\[(?=[\da-f]*:[\da-f:.]*\])", "[[]", glob)
    return re.compile("|".join(map(fnmatch.translate, {plain, plain.replace("**/", "")}))).match
