"""What a child takes over from the session, and what it must not.

A test expects to find things as its fixtures left them, though Python resets some state at a fork. And it
must find nothing of the session's that is pending or locked.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_isolate._compat import process_exit
from pytest_isolate._compat.random_state import RandomState


class Inheritance:
    """Kept by the session. Each child calls `claim` on its own copy."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.random_state = RandomState()
        self._is_stale = True
        self._loop_policy: Any = None
        self._loops: object = None

    def note_session_work(self) -> None:
        """The session is about to run project code."""
        self._is_stale = True

    def has_pending_exceptions(self) -> bool:
        return False

    def take_back(self) -> None:
        pass

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[None]:
        """Fork within this."""
        self.random_state.refresh()
        self._loop_policy = getattr(sys.modules.get("asyncio.events"), "_event_loop_policy", None)
        self._loops = getattr(self._loop_policy, "_local", None)
        yield

    def claim(self) -> None:
        # A collection would touch every inherited page, and could run the session's finalizers here.
        gc.freeze()
        process_exit.disown_handlers()
        self.random_state.restore()
        if self._loops is not None:
            self._loop_policy._local = self._loops
