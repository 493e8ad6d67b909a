"""Repeating a call that a signal interrupted while it waited for the broker.

Python installs handlers without SA_RESTART, and does not expect EINTR from calls that never block.
Such a call has had no effect yet. `os` and `socket` stay as they are until the project handles a signal.
Where no call on a file waits, `os` is left alone.
"""

import errno
import functools
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from pytest_isolate._protocol.layer_link import LAYER

_FILE_CALLS = "chmod link mkdir remove rename replace rmdir symlink truncate unlink"
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ENDING_PACKAGES = ("pytest_isolate", "pytest_timeout")
_SOCKET_CLASS: Any = socket.socket


class _Repeating:
    """Like the built-in function, it does not bind as a method, can be pickled, and is in os.supports_fd."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        while True:
            try:
                return self._function(*arguments, **keywords)
            except InterruptedError:
                pass

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)


def repeat_once_signals_are_handled() -> None:
    module: Any = sys.modules["_signal"]
    set_handler, os_names = module.signal, vars(sys.modules["os"])

    @functools.wraps(set_handler)
    def set_handler_and_prepare(number: int, handler: object) -> object:
        __tracebackhide__ = True
        is_ending = number in _ENDING_SIGNALS or str(getattr(handler, "__module__", "")).startswith(
            _ENDING_PACKAGES
        )
        if callable(handler) and not is_ending and module.signal is set_handler_and_prepare:
            module.signal = set_handler
            # What a test has patched will be put back, and is no concern of ours.
            originals = vars(sys.modules["posix"])
            for name in _FILE_CALLS.split() if LAYER.do_file_calls_wait else ():
                if os_names[name] is originals[name]:
                    os_names[name] = _Repeating(originals[name])
            for name in {"connect", "connect_ex"} - vars(_SOCKET_CLASS).keys():
                setattr(_SOCKET_CLASS, name, _repeating_connection(getattr(_SOCKET_CLASS, name)))
        return set_handler(number, handler)

    module.signal = set_handler_and_prepare


def _repeating_connection(connect: Callable[[socket.socket, object], int | None]) -> Callable[..., object]:
    @functools.wraps(connect)
    def repeating(client: socket.socket, address: object) -> int | None:
        __tracebackhide__ = True
        while True:
            try:
                code = connect(client, address)
            except InterruptedError:
                continue
            # Python takes it that an interrupted connection goes on, and so reports one that never began.
            if code != errno.EINTR and (code or _has_begun(client)):
                return code

    return repeating


def _has_begun(client: socket.socket) -> bool:
    if client.family in (socket.AF_INET, socket.AF_INET6) and client.getsockname()[1] == 0:
        return False
    if client.family == socket.AF_UNIX:
        try:
            client.getpeername()
        except OSError:
            return False
    return True
