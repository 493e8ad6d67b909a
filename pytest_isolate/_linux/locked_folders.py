"""Folders that belong to one run. The owner holds a lock, so one without a lock was left by a killed run."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_RECURSION = 50


def claim(parent: str, prefix: str, mode: int) -> tuple[str, int]:
    """Make a folder with a fresh name. Returns it and the descriptor that holds its lock."""
    while True:
        path = os.path.join(parent, prefix + os.urandom(5).hex())
        os.mkdir(path, mode)
        # Another run may take the folder for abandoned before we have locked it.
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(path, _FOLDER)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.isdir(path):
                return path, lock
            os.close(lock)


def clear_abandoned(parent: str, prefix: str, remove: Callable[[str], object]) -> None:
    try:
        names = [name for name in os.listdir(parent) if name.startswith(prefix)]
    except OSError:
        return
    for name in names:
        path = os.path.join(parent, name)
        with contextlib.suppress(OSError):
            lock = os.open(path, _FOLDER)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(path)
            finally:
                os.close(lock)


def open_folder(name: str, parent: int | None = None) -> int:
    """Open a folder of ours whatever mode a test gave it, and never through a symlink."""
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
        os.chmod(name, stat.S_IMODE(status.st_mode) | 0o700, dir_fd=parent)
    return os.open(name, _FOLDER, dir_fd=parent)


def remove_tree(name: str, parent: int | None = None) -> None:
    """Like shutil.rmtree, for trees of any depth and any modes."""
    top = open_folder(name, parent)
    try:
        while not _empty(top, top, _MAX_RECURSION):
            pass
    finally:
        os.close(top)
    os.rmdir(name, dir_fd=parent)


def _empty(folder: int, top: int, depth_left: int) -> bool:
    """Folders too deep to recurse into are moved to the top. Returns False if any was."""
    finished = True
    with os.scandir(folder) as listing:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
    for name, is_folder in entries:
        if not is_folder:
            os.unlink(name, dir_fd=folder)
            continue
        with contextlib.suppress(OSError):  # most are mount points, and so are empty
            os.rmdir(name, dir_fd=folder)
            continue
        inner = open_folder(name, folder)
        try:
            if depth_left:
                finished &= _empty(inner, top, depth_left - 1)
                os.rmdir(name, dir_fd=folder)
            else:
                os.rename(name, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
                finished = False
        finally:
            os.close(inner)
    return finished
