"""The logging module's handlers."""

import contextlib
import logging
import sys


def existing() -> list[logging.Handler]:
    """Newest first, which is the order in which logging flushes them at exit."""
    references = vars(logging)["_handlerList"]
    return [handler for reference in references[::-1] if (handler := reference()) is not None]


def descriptors() -> set[int]:
    found = set()
    for handler in existing():
        with contextlib.suppress(AttributeError, OSError, ValueError):
            found.add(vars(handler).get("stream", handler).fileno())
    return found


def flush_all() -> None:
    for handler in existing():
        if getattr(handler, "flushOnClose", True):
            with contextlib.suppress(Exception):  # as at exit, where nothing can be done about it
                handler.flush()


def flush_memory_handlers() -> None:
    """In the session, as every child would write out the same records again."""
    kind = getattr(sys.modules.get("logging.handlers"), "MemoryHandler", ())
    for handler in existing():
        if isinstance(handler, kind) and vars(handler).get("flushOnClose"):
            handler.flush()
