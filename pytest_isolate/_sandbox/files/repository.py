"""The git repository that a project is part of, where its files lie outside the project."""

import contextlib
import glob
import os
from collections.abc import Container, Iterator
from typing import NamedTuple

from pytest_isolate._linux import paths

_MAX_READ_CHARACTERS = 2**20
# What git reads of the history and the working tree. Its logs and FETCH_HEAD can hold a remote's URL.
_NEEDED = (
    *("HEAD", "ORIG_HEAD", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "commondir", "gitdir"),
    *("objects", "lfs/objects", "refs", "packed-refs", "reftable", "shallow", "index", "sharedindex.*"),
    *("info/attributes", "info/exclude", "info/grafts", "info/sparse-checkout"),
)
_CONFIGS = ("config", "config.worktree")


class Repository(NamedTuple):
    """`top` is that of the working tree. `folders` hold git's own files."""

    top: str
    folders: list[str]


def find(project: str, is_unread: bool, shared_folders: Container[str]) -> Repository | None:
    """A repository of the whole system, home or temp folder is not the project's."""
    for top in (project, *paths.ancestors(project)):
        if top in shared_folders or top == "/":
            break
        if os.path.lexists(f"{top}/.git"):
            # An unread tree's own .git could name any repository of the host's.
            return None if is_unread and top == project else Repository(top, _git_folders(top))
    return None


def _git_folders(top: str) -> list[str]:
    """In a worktree or a submodule, .git is a file that names the folder."""
    own = os.path.join(top, read(f"{top}/.git").removeprefix("gitdir:").strip() or ".git")
    common = os.path.join(own, read(f"{own}/commondir").strip())
    if not (os.path.isfile(f"{own}/HEAD") and os.path.isfile(f"{common}/HEAD")):
        return []
    return [*dict.fromkeys(map(os.path.normpath, (common, own)))]


def files_of_working_tree(project: str, top: str) -> Iterator[str]:
    """Those above the project that decide what git says about it."""
    for folder in paths.ancestors(project):
        for name in (".git", ".gitignore", ".gitattributes") if paths.is_within(folder, top) else ():
            if os.path.isfile(path := f"{folder}/{name}") and not os.path.islink(path):
                yield path


def with_submodules(git_folder: str) -> Iterator[str]:
    """A submodule's own folder lies under its name, which may have slashes."""
    yield git_folder
    modules = f"{git_folder}/modules"
    for folder, subfolders, names in () if os.path.islink(modules) else os.walk(modules):
        if "HEAD" in names:
            subfolders.clear()
            yield from with_submodules(folder)


def needed_parts(git_folder: str) -> Iterator[str]:
    """People and tools keep secrets of any name in this folder, so the rest stays out of sight."""
    for pattern in _NEEDED:
        yield from (f"{git_folder}/{name}" for name in glob.glob(pattern, root_dir=git_folder))


def configs(git_folder: str) -> list[str]:
    found = [f"{git_folder}/{name}" for name in _CONFIGS]
    found += glob.glob(f"{glob.escape(git_folder)}/worktrees/*/config.worktree")
    return [path for path in found if os.path.isfile(path) and os.path.realpath(path) == path]


def other_files(git_folder: str) -> Iterator[str]:
    """Those that git can do without, and in which a remote's URL may have been left."""
    for pattern in ("*", ".*", "logs/HEAD", "hooks/*"):
        for name in glob.glob(pattern, root_dir=git_folder):
            is_plain = (
                name in (*_NEEDED, *_CONFIGS) or name.startswith("sharedindex.") or name.endswith(".sample")
            )
            if not is_plain and os.path.realpath(path := f"{git_folder}/{name}") == path:
                yield path


def read(path: str) -> str:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read(_MAX_READ_CHARACTERS).replace("\0", "")
    return ""
