"""asyncio's own thread pools, which a loop starts as soon as it looks up a name. A child refills them."""

import sys
import threading
from typing import Any


def executor_of(thread: threading.Thread) -> Any:
    """None unless the thread belongs to a loop's default executor, and is waiting for work."""
    frame = sys._current_frames().get(thread.ident or 0) if thread.name.startswith("asyncio_") else None
    if frame is None or frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return None
    return vars(thread)["_args"][0]() if frame.f_code.co_name == "_worker" else None


def find() -> list[Any]:
    """Before a fork."""
    return [*filter(None, map(executor_of, threading.enumerate()))]


def forget_threads(executors: list[Any]) -> None:
    """In the child. An executor would otherwise hand its work to a thread that is gone."""
    for executor in executors:
        executor._threads = set()
        executor._idle_semaphore = threading.Semaphore(0)
        executor._work_queue = type(executor._work_queue)()
