"""State that Python resets or loses at a fork, and that a test expects to find as its fixtures left it."""

import random
import sys
import threading
from typing import Any


class Inheritance:
    """Taken in the session just before a fork, and claimed in the child. No test needs the `bystanders`."""

    def __init__(self, dice: "RandomState", bystanders: set[threading.Thread]) -> None:
        self.threads = [thread.name for thread in threading.enumerate() if thread not in bystanders]
        self._random_state = dice.state()
        self._loop_policy: Any = getattr(sys.modules.get("asyncio.events"), "_event_loop_policy", None)
        self._loops = getattr(self._loop_policy, "_local", None)

    def claim(self) -> None:
        random.setstate(self._random_state)
        if self._loops is not None:
            self._loop_policy._local = self._loops

    def vary_dice(self, earlier_users: int) -> None:
        """The first test to draw gets the session's sequence. Each later one gets its own variation."""
        if earlier_users:
            random.seed(random.getrandbits(128) + earlier_users)
            self._random_state = random.getstate()

    def has_drawn(self) -> bool:
        return random.getstate() != self._random_state


class RandomState:
    """Counts the children that have used the `random` module since the session last did."""

    def __init__(self) -> None:
        self._state = random.getstate()
        self.users = 0

    def state(self) -> tuple[Any, ...]:
        return self._state

    def refresh(self) -> None:
        """Call after the session has run project code."""
        state = random.getstate()
        if state != self._state:
            self._state, self.users = state, 0
