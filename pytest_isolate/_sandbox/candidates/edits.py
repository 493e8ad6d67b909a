"""Reading and writing the files of a throwaway tree. No symlink is followed."""

import contextlib
import errno
import os
import posixpath
import re
import stat
from collections.abc import Mapping
from typing import NamedTuple

from pytest_isolate._linux import paths, trees
from pytest_isolate._model.candidate import BadCandidate

MAX_PATH_CHARACTERS = 1000
_UNNAMEABLE = r"[\0\ud800-\udc7f\udd00-\udfff]"  # the other surrogates stand for bytes
_FAULTS_OF_THE_HOST = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)


class File(NamedTuple):
    """The content of a symlink is its target."""

    content: bytes
    is_executable: bool = False
    is_link: bool = False


# By paths from the top of the tree. None removes.
Edits = Mapping[str, File | None]


def checked(given: str) -> str:
    path = posixpath.normpath(given)
    names = path.split("/")
    if names[0] in ("", ".."):
        raise BadCandidate(f"the path {given[:200]!r} leaves the tree")
    if path == "." or re.search(_UNNAMEABLE, path) or ".git" in names:
        raise BadCandidate(f"the path {given[:200]!r} cannot be a file of the tree")
    if len(names) > trees.MAX_DEPTH or len(path) > MAX_PATH_CHARACTERS:
        raise BadCandidate(f"the path {given[:200]!r} is too long or too deep")
    return path


def folders_above(path: str) -> list[str]:
    """Nearest first, and without the top of the tree."""
    return [folder for folder in paths.ancestors(path) if folder]


def read(tree: int, path: str) -> File | None:
    """None for anything but a file or a symlink that can be read."""
    name = posixpath.basename(path)
    with contextlib.suppress(OSError), trees.closing(trees.open_parent(tree, path)) as folder:
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISLNK(mode):
            return File(os.readlink(os.fsencode(name), dir_fd=folder), is_link=True)
        if stat.S_ISREG(mode):
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
                return File(file.read(), bool(mode & stat.S_IXUSR))
    return None


def exists(tree: int, path: str) -> bool:
    with contextlib.suppress(OSError), trees.closing(trees.open_parent(tree, path)) as folder:
        return trees.status_of(folder, posixpath.basename(path)) is not None
    return False


def write(tree: int, edits: Edits) -> None:
    """Removals come first, as a file may take the place of a folder."""
    for path, file in sorted(edits.items(), key=lambda edit: edit[1] is not None):
        try:
            if file:
                _write(tree, path, file)
            elif exists(tree, path):
                _remove(tree, path)
        except OSError as error:
            if error.errno in _FAULTS_OF_THE_HOST:
                raise
            is_blocked = error.errno in (errno.ENOTDIR, errno.ELOOP)
            why = "a file or a symlink is in place of its folder" if is_blocked else error.strerror
            raise BadCandidate(f"cannot {'write' if file else 'remove'} {path[:200]!r}: {why}") from None


def _open_parent(tree: int, path: str) -> int:
    """The operator may have made the base's folders read-only."""
    folder = os.dup(tree)
    for name in path.split("/")[:-1]:
        with trees.closing(folder):
            if trees.status_of(folder, name) is None:
                _allow_changes(folder)
            folder = trees.enter(folder, name, 0o755)
    _allow_changes(folder)
    return folder


def _allow_changes(folder: int) -> None:
    if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
        os.chmod(".", stat.S_IMODE(mode) | stat.S_IWUSR, dir_fd=folder)


def _write(tree: int, path: str, file: File) -> None:
    name = posixpath.basename(path)
    with trees.closing(_open_parent(tree, path)) as folder:
        if old := trees.status_of(folder, name):
            os.unlink(name, dir_fd=folder)
        _remove_byte_code(folder, name)
        if file.is_link:
            os.symlink(file.content, name, dir_fd=folder)
            return
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if file.is_executable else 0o644
        with open(os.open(name, flags, mode, dir_fd=folder), "wb") as new:
            new.write(file.content)
        # Byte code that is kept elsewhere is matched to its source by size and whole seconds.
        if old and int(os.lstat(name, dir_fd=folder).st_mtime) == int(old.st_mtime):
            os.utime(name, (old.st_mtime + 1, old.st_mtime + 1), dir_fd=folder)


def _remove(tree: int, path: str) -> None:
    """With the folders that this empties, as Python would take them for packages."""
    with trees.closing(_open_parent(tree, path)) as folder:
        trees.remove(folder, posixpath.basename(path))
        _remove_byte_code(folder, posixpath.basename(path))
    with contextlib.suppress(OSError):
        for above in folders_above(path):
            os.rmdir(above, dir_fd=tree)


def _remove_byte_code(folder: int, source: str) -> None:
    """Some is never checked against its source. See PEP 552."""
    stem, suffix = posixpath.splitext(source)
    if suffix != ".py":
        return
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        trees.closing(os.open("__pycache__", flags, dir_fd=folder)) as cache,
    ):
        _allow_changes(cache)
        names = os.listdir(cache)
        stale = [name for name in names if name.startswith(f"{stem}.")]
        for name in stale:
            trees.remove(cache, name)
        if stale == names:
            os.rmdir("__pycache__", dir_fd=folder)
