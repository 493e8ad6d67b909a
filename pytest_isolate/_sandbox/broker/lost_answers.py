"""Keeping the answer to a call that a signal has cancelled, so that its repetition is not carried out again.

Before Linux 5.19 a signal cancels a call even after the broker has acted on it. The kernel, libc or Python
then makes the same call again (seccomp_unotify(2), "Caveats regarding blocking system calls").
"""

import _thread
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from pytest_isolate._linux.notifications import Call
from pytest_isolate._linux.unpatched import os, time

_Answer = TypeVar("_Answer")
_KEPT_SECONDS = 10
# The calls that go differently a second time. Of their first arguments, each `p` is a path, `i` a number.
_ARGUMENTS = {
    **dict.fromkeys(("unlink", "rmdir"), "p"),
    **dict.fromkeys(("open", "creat", "mkdir", "mknod"), "pi"),
    **dict.fromkeys(("openat", "mkdirat", "mknodat", "unlinkat"), "ipi"),
    **dict.fromkeys(("symlink", "link", "rename"), "pp"),
    **dict.fromkeys(("linkat", "renameat", "renameat2"), "ipip"),
    "symlinkat": "pip",
    "socket": "iii",
}


class _Signature(NamedTuple):
    """By content, as a repeated path may lie at another address."""

    thread: int
    name: str
    arguments: tuple[int | str, ...]


def _signature(call: Call) -> _Signature | None:
    try:
        arguments = tuple(
            call.read_path(call.arguments[position]) if kind == "p" else call.integer(position)
            for position, kind in enumerate(_ARGUMENTS[call.name])
        )
    except (KeyError, OSError):
        return None
    return _Signature(call.pid, call.name, arguments)


class LostAnswers(Generic[_Answer]):
    """`discard` releases an answer that nobody came back for."""

    def __init__(self, discard: Callable[[_Answer], None]) -> None:
        self._discard, self._own_thread = discard, _thread.get_ident()
        self._kept: dict[_Signature, tuple[_Answer, float]] = {}

    def keep(self, call: Call, answer: _Answer) -> None:
        # Other threads open named pipes, and an end that we held would keep the other end waiting.
        if (signature := _signature(call)) and _thread.get_ident() == self._own_thread:
            self._kept[signature] = answer, time.monotonic() + _KEPT_SECONDS
        else:
            self._discard(answer)

    def take(self, call: Call) -> _Answer | None:
        """A thread that goes on to another call on the same path has given up the first."""
        if not self._kept or (signature := _signature(call)) is None:
            return None
        paths = {one for one in signature.arguments if isinstance(one, str)}
        for earlier, (answer, deadline) in list(self._kept.items()):
            is_given_up = earlier.thread == call.pid and not paths.isdisjoint(earlier.arguments)
            has_ended = not os.access(f"/proc/{earlier.thread}", os.F_OK)
            if has_ended or deadline < time.monotonic() or (is_given_up and earlier != signature):
                del self._kept[earlier]
                self._discard(answer)
        return self._kept.pop(signature)[0] if signature in self._kept else None
