"""What Python does as a process ends, for those of ours, which leave by os._exit."""

import atexit
import logging
import sys
import threading
import weakref
from typing import Any

from pytest_isolate._child.after_fork import log_handlers

_weak_finalizers: Any = weakref.finalize


def _multiprocessing(name: str) -> Any:
    return sys.modules.get(f"multiprocessing.{name}")


def disown_handlers() -> None:
    """In a new process. What its parent registered is for the parent to run."""
    atexit._clear()
    for registration in list(_weak_finalizers._registry.values()):
        registration.atexit = False
    _weak_finalizers._registered_with_atexit = False
    if util := _multiprocessing("util"):
        # As multiprocessing does in its own children.
        _multiprocessing("process")._children = set()
        util._finalizer_registry.clear()
        util._run_after_forkers()
    if forkserver := _multiprocessing("forkserver"):
        # Only the parent can wait for its server, so we start our own when one is needed.
        server = forkserver._forkserver
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None
        server._lock = threading.Lock()


def end_session() -> None:
    """In Python's own order: threads' exit handlers, the threads, and then atexit."""
    try:
        vars(threading)["_shutdown"]()
    finally:
        atexit._run_exitfuncs()
        # These two may have registered with atexit before our fork.
        if util := _multiprocessing("util"):
            util._exit_function()
        logging.shutdown()


def end_child() -> None:
    """The same, but it waits for no thread or process, as all that a test leaves is killed."""
    util = _multiprocessing("util")
    if util:
        atexit.unregister(util._exit_function)
    atexit._run_exitfuncs()
    if util:
        util._run_finalizers(0)
    log_handlers.flush_all()
