"""Watching a built-in function that raises no audit event."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any


class StandIn:
    """Passes for a function of `os`. A plain wrapper would bind as a method, and not be in `supports_fd`.

    `on_result` gets the path and the result of each call that returns.
    """

    __slots__ = ("__dict__", "__weakref__", "_function", "_on_result")

    def __init__(self, function: Callable[..., Any], on_result: Callable[[object, Any], None]) -> None:
        self._function, self._on_result = function, on_result
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        try:
            result = self._function(*arguments, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        if keywords.get("dir_fd") is None:
            self._on_result(arguments[0] if arguments else keywords["path"], result)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (f"os:{self._function.__name__}",)
