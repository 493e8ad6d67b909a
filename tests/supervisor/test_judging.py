"""Which tests decide a run's status."""

import pytest
from helpers.results import read_result

from pytest_isolate._model import options
from pytest_isolate._model.errors import BadValue
from pytest_isolate._model.results import Ending
from pytest_isolate._protocol.journal import Case, Collected
from pytest_isolate._supervisor.result import run_status

CASES = [
    Case("t.py::right", "passed"),
    Case("t.py::wrong", "failed"),
    Case("t.py::known", "xfailed"),
    Case("t.py::mended", "xpassed"),
    Case("t.py::skips", "skipped"),
    Case("t.py::hangs", "failed", properties=(("isolation.ending", "timeout"),)),
    Case("t.py::by_helper", "xfailed", properties=(("isolation.xfailed_by", "helper.py"),)),
    Case("t.py::by_solution", "xfailed", properties=(("isolation.xfailed_by", "solution.py"),)),
    Case("t.py::twice", "failed"),
    Case("t.py::twice", "xfailed"),
    Case("broken.py", "error"),
    Collected(["t.py::never"], ["t.py::left_out"]),
]


def judged(*expected, **changes):
    stamp = run_status.without_a_run("failed", "").stamp._replace(ending=Ending.COMPLETED)
    facts = run_status.Facts(
        stamp, 1, entries=CASES, expected=expected, judges_expected=True, changed_files=["solution.py"]
    )
    return run_status.conclude(facts._replace(**changes))


def test_only_the_expected_tests_decide():
    concluded = judged("t.py::right", "t.py::known", "t.py::mended", "t.py::by_helper")
    result = concluded.result
    assert (result.status, result.unmet, result.exit_code, concluded.exit_status) == ("passed", (), 1, 0)


@pytest.mark.parametrize(
    ("expected", "status", "reason"),
    [
        ("t.py::wrong", "failed", "1 test failed: t.py::wrong."),
        ("t.py::skips", "failed", "(skipped)"),
        ("t.py::hangs", "ran_away", "timeout"),
        ("t.py::by_solution", "failed", "(xfailed by solution.py)"),
        ("t.py::twice", "failed", "t.py::twice"),
        ("t.py::never", "failed", "(not run)"),
        ("t.py::left_out", "failed", "(deselected)"),
        ("t.py::absent", "failed", "(not collected)"),
        ("broken.py::test", "failed", "broken.py"),
        ("t.py", "ran_away", "timeout"),
    ],
)
def test_an_expected_test_that_falls_short(expected, status, reason):
    concluded = judged("t.py::right", expected)
    assert (concluded.result.status, concluded.result.unmet) == (status, (expected,))
    assert reason in concluded.result.reason
    assert concluded.exit_status == 1


def test_what_outweighs_the_expected_tests():
    assert judged("t.py::known", judges_expected=False).result.unmet == ("t.py::known",)
    over = run_status.RunError(Ending.DISK, "session", "too much")
    assert judged("t.py::right", run_error=over).result.status == "ran_away"
    refused = judged("t.py::right", entries=(), refusal=run_status.Refusal("failed", "no", 1))
    assert refused.result.unmet == ("t.py::right",)


def test_judging_by_no_test_is_refused():
    with pytest.raises(BadValue, match="--isolate-expect"):
        options.resolve([options.Setting("judge", "expected", "a test", "/")])


@pytest.mark.parametrize("mode", [["--isolate"], []])
def test_judging_under_pytest_itself(project, mode):
    project.write("helper.py", "import pytest\ndef give_up(): pytest.xfail('known')")
    project.write("test_broken.py", "import not_installed")
    project.tests("import helper\ndef test_known(): helper.give_up()\ndef test_wrong(): assert 0")
    flags = [
        "--isolate-judge=expected",
        "--isolate-expect=test_it.py::test_known",
        "--isolate-json=../r.json",
    ]
    project.pytest(*mode, *flags).expect(0, failed=1, xfailed=1, error=1)
    result = read_result(project.base / "r.json")
    assert (result["status"], result["tests"][1]["xfailed_by"]) == ("passed", "helper.py")
