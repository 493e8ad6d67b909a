"""Which access the sandbox has to each part of the files. Mounts or Landlock then carry it out."""

import contextlib
import os
import pwd
import sys
import tempfile
from collections.abc import Iterator
from enum import Enum, auto

from pytest_isolate._linux import host, paths
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.needs import Needs as Needs
from pytest_isolate._model.options import Policy
from pytest_isolate._sandbox import tool_variables
from pytest_isolate._sandbox.files import (
    git_queries,
    linked_tools,
    repository,
    secrets,
    system_folders,
    working_tree,
)
from pytest_isolate._sandbox.files.masks import Masks


class Access(Enum):
    READ = auto()  # the host's files, read-only
    WRITE = auto()  # the host's files, writable
    LAYER = auto()  # the host's files, under a throwaway layer
    SPLIT = auto()  # the same, pieced together because overlayfs refuses a folder with mounts beneath it
    PRIVATE = auto()  # an empty, writable folder of our own
    MEMORY = auto()  # the same, held in memory
    HIDE = auto()  # empty and read-only


OURS = (Access.PRIVATE, Access.MEMORY, Access.HIDE)
_CHANGEABLE = (Access.WRITE, Access.LAYER)
_FOLDER_VARIABLES = ("TMPDIR", "TEMP", "TMP", "PWD")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_resolver = paths.Resolver()
_real, _links = _resolver.real, _resolver.links


class Layout:
    """`places` maps real paths to their access. The nearest one above a path decides for it.

    A hidden file reads as empty, or as its text in `stand_ins`. The private home starts with `home_files`.
    """

    def __init__(self, policy: Policy, needs: Needs, temp_folder: str, outputs: list[str]) -> None:
        _resolver.refresh()
        self.project = _real(needs.project)
        self.is_imported = needs.is_imported
        self.homes = _home_folders()
        self._credentials = [
            *secrets.credentials(self.homes),
            *map(_real, tool_variables.logins()),
        ]
        self.places = {"/": Access.READ, "/dev": Access.PRIVATE, "/dev/shm": Access.MEMORY}
        self.notices: list[str] = []
        self.links: dict[str, str] = {}
        self.hidden: list[str] = []
        self.protected: list[str] = []
        self.stand_ins: dict[str, str] = {}
        self.home_files: dict[str, str] = {}
        self._needed: set[str] = set()
        self._git_folders: list[str] = []
        self._of_variables: list[str] = []
        self._made = [_real(path) for path, is_made in needs.fixture_paths if is_made]
        self.write = [_real(path) for path in policy.write]
        self.revealed = [_real(path) for path in policy.read]

        if self.project in self.homes:
            self.notices.append("the project is the home folder, so tests can read most of it")
        self.temp_folders = [*map(_real, ("/tmp", "/var/tmp", temp_folder)), "/dev/shm"]
        for folder in (*self.temp_folders, *map(_real, ("/run", "/var/run")), *self.homes):
            if os.path.isdir(folder) and folder not in self.revealed:
                self.places.setdefault(folder, Access.PRIVATE)
        for name in _FOLDER_VARIABLES:
            if os.path.isabs(given := os.environ.get(name, "")):
                self.links |= _links(given)
        for given in (needs.project, *_given_homes(), os.path.abspath(tempfile.gettempdir())):
            self.links |= _links(given)
        self._closed: list[str] = []
        self._close_all_but_the_system(needs)
        self._add_working_folders()
        self._add_layers(policy)
        self._open_the_way_for_root()
        for device in _DEVICES:
            self._keep_readable(f"/dev/{device}")
        for path in sorted({*needs.readable, *_runtime_paths(policy.network == "host")}):
            # The tree's own symlinks reveal nothing, but for the Python of a virtual environment in it.
            if not (needs.is_unread and paths.link_within(path, self.project)) or _is_python(path):
                self._keep_readable(path)
        self._add_linked_tools(needs)
        self.is_below_repository = False
        if not needs.is_imported:
            git_queries.forget()
        if not needs.is_unread:
            self._add_paths_of_variables()
        around = self._add_repository(needs)
        for path in outputs:
            self.links |= _links(path)
        for folder in sorted({os.path.dirname(_real(path)) for path in outputs} - {"/"}):
            self._make_room_for_outputs(folder)
        self._reveal(policy)
        self._add_writable(policy)
        self._add_fixture_paths(needs)
        # Last, as what is in a folder only needs hiding once that folder is visible.
        self._hide_secrets(policy, needs, around)
        if around:
            self._hide_ignored(around, outputs)
        self._hide_named(policy)
        self._reveal(policy)
        self._merge_files_into_writable_folders()
        self._protect(policy, needs)
        if not needs.is_unread:
            self._add_git_identity()

    def access(self, path: str) -> Access:
        return self.places[self.place_of(path)]

    def place_of(self, path: str) -> str:
        return paths.nearest(path, self.places) or "/"

    def hide(self, path: str) -> None:
        if os.path.lexists(path) and self.access(path) not in OURS:
            self.places[path] = Access.HIDE

    def hide_host_sockets(self) -> None:
        """A read-only mount does not stop connect()."""
        for path in map(os.path.realpath, host.socket_paths()):
            if path not in self.revealed and path not in self.write and not os.path.isdir(path):
                self.hide(path)

    def _close_all_but_the_system(self, needs: Needs) -> None:
        """The caller's folder and that of the tree's neighbours are closed even within the system's."""
        if needs.caller_folder is None:
            return
        prefixes = [_real(path) for path in (sys.prefix, sys.base_prefix, *needs.readable)]
        self._closed = [
            folder
            for folder in (_real(needs.caller_folder), os.path.dirname(self.project))
            if not paths.is_within_any(folder, (self.project, *self.revealed, *self.write))
            and not system_folders.is_needed(folder, prefixes)
        ]
        for path in (*system_folders.others(), *filter(os.path.isdir, self._closed)):
            if self.access(path) is Access.READ and not paths.is_within_any(path, self.revealed):
                self.places[path] = Access.PRIVATE if os.path.isdir(path) else Access.HIDE
        self.links |= _links("/var/run")
        for path in system_folders.DATA:
            self._keep_readable(path)

    def _add_working_folders(self) -> None:
        here = os.getcwd()
        if self.project != "/":
            self.places[self.project] = Access.LAYER
        if not paths.is_within_any(here, ("/proc", "/sys")) and self.access(here) is not Access.LAYER:
            self.places.setdefault(here, Access.LAYER)

    def _add_layers(self, policy: Policy) -> None:
        for given in policy.layer:
            real = _real(given)
            if real == "/" or not os.path.isdir(real):
                raise BadValue(f"--isolate-layer={given} must be a folder that exists, other than /")
            self.links |= _links(given)
            if self.access(real) is not Access.LAYER:
                self.places[real] = Access.LAYER

    def _open_the_way_for_root(self) -> None:
        """Without capabilities, root cannot cross another user's closed folder, so ours stands in."""
        if os.geteuid() == 0:
            for folder in {*paths.ancestors(self.project), *paths.ancestors(_real(sys.prefix))}:
                status = os.stat(folder)
                if status.st_uid and not status.st_mode & 0o001:
                    self.places.setdefault(folder, Access.PRIVATE)

    def _holds_secrets(self, path: str) -> bool:
        real = _real(path)
        return secrets.is_secret(real) or paths.is_within_any(real, self._credentials)

    def _is_shared_folder(self, path: str) -> bool:
        """Whether it is, or lies above, the home folder or a temp folder."""
        return any(paths.is_within(folder, path) for folder in (*self.homes, *self.temp_folders))

    def _add_paths_of_variables(self) -> None:
        caches = [*tool_variables.caches()]
        for path in (*tool_variables.read_paths(), *caches):
            real = _real(path)
            if not (self._is_shared_folder(real) or real in self._credentials or secrets.is_secret(real)):
                self._keep_readable(path)
                self._of_variables.append(real)
                if path in caches and self.access(real) is Access.READ:
                    self.places[real] = Access.LAYER

    def _add_git_identity(self) -> None:
        for home in self.homes[:1]:
            path = f"{home}/.gitconfig"
            is_ours = self.access(path) is Access.PRIVATE and path not in self.links
            if is_ours and (text := git_queries.personal_config(self.project)):
                self.home_files[path] = text

    def _add_linked_tools(self, needs: Needs) -> None:
        for path in sorted(
            set(linked_tools.needed_paths(self.project if needs.is_unread else None, _resolver))
        ):
            if not self._holds_secrets(path):
                self._keep_readable(path)

    def _add_repository(self, needs: Needs) -> working_tree.WorkingTree | None:
        """Returns the rest of the working tree, if that is shown."""
        found = repository.find(self.project, needs.is_unread, {*self.homes, *self.temp_folders})
        self.is_below_repository = found is not None and found.top != self.project
        # One around the tree has the caller's files and the neighbours' in its history.
        if found is None or needs.caller_folder:
            return None
        holds_home = any(paths.is_within(home, found.top) for home in self.homes)
        is_wanted = self.is_below_repository and not needs.is_unread and not holds_home
        around = working_tree.around(self.project, found.top) if is_wanted else None
        if around and len(around.ignored) <= working_tree.MAX_IGNORED and self.access(found.top) in OURS:
            self.places.setdefault(found.top, Access.READ)
            if os.path.isdir(own := f"{found.top}/.git") and not os.path.islink(own):
                self.places.setdefault(own, Access.PRIVATE)
        for path in repository.files_of_working_tree(self.project, found.top):
            self._keep_readable(path)
        for folder in found.folders:
            if not self._holds_secrets(folder):
                self.links |= _links(folder)
                self._git_folders.append(real := _real(folder))
                if self.access(real) in OURS:
                    for git_folder in repository.with_submodules(real):
                        self._add_git_folder(git_folder)
        return around

    def _add_git_folder(self, folder: str) -> None:
        for path in repository.needed_parts(folder):
            if _real(path) == path:
                self._keep_readable(path)
            elif os.path.islink(path):  # it may lead anywhere, so only the link is shown
                self.links[path] = os.readlink(path)

    def _reveal(self, policy: Policy) -> None:
        for path in policy.read:
            self._keep_readable(path, whole=True)

    def _keep_readable(self, path: str, whole: bool = False) -> None:
        if not os.path.exists(path):
            return
        real, links = _resolver.resolve(os.path.abspath(path))
        if ".." in path:  # which abspath resolves by the letter
            real = _real(path)
        self.links |= links
        self._needed.add(real)
        if self.access(real) not in OURS:
            return
        if not whole and any(paths.is_within(folder, real) for folder in self._closed):
            # It is on a search path, or is an environment, and holds much else.
            for entry in {*_runnable_entries(real), *system_folders.parts_of(real)}:
                if not (os.path.islink(entry) and os.path.dirname(_real(entry)) != real):
                    self._keep_readable(entry)
        elif real not in self.places or (whole and real not in self.hidden):
            self.places[real] = Access.READ
        elif self.places[real] is Access.PRIVATE:
            # `python -m pytest` in the home folder puts it on sys.path. That is no reason to show it all.
            for entry in _runnable_entries(real):
                self.places.setdefault(entry, Access.READ)

    def _make_room_for_outputs(self, folder: str) -> None:
        if self.access(folder) is Access.READ and not paths.is_within_any(folder, ("/proc", "/sys")):
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                self.places[folder] = Access.LAYER

    def _is_visible(self, path: str) -> bool:
        return self.access(path) not in OURS

    def _search(self, policy: Policy, around: working_tree.WorkingTree | None) -> Iterator[str]:
        """Only the start of each other folder that we show is searched, as it may be huge."""
        own = {tree for tree in (self.project, os.getcwd()) if self.places.get(tree) in _CHANGEABLE}
        unknown = around.unknown if around else []
        for tree in {*own, *unknown}:
            yield from secrets.search(tree)
        yield from filter(secrets.is_notable, (*unknown, *(around.ignored if around else ())))
        installed = [_real(path) for path in (sys.prefix, sys.base_prefix)]
        imported = {_real(path) for path in sys.path if not path.endswith("-packages")}
        others = {path for path in imported if not paths.is_within_any(path, installed)}
        others |= {*self.revealed, *self.write, *self._of_variables, *map(_real, policy.layer)}
        for tree in filter(self._is_visible, others):
            if not (paths.is_within_any(tree, (*own, *self._made)) or self._holds_secrets(tree)):
                yield from secrets.search(tree, max_entries=secrets.MAX_ENTRIES_ELSEWHERE)
        # python-dotenv and its kind search upwards until they find a file.
        for folder in filter(self._is_visible, paths.ancestors(self.project)):
            yield from secrets.search(folder, max_folders=1)
        yield from (f"{place}/.env" for place, access in self.places.items() if access is Access.READ)

    def _hide_secrets(self, policy: Policy, needs: Needs, around: working_tree.WorkingTree | None) -> None:
        named = {*self.revealed, *self.write}
        masks = Masks(needs, self._is_visible)
        masks.add(self._search(policy, around), self._git_folders, {*self.homes, *self.temp_folders})
        for path in sorted({*masks.hidden, *self._credentials} - named):
            self.hide(path)
        for path in (*masks.clean_configs, *named.intersection(masks.stand_ins)):
            self._keep_readable(path)
        self.stand_ins = {path: text for path, text in masks.stand_ins.items() if path not in named}
        self.places |= dict.fromkeys(self.stand_ins, Access.HIDE)

    def _hide_ignored(self, around: working_tree.WorkingTree, outputs: list[str]) -> None:
        """But not what the run needs, such as a virtual environment or a neighbour's compiled modules."""
        top = around.top
        opened = [os.getcwd(), *self.revealed, *self.write]
        if not self._is_visible(top) or paths.is_within_any(top, opened):
            return
        if len(around.ignored) > working_tree.MAX_IGNORED:
            self.notices.append(
                f"git ignores too many files in {top} for each to be hidden; use --isolate-hide"
            )
            return
        places = (place for place, access in self.places.items() if access in _CHANGEABLE)
        needed = {*self._needed, *places, *map(_real, outputs)}
        needed = {path for path in needed if path != top and paths.is_within(path, top)}
        above_needed = {folder for path in needed for folder in paths.ancestors(path)}
        for path in around.ignored:
            is_module = top in self._needed and path.endswith((".py", ".so", ".egg-info", "/__pycache__"))
            if is_module or paths.nearest(path, needed) or os.path.islink(path):
                continue
            if path not in above_needed:
                self.hide(path)
            elif not path.endswith("/node_modules"):  # whose packages need each other
                shown = [one for one in needed if paths.is_within(one, path) and self._is_visible(one)]
                self.places[path] = Access.PRIVATE
                for one in sorted(self._needed.intersection(shown)):
                    self._keep_readable(one)

    def _hide_named(self, policy: Policy) -> None:
        named = {*self.revealed, *self.write}
        for path in map(_real, policy.hide):
            if path in ("/", self.project):
                raise BadValue(f"--isolate-hide={path} would hide the project itself")
            beneath = list(self.places) if os.path.isdir(path) else self.places.keys() & {path}
            for place in [place for place in beneath if paths.is_within(place, path) and place not in named]:
                if self.places[place] is Access.READ or self.stand_ins.pop(place, None) is not None:
                    del self.places[place]
                elif self.places[place] is Access.LAYER and not paths.is_within(place, self.project):
                    self.places[place] = Access.PRIVATE
            self.hide(path)
        self.hidden = [
            path
            for path, access in self.places.items()
            if access is Access.HIDE and path not in self.stand_ins
        ]

    def _add_writable(self, policy: Policy) -> None:
        for given, real in zip(policy.write, self.write, strict=True):
            if real == "/":
                raise BadValue("--isolate-write=/ leaves no file guarded; use --isolate=process for that")
            if os.path.exists(real):
                self.links |= _links(given)
                self.places[real] = Access.WRITE
        for place, access in self.places.items():
            if access is Access.LAYER and paths.is_within_any(place, self.write):
                self.places[place] = Access.WRITE

    def _add_fixture_paths(self, needs: Needs) -> None:
        for path, is_made in sorted(needs.fixture_paths):
            real = _real(path)
            is_temporary = self.place_of(real) in self.temp_folders and not self._is_visible(real)
            if is_temporary and os.path.exists(real) and not self._is_shared_folder(real):
                self._keep_readable(path)
                if is_made and not paths.is_within(self.project, real):
                    self.places[real] = Access.WRITE

    def _merge_files_into_writable_folders(self) -> None:
        """A file that is a mount of its own could not be replaced or removed."""
        for path in filter(os.path.isfile, self.write):
            if self.places.get(path) is Access.WRITE and self.access(os.path.dirname(path)) is Access.WRITE:
                del self.places[path]

    def _protect(self, policy: Policy, needs: Needs) -> None:
        repositories = [os.path.join(folder, ".git") for folder in (self.project, *self.write)]
        for given in (*policy.protect, *filter(os.path.exists, (*repositories, *needs.config_files))):
            real = _real(given)
            self.protected.append(real)
            if not os.path.exists(real):
                if self.access(real) is Access.WRITE:
                    raise BadValue(f"--isolate-protect={given} does not exist; create it, even if empty")
                continue
            for place, access in self.places.items() if os.path.isdir(real) else ():
                if access in _CHANGEABLE and paths.is_within(place, real):
                    self.places[place] = Access.READ
            for path in (real, *_links(given)):
                if self.access(path) in _CHANGEABLE:
                    self.places[path] = Access.READ
                # A mount point cannot be renamed, so this keeps the path from being moved aside.
                for folder in paths.ancestors(path):
                    if self.access(folder) is Access.WRITE:
                        self.places[folder] = Access.WRITE


def _given_homes() -> list[str]:
    homes = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    return [home for home in homes if os.path.isabs(home)]


def _home_folders() -> list[str]:
    real = map(_real, _given_homes())
    return [home for home in dict.fromkeys(real) if home != "/"]


def _is_python(path: str) -> bool:
    folder, name = os.path.split(_real(path))
    return name.startswith("python") and os.path.basename(folder) == "bin" and os.path.isfile(path)


def _runtime_paths(host_network: bool) -> Iterator[str]:
    """The interpreter, and wherever it finds modules, programs and libraries."""
    yield from (sys.executable, sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix)
    yield from map(os.path.abspath, sys.path)
    yield os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    for name in ("PATH", "LD_LIBRARY_PATH", "COVERAGE_RCFILE", "COVERAGE_PROCESS_START"):
        for path in filter(os.path.isabs, os.environ.get(name, "").split(os.pathsep)):
            # The shims of pyenv and its kind run programs from their parent folder.
            yield os.path.dirname(path) if os.path.basename(path) == "shims" else path
    for folder in set(os.environ.get("PATH", "").split(os.pathsep)):
        # The programs of a virtual environment need all of it, and the Python that it was made from.
        python = f"{folder}/python"
        if os.path.isabs(folder) and os.path.exists(f"{folder}/../pyvenv.cfg") and _is_python(python):
            yield from (
                os.path.dirname(folder),
                python,
                os.path.dirname(os.path.dirname(_real(python))),
            )
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for path in getattr(module, "MAPPING", {}).values():
                yield from (path, f"{path}.py")
    if host_network:
        yield "/etc/resolv.conf"


def _runnable_entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_dir(follow_symlinks=False):
                if os.path.exists(f"{entry.path}/__init__.py"):
                    yield entry.path
            elif entry.is_file(follow_symlinks=False) and (
                entry.name.endswith(".py") or entry.stat().st_mode & 0o111
            ):
                yield entry.path
