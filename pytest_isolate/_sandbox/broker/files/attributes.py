"""The system calls that change a file's mode, owner, times, size or attributes.

Landlock does not cover these, so the broker makes the change itself, on the file that it has checked.
"""

import errno
import struct
from collections.abc import Callable, Sequence
from enum import Enum, auto

from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.seccomp import INT_MASK, WatchedCall, bits
from pytest_isolate._linux.unpatched import os, time
from pytest_isolate._sandbox.broker.dispatch import Answer
from pytest_isolate._sandbox.broker.files import lookup
from pytest_isolate._sandbox.broker.files.lookup import File
from pytest_isolate._sandbox.broker.files.operations import Operations, refusal
from pytest_isolate._sandbox.broker.files.zones import Zone

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_NOW, _OMIT = 2**30 - 1, 2**30 - 2
_MAX_ATTRIBUTE_BYTES = 65536
# What chattr and fsverity use: SETFLAGS and SETVERSION in both widths, FSSETXATTR and ENABLE_VERITY.
_FLAG_REQUESTS = (0x40086602, 0x40046602, 0x40087602, 0x40047602, 0x401C5820, 0x40806685)
# Callers know that most kernels lack these.
_TOO_NEW = ("setxattrat", "removexattrat", "file_setattr")


class _By(Enum):
    """How a call names its file."""

    PATH = auto()
    LINK = auto()  # a path whose last symlink is not followed
    DESCRIPTOR = auto()
    FOLDER_AND_PATH = auto()


# Takes the call, the file's handle, and the arguments after those that name the file.
_Change = Callable[[Call, str, Sequence[int]], None]


def _mode(call: Call, handle: str, values: Sequence[int]) -> None:
    os.chmod(handle, values[0] & 0o7777)


def _owner(call: Call, handle: str, values: Sequence[int]) -> None:
    is_narrow = call.word_size == 4 and call.name.endswith("chown")
    unchanged = 0xFFFF if is_narrow else INT_MASK
    os.chown(handle, *(-1 if value & unchanged == unchanged else value & unchanged for value in values[:2]))


def _size(call: Call, handle: str, values: Sequence[int]) -> None:
    if call.name == "truncate64":
        # ARM passes the two halves in an even and an odd register.
        low, high = values[:2] if os.uname().machine.endswith(("86", "86_64")) else values[1:3]
        size = high << 32 | low
    else:
        size = values[0]
    if size >= 2**63:
        raise refusal(errno.EINVAL)
    os.truncate(handle, size)


def _times(call: Call, handle: str, values: Sequence[int]) -> None:
    if not values[0]:
        return os.utime(handle)
    word = "q" if call.word_size == 8 or call.name.endswith("64") else "i"
    layout = f"={2 if call.name == 'utime' else 4}{word}"
    fields = struct.unpack(layout, call.read(values[0], struct.calcsize(layout)))
    if call.name == "utime":
        return os.utime(handle, (fields[0], fields[1]))
    unit, status = 1 if call.name.startswith("utimensat") else 1000, os.stat(handle)

    def nanoseconds(seconds: int, fraction: int, before: int) -> int:
        if unit == 1 and fraction in (_NOW, _OMIT):
            return time.time_ns() if fraction == _NOW else before
        if not 0 <= fraction * unit < 10**9:
            raise refusal(errno.EINVAL)
        return seconds * 10**9 + fraction * unit

    accessed = nanoseconds(fields[0], fields[1], status.st_atime_ns)
    return os.utime(handle, ns=(accessed, nanoseconds(fields[2], fields[3], status.st_mtime_ns)))


def _set_attribute(call: Call, handle: str, values: Sequence[int]) -> None:
    if values[2] > _MAX_ATTRIBUTE_BYTES:
        raise refusal(errno.E2BIG)
    os.setxattr(handle, call.read_path(values[0]), call.read(values[1], values[2]), values[3] & 0xFF)


def _remove_attribute(call: Call, handle: str, values: Sequence[int]) -> None:
    os.removexattr(handle, call.read_path(values[0]))


# For each call: its change, how it names the file, and the position of its AT_ flags.
_CALLS: dict[str, tuple[_Change, _By, int | None]] = {
    **{
        prefix + name: (change, naming, None)
        for name, change in (
            ("chown", _owner),
            ("chown32", _owner),
            ("setxattr", _set_attribute),
            ("removexattr", _remove_attribute),
        )
        for prefix, naming in (("", _By.PATH), ("l", _By.LINK), ("f", _By.DESCRIPTOR))
    },
    "fchownat": (_owner, _By.FOLDER_AND_PATH, 4),
    "chmod": (_mode, _By.PATH, None),
    "fchmod": (_mode, _By.DESCRIPTOR, None),
    "fchmodat": (_mode, _By.FOLDER_AND_PATH, None),
    "fchmodat2": (_mode, _By.FOLDER_AND_PATH, 3),
    **dict.fromkeys(("truncate", "truncate64"), (_size, _By.PATH, None)),
    **dict.fromkeys(("utime", "utimes"), (_times, _By.PATH, None)),
    "futimesat": (_times, _By.FOLDER_AND_PATH, None),
    **dict.fromkeys(("utimensat", "utimensat_time64"), (_times, _By.FOLDER_AND_PATH, 3)),
}


class Attributes:
    """A handler."""

    watches: Sequence[WatchedCall] = (
        *map(WatchedCall, (*_CALLS, *_TOO_NEW)),
        *(WatchedCall("ioctl", bits(1, INT_MASK, request)) for request in _FLAG_REQUESTS),
    )

    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    def answer(self, call: Call) -> Answer:
        if call.name in _TOO_NEW:
            raise refusal(errno.ENOSYS)
        if call.name == "ioctl":
            if call.arguments[1] & INT_MASK in _FLAG_REQUESTS:
                with _open_file(call) as file:
                    self._check(file)
            return None
        change, naming, flags_position = _CALLS[call.name]
        with _named_file(call, naming, call.integer(flags_position) if flags_position else 0) as file:
            values = call.arguments[2 if naming is _By.FOLDER_AND_PATH else 1 :]
            is_in_project = change is _mode and self._operations.zones.of(file.path) is Zone.PROJECT
            if is_in_project and file.status().mode & 0o7777 == values[0] & 0o7777:
                return 0  # as for `chmod +x` on a script that can be run already
            self._check(file)
            change(call, file.handle, values)
            self._operations.edits.note_change(file.status().identity)
        return 0

    def _check(self, file: File) -> None:
        status = file.status()
        is_deleted = not status.links and file.path.endswith(" (deleted)")
        has_no_name = is_deleted or not file.path.startswith("/")  # as a pipe
        if not has_no_name and not self._operations.admits_change(file.path, status):
            raise refusal()


def _open_file(call: Call) -> File:
    try:
        return File(lookup.as_seen_by(call, call.integer(0), ""))
    except FileNotFoundError:
        raise refusal(errno.EBADF) from None


def _named_file(call: Call, naming: _By, flags: int) -> File:
    if naming is _By.DESCRIPTOR:
        return _open_file(call)
    if naming is not _By.FOLDER_AND_PATH:
        return File(lookup.path_argument(call, None, 0), follow=naming is _By.PATH)
    if not call.arguments[1] and "utime" in call.name:
        return _open_file(call)
    if flags & _AT_EMPTY_PATH and not call.read_path(call.arguments[1]):
        return _open_file(call)
    return File(lookup.path_argument(call, 0, 1), follow=not flags & _AT_SYMLINK_NOFOLLOW)
