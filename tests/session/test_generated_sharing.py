"""Under the bare flag, generated suites that share things end as under plain pytest."""

import tempfile
from pathlib import Path

import pytest
from helpers.harness import Project
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.long

# What a wide fixture holds: how it is made, how a test uses it, and how many uses its teardown finds.
HOLDINGS = {
    "list": ("[]", "held.append(1)", "len(held)"),
    "thread": ("Counting()", "held.ask()", "held.count"),
    "file": ("open(tempfile.mkstemp()[0], 'w+')", "held.write('x')", "held.seek(0) or len(held.read())"),
    "process": (
        "subprocess.Popen(['wc', '-c'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)",
        "held.stdin.write(b'x')",
        "int(held.communicate()[0]) + held.returncode",
    ),
}
PRELUDE = """
import os, queue, subprocess, tempfile, threading, pytest
SEEN = []
class Counting:
    def __init__(self):
        self.count, self.questions = 0, queue.Queue()
        threading.Thread(target=self.serve, daemon=True).start()
    def serve(self):
        while self.questions.get():
            self.count += 1
            self.questions.task_done()
    def ask(self):
        self.questions.put(1)
        self.questions.join()
def note(name, is_alone):
    with open("out/seen", "a") as file: file.write(f"{name} {len(SEEN) if is_alone else 0}\\n")
    SEEN.append(name)
def crash():
    assert "PLAIN" not in os.environ
    os.abort()
"""
GATHERING = """
CALLS = []
def pytest_runtest_call(item):
    CALLS.append(item.name)
    assert len(CALLS) != 2
"""


@st.composite
def suites(draw):
    """Returns its files, the names of the tests that share nothing, and what the last to crash holds.

    A crash takes its process's fixtures with it, so only a test that shares nothing crashes, or the last.
    """
    scopes = draw(
        st.lists(st.sampled_from(["class", "module", "session"]), min_size=1, max_size=3, unique=True)
    )
    holdings = {scope: HOLDINGS[draw(st.sampled_from(list(HOLDINGS)))] for scope in scopes}
    conftest = "from prelude import *\n" + "".join(
        f"""
@pytest.fixture(scope={scope!r})
def of_{scope}():
    held = {make}
    def use(): {use}
    yield use
    assert ({count}) != {draw(st.integers(1, 3))}
"""
        for scope, (make, use, count) in holdings.items()
    )
    files, alone = {"prelude.py": PRELUDE, "conftest.py": conftest}, set()
    for folder in ("first", "second"):
        is_gathered = folder == "second" and draw(st.booleans())
        if is_gathered:
            files[f"{folder}/conftest.py"] = GATHERING
        text = "from prelude import *\n"
        for group in range(2):
            text += f"class Test{group}:\n"
            for number in range(draw(st.integers(1, 3))):
                name = f"test_{folder}_{group}_{number}"
                used = [
                    f"of_{scope}"
                    for scope in draw(st.lists(st.sampled_from(scopes), max_size=2, unique=True))
                ]
                is_alone = not used and not is_gathered
                alone |= {name} if is_alone else set()
                ending = draw(st.sampled_from(["pass", "pass", "assert False", *["crash()"] * is_alone]))
                steps = [f"note({name!r}, {is_alone})", *(f"{one}()" for one in used), ending]
                text += f"    def {name}({', '.join(['self', *used])}): {'; '.join(steps)}\n"
        files[f"{folder}/test_{folder}.py"] = text
    last = draw(
        st.sampled_from(["", "of_module", "of_session"]).filter(lambda name: not name or name[3:] in scopes)
    )
    files["third/test_third.py"] = (
        f"from prelude import *\ndef test_dies({last}): crash()\ndef test_after(): pass\n"
    )
    return files, alone, (last, holdings.get(last[3:]))


def test_the_outcomes_are_plain_pytests_and_tests_that_share_nothing_never_meet():
    places, endings, outcomes, crashed_in, have_died = set(), set(), set(), set(), set()

    @settings(max_examples=16)
    @given(suites())
    def compare(suite):
        files, alone, dying = suite
        with tempfile.TemporaryDirectory() as folder:
            project = Project(Path(folder))
            for name, text in files.items():
                project.write(name, text)
            project.write("pytest.ini", "[pytest]\npythonpath = .\n")
            seen = project.write("out/seen", "")
            project.pytest("--junitxml=r.xml", "-k", "not third", env={"PLAIN": "1"})
            plain, ran = project.report.outcomes(), seen.read_text().splitlines()
            seen.write_text("")
            project.isolated("--isolate-write=out", "-k", "not third")
            assert project.report.outcomes() == plain
            assert seen.read_text().splitlines() == [f"{line.split()[0]} 0" for line in ran]
            scopes = project.report.scopes()
            assert {name for name, scope in scopes.items() if scope == "test"} == alone
            places.update(scopes.values())
            endings.update(project.report.endings().values())
            outcomes.update(plain.values())
            if dying not in have_died:
                have_died.add(dying)
                project.isolated("third").expect(1, passed=1, failed=1)
                crashed_in.add(project.report.scopes()["test_dies"])

    compare()
    assert places == {"test", "class", "module", "session"}
    assert endings == {"completed", "signal"} and crashed_in == {"test", "module", "session"}
    assert outcomes == {"passed", "failure", "error"}
