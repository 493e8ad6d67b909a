"""The .env files of a project that gets one sandbox after another, without searching it for each."""

import contextlib
import os
from collections.abc import Iterable

from pytest_isolate._linux import host, inotify
from pytest_isolate._sandbox import secrets

_FEW_FOLDERS = 32  # these are searched about as fast as they are watched
_SHARE_OF_WATCHES = 4  # the rest is for the tests, an editor and other workers


class DotenvIndex:
    """The kernel queues an event before the call that made a file returns, so none can be missed.

    Whenever events may have been lost, or cannot be had, the whole project is searched again.
    `queue` is a descriptor that no test may inherit, as reading from it takes events away.
    """

    def __init__(self) -> None:
        self.queue: int | None = None
        self._can_watch = host.is_linux()
        self._folders_searched = self._most_watches = 0
        self._watched: object = None
        self._folders: dict[int, set[str]] = {}
        self._candidates: set[str] = set()

    def files(self, trees: Iterable[str]) -> list[str]:
        trees = sorted(trees)
        if self._can_watch and self._folders_searched > _FEW_FOLDERS:
            try:
                return self._from_events(trees)
            except OSError:
                self._can_watch = False
                self.close()
        folders: list[str] = []
        found = [*secrets.existing(secrets.dotenv_names(trees, folders.append))]
        self._folders_searched = len(folders)
        return found

    def _from_events(self, trees: list[str]) -> list[str]:
        # No event tells of a new mount, or of another folder in the place of a tree.
        watched = [(tree, os.stat(tree).st_ino) for tree in trees], host.read_or("/proc/self/mountinfo", "")
        if watched != self._watched or not self._catch_up(trees):
            self.close()
            self._most_watches = inotify.most_watches() // _SHARE_OF_WATCHES
            self.queue, self._watched = inotify.open_queue(), watched
            self._search(trees)
        self._candidates = set(filter(_is_still_there, self._candidates))
        return [*secrets.existing(self._candidates)]

    def _catch_up(self, trees: list[str]) -> bool:
        """Returns False if the events do not tell all."""
        assert self.queue is not None
        new_folders = set()
        for event in inotify.take_events(self.queue):
            folders = self._folders.get(event.watch, set())
            if event.follows_lost_events or (not event.name and not folders.isdisjoint(trees)):
                return False
            if event.ends_watch:
                self._folders.pop(event.watch, None)
            elif event.is_folder and event.name and event.name not in secrets.NOT_THE_PROJECTS_OWN:
                new_folders |= {f"{folder}/{event.name}" for folder in folders}
            elif secrets.is_dotenv(event.name):
                self._candidates |= {f"{folder}/{event.name}" for folder in folders}
        self._search([folder for folder in new_folders if os.path.realpath(folder) == folder])
        return True

    def _search(self, trees: list[str]) -> None:
        self._candidates.update(secrets.dotenv_names(trees, self._watch))

    def _watch(self, folder: str) -> None:
        """Before the folder is listed, so that no file can come between the two."""
        assert self.queue is not None
        if len(self._folders) >= self._most_watches:
            raise OSError("the project has too many folders to watch")
        # Its parent tells if such a folder comes back, or is opened.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            self._folders.setdefault(inotify.watch(self.queue, folder), set()).add(folder)

    def close(self) -> None:
        queue, self.queue, self._watched = self.queue, None, None
        self._folders, self._candidates = {}, set()
        if queue is not None:
            with contextlib.suppress(OSError):
                os.close(queue)


def _is_still_there(path: str) -> bool:
    """One in a folder that we may not enter for now stays on the list."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return os.path.realpath(folder := os.path.dirname(path)) == folder
