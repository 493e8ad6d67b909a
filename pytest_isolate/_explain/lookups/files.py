"""Seeing the paths that Python code opens, lists, looks for or hands to a program.

This slows every test, so only `suggest` does it.
"""

import contextlib
import errno
import functools
import genericpath
import os as public_os
import posixpath
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pytest_isolate._explain.lookups.callers import text_of
from pytest_isolate._explain.lookups.stand_ins import StandIn
from pytest_isolate._linux.unpatched import os
from pytest_isolate._pytest_api import stdlib_repair

# "replace" gives a file new contents, and "rename" puts another file in its place.
Use = Literal["read", "write", "append", "replace", "rename", "remove", "mkdir", "test", "stat", "argument"]
_PATH_MODULES = ("os", "pathlib", "genericpath", "posixpath", "glob", "shutil", "pytest_isolate")
_ASKING_FOR_STATUS = (
    "stat",
    "lstat",
    "getsize",
    "getmtime",
    "getatime",
    "getctime",
    "samefile",
    "owner",
    "group",
)
_MAX_WORDS = 200
_MAX_CHARACTERS = 4096


class Unwatched(str):
    """A path that we open ourselves."""


def _can_name_folder() -> bool:
    """For one that is too deep for the kernel to name, getcwd() would list every folder above it."""
    try:
        os.readlink("/proc/self/cwd")
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG
    return True


def watch(on_use: Callable[[str, Use], None]) -> None:
    """A check for existence counts if it finds something."""

    def tell(path: object, use: Use) -> None:
        try:
            if 0 < len(text := text_of(path)) < _MAX_CHARACTERS and (text[0] == "/" or _can_name_folder()):
                on_use(text, use)
        except Exception:
            pass  # it would be raised in the caller

    def on_open(path: object, mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            tell(path, "read")
        elif flags & os.O_DIRECTORY:  # for writing, only as a part of O_TMPFILE
            tell(f"{text_of(path)}/unnamed", "replace")
        # tempfile passes its folder to open(), with an opener that makes the file.
        elif mode is None or not _is_called_by("tempfile"):
            is_anew = flags & (os.O_TRUNC | os.O_EXCL)
            tell(path, "replace" if is_anew else "append" if flags & os.O_APPEND else "write")

    def tell_entry(path: object, folder: object, use: Use) -> None:
        """`folder` is the descriptor that a relative path starts from, or -1."""
        if folder == -1 or text_of(path).startswith("/"):
            tell(path, use)

    def on_rename(source: object, target: object, source_folder: object, target_folder: object) -> None:
        tell_entry(source, source_folder, "stat")
        tell_entry(source, source_folder, "remove")
        tell_entry(target, target_folder, "rename")

    def on_program(_: object, arguments: object, *__: object) -> None:
        for argument in arguments[:_MAX_WORDS] if type(arguments) is list else ():
            for word in text_of(argument)[:_MAX_CHARACTERS].split()[:_MAX_WORDS]:
                tell(word.rpartition("=")[2].strip("'\";"), "argument")

    handlers: dict[str, Callable[..., None]] = {
        "open": on_open,
        "os.listdir": lambda path: tell(path, "read"),
        "os.scandir": lambda path: tell(path, "read"),
        "os.mkdir": lambda path, *_: tell(path, "mkdir"),
        "os.rename": on_rename,
        "os.remove": lambda path, folder: tell_entry(path, folder, "remove"),
        "os.rmdir": lambda path, folder: tell_entry(path, folder, "remove"),
        "shutil.rmtree": lambda path, folder: tell_entry(path, -1 if folder is None else folder, "remove"),
        "os.chmod": lambda path, _, folder: tell_entry(path, folder, "write"),
        "os.utime": lambda path, _, __, folder: tell_entry(path, folder, "write"),
        "os.link": lambda _, path, __, folder: tell_entry(path, folder, "replace"),
        "os.symlink": lambda _, path, folder: tell_entry(path, folder, "replace"),
        "os.truncate": lambda path, _: tell(path, "write"),
        "sqlite3.connect": lambda path: tell(path, "write"),
        "subprocess.Popen": on_program,
    }

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            with contextlib.suppress(TypeError):  # anyone may raise an event of that name
                handlers[event](*arguments)

    sys.addaudithook(on_event)
    _watch_checks(tell)
    _watch_status(tell)


def _is_called_by(module: str) -> bool:
    try:
        return sys._getframe(3).f_globals.get("__name__") == module  # past the handler and the hook
    except (ValueError, RecursionError):
        return False


def _watch_checks(tell: Callable[[object, Use], None]) -> None:
    """These raise no audit event."""

    def on_access(path: object, is_allowed: bool) -> None:
        if is_allowed:
            tell(path, "test")

    stdlib_repair.replace_for_good(public_os, "access", StandIn(os.access, on_access))
    for name in ("exists", "lexists", "isfile", "isdir"):
        check = _telling(getattr(posixpath, name), tell)
        if hasattr(genericpath, name):
            setattr(genericpath, name, check)
        stdlib_repair.replace_for_good(posixpath, name, check)
    for name in ("exists", "is_file", "is_dir"):
        owner = next(kind for kind in Path.__mro__ if name in vars(kind))
        setattr(owner, name, _telling(vars(owner)[name], tell))


def _watch_status(tell: Callable[[object, Use], None]) -> None:
    def on_status(path: object, status: public_os.stat_result) -> None:
        with contextlib.suppress(ValueError, RecursionError):  # no Python code called it, or too much did
            if _is_status_wanted():
                tell(path, "test" if stat.S_ISDIR(status.st_mode) else "stat")

    for name in ("stat", "lstat"):
        stdlib_repair.replace_for_good(public_os, name, StandIn(getattr(os, name), on_status))


def _is_status_wanted() -> bool:
    """realpath() and its kind look at paths that they can do without."""
    frame, called = sys._getframe(3), "stat"  # past on_status and the stand-in
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _PATH_MODULES:
        frame, called = frame.f_back, frame.f_code.co_name
    return called in _ASKING_FOR_STATUS


def _telling(check: Callable[..., bool], tell: Callable[[object, Use], None]) -> Callable[..., bool]:
    @functools.wraps(check)
    def checking(*arguments: object, **keywords: object) -> bool:
        __tracebackhide__ = True
        if (found := check(*arguments, **keywords)) and arguments:
            tell(arguments[0], "test")
        return found

    return checking
