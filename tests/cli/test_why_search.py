"""Which trials `why` chooses, and what it concludes. A function stands for the suite."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._why.messages import Step
from pytest_isolate._why.search import Finding, Search, Verdict

STEPS = tuple(Step(f"test_{n // 20}.py", f"test_{n // 20}.py::test_{n}") for n in range(1000))


def search(fails, steps=STEPS, is_steady=True):
    """Gives the finding, and the number of trials."""
    trials = []

    def run(each):
        trials.extend(each)
        return ["failed" if fails(one) else "passed" for one in each]

    in_order, alone = run([steps, ()])
    return Search(run, lambda waits: in_order, alone, is_steady).find(steps), len(trials)


@given(st.sampled_from(STEPS), st.booleans())
def test_one_test_among_a_thousand_is_found_in_15_trials(culprit, breaks):
    finding, trials = search(lambda steps: (culprit in steps) == breaks)
    assert finding == Finding(Verdict.FOUND, (culprit,))
    assert trials <= 15


@given(st.sets(st.integers(0, 99), min_size=2, max_size=4))
def test_all_tests_that_it_takes_together_are_named(places):
    culprits = tuple(STEPS[place] for place in sorted(places))
    assert search(set(culprits).issubset, STEPS[:100])[0] == Finding(Verdict.FOUND, culprits)


def test_it_gives_up_where_many_tests_add_up():
    assert search(lambda steps: len(steps) > 100)[0].verdict is Verdict.TOO_MANY


def test_no_test_is_accused_of_what_the_import_of_its_file_does():
    finding, _ = search(lambda steps: any(step.file == "test_7.py" for step in steps))
    assert finding == Finding(Verdict.FOUND, (Step("test_7.py"),))


def test_a_polluter_that_a_later_test_cleans_up_after_hides_no_other():
    def fails(steps):
        return [step for step in steps if step in (STEPS[10], STEPS[20], STEPS[900])][-1:] not in (
            [],
            [STEPS[20]],
        )

    assert search(fails)[0] == Finding(Verdict.FOUND, (STEPS[900],))


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.8])
def test_a_test_that_fails_at_random_hardly_ever_has_another_accused(rate):
    chance = random.Random(1)
    verdicts = [search(lambda _: chance.random() < rate, STEPS[:50], False)[0].verdict for _ in range(1000)]
    assert verdicts.count(Verdict.FOUND) <= 2
    assert verdicts.count(Verdict.FLAKY) >= 850
