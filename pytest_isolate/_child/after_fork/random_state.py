"""The global random generators across forks.

Left alone, every child would draw the same numbers, or unrepeatable ones. So the first test to draw gets
the session's sequence, and each later one gets its own variation of it.
"""

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Protocol


class _Generator(Protocol):
    def state(self) -> object: ...

    def vary(self, earlier_users: int) -> None: ...


class _Standard:
    def state(self) -> object:
        return random.getstate()

    def vary(self, earlier_users: int) -> None:
        random.seed(random.getrandbits(128) + earlier_users)


class _NumPy:
    def __init__(self, module: Any) -> None:
        self._module = module

    def state(self) -> object:
        state = self._module.get_state(legacy=False)
        inner = {name: getattr(value, "tobytes", value.__str__)() for name, value in state["state"].items()}
        return inner, state["has_gauss"]

    def vary(self, earlier_users: int) -> None:
        self._module.seed([*self._module.randint(2**31, size=4), earlier_users])


def _generators() -> dict[str, _Generator]:
    """A child that has to import NumPy's gets a fresh seed anyway."""
    numpy = sys.modules.get("numpy.random")
    return (
        {"random": _Standard(), "numpy": _NumPy(numpy)}
        if hasattr(numpy, "get_state")
        else {"random": _Standard()}
    )


class RandomState:
    """`users` counts the children that have drawn from each generator since the session last did."""

    def __init__(self) -> None:
        self._generators: dict[str, _Generator] = {}
        self._states: dict[str, Any] = {}
        self.users: dict[str, int] = {}

    def refresh(self) -> None:
        """In the session, before a fork."""
        self._generators = _generators()
        for name, generator in self._generators.items():
            if (state := generator.state()) != self._states.get(name):
                self._states[name], self.users[name] = state, 0

    def count_users(self, names: Iterable[str]) -> None:
        for name in self.users.keys() & names:
            self.users[name] += 1

    def copy(self) -> "RandomState":
        twin = RandomState()
        twin._generators, twin._states, twin.users = self._generators, {**self._states}, {**self.users}
        return twin

    def vary_if_drawn_from(self) -> None:
        """In the session, before a test of its own. It must not repeat what a child has drawn."""
        for name, generator in self._generators.items():
            if self.users[name] and generator.state() == self._states[name]:
                generator.vary(self.users[name])
                self.users[name] += 1

    def restore(self) -> None:
        """In a child, where Python has just seeded `random` afresh."""
        random.setstate(self._states["random"])

    def vary(self, users: Mapping[str, int]) -> None:
        for name, generator in self._generators.items():
            if users.get(name):
                generator.vary(users[name])
                self._states[name] = generator.state()

    def used_since_fork(self) -> tuple[str, ...]:
        return tuple(
            name for name, generator in self._generators.items() if generator.state() != self._states[name]
        )
