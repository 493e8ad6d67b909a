"""What git says of a working tree: which files it ignores, and which it tracks and so are no secret."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._linux import paths
from pytest_isolate._sandbox.files import git_queries, repository

MAX_IGNORED = 2_000  # each becomes a mount


class WorkingTree(NamedTuple):
    """What lies outside the project. `unknown` paths are those for which git's index does not vouch."""

    top: str
    ignored: list[str]
    unknown: list[str]


def around(project: str, top: str) -> WorkingTree | None:
    """None if git cannot tell, or if the project is no part of it as it lies in an ignored folder."""
    ignored, untracked = git_queries.ignored(top), git_queries.untracked(top)
    if ignored is None or untracked is None or paths.is_within_any(project, ignored):
        return None
    named = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", repository.read(f"{top}/.gitmodules"))
    submodules = [os.path.realpath(f"{top}/{path}") for path in named]
    # Byte code tells no more than its source does.
    with_sources = {os.path.dirname(path) for path in ignored if path.endswith(".py")}
    listed, worth_hiding = set(ignored), []
    for path in ignored:
        folder, name = os.path.split(path)
        is_bytecode = name == "__pycache__" or folder.endswith("/__pycache__")
        is_harmless = is_bytecode and folder.removesuffix("/__pycache__") not in with_sources
        if not (is_harmless or paths.nearest(folder, listed) or paths.is_within(path, project)):
            worth_hiding.append(path)
    unknown = [path for path in (*untracked, *submodules) if paths.is_within(path, top) and path != top]
    found = WorkingTree(top, worth_hiding, [])
    for path in (path for path in unknown if not paths.is_within(path, project)):
        # git says nothing of what is in a submodule or another clone.
        is_repository = os.path.exists(f"{path}/.git") and not os.path.islink(path)
        inner = around(project, path) if is_repository else None
        found.ignored.extend(inner.ignored if inner else ())
        found.unknown.extend([f"{path}/.git", *inner.unknown] if inner else [path])
    return found


def without_tracked(found: Iterable[str], shared_folders: Container[str]) -> Iterator[str]:
    """Of a folder that holds tracked files, the other files remain."""
    by_top = defaultdict(list)
    for path in sorted(found):
        if owner := repository.find(os.path.dirname(path), False, shared_folders):
            by_top[owner.top].append(path)
        else:
            yield path
    for top, candidates in by_top.items():
        tracked = git_queries.tracked(top, tuple(candidates))
        with_tracked = {folder for path in tracked for folder in paths.ancestors(path)}
        for path in candidates:  # which grows
            if path in with_tracked and os.path.isdir(path):
                candidates += (entry.path for entry in os.scandir(path) if not entry.is_symlink())
            elif path not in tracked:
                yield path
