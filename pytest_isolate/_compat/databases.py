"""Django's and SQLAlchemy's connections. A child opens its own in place of each that is idle."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Connection(NamedTuple):
    """A busy one is in a transaction or checked out, so a child has to share it with the session."""

    driver: Any
    is_busy: bool
    forget: Callable[[], None]

    def descriptor(self) -> int | None:
        """For the usual drivers."""
        inner = getattr(self.driver, "driver_connection", self.driver)
        transport = getattr(inner, "_transport", None)
        with contextlib.suppress(Exception):
            return int(
                (transport.get_extra_info("socket") if transport else getattr(inner, "_sock", inner)).fileno()
            )
        return None


class Databases:
    def __init__(self) -> None:
        self._records: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inherited: list[object] = []

    def look_for_pools(self) -> None:
        """SQLAlchemy lists its pools nowhere. This walks the heap, so call it only for a new socket."""
        if kind := getattr(sys.modules.get("sqlalchemy.pool.base"), "_ConnectionRecord", None):
            self._records |= (one for one in gc.get_referrers(kind) if type(one) is kind)

    def connections(self) -> Iterator[Connection]:
        """But for SQLite's, which work across a fork, and in memory have to."""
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
        for connection in list(self.connections()):
            if not connection.is_busy:
                self._inherited.append(connection.driver)
                connection.forget()
        for wrapper in _django_wrappers():
            if wrapper.connection is None and (pools := getattr(wrapper, "_connection_pools", None)):
                self._inherited.append(pools.pop(wrapper.alias, None))


def _unsetter(owner: object, attribute: str) -> Callable[[], None]:
    return lambda: setattr(owner, attribute, None)


def _django_wrappers() -> list[Any]:
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    # Until its settings have been read it has no connection, and reading them is the project's business.
    if handler is None or "settings" not in vars(handler):
        return []
    return [getattr(handler._connections, alias) for alias in handler if hasattr(handler._connections, alias)]
