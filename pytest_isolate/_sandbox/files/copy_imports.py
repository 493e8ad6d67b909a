"""Leading a Python's imports of the project into its copy.

This file is also the `sitecustomize` of each Python that starts in the sandbox, which may be an old one
without this package. So it imports nothing of ours.
"""

from __future__ import annotations

import _imp
import gc
import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # importing typing would slow the start of every subprocess
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any


class PathMap:
    """A path in `top` has its copy at `root` + path, unless it lies in one of the `shared` places.

    It serves imports within tests, which may have faked or forbidden what `os` and `os.path` have.
    """

    read_link, access = os.readlink, os.access

    def __init__(self, root: str, top: str, shared: Collection[str]) -> None:
        self.root, self.top, self.shared = root, top, shared

    def to_copy(self, path: str) -> str:
        """Any other path comes back as it is."""
        place = real = self._resolved(path) if path.startswith("/") else ""
        while len(place) > len(self.top) and place not in self.shared:
            place = place.rpartition("/")[0]
        return self.root + real if place == self.top else path

    def _resolved(self, path: str, links_left: int = 40) -> str:
        real, names = "", [name for name in path.split("/") if name not in ("", ".")]
        for position, name in enumerate(names, 1):
            folder, real = real, real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
            try:
                target = PathMap.read_link(real)
            except (OSError, ValueError):
                continue
            onward = "/".join(["" if target.startswith("/") else folder, target, *names[position:]])
            return self._resolved(onward, links_left - 1) if links_left else path
        return real


def redirect(paths: PathMap) -> None:
    def find_in_copy(entry: str) -> Any:
        """For entries that join sys.path later, and the folders of namespace packages."""
        moved = paths.to_copy(entry)
        for hook in sys.path_hooks if moved != entry else ():
            try:
                return hook(moved)
            except ImportError:
                continue
        raise ImportError("not a folder of the project")

    sys.path[:] = [paths.to_copy(entry) if isinstance(entry, str) else entry for entry in sys.path]
    sys.path_hooks.insert(0, find_in_copy)
    sys.path_importer_cache.clear()
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and not finder.__module__.startswith("_frozen_importlib"):
            _redirect_finder(finder, paths)
    _move_loaded_modules(paths)


def _move_loaded_modules(paths: PathMap) -> None:
    """Such as a project's own plugin. Tools compare a module's paths with its code's, so all have to move."""
    moved = {}
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        file = names.get("__file__")
        if (
            isinstance(file, str)
            and file.startswith(f"{paths.top}/")
            and (copy := paths.to_copy(file)) != file
        ):
            moved[file] = copy
            # Its file, and the paths that it has made from that.
            names.update({name: paths.to_copy(one) for name, one in names.items() if type(one) is str})
            for entries in (one for one in names.values() if type(one) is list):
                entries[:] = [paths.to_copy(one) if type(one) is str else one for one in entries]
            for holder, name in ((names.get("__spec__"), "origin"), (names.get("__loader__"), "path")):
                if getattr(holder, name, None) == file:
                    setattr(holder, name, copy)
    for one in gc.get_objects() if moved else ():
        if type(one) is type(redirect) and one.__code__.co_filename in moved:
            vars(_imp)["_fix_co_filename"](one.__code__, moved[one.__code__.co_filename])  # as importlib does


def _redirect_finder(finder: Any, paths: PathMap) -> None:
    """An editable install may have a finder of its own, which knows the project's files by their paths."""
    original = finder.find_spec

    def find_spec(name: str, *arguments: Any, **keywords: Any) -> Any:
        spec = original(name, *arguments, **keywords)
        moved = spec and spec.has_location and paths.to_copy(spec.origin)
        if not moved or moved == spec.origin:
            return spec
        folders = spec.submodule_search_locations
        if not PathMap.access(moved, 0):  # a module may have become a package, or the reverse
            return machinery.PathFinder.find_spec(name, [moved.rsplit("/", 2 if folders else 1)[0]])
        from importlib.util import spec_from_file_location

        folders = folders and [paths.to_copy(folder) for folder in folders]
        return spec_from_file_location(name, moved, submodule_search_locations=folders)

    try:  # noqa: SIM105, as contextlib is one more import
        finder.find_spec = find_spec
    except AttributeError:
        pass


def start(root: str, top: str, shared: Collection[str]) -> None:
    """As `sitecustomize`. It then gives way to the one that it has shadowed."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    redirect(PathMap(root, top, shared))
    if machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        __import__(__name__)
