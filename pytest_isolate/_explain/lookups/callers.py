"""Telling what the project asks for from what a library merely probes."""

import contextlib
import inspect
import itertools
import posixpath
import sys
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from pytest_isolate._linux.unpatched import os

# Whatever these look up, they do it because the project told them to.
_READERS = frozenset(
    {
        *("dotenv", "pytest_dotenv", "decouple", "environ", "environs", "envparse", "pydantic_settings"),
        *("dynaconf", "configurations", "dj_database_url", "starlette", "omegaconf", "click", "typer"),
    }
)
_IMPORTING = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "tokenize")
_FILE_HELPERS = frozenset(
    {"os", "pathlib", "genericpath", "posixpath", "shutil", "glob", "codecs", "subprocess", "contextlib"}
)
_MAX_FRAMES = 60
_MAX_VALUES = 200


def absolute(path: str) -> str:
    whole = path if path.startswith("/") else f"{os.getcwd()}/{path}"
    return posixpath.normpath(whole) if "/." in whole or "//" in whole or whole.endswith("/") else whole


def text_of(path: object) -> str:
    """Empty for a descriptor, and for an object whose methods a test may be counting calls of."""
    if type(path) is bytes:
        return path.decode(sys.getfilesystemencoding(), "surrogateescape")
    return str(path) if type(path) is str or issubclass(type(path), PurePath) else ""


class Callers:
    """Each answer is the project's file and line, or None if the project did not ask."""

    def __init__(self, project: str) -> None:
        self._project = f"{project}/"
        self._standard_library = os.__file__.rpartition("/")[0] + "/"
        # tox and its kind test an installed copy of the project's packages.
        self._packages: set[str] = set()
        for folder in (project, f"{project}/src"):
            with contextlib.suppress(OSError):
                names = os.listdir(folder)
                self._packages |= {one for one in names if os.access(f"{folder}/{one}/__init__.py", os.F_OK)}

    def of_variable(self, name: str) -> str | None:
        return self._find(name, frozenset({"os", "collections"}))

    def of_path(self, path: str) -> str | None:
        return self._find(path, _FILE_HELPERS)

    def nearest(self) -> str | None:
        """The project's frame, whatever lies between."""
        frame: FrameType | None = sys._getframe()
        while frame and not self.is_projects(frame):
            frame = frame.f_back
        return frame and self.place(frame)

    def _find(self, subject: str, helpers: frozenset[str]) -> str | None:
        frame: FrameType | None = sys._getframe()
        library, reader = None, None
        for _ in range(_MAX_FRAMES):
            if frame is None or (package := _package(frame)) in _IMPORTING:
                break
            if self.is_projects(frame):
                is_asked = library is None or reader or _was_handed(library, subject)
                return self.place(frame) if is_asked else None
            if package == "os" and frame.f_code.co_name == "makedirs":
                break
            if package not in helpers and package != "pytest_isolate":
                # A reader's frame further out only shows that it runs a command or serves a request.
                if library is None and package in _READERS:
                    reader = package
                library = frame
            frame = frame.f_back
        return reader if reader == "pytest_dotenv" or reader == "dotenv" else None

    def outermost(self) -> FrameType | None:
        """The project's frame that pytest, or an import, has called."""
        found = None
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if _package(frame) in _IMPORTING or (found and _package(frame) == "pluggy"):
                break
            found = frame if self.is_projects(frame) else found
        return found

    def is_projects(self, frame: FrameType) -> bool:
        return self.is_own(frame.f_code.co_filename, _package(frame))

    def is_own(self, file: str, package: str) -> bool:
        if package == "pytest_isolate" or file.startswith("<"):
            return file.endswith(" condition>")  # as pytest names a mark's condition in a string
        if "-packages/" in file:
            return package in self._packages
        return not file.startswith(self._standard_library) and (
            file.startswith(self._project) or package != "__main__"
        )

    def place(self, frame: FrameType, line: int | None = None) -> str:
        return f"{frame.f_code.co_filename.removeprefix(self._project)}:{line or frame.f_lineno}"


def _module(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _was_handed(frame: FrameType, subject: str) -> bool:
    """Whether the call that left the project has the name or path among its arguments."""
    forms = f"${subject}", f"${{{subject}}}"
    if _module(frame) == "tempfile":  # it is given the folder, and chooses the name
        folder = absolute(subject).rpartition("/")[0]
        return any(text and absolute(text) == folder for text in _texts_handed(frame))
    return any(text == subject or forms[0] in text or forms[1] in text for text in _texts_handed(frame))


def _texts_handed(frame: FrameType) -> Iterator[str]:
    """Only plain containers are opened, as going through another might run its code or use it up."""
    code, variables = frame.f_code, frame.f_locals
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    values: list[Any] = [variables.get(name) for name in names]
    for value in values:
        if type(value) in (list, tuple, set, frozenset, dict):
            inner = value.values() if type(value) is dict else value
            values += itertools.islice(inner, max(0, _MAX_VALUES - len(values)))
        elif issubclass(type(value), str):
            yield str.__str__(value)
        elif issubclass(type(value), PurePath):
            yield str(value)
