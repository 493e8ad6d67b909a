"""Programs that are symlinked into a PATH folder, as pipx, uv and npm install them."""

import contextlib
import os
import re
from collections.abc import Iterator

from pytest_isolate._linux import paths

# The distribution's hundreds of links stay within the system, and are slow to follow.
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_PARTS_OF_PREFIX = ("pyvenv.cfg", "bin", "lib", "lib64")
_NODE_PACKAGE = re.compile(r".*?/node_modules/(@[^/]+/)?[^/]+")


def needed_paths(unread_tree: str | None, resolver: paths.Resolver) -> Iterator[str]:
    """Each program, and the installation that it is part of."""
    for folder in dict.fromkeys(filter(os.path.isabs, os.environ.get("PATH", "").split(os.pathsep))):
        for link in () if folder in _SYSTEM_FOLDERS else _links_in(folder):
            if not (os.path.isfile(link) and os.access(link, os.X_OK)):
                continue
            program, links = resolver.resolve(link)
            if unread_tree and any(paths.is_within(path, unread_tree) for path in (program, *links)):
                continue
            yield link
            yield from _installation(program, resolver)


def _links_in(folder: str) -> list[str]:
    """One to a neighbour leads nowhere new."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        return [entry.path for entry in listing if entry.is_symlink() and "/" in os.readlink(entry)]
    return []


def _installation(program: str, resolver: paths.Resolver) -> Iterator[str]:
    folder, name = os.path.split(program)
    prefix = os.path.dirname(folder)
    if package := _NODE_PACKAGE.match(program):
        yield package[0]
    elif os.path.exists(f"{prefix}/pyvenv.cfg"):
        # Only these parts, as a project's own folder may be the environment.
        yield from (f"{prefix}/{part}" for part in _PARTS_OF_PREFIX)
        python = resolver.real(f"{folder}/python")
        if _is_python(*os.path.split(python)):
            yield from (f"{folder}/python", f"{os.path.dirname(os.path.dirname(python))}/lib")
    elif _is_python(folder, name):
        yield f"{prefix}/lib"


def _is_python(folder: str, name: str) -> bool:
    return name.startswith(("python", "pypy")) and os.path.basename(folder) == "bin"
