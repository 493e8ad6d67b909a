"""What the warm process imports. It is outside the walls, so it imports nothing of the tree."""

import contextlib
import importlib
import importlib.machinery
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pytest_isolate
from pytest_isolate._linux import descriptors, paths, processes
from pytest_isolate._model.errors import BadValue, Unavailable
from pytest_isolate._pytest_api import loaded_modules

_SUPERVISOR_PACKAGES = ("_model", "_linux", "_protocol", "_sandbox", "_supervisor")
_DEPENDENCIES = ("psutil", "jeepney.io.blocking")
# pytest imports these only once it runs.
_LATER_IN_PYTEST = ("faulthandler", "pdb", "runpy", "_pytest._argcomplete", "unittest.case")
_NO_REWRITE = "PYTEST_DONT_REWRITE"
_THREAD_EXIT_SECONDS = 0.2
_WORKING_FOLDER = "/proc/self/cwd"


class Tree:
    """The project, less a virtual environment that it holds."""

    def __init__(self, top: str) -> None:
        self.top = os.path.realpath(top)
        prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
        self._environments = [f"{one}/lib" for one in prefixes if paths.is_within(one, self.top)]

    def holds(self, path: str) -> bool:
        real = os.path.realpath(path)
        return paths.is_within(real, self.top) and not paths.is_within_any(real, self._environments)


class _Guard:
    """The first finder, which lets no other load a module of the tree."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(self, name: str, *arguments: Any) -> importlib.machinery.ModuleSpec | None:
        specs = (finder.find_spec(name, *arguments) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and name.partition(".")[0] != pytest_isolate.__name__:
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations
            if any(self._tree.holds(str(place)) for place in places or ()):
                raise _OfTheTree(name)
        return spec


class _OfTheTree(BaseException):
    """No ImportError, which a library would take to mean that an optional module is not installed."""


@contextlib.contextmanager
def guarded(tree: Tree) -> Iterator[None]:
    sys.meta_path.insert(0, guard := _Guard(tree))
    try:
        yield
    except _OfTheTree as error:
        raise BadValue(f"{error} is a module of the tree, which a candidate may change") from None
    finally:
        sys.meta_path.remove(guard)


def load_pytest(tree: Tree) -> None:
    with guarded(tree):
        importlib.import_module("pytest")
        builtin = [f"_pytest.{name}" for name in sys.modules["_pytest.config"].default_plugins]
        for name in (*builtin, *_LATER_IN_PYTEST):
            importlib.import_module(name)
    ours = [name for name in sys.modules if name.partition(".")[0] == pytest_isolate.__name__]
    for name in sys.modules.keys() - {"__main__", *ours}:
        if (file := file_of(name)) and tree.holds(file):
            raise BadValue(f"the interpreter imports {name}, a module of the tree, as it starts")


def preload(name: str, tree: Tree) -> None:
    """Raises BadValue for a module that a job would not find as its import left it."""
    open_before = descriptors.listing()
    top = name.partition(".")[0]
    try:
        with guarded(tree), _in_each_jobs_folder():
            importlib.import_module(name)
    except BadValue as error:
        raise BadValue(f"cannot preload {name}: {error}") from None
    except (Exception, SystemExit) as error:
        is_own = importlib.machinery.PathFinder.find_spec(top, [tree.top, f"{tree.top}/src"])
        why = f"{top} is a module of the tree, which a candidate may change" if is_own else repr(error)
        raise BadValue(f"cannot preload {name}: {why}") from None
    if _has_threads_after_a_fork():
        raise BadValue(f"cannot preload {name}: it starts a thread, which a fork would lose")
    if descriptors.listing() - open_before or processes.children():
        raise BadValue(f"cannot preload {name}: it opens a file or starts a process, which jobs would share")


@contextlib.contextmanager
def _in_each_jobs_folder() -> Iterator[None]:
    """A module may note the working folder as it is imported, as Hypothesis does for its database."""
    getcwd, is_importing = os.getcwd, os.path.isdir(_WORKING_FOLDER)
    os.getcwd = lambda: _WORKING_FOLDER if is_importing else getcwd()
    try:
        yield
    finally:
        os.getcwd, is_importing = getcwd, False  # the module may have kept the function


def _has_threads_after_a_fork() -> bool:
    """A library may end its threads in a fork handler, as OpenBLAS does."""
    if len(processes.thread_ids()) == 1:
        return False
    if not (pid := processes.fork()):
        processes.exit_now(0)
    processes.reap(pid)
    return not processes.wait_until(lambda: len(processes.thread_ids()) == 1, _THREAD_EXIT_SECONDS)


def load_supervisor(tree: Tree, lent: Sequence[str]) -> set[str]:
    """Returns the top-level modules that are not the environment's own, which jobs must not find."""
    from pytest_isolate._linux import seccomp

    own_path, before = sys.path[:], set(sys.modules)
    sys.path += [folder for folder in lent if folder not in own_path]
    try:
        with guarded(tree) if "pytest" in before else contextlib.nullcontext():
            with contextlib.suppress(Unavailable):
                seccomp.prepare()
            for name in (*_DEPENDENCIES, *_modules_of(_SUPERVISOR_PACKAGES)):
                with contextlib.suppress(ImportError, AttributeError):  # it is for another platform
                    importlib.import_module(name)
    finally:
        sys.path[:] = own_path
    new = {name for name in sys.modules.keys() - before if "." not in name} - sys.stdlib_module_names
    return {name for name in {*new, pytest_isolate.__name__} if not _is_environments(name, tree)}


def _modules_of(packages: Sequence[str]) -> Iterator[str]:
    for package in packages:
        folder = os.path.join(pytest_isolate.__path__[0], package)
        yield from (one.name for one in pkgutil.walk_packages([folder], f"pytest_isolate.{package}."))


def _is_environments(name: str, tree: Tree) -> bool:
    """Whether a new interpreter would import the very file that is loaded."""
    spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    file = file_of(name)
    if not (spec and spec.origin and file):
        return False
    return os.path.realpath(spec.origin) == os.path.realpath(file) and not tree.holds(file)


def load_our_plugin() -> None:
    for name in ("startup", "joining"):
        importlib.import_module(f"pytest_isolate._plugin.{name}")
    sys.modules["pytest_isolate._pytest_api.pytest_private"].misfits()  # which caches what it finds


def exempt_plugins_from_rewriting() -> None:
    """pytest warns of a plugin's package that was imported before it could rewrite the asserts."""
    import importlib.metadata

    for entry in importlib.metadata.entry_points(group="pytest11"):
        files = (entry.dist.files if entry.dist else None) or ()
        for name in {entry.module, *(file.parts[0].removesuffix(".py") for file in files)}:
            if (module := sys.modules.get(name)) and _NO_REWRITE not in (module.__doc__ or ""):
                module.__doc__ = f"{module.__doc__ or ''}\n{_NO_REWRITE}"


def file_of(name: str) -> str | None:
    file = loaded_modules.namespace_of(sys.modules.get(name)).get("__file__")
    return file if isinstance(file, str) else None
