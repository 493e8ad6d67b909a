"""The logging module's handlers."""

import logging


def existing() -> list[logging.Handler]:
    """Newest first, which is the order in which logging flushes them at exit."""
    references = vars(logging)["_handlerList"]
    return [handler for reference in references[::-1] if (handler := reference()) is not None]
