"""From flags, variables and ini keys to one policy."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_isolate._model import accepted, node_ids, parsing, touched
from pytest_isolate._model.catalogue import LISTS, OPTIONS, PATH_LISTS, flag, ini_key, variable
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.levels import RESOURCES, Achieved, Level, Requirement
from pytest_isolate._model.results import Limits

if TYPE_CHECKING:
    from pytest_isolate._model.endpoints import Endpoint

DEFAULT_TIMEOUT_SECONDS = 300.0
DEFAULT_SESSION_PIDS = 4096
DEFAULT_DISK_BYTES_OF_RUN = 4 * 2**30
# What a pytest may still choose once it is inside a sandbox.
PER_CHILD = ("scope", "mem", "pids", "cpu", "timeout", "junit", "workers", "fail-on")
# What concerns the result of the whole run, and so no remote worker.
OF_RESULT = ("json", "expect", "judge", "changes", "patch", "diff", "edits", "trusted")
# What only a supervisor can hold, so that markers alone do not.
OF_SUPERVISOR = ("cpu-time", "session-timeout", "session-disk", "session-output")
_UNREADABLE = "unreadable"
_MAX_LISTING_CHARACTERS = 256 * 2**20

# pytest leaves a comment at the end of an ini line in the value. Its words must not become paths to write to.
_QUOTED_OR_COMMENT = r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)#.*"""
# An empty line, a comment, or the count with which `pytest --collect-only -q` ends.
_BESIDE_IDS = r"|#.*|[\d/]+ tests? collected( \(\d+ deselected\))? in .*"
# Only the Python call has the settings diff, edits and input. Their text has one character for each byte.
BYTES_AS_TEXT = "latin-1"


def _bytes(text: str) -> bytes:
    return text.encode(BYTES_AS_TEXT)


def _files(text: str) -> dict[str, bytes | None]:
    import json

    return {path: None if content is None else _bytes(content) for path, content in json.loads(text).items()}


def _glob(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise BadValue("expected a path or a glob")
    return text.strip()


_PARSERS: dict[str, Callable[[str], object]] = {
    "mode": parsing.mode,
    "require": parsing.requirement,
    "scope": lambda text: parsing.word(text, (*parsing.SCOPES, "auto")),
    "mem": parsing.size,
    "pids": parsing.count,
    "cpu": parsing.cores,
    "timeout": parsing.duration,
    "cpu-time": parsing.duration,
    "session-mem": parsing.size,
    "session-pids": parsing.count,
    "session-cpu": parsing.cores,
    "session-timeout": parsing.duration,
    "session-disk": parsing.size,
    "session-output": lambda text: parsing.size(text, least_bytes=2**10),
    "env": parsing.environment_entry,
    "network": lambda text: parsing.word(text, ("private", "host")),
    "fail-on": lambda text: parsing.words(text, (*touched.KINDS, "none")),
    "judge": lambda text: parsing.word(text, ("all", "expected")),
    "trusted": _glob,
    "diff": _bytes,
    "input": _bytes,
    "edits": _files,
    "files": lambda text: parsing.word(text, ("shared", "fresh")),
    "workers": lambda text: parsing.word(text, ("shared", "private")),
    "junit": lambda text: parsing.word(text, ("full", "suite")),
}


class Setting(NamedTuple):
    """One value as it was given. Relative paths start from `base`."""

    name: str
    text: str
    origin: str
    base: str


class Policy(NamedTuple):
    """Everything that the user asked for. `mode` is None where only markers isolate."""

    mode: str | None
    required: Requirement
    scope: str
    limits: Limits
    ceilings: Limits
    cpu_time: float | None
    env: tuple[str, ...]
    network: str
    allow: tuple[Endpoint, ...]
    write: tuple[str, ...]
    layer: tuple[str, ...]
    protect: tuple[str, ...]
    hide: tuple[str, ...]
    read: tuple[str, ...]
    cgroup: str
    junit: str
    workers: str
    fresh_files: bool
    session_disk: int | None
    session_output: int | None
    json: str | None
    expect: tuple[str, ...]
    judges_expected: bool
    changes: str | None
    fail_on: tuple[str, ...]
    accept: tuple[accepted.Entry, ...]
    patch: str | None
    diff: bytes | None
    files: Mapping[str, bytes | None] | None
    trusted: tuple[str, ...]
    input: bytes | None
    settings: tuple[Setting, ...]

    @property
    def has_candidate(self) -> bool:
        return bool(self.patch or self.trusted) or self.diff is not None or self.files is not None

    def waives_requirement(self) -> bool:
        """Whether the escape hatch was used, as opposed to a mode that requires nothing."""
        return self.gives("require") and self.required == Requirement()

    def unmet(self, achieved: Achieved) -> Requirement | None:
        """The requirement to refuse in the name of. A parent cgroup that was named has to work."""
        if self.required.unmet(achieved):
            return self.required
        if self.cgroup not in ("auto", "off") and not self.waives_requirement():
            by_cgroup = [name for name in RESOURCES if achieved.mechanisms[name].name.startswith("cgroup")]
            return None if by_cgroup else Requirement(Level.STRICT)
        return None

    @property
    def names_scope(self) -> bool:
        """As opposed to leaving it to the rule, or to the default of `run`."""
        return self.scope != "auto" and self.gives("scope")

    def gives(self, name: str) -> bool:
        return any(setting.name == name for setting in self.settings)


def resolve(settings: Iterable[Setting]) -> Policy:
    """Later settings beat earlier ones, and lists add up."""
    settings = tuple(map(_without_password, settings))
    values: dict[str, Any] = {name: [] for name in LISTS}
    for setting in settings:
        value = _parse(setting)
        if setting.name in LISTS:
            values[setting.name] += value if isinstance(value, list) else [value]
        else:
            values[setting.name] = value
    if values.get("judge") == "expected" and not values["expect"]:
        raise BadValue(
            "--isolate-judge=expected needs the tests that decide: name them with --isolate-expect"
        )
    while "none" in values["fail-on"]:  # it takes back all that came before it
        del values["fail-on"][0]
    mode = values.get("mode")
    mode_level = Level(mode) if mode in ("process", "sandbox", "strict") else Level.NONE
    timeout = values.get("timeout", DEFAULT_TIMEOUT_SECONDS)
    return Policy(
        mode=mode,
        required=values.get("require", Requirement(mode_level)),
        scope=values.get("scope", "auto"),
        limits=Limits(values.get("mem"), values.get("pids"), values.get("cpu"), timeout or None),
        ceilings=Limits(
            values.get("session-mem"),
            values.get("session-pids", DEFAULT_SESSION_PIDS),
            values.get("session-cpu"),
            values.get("session-timeout") or None,
        ),
        cpu_time=values.get("cpu-time") or None,
        network=values.get("network", "private"),
        cgroup=values.get("cgroup", "auto"),
        workers=values.get("workers", "shared"),
        junit=values.get("junit", "full"),
        session_disk=values.get("session-disk"),
        session_output=values.get("session-output"),
        json=values.get("json"),
        judges_expected=values.get("judge") == "expected",
        changes=values.get("changes"),
        patch=values.get("patch"),
        diff=values.get("diff"),
        files=values.get("edits"),
        fresh_files=values.get("files") == "fresh",
        input=values.get("input"),
        settings=settings,
        **{name.replace("-", "_"): tuple(values[name]) for name in LISTS},
    )


def _without_password(setting: Setting) -> Setting:
    """Settings travel into the sandbox, and to remote workers."""
    return setting._replace(text=str(_endpoint(setting))) if setting.name == "allow" else setting


def _endpoint(setting: Setting) -> Endpoint:
    from pytest_isolate._model import endpoints

    return endpoints.parse_all([setting.text], setting.origin, setting.base)[0]


def _parse(setting: Setting) -> object:
    if setting.name == _UNREADABLE:
        raise BadValue(setting.text)
    if setting.name == "allow":
        return _endpoint(setting)
    try:
        if setting.name in (*PATH_LISTS, "json", "changes", "patch"):
            return _path(setting)
        if setting.name == "expect":
            return _node_ids(setting)
        if setting.name == "accept":
            return accepted.read(path) if (path := _listing(setting)) else accepted.parse(setting.text)
        if setting.name == "cgroup":
            keyword = setting.text.strip().lower()
            return keyword if keyword in ("auto", "off") else _path(setting)
        return _PARSERS[setting.name](setting.text)
    except BadValue as error:
        raise _rejection(setting.text, setting.origin, error) from None


def _rejection(value: object, origin: str, why: object) -> BadValue:
    # What is given for a service may hold a password.
    shown = "..." if origin.startswith((ini_key("allow"), variable("allow"))) else repr(value)
    return BadValue(f"invalid value {shown if len(shown) < 200 else shown[:200] + '...'} for {origin}: {why}")


def _path(setting: Setting) -> str:
    text = setting.text.strip()
    if not text or "\0" in text:
        raise BadValue("expected a path")
    return os.path.normpath(os.path.join(setting.base, os.path.expanduser(text)))


def _listing(setting: Setting) -> str | None:
    """The path in @FILE."""
    text = parsing.unquoted(setting.text)
    return _path(setting._replace(text=parsing.unquoted(text[1:]))) if text.startswith("@") else None


def _node_ids(setting: Setting) -> list[str]:
    lines = setting.text.split("\n")
    if path := _listing(setting):
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(_MAX_LISTING_CHARACTERS + 1)
        except (OSError, ValueError) as error:
            raise BadValue(
                f"expected a UTF-8 file of node ids ({getattr(error, 'strerror', error)})"
            ) from None
        if len(text) > _MAX_LISTING_CHARACTERS:
            raise BadValue(f"expected a file of at most {_MAX_LISTING_CHARACTERS} characters")
        lines = text.split("\n")
    found = [node_ids.parse(line) for line in map(str.strip, lines) if not re.fullmatch(_BESIDE_IDS, line)]
    if not found:
        raise BadValue("expected at least one node id, such as tests/test_it.py::test_one")
    return found


def names_mode(argument: str) -> bool:
    """Whether the word after a bare --isolate is its value, rather than a path to test."""
    return argument.strip().lower() in (*parsing.MODES, "true", "false", "yes", "no", "on")


def from_arguments(arguments: Sequence[str], base: str, source: str = "") -> Iterator[Setting]:
    """Pick our flags out of a command line that holds others too."""
    names = {flag(name): name for name in OPTIONS}
    for given, text in scan(arguments, names):
        is_bare = names[given] == "mode" and not names_mode(text) and f"{given}={text}" not in arguments
        yield Setting(
            names[given], "auto" if is_bare else text, f"{given} in {source}" if source else given, base
        )


class _Occurrence(argparse.Action):
    def __call__(self, parser: object, namespace: Any, value: Any, flag: str | None = None) -> None:
        namespace.found.append((flag, value))


def scan(arguments: Sequence[str], flags: Iterable[str]) -> list[tuple[str, str]]:
    """Each use of one of `flags`, in order, with its value, which is empty if it has none."""
    found: list[tuple[str, str]] = []
    flags = tuple(flags)
    if any(argument.startswith(flags) for argument in arguments):  # a parser is slow to make
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*flags, dest="value", nargs="?", const="", action=_Occurrence)
        parser.parse_known_args(arguments, argparse.Namespace(found=found))
    return found


def from_variables(environment: Mapping[str, str], base: str) -> Iterator[Setting]:
    for name in OPTIONS:
        yield from _from_text(name, environment.get(variable(name), ""), variable(name), base)


def from_ini(name: str, value: object, source: str, base: str) -> Iterator[Setting]:
    """`value` is text from an ini file, or whatever a TOML file holds."""
    origin = f"{ini_key(name)} in {source}"
    if isinstance(value, str | int | float):
        yield from _from_text(name, re.sub(_QUOTED_OR_COMMENT, r"\1", str(value)), origin, base)
    elif not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        yield _unreadable(value, origin, "expected text, a number or a list of text")
    elif name in LISTS:
        yield from (Setting(name, entry, origin, base) for entry in value)
    elif name == "require":
        yield from _from_text(name, ",".join(value), origin, base)
    else:
        yield _unreadable(value, origin, "expected one value, not a list")


def _from_text(name: str, text: str, origin: str, base: str) -> Iterator[Setting]:
    split = accepted.split if name == "accept" else shlex.split
    try:
        entries = split(text) if name in LISTS else [text] if text.strip() else []
    except ValueError as error:
        yield _unreadable(text, origin, f"{error}; entries are split as a shell would")
    else:
        yield from (Setting(name, entry, origin, base) for entry in entries)


def _unreadable(value: object, origin: str, why: str) -> Setting:
    """It is `resolve` that raises, so that an older result can be removed first."""
    return Setting(_UNREADABLE, str(_rejection(value, origin, why)), origin, "/")
