"""What the broker may do at each real path."""

import os
import sys
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING

from pytest_isolate._linux import paths
from pytest_isolate._sandbox.files import landlock, scratch
from pytest_isolate._sandbox.files.layout import Access, Layout

if TYPE_CHECKING:
    from pytest_isolate._sandbox.files.project_copy import ProjectCopy


class Zone(Enum):
    CLOSED = auto()  # nothing changes, and Landlock says what can be read
    HIDDEN = auto()  # the same, and a file reads as empty
    PROJECT = auto()  # all can be read, and what tests make can be changed until it is removed
    TEMP = auto()  # the same, but only what tests make can be read
    HOST = auto()  # all can be changed, for good
    OUTPUT = auto()  # the same, but it gets no symlinks
    PRIVATE = auto()  # all can be changed, and goes with the scratch folder


THROWAWAY = (Zone.PROJECT, Zone.TEMP)
KEPT = (Zone.HOST, Zone.OUTPUT)
_BY_ACCESS = {Access.LAYER: Zone.PROJECT, Access.WRITE: Zone.HOST, Access.HIDE: Zone.HIDDEN}


class Zones:
    """`places` maps real paths to their zone. The nearest one above a path decides for it."""

    def __init__(
        self, layout: Layout, outputs: Iterable[str], private: Iterable[str], copy: "ProjectCopy | None"
    ) -> None:
        self.copy = copy
        self.places = {place: _BY_ACCESS.get(access, Zone.CLOSED) for place, access in layout.places.items()}
        for folder in layout.temp_folders:
            if layout.places.get(folder) in (Access.PRIVATE, Access.MEMORY):
                self.places[folder] = Zone.TEMP
        for path in layout.protected:
            if self.of(path) is not Zone.HIDDEN:
                self.places[path] = Zone.CLOSED  # also where it does not exist yet
        for place, access in copy.places().items() if copy else ():
            self.places[place] = Zone.PRIVATE if access is Access.WRITE else Zone.CLOSED
        guarded = [place for place, zone in self.places.items() if zone in (Zone.CLOSED, Zone.HIDDEN)]
        self._pinned = {folder for place in guarded for folder in paths.ancestors(place)}
        self.places |= dict.fromkeys(outputs, Zone.OUTPUT) | dict.fromkeys(private, Zone.PRIVATE)
        self.stand_ins = layout.stand_ins
        self._libraries: tuple[str, ...] = ()
        self._readable: set[str] = set()
        self._writable: set[str] = set()

    def roots(self) -> list[str]:
        """The broker needs to write at and beneath these, and nowhere else."""
        return [place for place, zone in self.places.items() if zone in (*THROWAWAY, Zone.HOST, Zone.PRIVATE)]

    def of(self, path: str) -> Zone:
        place = path
        while place and place not in self.places:
            place = place.rpartition("/")[0]
        zone = self.places.get(place, Zone.CLOSED)
        # A journal that a test had put in another run's scratch folder would say what that run removes.
        if zone is not Zone.PRIVATE and path.find(f"/{scratch.PREFIX}", len(place)) >= 0:
            return Zone.CLOSED
        return zone

    def is_pinned(self, path: str) -> bool:
        """Moving this folder would take a protected or hidden path out from under its rule."""
        return path in self._pinned

    def learn(self, rules: Mapping[str, int]) -> None:
        """Landlock's rules for the session. What they allow needs no help."""
        self._readable = {path for path, rights in rules.items() if landlock.allows_reading(rights)}
        self._writable = {path for path, rights in rules.items() if landlock.allows_writing(rights)}
        self._libraries = tuple(
            f"{folder}/"
            for folder in (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", "/lib", "/usr/lib")
            if self._is_closed_and_readable(os.path.realpath(folder))
        )

    def _is_closed_and_readable(self, folder: str) -> bool:
        has_places = any(paths.is_within(place, folder) for place in self.places)
        return self.of(folder) is Zone.CLOSED and not has_places and self.landlock_reads(f"{folder}/file")

    def forget_rule(self, path: str) -> None:
        """A rule belongs to an inode, so the next folder of this name will have none."""
        self._readable.discard(path)
        self._writable.discard(path)

    def is_library(self, path: str) -> bool:
        """Most files that are opened are these. Tests can add no symlink there, so the name tells enough."""
        return path.startswith(self._libraries) and "/../" not in path

    def landlock_reads(self, path: str) -> bool:
        return _is_beneath(path, self._readable)

    def landlock_writes(self, path: str) -> bool:
        return _is_beneath(path, self._writable)


def _is_beneath(path: str, folders: set[str]) -> bool:
    """A file's own rule does not count, as an editor that saves it replaces the inode."""
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False
