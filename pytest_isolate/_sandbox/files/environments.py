"""What the programs of a command need in order to run: their Python environments and installations."""

import ast
import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence

from pytest_isolate._linux import paths
from pytest_isolate._model import commands

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONHOME")
_MAX_READ_CHARACTERS = 2**20


def find_program(name: str, variables: Mapping[str, str]) -> str | None:
    found = shutil.which(name, path=variables.get("PATH", os.defpath))
    return found and os.path.abspath(found)


def needed_paths(command: Sequence[str], variables: Mapping[str, str], tree: str) -> set[str]:
    """`variables` are those that the command gets. No file of the tree is believed."""
    needed = {
        os.path.normpath(path)
        for name in _SEARCH_PATHS
        for path in variables.get(name, "").split(os.pathsep)
        if os.path.isabs(path)
    }
    words = {word for words in commands.command_lines(command) for word in words if os.path.isabs(word)}
    programs = {word for word in words if _is_environment(_prefix_of(word))}
    if program := find_program(command[0], variables):
        programs |= {program, *_interpreter_of(program, tree)}
    folders = filter(os.path.isabs, variables.get("PATH", "").split(os.pathsep))
    prefixes = {*map(_prefix_of, programs), *(_prefix_of(f"{folder}/python") for folder in folders)}
    for program in programs:
        prefixes |= {_prefix_of(os.path.realpath(program))} if _is_trusted(program, tree) else set()
    for prefix in prefixes:
        needed.update(_installation(prefix, tree))
    user_base = variables.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    for packages in _site_packages(user_base, "python"):
        needed.update([packages, *_editable_installs(packages, tree)])
    return needed | programs


def _prefix_of(program: str) -> str:
    folder = os.path.dirname(os.path.normpath(program))
    return os.path.dirname(folder) if os.path.basename(folder) in ("bin", "condabin", "shims") else "/"


def _is_environment(prefix: str) -> bool:
    """One of venv's or conda's, or a Python of its own, as pyenv and uv install."""
    return prefix != "/" and any(map(os.path.lexists, _marks_of(prefix)))


def _marks_of(prefix: str) -> Iterator[str]:
    yield from (f"{prefix}/pyvenv.cfg", f"{prefix}/conda-meta")
    yield from (f"{folder}/os.py" for folder in _entries(f"{prefix}/lib", "py"))
    yield from (f"{folder}/bin/python" for folder in _entries(f"{prefix}/versions"))


def _site_packages(prefix: str, start: str) -> Iterator[str]:
    return filter(os.path.lexists, (f"{one}/site-packages" for one in _entries(f"{prefix}/lib", start)))


def _entries(folder: str, start: str = "") -> list[str]:
    """As the glob `start*`, which takes several times as long."""
    with contextlib.suppress(OSError):
        return [
            f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(start) and name[0] != "."
        ]
    return []


def _is_trusted(path: str, tree: str) -> bool:
    real, links = paths.resolve(os.path.join(os.getcwd(), path))
    return not any(paths.is_within(one, tree) for one in (real, *links))


def _installation(prefix: str, tree: str) -> Iterator[str]:
    if not _is_environment(prefix):
        # /opt/NAME/bin is how the hierarchy standard has a tool installed, with its other parts beside it.
        if prefix.startswith("/opt/") and os.path.isdir(f"{prefix}/lib"):
            yield prefix
        return
    yield prefix
    # A virtual environment needs the Python that it was made from, even one that lies in the tree.
    python = os.path.realpath(f"{prefix}/bin/python")
    bases = [_prefix_of(python)]
    if _is_trusted(prefix, tree):
        homes = re.findall(r"(?m)^home\s*=\s*(/.*\S)", _read(f"{prefix}/pyvenv.cfg", tree))
        bases += (_prefix_of(f"{home}/python") for home in homes)
        for packages in _site_packages(prefix, "py"):
            yield from _editable_installs(packages, tree)
    for base in filter(_is_environment, bases):
        yield from (base, f"{prefix}/bin/python")


def _interpreter_of(script: str, tree: str) -> list[str]:
    """pip writes a long path on the second line, for `sh` to execute."""
    return re.findall(r"""\A#!\s*(?:/bin/sh\n'''exec' ["']?)?(/[^\s"']+)""", _read(script, tree, 1024))


def _editable_installs(packages: str, tree: str) -> Iterator[str]:
    for file in _entries(packages):
        if file.endswith(".pth"):
            for line in re.findall(r"(?m)^(?:\.\.)?/.*\S", _read(file, tree)):
                yield os.path.normpath(os.path.join(packages, line))
        elif file.endswith("_finder.py") and file.startswith(f"{packages}/__editable___"):
            for mapping in re.findall(r"(?m)^MAPPING\b[^=]*= (\{.*\})", _read(file, tree)):
                with contextlib.suppress(ValueError, SyntaxError):
                    for path in ast.literal_eval(mapping).values():
                        yield from (path, f"{path}.py")


def _read(path: str, tree: str, characters: int = _MAX_READ_CHARACTERS) -> str:
    if os.path.isfile(path) and _is_trusted(path, tree):
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read(characters).replace("\0", "")
    return ""
