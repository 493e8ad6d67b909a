"""Carrying out a layout with Landlock, which needs no privilege but can only grant."""

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping

from pytest_isolate._linux import libc, outer_filter, paths
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._sandbox.files.layout import Access

ABI_REFER, ABI_TRUNCATE, ABI_SCOPES, ABI_UNIX_SOCKETS = 2, 3, 6, 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_SOCKET, _MAKE_BLOCK, _MAKE_SYM = 1 << 6, 1 << 9, 1 << 11, 1 << 12
_REFER, _TRUNCATE, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 16
_FIRST_ABI_RIGHTS = _REFER - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1 << 0, 1 << 1

_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = (_FIRST_ABI_RIGHTS | _REFER | _TRUNCATE) & ~(_MAKE_CHAR | _MAKE_BLOCK)
# Listing is granted for a whole tree or not at all, and the root must be listable.
_RIGHTS = dict.fromkeys(Access, _READ_DIR) | {Access.READ: _READ, Access.LAYER: _READ, Access.WRITE: _WRITE}
_WRITABLE_DEVICES = ("null", "zero", "full", "tty", "ptmx", "pts")


def abi() -> int:
    outer_filter.require(*outer_filter.LANDLOCK_CALLS)
    try:
        return libc.landlock_abi()
    except OSError as error:
        raise Unavailable(
            f"Landlock is unavailable ({os.strerror(error.errno or 0)})",
            "use Linux 5.13 or newer, with landlock in the kernel's lsm= list, and no filter on its calls",
        ) from None


def rules(places: Mapping[str, Access], outputs: Iterable[str]) -> dict[str, int]:
    """The rights to grant on each path. `outputs` may be written but get no symlinks."""
    rights = {place: _RIGHTS[access] for place, access in places.items()}
    rights |= {f"/dev/{device}": _READ | _WRITE_FILE | _TRUNCATE for device in _WRITABLE_DEVICES}
    rights |= dict.fromkeys(outputs, _WRITE & ~_MAKE_SYM)
    # What all the places beneath a folder have in common is all that the folder itself may get.
    shared: dict[str, int] = {}
    for place, granted in rights.items():
        for folder in paths.ancestors(place):
            shared[folder] = shared.get(folder, granted) & granted
    found, waiting = {}, list(rights.items())
    while waiting:
        path, wanted = waiting.pop()
        found[path] = wanted & shared.get(path, wanted)
        if found[path] != wanted:
            with contextlib.suppress(OSError):
                waiting += [(entry.path, wanted) for entry in os.scandir(path) if entry.path not in rights]
    return found


def with_writes_in(granted: Mapping[str, int], roots: Iterable[str]) -> dict[str, int]:
    return {**granted, **dict.fromkeys(roots, _WRITE)}


def with_sockets_in(granted: Mapping[str, int], roots: Iterable[str]) -> dict[str, int]:
    return {**granted, **{root: granted.get(root, 0) | _MAKE_SOCKET for root in roots}}


def allows_reading(rights: int) -> bool:
    return rights & _READ == _READ


def allows_writing(rights: int) -> bool:
    return rights & _WRITE == _WRITE


def confine(granted: Mapping[str, int], sockets: Iterable[str], private_network: bool) -> None:
    """`sockets` may be connected to."""
    version = abi()
    handled = _FIRST_ABI_RIGHTS
    handled |= _REFER if version >= ABI_REFER else 0
    handled |= _TRUNCATE if version >= ABI_TRUNCATE else 0
    handled |= _RESOLVE_UNIX if version >= ABI_UNIX_SOCKETS and private_network else 0
    scopes = _SCOPE_SIGNALS | (_SCOPE_ABSTRACT_SOCKETS if private_network else 0)
    with _Ruleset(handled, scopes if version >= ABI_SCOPES else 0) as ruleset:
        for path, rights in granted.items():
            ruleset.grant(path, rights)
        for path in sockets:
            ruleset.grant(path, _RESOLVE_UNIX)


def forbid_outside_sockets(allowed: Iterable[str]) -> None:
    """Where the kernel can, close even the host sockets that were not there to be masked."""
    with contextlib.suppress(Unavailable):
        if abi() >= ABI_UNIX_SOCKETS:
            with _Ruleset(_RESOLVE_UNIX | _REFER, 0) as ruleset:
                # Any ruleset forbids moves between folders unless it grants them.
                ruleset.grant("/", _REFER)
                for path in allowed:
                    ruleset.grant(path, _RESOLVE_UNIX)


class _Ruleset:
    """Enforced at the end of its `with` block."""

    def __init__(self, handled: int, scopes: int) -> None:
        self._handled = handled
        self._descriptor = libc.landlock_ruleset(handled, scopes)

    def __enter__(self) -> "_Ruleset":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            libc.landlock_enforce(self._descriptor)
        os.close(self._descriptor)

    def grant(self, path: str, rights: int) -> None:
        try:
            # A rule on a symlink's target could reach into a hidden place.
            target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            return
        try:
            mode = os.fstat(target).st_mode
            rights &= self._handled if stat.S_ISDIR(mode) else self._handled & _FILE_RIGHTS
            if rights and not stat.S_ISLNK(mode):
                libc.landlock_grant(self._descriptor, target, rights)
        finally:
            os.close(target)
