"""Repeating a call that a signal interrupted while it waited for the broker.

Python installs handlers without SA_RESTART, and does not expect EINTR from calls that never block.
Such a call has had no effect yet. `os` and `socket` stay as they are until the project handles a signal.
Where no call on a file waits, `os` is left alone.
"""

import _imp
import errno
import functools
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from pytest_isolate._protocol.layer_link import LAYER

_FILE_CALLS = """
    chmod chown lchown link mkdir remove rename replace rmdir symlink truncate unlink utime
    removexattr setxattr
"""
_RESOLVER_CALLS = ("getaddrinfo", "gethostbyaddr", "gethostbyname", "gethostbyname_ex", "getnameinfo")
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
                if name in originals and os_names[name] is originals[name]:
                    os_names[name] = _Repeating(originals[name])
            _prepare_sockets_and_imports()
        return set_handler(number, handler)

    module.signal = set_handler_and_prepare


def _prepare_sockets_and_imports() -> None:
    for name in {"connect", "connect_ex"} - vars(_SOCKET_CLASS).keys():
        setattr(_SOCKET_CLASS, name, _repeating_connection(getattr(_SOCKET_CLASS, name)))
    for name in {"bind", "listen"} - vars(_SOCKET_CLASS).keys() | {"__init__"}:
        setattr(_SOCKET_CLASS, name, _repeating_method(getattr(_SOCKET_CLASS, name)))
    for module in (sys.modules["_socket"], socket):
        for name in _RESOLVER_CALLS:
            # Not the one that is written in Python, or what a test has put there.
            if getattr(getattr(module, name), "__module__", "") == "_socket":
                setattr(module, name, _uninterrupted(getattr(module, name)))
    if LAYER.do_file_calls_wait:
        _imp.create_dynamic = _repeating_import(_imp.create_dynamic)


def _repeating_method(method: Callable[..., object]) -> Callable[..., object]:
    repeating = _Repeating(method)
    return functools.wraps(method)(lambda *arguments, **keywords: repeating(*arguments, **keywords))


def _repeating_import(load: Callable[..., Any]) -> Callable[..., Any]:
    def repeating(*arguments: object) -> Any:
        __tracebackhide__ = True
        while True:
            try:
                return load(*arguments)
            except ImportError as error:  # dlopen gives only a text
                if not str(error).endswith(os.strerror(errno.EINTR)):
                    raise

    return repeating


def _uninterrupted(look_up: Callable[..., object]) -> Callable[..., object]:
    """libc takes a hosts file that it could not open for an empty one. No handler runs in there anyway."""

    @functools.wraps(look_up)
    def uninterrupted(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {*_ENDING_SIGNALS})
            return look_up(*arguments, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return uninterrupted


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
