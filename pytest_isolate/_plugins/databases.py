"""Django's and SQLAlchemy's connections. A child opens its own in place of each that is idle."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pytest_isolate._plugins import sqlite_files


class Connection(NamedTuple):
    """A busy one is in a transaction or checked out, so a child has to share it with the session."""

    driver: Any
    is_busy: bool
    forget: Callable[[], None]

    def _endpoint(self) -> Any:
        """For the usual drivers: their transport, their socket, or the connection itself."""
        inner = getattr(self.driver, "driver_connection", self.driver)
        return getattr(inner, "_transport", None) or getattr(inner, "_sock", inner)

    def descriptor(self) -> int | None:
        with contextlib.suppress(Exception):
            end = self._endpoint()
            return int((end.get_extra_info("socket") if hasattr(end, "get_extra_info") else end).fileno())
        return None

    def discard(self) -> None:
        """Or its pool, which cannot tell that it was cut off, would hand it out again."""
        with contextlib.suppress(Exception):
            self.driver.close()
        self.forget()


class Databases:
    def __init__(self) -> None:
        self._records: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inherited: list[object] = []
        self._session_pid = os.getpid()

    def look_for_pools(self) -> None:
        """SQLAlchemy lists its pools nowhere. This walks the heap, so call it only for a new socket."""
        if kind := getattr(sys.modules.get("sqlalchemy.pool.base"), "_ConnectionRecord", None):
            self._records |= (one for one in gc.get_referrers(kind) if type(one) is kind)

    def connections(self) -> Iterator[Connection]:
        """But for SQLite's, which a child keeps, and in memory has to."""
        for record in self._records:
            if (
                record.dbapi_connection is not None
                and record._ConnectionRecord__pool._dialect.name != "sqlite"
            ):
                yield Connection(
                    record.dbapi_connection,
                    record.fairy_ref is not None,
                    _unsetter(record, "dbapi_connection"),
                )
        for wrapper in _django_wrappers():
            if wrapper.connection is not None and wrapper.vendor != "sqlite":
                is_busy = wrapper.in_atomic_block or not wrapper.autocommit
                yield Connection(wrapper.connection, is_busy, _unsetter(wrapper, "connection"))

    def renew_in_child(self) -> None:
        """The inherited ones are kept, as closing one would tell the server to end the session's too."""
        sqlite_files.copy_busy_ones(self._session_pid)
        for connection in list(self.connections()):
            if not connection.is_busy:
                self._inherited.append(connection.driver)
                connection.forget()
        for wrapper in _django_wrappers():
            if wrapper.connection is None and (pools := getattr(wrapper, "_connection_pools", None)):
                # Oracle's are keyed by alias and user.
                own = [key for key in pools if (key[0] if isinstance(key, tuple) else key) == wrapper.alias]
                self._inherited += map(pools.pop, own)


def _unsetter(owner: object, attribute: str) -> Callable[[], None]:
    return lambda: setattr(owner, attribute, None)


def _django_wrappers() -> list[Any]:
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    # Until its settings have been read it has no connection, and reading them is the project's business.
    if handler is None or "settings" not in vars(handler):
        return []
    return [getattr(handler._connections, alias) for alias in handler if hasattr(handler._connections, alias)]
