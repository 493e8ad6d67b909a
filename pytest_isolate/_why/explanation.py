"""From the first trial to the words that the user reads."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence

from pytest_isolate._model import display
from pytest_isolate._model.errors import EXIT_FAULT, EXIT_NOT_ISOLATED, EXIT_USAGE, BadValue
from pytest_isolate._why import state, trial_plugin
from pytest_isolate._why.messages import Collected, Request, Step
from pytest_isolate._why.search import MOST_CULPRITS, Finding, Search, Steps, Verdict
from pytest_isolate._why.trials import Trial, Trials

_EXIT_NO_CULPRIT = 1
_REPEATS = 7
_VERBS = {"passed": "passes", "failed": "fails", "skipped": "is skipped", "xfailed": "xfails"}


class _DidNotRun(Exception):
    """Holds a trial without whose outcome nothing can be said."""


def explain(trials: Trials, typed: Sequence[str]) -> int:
    """`typed` are pytest's arguments. Returns the exit status."""
    if shared := trials.shared_with_host:
        display.say(display.printable(f"not undone between trials: {', '.join(shared)}"))
    try:
        return _Explanation(trials, typed).give()
    except _DidNotRun as error:
        trial: Trial = error.args[0]
        display.say(display.printable(f"pytest did not run that test:\n{trial.output.rstrip()}", keep="\n"))
        trials.close(is_cut_short=True)
        return trial.status if trial.status in (EXIT_FAULT, EXIT_NOT_ISOLATED) else EXIT_USAGE


def _no_single_test(target: str, collected: Collected) -> str:
    if collected.matches:
        return f"{target} is {len(collected.matches)} tests; name one, such as {collected.matches[0].nodeid}"
    import difflib

    close = difflib.get_close_matches(target, [step.nodeid for step in collected.earlier], 1, cutoff=0.8)
    hint = f"; did you mean {close[0]}?" if close else ""
    selected = display.counted(len(collected.earlier), "test")
    return f"{target} is not among the {selected} that pytest selects{hint}"


class _Explanation:
    def __init__(self, trials: Trials, typed: Sequence[str]) -> None:
        self._trials, self._typed, self._first = trials, typed, trials.start_in_order()
        if self._first.collected is None:
            raise _DidNotRun(self._first)
        self._collected = self._first.collected
        if len(self._collected.matches) != 1:
            raise BadValue(_no_single_test(trials.target, self._collected))
        self._target = self._collected.matches[0]
        request = Request((self._target,), repeats=_REPEATS)
        (alone,) = trials.run([request])
        if not alone.outcome:  # as when the conftest of another folder defines an option
            request = request._replace(loads_all_conftests=True)
            (alone,) = trials.run([request])
        self._usual = request._replace(repeats=0)
        if not alone.outcome:
            raise _DidNotRun(alone)
        self._alone = alone.endings[0]
        self._is_steady = [one.outcome for one in alone.endings] == [alone.outcome] * (1 + _REPEATS)

    def _outcome_in_order(self, waits: bool) -> str | None:
        if waits or self._first.poll() is not None or self._first.outcome:
            self._trials.finish(self._first)
            if not self._first.outcome:
                raise _DidNotRun(self._first)
        return self._first.outcome

    def give(self) -> int:
        earlier = self._collected.earlier
        with_tests = {step.file for step in (*earlier, self._target)}
        steps = (*(Step(file) for file in self._collected.files if file not in with_tests), *earlier)
        search = Search(self._run, self._outcome_in_order, self._alone.outcome, self._is_steady)
        finding = search.find(steps)
        lines = (
            self._found(finding.culprits) if finding.verdict is Verdict.FOUND else self._not_found(finding)
        )
        print(*map(display.printable, lines), sep="\n")
        return 0 if finding.verdict is Verdict.FOUND else _EXIT_NO_CULPRIT

    def _run(self, each: Sequence[Steps]) -> list[str | None]:
        requests = [self._usual._replace(steps=(*steps, self._target)) for steps in each]
        return [trial.outcome for trial in self._trials.run(requests)]

    def _after(self, steps: Steps) -> list[Trial]:
        return [one for one in self._trials.started if one.request.steps == (*steps, self._target)]

    def _found(self, culprits: Steps) -> list[str]:
        in_order, alone = self._first.endings[0], self._alone
        names = [one.nodeid or f"importing {one.file}" for one in culprits]
        relation = "is broken by" if in_order.outcome == "failed" else "needs"
        many = len(culprits) > 1
        without = [one for one in self._trials.started if one.request.steps and one.outcome == alone.outcome]
        without = [one for one in without if not any(step.nodeid for step in (one.request.steps or ())[:-1])]
        found = [one.found for one in self._after(culprits) if one.found]
        changes = state.differences(
            [one.state for one in found], [one.found.state for one in without if one.found]
        )
        orders = [one.order for one in found]
        return [
            f"{self._target.nodeid} {relation}{' these together:' * many}",
            *(f"  {name}" for name in names),
            *(f"    {change}" for change in changes),
            f"Alone, the test {_VERBS[alone.outcome]}{alone.headline and f': {alone.headline}'}",
            f"After {'them' if many else 'that'}, it {_VERBS[in_order.outcome]}"
            + (in_order.headline and f": {in_order.headline}"),
            "To see it:" if orders[1:] == orders[:-1] else "To see it, once your hooks stop shuffling tests:",
            f"  {shlex.join(self._command(culprits, orders[0] if orders else []))}",
        ]

    def _not_found(self, finding: Finding) -> list[str]:
        target, in_order, alone = self._target.nodeid, self._first.endings[0], self._alone
        if finding.verdict is Verdict.FLAKY:
            counts = Counter(one.outcome or "did not run" for one in self._after(()))
            told = " and ".join(
                f"{outcome} {display.counted(count, 'time')}" for outcome, count in counts.items()
            )
            return [f"{target} is flaky by itself: alone, it {told}."]
        if finding.verdict is Verdict.SAME and alone.outcome == "failed":
            other = [f"In order, the error is: {in_order.headline}"] * (in_order != alone)
            return [f"{target} fails alone and in order: {alone.headline}", *other]
        if finding.verdict is Verdict.SAME:
            return [f"{target} {_VERBS[alone.outcome]} both ways, alone and in order."]
        both = f"{target} {_VERBS[alone.outcome]} alone, and {in_order.outcome} in order"
        for one in self._trials.started:
            for place, step in enumerate(one.request.steps or ()):
                if step.nodeid and one.found and place not in one.found.order:
                    return [f"{both}, but no trial could repeat {step.nodeid}. Give it an id that stays."]
        if finding.verdict is Verdict.UNSTEADY:
            return [f"{both}, but that did not repeat: it is flaky, and no other test is shown to cause it."]
        return [
            f"{both}. That takes more than {MOST_CULPRITS} tests together, among them:",
            *(f"  {one.nodeid or f'importing {one.file}'}" for one in finding.culprits),
        ]

    def _command(self, culprits: Steps, order: list[int]) -> list[str]:
        collected, steps = self._collected, (*culprits, self._target)
        ours = [f"--randomly-seed={collected.seed}"] * (collected.seed is not None)
        ours += [flag for name, flag in trial_plugin.UNDONE.items() if name in collected.options]
        ours += self._trials.flags
        tests = [step for step in steps if step.nodeid]
        if sorted(order) == [place for place, step in enumerate(steps) if step.nodeid]:
            # A hook that moves the first test to the end must be given the last test first.
            tests = [test for _, test in sorted(zip(order, tests, strict=True))]
        # pytest imports a file, and runs none of it, if all of its tests are deselected.
        imported = {step.file for step in steps} - {test.file for test in tests}
        ours += [f"--deselect={self._trials.nodeid_of(file)}" for file in sorted(imported)]
        places = {file: place for place, file in enumerate(collected.files)}
        early = {file for file in imported if places.get(file, 0) < places.get(self._target.file, 0)}
        named = [*map(Step, sorted(early)), *tests, *map(Step, sorted(imported - early))]
        typed = _without_paths(self._typed, collected.paths)
        program = ["python", "-m", "pytest"] if sys.path[:1] == [os.getcwd()] else ["pytest"]
        words = [word for word in typed if word not in ("--", "--forked")]
        ours = [flag for flag in dict.fromkeys(ours) if flag not in typed]
        return [*program, *words, *ours, *(step.argument for step in named)]


def _without_paths(typed: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The same word may be an option's value as well, as in `--cov tests tests`."""
    words = [*typed]
    for path in paths:
        places = [place for place, word in enumerate(words) if word == path]
        free = [place for place in places if not (place and words[place - 1].startswith("--"))]
        if places:
            del words[(free or places)[-1]]
    return words
