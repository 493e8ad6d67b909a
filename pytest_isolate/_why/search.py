"""Choosing the trials, and what follows from their outcomes. Nothing here starts a process."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pytest_isolate._why.messages import Step

MOST_CULPRITS = 4
# A test that fails half of the time by itself gets through this many checks once in 1,024 searches.
_THOROUGH_CHECKS = 10
_LEAST_CHECKS, _USUAL_CHECKS, _USUAL_TRIALS = 3, 7, 15

Steps = tuple[Step, ...]
# Runs the target after each of these, in a fresh sandbox, and gives its outcomes.
Run = Callable[[Sequence[Steps]], Sequence[str | None]]


class Verdict(Enum):
    FOUND = auto()
    SAME = auto()  # alone as in order
    FLAKY = auto()  # by itself
    UNSTEADY = auto()  # after the same tests
    TOO_MANY = auto()


class Finding(NamedTuple):
    verdict: Verdict
    culprits: Steps = ()


class Search:
    """The first two trials give `in_order` and `alone`. The first may go on still, unless we wait for it.

    `is_steady` says that the target gave one result many times over in the second, so fewer checks will do.
    """

    def __init__(self, run: Run, in_order: Callable[[bool], str | None], alone: str, is_steady: bool) -> None:
        self._run, self._in_order, self._alone, self._is_steady = run, in_order, alone, is_steady
        self._seen: dict[Steps, list[str | None]] = {(): [alone]}

    def find(self, steps: Steps) -> Finding:
        suspects = self._by_halves(steps)
        if self._in_order(True) == self._alone:
            is_flaky = self._is_flaky(_USUAL_CHECKS // 2 if self._is_steady else _THOROUGH_CHECKS)
            return Finding(Verdict.FLAKY if is_flaky else Verdict.SAME)
        if culprits := self._confirmed(suspects):
            return Finding(Verdict.FOUND, culprits)
        if self._is_flaky(_THOROUGH_CHECKS):
            return Finding(Verdict.FLAKY)
        self._is_steady = False
        return self._together(steps)

    def _try(self, trials: Sequence[Steps]) -> None:
        for steps, outcome in zip(trials, self._run(trials), strict=True):
            self._seen.setdefault(steps, []).append(outcome)

    def _agree(self, steps: Steps, outcome: str | None) -> bool:
        return all(one == outcome for one in self._seen[steps])

    def _is_flaky(self, checks: int) -> bool:
        while len(self._seen[()]) <= checks and self._agree((), self._alone):
            self._try([(), ()])
        return not self._agree((), self._alone)

    def _suffice(self, steps: Steps) -> bool:
        if steps not in self._seen:
            self._try([steps])
        return self._agree(steps, self._in_order(True))

    def _by_halves(self, steps: Steps) -> Steps:
        """Right if one step is enough. A half that is not tried is taken to hold it."""
        while len(steps) > 1 and self._in_order(False) != self._alone:
            first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            self._try([first])
            steps = second if self._agree(first, self._alone) else first
        return steps

    def _together(self, steps: Steps) -> Finding:
        """The last step of the shortest start that suffices is needed. The rest lie before it."""
        culprits: Steps = ()
        if not self._suffice(steps):
            return Finding(Verdict.UNSTEADY)
        while steps and not self._suffice(culprits):
            if len(culprits) == MOST_CULPRITS:
                return Finding(Verdict.TOO_MANY, culprits)
            short, enough = 0, len(steps)
            while enough - short > 1:
                middle = (short + enough) // 2
                short, enough = (
                    (short, middle) if self._suffice(steps[:middle] + culprits) else (middle, enough)
                )
            steps, culprits = steps[:short], (steps[short], *culprits)
        culprits = self._confirmed(culprits)
        return Finding(Verdict.FOUND if culprits else Verdict.UNSTEADY, culprits)

    def _confirmed(self, culprits: Steps) -> Steps:
        """Repeats them, and as a control does without each. A test's file may be all that it takes."""
        if not culprits:
            return ()
        controls = [
            (*culprits[:place], *[Step(one.file)] * bool(one.nodeid), *culprits[place + 1 :])
            for place, one in enumerate(culprits)
        ]
        self._try([culprits, *controls])
        if not self._agree(culprits, self._in_order(True)):
            return ()
        if enough := [control for control in controls if self._agree(control, self._in_order(True))]:
            self._is_steady = False
            return self._confirmed(enough[0])
        spare = _USUAL_TRIALS + 1 - sum(map(len, self._seen.values()))
        checks = max(_LEAST_CHECKS, min(spare, _USUAL_CHECKS)) if self._is_steady else _THOROUGH_CHECKS
        # Two of the checks are done.
        self._try([() if number % 2 else culprits for number in range(checks - 2)])
        return (
            culprits if self._agree(culprits, self._in_order(True)) and self._agree((), self._alone) else ()
        )
