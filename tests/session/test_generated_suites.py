"""Generated suites give the same reports, and the same order of fixture events, as under plain pytest."""

import re
import tempfile
from pathlib import Path

import pytest
from helpers.harness import Project
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.long

REPEATS = 1 if settings.default.derandomize else 20  # more under the fuzz profile
SCOPES = ["session", "package", "module", "class", "function"]
ISOLATION_SCOPES = ["test", "class", "module", "session"]
BODIES = ["pass", "pass", "assert False", "pytest.skip('no')", "pytest.xfail('no')", "warnings.warn('hm')"]
MARKS = ["", "", "skip", "xfail", "xfail(run=False)", "parametrize('n', [1, 2])"]
PRELUDE = """
import os, warnings, pytest
def note(text):
    with open("events", "a") as file:
        file.write(f"{text} in {os.environ.get('PYTEST_CURRENT_TEST')}\\n")
"""


@st.composite
def suites(draw):
    isolation = draw(st.sampled_from(ISOLATION_SCOPES))
    scopes = sorted(draw(st.lists(st.sampled_from(SCOPES), min_size=1, max_size=4)), key=SCOPES.index)
    conftest = PRELUDE
    for number, scope in enumerate(scopes):
        # A shared child's wider fixtures are built before its first test, so there only these keep their order.
        is_wider_than_child = isolation in ("class", "module") and SCOPES.index(scope) < SCOPES.index(
            isolation
        )
        parameters = not is_wider_than_child and draw(st.booleans())
        autouse = is_wider_than_child or draw(st.integers(0, 4)) == 0
        needs = draw(st.lists(st.integers(0, number - 1), unique=True, max_size=2)) if number else []
        fails = draw(st.sampled_from(["never"] * 4 + ["teardown"] + ["setup"] * (not is_wider_than_child)))
        conftest += f"""
@pytest.fixture(scope={scope!r}, autouse={autouse}, params={[1, 2] if parameters else None})
def f{number}({", ".join(["request", *(f"f{other}" for other in needs)])}):
    note(f"up f{number} {{getattr(request, 'param', '')}}")
    assert {fails!r} != "setup"
    yield
    note("down f{number}")
    assert {fails!r} != "teardown"
"""
    marks = (
        MARKS
        if isolation in ("test", "session")
        else [mark for mark in MARKS if mark not in ("skip", "xfail(run=False)")]
    )
    marks = marks + ["isolated"] * (isolation in ("test", "session"))

    def test(number, indent):
        mark = draw(st.sampled_from(marks))
        used = draw(st.lists(st.integers(0, len(scopes) - 1), unique=True, max_size=3))
        arguments = ["self"] * bool(indent) + [f"f{one}" for one in used] + ["n"] * ("parametrize" in mark)
        lines = [f"@pytest.mark.{mark}"] * bool(mark)
        lines += [
            f"def test_{number}({', '.join(arguments)}):",
            "    note('call')",
            f"    {draw(st.sampled_from(BODIES))}",
        ]
        return "".join(f"{indent}{line}\n" for line in lines)

    files = {"pack/__init__.py": "", "pack/conftest.py": conftest}
    for module in range(draw(st.integers(1, 2))):
        text = PRELUDE
        for group in range(draw(st.integers(1, 3))):
            in_class = draw(st.booleans())
            text += f"class Test{group}:\n" * in_class
            text += "".join(
                test(f"{group}{number}", "    " * in_class) for number in range(draw(st.integers(1, 2)))
            )
        files[f"pack/test_{module}.py"] = text
    return isolation, files, draw(st.sampled_from([[], [], ["-x"], ["-s"]]))


def observe(project, *flags):
    (project / "events").write_text("")
    run = project.pytest("-v", "--tb=no", "-rN", "-p", "no:cacheprovider", *flags)
    reports = re.findall(r"^(\S+::\S+) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", run.output, re.M)
    return run.status, run.counts, reports, (project / "events").read_text().splitlines()


def test_same_reports_and_fixture_events():
    scopes, outcomes = set(), set()

    @settings(max_examples=28 * REPEATS)
    @given(suites())
    def compare(suite):
        scopes.add(suite[0])
        outcomes.update(outcome for _, outcome in same_reports(*suite))

    compare()
    assert scopes == set(ISOLATION_SCOPES)
    assert outcomes >= {"PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL"}


def same_reports(isolation, files, flags):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        for name, text in files.items():
            project.write(name, text)
        plain = observe(project, "--isolate=off", *flags)
        assert (
            observe(project, "--isolate", f"--isolate-scope={isolation}", "--isolate-write=events", *flags)
            == plain
        )
        assert plain[2], "the suite has to run something"
        return plain[2]


# Each kind of test: its fixture's body, its own body, and the outcome and ending that it must be given.
KINDS = {
    "passes": ("yield", "pass", ("passed", "completed")),
    "fails": ("yield", "assert False", ("failure", "completed")),
    "errs": ("yield; assert False", "pass", ("error", "completed")),
    "crashes": ("yield", "os.abort()", ("failure", "signal")),
    "exits": ("yield", "os._exit(0)", ("failure", "exit")),
    "crashes_early": ("os.abort(); yield", "pass", ("failure", "signal")),
    "crashes_late": ("yield; os.abort()", "pass", ("failure", "signal")),
    "fails_then_crashes": ("yield; os.abort()", "assert False", ("failure", "signal")),
    "skips_then_crashes": ("yield; os.abort()", "pytest.skip()", ("failure", "signal")),
    "sees_the_thread": ("yield", "before = len(SERVED); ask(); assert before == count_asked() - 1", None),
}
THREAD = """
import socket, threading
SERVED, ADDRESS = [], []
def serve(listener):
    while True:
        with listener.accept()[0]: SERVED.append(1)
def ask():
    with socket.create_connection(ADDRESS[0]) as client: client.recv(1)
    with open("asked", "a") as file: file.write("x")
def count_asked(): return os.path.getsize("asked")
@pytest.fixture(scope="module")
def server():
    listener = socket.create_server(("127.0.0.1", 0))
    ADDRESS.append(listener.getsockname())
    open("asked", "w").close()
    threading.Thread(target=serve, args=(listener,), daemon=True).start()
"""


@settings(max_examples=16 * REPEATS)
@given(
    kinds=st.lists(st.sampled_from([*KINDS, "passes", "passes", "sees_the_thread"]), min_size=3, max_size=7),
    scope=st.sampled_from([None, None, "test", "module", "session"]),
    shows_output=st.booleans(),
    is_observed=st.booleans(),
)
def test_the_outcomes_are_the_same_whatever_is_watching(kinds, scope, shows_output, is_observed):
    with tempfile.TemporaryDirectory() as folder:
        project, text, expected = Project(Path(folder)), THREAD, {}
        for number, kind in enumerate(kinds):
            fixture, body, outcome = KINDS[kind]
            uses = f"narrow_{number}" + ", server" * (outcome is None)
            text += f"@pytest.fixture\ndef narrow_{number}(): {fixture}\ndef test_{number}({uses}): {body}\n"
            expected[f"test_{number}"] = outcome or ("passed", "completed")
        project.tests(text)
        project.conftest("def pytest_runtest_logreport(report): pass" * is_observed)
        flags = [
            "--isolate-write=.",
            *["-s"] * shows_output,
            *[f"--isolate-scope={scope}"] * bool(scope),
        ]
        run, report = project.isolated(*flags), project.report
        assert {
            name: (case.outcome, case.isolation["ending"]) for name, case in report.cases.items()
        } == expected
        tags = [tag for tag, _ in expected.values()]
        counts = {
            "passed": len(tags) - tags.count("failure"),
            "failed": tags.count("failure"),
            "error": tags.count("error"),
        }
        run.expect(int(set(tags) != {"passed"}), **{word: count for word, count in counts.items() if count})
