"""The throwaway copy of the project, which stands in for the layer where there are no mounts.

The copy of a path is that path beneath `root`, so taking `root` out of a text gives what a layer would give.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Sequence

from pytest_isolate._linux import host, paths, trees
from pytest_isolate._linux.trees import CopiedEntry
from pytest_isolate._model.errors import Fault
from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._sandbox.files import copy_imports, copy_paths
from pytest_isolate._sandbox.files.layout import OURS, Access, Layout
from pytest_isolate._sandbox.files.scratch import Scratch

FOLDER = "copy"  # in the scratch folder
_SIGNS_OF_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
Stamp = tuple[int, ...]


def folder_to_copy(layout: Layout, layers: Iterable[str]) -> str | None:
    """The project if a layer was asked for in it, or the widest layer around it."""
    project = layout.project
    named = [real for real in map(os.path.realpath, layers) if layout.access(real) is Access.LAYER]
    around = [folder for folder in named if paths.is_within(project, folder)]
    within = [project for folder in named if paths.is_within(folder, project)]
    return min(around or within, key=len, default=None)


def stamp(status: os.stat_result) -> Stamp:
    """It differs after any change to a file. A folder changes only through its entries."""
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ProjectCopy(copy_imports.PathMap):
    """`stamps` has each entry as it was copied, by its path on the host.

    What is `shared` with the host is a symlink to it, and so keeps the access that it has there: secrets,
    git's folders, virtual environments, and paths that are open to writes.
    """

    max_depth = 200  # well within Python's limit on recursion

    def __init__(self, top: str, layout: Layout, kept: Sequence[Output], scratch: Scratch) -> None:
        self._layout = layout
        try:
            root = scratch.folder(FOLDER)
            copier = _Copier(root, top, layout, [one.path for one in kept if one.kind is Kind.BASETEMP])
            copier.copy_all()
            super().__init__(root, top, copier.shared)
            self._link_surroundings()
            self._site_folder = scratch.folder("site")
            self._write_sitecustomize()
        except OSError as error:
            raise Fault(
                f"cannot copy {top} for --isolate-layer: {host.explain(error)}; "
                "set TMPDIR to a folder with room for it, or leave out large folders with --isolate-hide"
            ) from None
        self.stamps, self.copied_bytes = copier.stamps, copier.copied_bytes
        self._mentions = re.compile(rf"(?<![\w./-]){re.escape(top)}(/[^\s:;,'\"]*|(?![\w.-]))")

    def _link_surroundings(self) -> None:
        """So that ../ leads where it did."""
        on_the_way = {folder for place in self._layout.places for folder in paths.ancestors(place)}
        for folder in paths.ancestors(self.top):
            with contextlib.suppress(PermissionError):
                for path in (os.path.join(folder, name) for name in os.listdir(folder)):
                    is_visible = path in on_the_way or self._layout.access(path) not in OURS
                    if is_visible and not paths.is_within(self.top, path):
                        os.symlink(path, self.root + path)

    def _write_sitecustomize(self) -> None:
        with open(copy_imports.__file__, encoding="utf-8") as source:
            text = f"{source.read()}\nstart({self.root!a}, {self.top!a}, {set(self.shared)!a})\n"
        with open(f"{self._site_folder}/sitecustomize.py", "w", encoding="utf-8") as file:
            file.write(text)

    def make_room_for(self, one: Output) -> None:
        """Its folder is there, as with a layer, and the paths in what the run reads again are the copy's."""
        with contextlib.suppress(OSError):
            for folder in reversed([*paths.ancestors(one.path)]):
                if paths.is_within(folder, self.top) and folder not in self.stamps:
                    os.mkdir(self.root + folder)
                    self.stamps[folder] = ()
        if one.kind is Kind.COVERAGE and one.path in self.stamps:
            data_file, status = self.root + one.path, os.lstat(self.root + one.path)
            copy_paths.move_in_coverage(data_file, self.top, self.root + self.top)
            os.utime(data_file, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
            self.stamps[one.path] = stamp(os.lstat(data_file))
        # A test's id may hold a path, and --last-failed has to know it again.
        for path in (f"{one.path}/v/cache/{name}" for name in ("lastfailed", "nodeids", "stepwise")):
            if one.kind is Kind.CACHE and path in self.stamps:
                with trees.closing(trees.open_parent(None, self.root + path)) as parent:
                    copy_paths.replace_in_text(parent, os.path.basename(path), self.top, self.root + self.top)
                self.stamps[path] = stamp(os.lstat(self.root + path))

    def is_unchanged(self, path: str, status: os.stat_result) -> bool:
        return self.stamps.get(path) == stamp(status)

    def holds(self, path: str) -> bool:
        return self.to_copy(path) != path

    def in_text(self, text: str) -> str:
        """An argument or a variable's value, with the project's paths leading into the copy."""
        return self._mentions.sub(lambda found: self.root * self.holds(found[0]) + found[0], text)

    def in_arguments(self, arguments: Iterable[str], here: str) -> list[str]:
        """From a folder `here` that was not copied, relative paths have to change as well."""

        def moved(argument: str) -> str:
            path, separator, test = argument.partition("::")
            whole = os.path.join(here, path)
            if path and (os.path.isabs(path) or not self.holds(here)) and os.path.exists(whole):
                return self.to_copy(whole) + separator + test if self.holds(whole) else argument
            return self.in_text(argument)

        return [*map(moved, arguments)]

    def guarded(self) -> list[str]:
        """What has to stay as it is in the copy. A file that replaced a link would not reach the host."""
        layout = self._layout
        found = (*layout.protected, *(path for path in self.shared if path in layout.places))
        return [self.root + path for path in found if paths.is_within(path, self.top)]

    def places(self) -> dict[str, Access]:
        read_only = dict.fromkeys((self.root, self._site_folder, *self.guarded()), Access.READ)
        return {self.root + self.top: Access.WRITE} | read_only

    def enter(self) -> None:
        """Move this process into the copy, and with it every Python that it starts."""
        os.chdir(self.to_copy(os.getcwd()))
        os.environ.update({name: self.in_text(value) for name, value in os.environ.items()})
        search_path = filter(None, [self._site_folder, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
        copy_imports.redirect(self)


class _Copier(trees.TreeCopier):
    max_depth = ProjectCopy.max_depth
    ignored_errors = (FileNotFoundError,)  # a person may be at work in the project

    def __init__(self, root: str, top: str, layout: Layout, left_out: list[str]) -> None:
        super().__init__(os.open(root, trees.PASSAGE))
        self._root_path, self._top, self._layout, self._left_out = root, top, layout, left_out
        self._folders: list[tuple[str, os.stat_result]] = []
        self.shared: set[str] = set()
        self.stamps: dict[str, Stamp] = {}
        self.copied_bytes = 0

    def copy_all(self) -> None:
        assert self._root is not None
        with (
            trees.closing(self._root),
            trees.closing(trees.open_parent(None, self._top)) as source,
            trees.closing(trees.open_parent(self._root, self._top, create=True)) as destination,
        ):
            self.copy(source, os.path.basename(self._top), destination, self._top)
        for path, status in reversed(self._folders):
            os.utime(self._root_path + path, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(
                self._root_path + path, stat.S_IMODE(status.st_mode) | stat.S_IWUSR * (path == self._top)
            )
        # Last, as each new hard link changes a file's status.
        stored: dict[int, int] = {}
        for path in self.stamps:
            status = os.lstat(self._root_path + path)
            self.stamps[path], stored[status.st_ino] = stamp(status), status.st_blocks * 512
        self.copied_bytes = sum(stored.values())

    def wants(self, path: str, status: os.stat_result) -> bool:
        # pytest's byte code holds its source's path, and tracebacks would show that.
        if path in self._left_out or (path.endswith(".pyc") and "-pytest-" in os.path.basename(path)):
            return False
        if path != self._top and self._is_shared(path, status):
            os.symlink(path, self._root_path + path)
            self.shared.add(path)
            self.stamps[path] = ()
            return False
        return True

    def _is_shared(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISLNK(status.st_mode):
            return False
        if self._layout.places.get(path) in (*OURS, Access.WRITE):
            return True
        if not stat.S_ISDIR(status.st_mode):
            return not (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK))
        return (
            os.path.basename(path) in (".git", "site-packages")
            or not os.access(path, os.R_OK | os.X_OK)
            or any(os.path.exists(f"{path}/{sign}") for sign in _SIGNS_OF_ENVIRONMENT)
        )

    def open_copy(self, folder: CopiedEntry, original: int) -> int:
        self._folders.append((folder.path, folder.status))
        self.stamps[folder.path] = ()
        return super().open_copy(folder, original)

    def copy_file(self, entry: CopiedEntry) -> None:
        source, name, status, destination, path = entry
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(name, dir_fd=source)
            leads_back = os.path.isabs(target) and paths.is_within(os.path.realpath(path), self._top)
            os.symlink(
                self._root_path + os.path.realpath(path) if leads_back else target, name, dir_fd=destination
            )
        else:
            super().copy_file(entry)
            os.chmod(name, status.st_mode & 0o777, dir_fd=destination)  # whatever the umask
        self.stamps[path] = ()
