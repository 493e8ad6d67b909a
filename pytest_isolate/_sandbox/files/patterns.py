"""Globs in the options that name paths, matched once against the host's files."""

import contextlib
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from pytest_isolate._linux import paths
from pytest_isolate._model.catalogue import PATH_LISTS, flag
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.options import Policy
from pytest_isolate._sandbox.files import scratch
from pytest_isolate._sandbox.files.secrets import NOT_THE_PROJECTS_OWN

MAX_MATCHES = 5_000  # each may become a mount
WILDCARD = r"[*?]|\[.+\]"


def expand(policy: Policy, unread_tree: str | None) -> tuple[Policy, list[str]]:
    """The policy with paths in place of its patterns, and a notice for each that changes nothing."""
    bare_names = {
        os.path.normpath(os.path.join(setting.base, setting.text.strip()))
        for setting in policy.settings
        if setting.name in PATH_LISTS and "/" not in setting.text.strip().rstrip("/")
    }
    notices = []
    expanded: dict[str, list[str]] = {name: [] for name in PATH_LISTS}
    for name, found in expanded.items():
        for given in getattr(policy, name):
            matches = _matches(given, any_depth=given in bare_names, option=f"{flag(name)}={given}")
            # A missing path to write to is made, and brackets alone may well be part of its name.
            if matches is None or (name == "write" and not matches and not re.search("[*?]", given)):
                found.append(given)
                continue
            if unread_tree and name in ("write", "layer", "read"):
                matches = [path for path in matches if not paths.link_within(path, unread_tree)]
            if not matches and name in ("write", "layer", "protect"):
                raise BadValue(f"{flag(name)}={given} matches nothing; a pattern stands only for what exists")
            if not matches:
                notices.append(f"{flag(name)}={given} matches nothing")
            found += matches
    changes: dict[str, Any] = {name: tuple(found) for name, found in expanded.items()}
    return policy._replace(**changes), notices


def _matches(path: str, any_depth: bool, option: str) -> list[str] | None:
    """None for a plain path. What exists under the very name is no pattern, whatever its characters."""
    start = next(place for place in (path, *paths.ancestors(path)) if os.path.lexists(place))
    parts = [part for part in path.removeprefix(start).split("/") if part]
    if not any(re.search(WILDCARD, part) for part in parts):
        return None
    found: set[str] = set()
    for match in _walk(start, ["**", *parts] if any_depth else parts):
        found.add(match)
        if len(found) > MAX_MATCHES:
            raise BadValue(f"{option} matches more than {MAX_MATCHES:,} paths; name their folder instead")
    return sorted(found)


def _walk(start: str, parts: list[str]) -> Iterator[str]:
    waiting, seen = [(start, 0)], set()
    while waiting:
        if (step := waiting.pop()) in seen:
            continue
        seen.add(step)
        path, position = step
        # A folder stands for all that is in it, so a closing ** adds nothing.
        if set(parts[position:]) <= {"**"}:
            yield path
        elif parts[position] == "**":
            waiting.append((path, position + 1))
            waiting += [
                (entry.path, position)
                for entry in _entries(path)
                if entry.is_dir(follow_symlinks=False) and entry.name not in NOT_THE_PROJECTS_OWN
            ]
        else:
            matching = (entry for entry in _entries(path) if fnmatchcase(entry.name, parts[position]))
            waiting += [(entry.path, position + 1) for entry in matching if os.path.exists(entry)]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return [entry for entry in listing if not entry.name.startswith(scratch.PREFIX)]
    return []
