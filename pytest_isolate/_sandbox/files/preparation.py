"""Preparing one sandbox's files: its layout, and the place where each kept output is written."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_isolate._linux import paths
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.needs import Needs
from pytest_isolate._model.options import Policy
from pytest_isolate._model.outputs import Kind, Output, names_folder
from pytest_isolate._sandbox.files import overlay_storage, patterns, saved_changes
from pytest_isolate._sandbox.files.base_temp import Reservation
from pytest_isolate._sandbox.files.layout import OURS, Access, Layout
from pytest_isolate._sandbox.files.mounts import MAX_COPIED_BYTES, View
from pytest_isolate._sandbox.files.requested import RequestedFiles
from pytest_isolate._sandbox.files.scratch import Scratch

if TYPE_CHECKING:
    from pytest_isolate._sandbox.files.project_copy import ProjectCopy

_SPARE_BASETEMP = "/dev/pytest-basetemp"  # /dev is private wherever the others are not


def check_destination(path: str) -> None:
    """Refuse now what could only fail after the run."""
    if os.path.isdir(path):
        raise BadValue(f"--junitxml must be a file name, but {path} is a folder")
    existing = next(place for place in paths.ancestors(path) if os.path.exists(place))
    if not os.path.isdir(existing):
        raise BadValue(f"cannot write the report {path}: {existing} is not a folder")
    if not os.access(path, os.W_OK) and not os.access(existing, os.W_OK):
        raise BadValue(f"cannot write the report {path}: {existing} is not writable")


class Files:
    """Without a call to `use_mounts` or `use_landlock`, the host's files are left open."""

    def __init__(self, policy: Policy, needs: Needs, kept: tuple[Output, ...], scratch: Scratch) -> None:
        self.scratch = scratch
        self.kept = kept
        self.layout: Layout | None = None
        self.view: View | None = None
        self.copy: ProjectCopy | None = None
        self.reservation: Reservation | None = None
        self._kept_runs, self._are_restored = needs.kept_runs, policy.fresh_files
        self.storages: dict[str, int] = {}
        self.redirects: dict[str, str] = {}
        # Without mounts: the outputs that are written in place, and the links in the stand-in for home.
        self.direct: list[str] = []
        self.home_links: set[str] = set()
        self.started_ns = os.stat(scratch.path).st_ctime_ns  # by the clock that stamps files
        # The modification time and size of each file that the sandbox starts with a copy of.
        self.originals: dict[str, tuple[int, int]] = {}
        self._new_caches: list[str] = []
        self.streams = {one.path for one in kept if os.path.exists(one.path) and _is_stream(one.path)}
        policy, self._unmatched = patterns.expand(policy, needs.project if needs.is_unread else None)
        self.kept += tuple(_create_write_paths(policy))
        # A marked test's modules were imported from the project itself, so a copy would not hold them.
        self._layers = () if needs.is_imported else policy.layer
        self.requested: RequestedFiles | None = None
        if policy.mode != "process":
            if needs.requests:
                project = os.path.realpath(needs.project)
                store = saved_changes.SavedChanges.of(project, scratch.parent)
                self.requested = RequestedFiles(needs.requests, store, self.kept)
                temp_folders = map(os.path.realpath, ("/tmp", "/var/tmp", "/dev/shm", scratch.parent))
                self.kept += tuple(self.requested.outputs_beyond([project, *temp_folders]))
            copied = [
                one.given or one.path
                for one in self.kept
                if one.kind is not Kind.JUNIT and one.path not in self.streams
            ]
            self.layout = Layout(policy, needs, scratch.parent, copied)
            self.layout.hide(scratch.path)
            _guard_saved_changes(self.layout, saved_changes.top_folder(scratch.parent))
            if self.requested:
                self.requested.learn(self.layout)
        for one in kept:
            if one.kind in (Kind.COVERAGE, Kind.LOG) or (
                one.kind is Kind.CACHE and self.layout and self.layout.access(one.path) in OURS
            ):
                self.originals |= _versions(one.path)
            if one.kind is Kind.JUNIT:
                check_destination(one.path)
                if self.layout and paths.is_within_any(one.path, self.layout.protected):
                    raise BadValue(f"cannot write the report {one.path}: --isolate-protect covers it")

    def use_mounts(self) -> View:
        assert self.layout is not None
        storage = overlay_storage.choose(self.scratch)
        if storage.folder:
            self.layout.hide(storage.folder)
        self.view = View(self.layout, self.scratch.path, storage)
        for one in self.kept:
            # pytest removes its base temp folder, which it cannot do to a mount point or the way to one.
            if one.kind is Kind.BASETEMP and any(
                paths.is_within(place, one.path) for place in self.view.places
            ):
                self.redirects[one.path] = _SPARE_BASETEMP
        # With a higher number, pytest would clear away an old folder that holds the project or an open path.
        is_free = not any(place.startswith(f"{self.scratch.parent}/pytest-of-") for place in self.view.places)
        if self._kept_runs and is_free and self.layout.access(self.scratch.parent) is Access.PRIVATE:
            with contextlib.suppress(OSError):  # pytest could not use it either
                self.reservation = Reservation(self.scratch.parent)
        return self.view

    def use_landlock(self) -> None:
        """With no layer, each output is written in place, in the project's copy or in a folder of ours."""
        assert self.layout is not None
        self.view, self.redirects = None, {}
        self.scratch.start_journal()
        assert self.scratch.journal is not None
        self.scratch.journal.has_two_writers = self._are_restored
        if self._layers:
            self.copy_project(self.layout)
        for number, one in enumerate(self.kept):
            guarded = (*self.layout.protected, *self.layout.hidden)
            if one.kind is Kind.JUNIT or paths.is_within_any(one.path, guarded):
                continue
            # A config file that gives an output's whole path still leads out of the copy.
            is_moved = one.kind in (Kind.BASETEMP, Kind.COVERAGE) or not os.path.isabs(one.typed)
            if is_moved and self._is_in_copy(one):
                continue
            if one.kind in (Kind.BASETEMP, Kind.COVERAGE):
                # These are removed and made anew, which would take rights over their whole parent.
                self.redirects[one.path] = (
                    f"{self.scratch.folder(f'shared/{number}')}/{os.path.basename(one.path)}"
                )
                if one.kind is Kind.COVERAGE:
                    with contextlib.suppress(OSError):
                        shutil.copy2(one.path, self.redirects[one.path])
                continue
            if one.is_dropped:
                continue
            with contextlib.suppress(OSError):
                if one.kind is not Kind.STATE:  # an empty one would be read
                    self._add_placeholder(one)
                self.direct.append(one.path)
        self.storages = {"scratch": os.open(self.scratch.path, os.O_RDONLY)}
        self.storages["temp"] = os.open(self.temp_folder, os.O_RDONLY)

    def copy_project(self, layout: Layout) -> None:
        from pytest_isolate._sandbox.files import project_copy

        if top := project_copy.folder_to_copy(layout, self._layers):
            self.copy = project_copy.ProjectCopy(top, layout, self.kept, self.scratch)
            for one in filter(self._is_in_copy, self.kept):
                self.originals |= _versions(one.path) if one.kind is Kind.CACHE else {}
                self.copy.make_room_for(one)

    def _is_in_copy(self, one: Output) -> bool:
        return self.copy is not None and self.copy.holds(one.path)

    @property
    def copy_root(self) -> str:
        """What precedes the project's paths in its copy. Empty without one."""
        return self.copy.root if self.copy else ""

    @functools.cached_property
    def temp_folder(self) -> str:
        """The temp folder of a sandbox without mounts."""
        return self.scratch.short_folder()

    def _add_placeholder(self, one: Output) -> None:
        missing = [path for path in (one.path, *paths.ancestors(one.path)) if not os.path.exists(path)]
        if missing:
            from pytest_isolate._sandbox.files import made_files

            if one.kind is not Kind.LOG:  # another run may have opened it, and be yet to write
                made_files.note_placeholders(self.scratch.journal_path, missing)
            self._new_caches += [one.path] * (os.path.basename(one.path) == ".pytest_cache")
            os.makedirs(one.path if one.is_folder() else os.path.dirname(one.path), exist_ok=True)
            if not one.is_folder():
                os.close(os.open(one.path, os.O_CREAT | os.O_RDONLY, 0o666))

    def notices(self) -> list[str]:
        """What the header should say about these files."""
        lines = [*self.layout.notices, *self._unmatched] if self.layout else []
        if self.view and self.view.storage.notice:
            lines.append(self.view.storage.notice)
        if self.view and (too_large := self.view.too_large):
            named = too_large[0] + (f" and {len(too_large) - 1} more" if too_large[1:] else "")
            lines.append(
                f"read-only, as the files beside a mount are copied and only {MAX_COPIED_BYTES >> 20} MiB of"
                f" them: {named} (move large files into a subfolder)"
            )
        return lines

    def store_of(self, one: Output) -> tuple[str, str] | None:
        """The storage and the path within it where an output lands, unless it is written in place."""
        if self.view:
            return self.view.store(self.redirects.get(one.path, one.path))
        if self._is_in_copy(one):
            return "scratch", os.path.relpath(self.copy_root + one.path, self.scratch.path)
        if one.path in self.redirects:
            return "scratch", os.path.relpath(self.redirects[one.path], self.scratch.path)
        return None

    def settle_placeholders(self) -> list[str]:
        """Remove what was made on the host for the run alone. Returns a line if some had to stay."""
        if self.reservation:
            self.reservation.release()
        coverage = [one for one in self.kept if one.kind is Kind.COVERAGE and not one.is_dropped]

        def is_kept(path: str) -> bool:
            is_requested = self.requested and self.requested.is_of_its_kind(path, path)
            return is_requested or any(one.covers(path) for one in coverage)

        problems = self.scratch.remove_made_files(is_kept)
        while self._new_caches:
            # pytest adds this only to a cache folder that it has made itself.
            with contextlib.suppress(OSError), open(f"{self._new_caches.pop()}/.gitignore", "x") as ignored:
                ignored.write("*\n")
        return problems

    def close(self) -> None:
        self.settle_placeholders()
        while self.storages:
            os.close(self.storages.popitem()[1])


def _guard_saved_changes(layout: Layout, folder: str) -> None:
    """Of any project, as `apply` trusts what it finds there."""
    if layout.access(folder) is Access.WRITE:
        with contextlib.suppress(OSError):
            os.mkdir(folder, 0o700)
    layout.hide(folder)
    layout.protected.append(folder)


def version(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_size


def _versions(top: str) -> dict[str, tuple[int, int]]:
    found = {}
    for path in (top, *(f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)):
        with contextlib.suppress(OSError):
            found[path] = version(os.lstat(path))
    return found


def _is_stream(path: str) -> bool:
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or not (
        os.path.isfile(path) or os.path.isdir(path)
    )


def _create_write_paths(policy: Policy) -> Iterator[Output]:
    """Only what exists can be mounted. A file that does not is copied out instead."""
    for path in policy.write:
        if os.path.exists(path):
            continue
        if not names_folder(path):
            yield Output(os.path.realpath(path), Kind.REPORT)
            continue
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise BadValue(f"cannot create --isolate-write={path}: {error.strerror}") from None
