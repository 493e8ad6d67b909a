"""The git repository that a project is part of, where its files lie outside the project."""

import contextlib
import os
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from pytest_isolate._linux import paths

_MAX_READ_CHARACTERS = 2**20
_CREDENTIAL = r"(?i)https?://[^/\s]+@|://[^/\s]*:[^/\s]*@|extraheader|password|token"
_BULK = ("objects", "refs", "logs", "hooks", "lfs")


class Repository(NamedTuple):
    """`top` is that of the working tree. `folders` hold git's own files."""

    top: str
    folders: list[str]


def find(project: str, is_unread: bool, shared_folders: Container[str]) -> Repository | None:
    """A repository of the whole home or temp folder is not the project's."""
    for top in (project, *paths.ancestors(project)):
        if top in shared_folders:
            break
        if os.path.lexists(f"{top}/.git"):
            # An unread tree's own .git could name any repository of the host's.
            return None if is_unread and top == project else Repository(top, _git_folders(top))
    return None


def _git_folders(top: str) -> list[str]:
    """In a worktree or a submodule, .git is a file that names the folder."""
    own = os.path.join(top, _read(f"{top}/.git").removeprefix("gitdir:").strip() or ".git")
    common = os.path.join(own, _read(f"{own}/commondir").strip())
    if not (os.path.isfile(f"{own}/HEAD") and os.path.isfile(f"{common}/HEAD")):
        return []
    return [*dict.fromkeys(map(os.path.normpath, (common, own)))]


def files_of_working_tree(project: str, top: str) -> Iterator[str]:
    """Those above the project that decide what git says about it."""
    for folder in paths.ancestors(project):
        for name in (".git", ".gitignore", ".gitattributes") if paths.is_within(folder, top) else ():
            if os.path.isfile(path := f"{folder}/{name}") and not os.path.islink(path):
                yield path


def configs_with_credentials(git_folder: str) -> Iterator[str]:
    """CI systems leave their token there, in a remote's URL or in a header."""
    for folder, subfolders, names in os.walk(git_folder):
        subfolders[:] = [name for name in subfolders if name not in _BULK]
        for name in {"config", "config.worktree"}.intersection(names):
            # A branch may well have one of the words in its name.
            lines = _read(f"{folder}/{name}").splitlines()
            if any(
                re.search(_CREDENTIAL, line) for line in lines if not re.match(r"\s*(\[branch|merge)", line)
            ):
                yield f"{folder}/{name}"


def _read(path: str) -> str:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read(_MAX_READ_CHARACTERS).replace("\0", "")
    return ""
