"""A failure points to the other tests that may have caused it."""

import pytest

from pytest_isolate._explain.other_tests import is_mentioned

POINTER = "isolation: if a failure depends on another test, find it with: pytest-isolate why "


@pytest.mark.parametrize("scope", ["auto", "session"])
def test_a_failure_names_the_test_that_changed_its_file(walled, scope):
    walled.tests(
        """
        def test_writes(): open("state.txt", "w").close()
        @pytest.mark.parametrize("word", ["a b"])
        def test_reads(word): assert not os.path.exists("state.txt")
        def test_unrelated(): assert not "my_state.txt"
        """
    )
    run = walled.isolated(f"--isolate-scope={scope}").expect(1, f"{POINTER}'test_it.py::test_reads[a b]'\n")
    line = "pytest-isolate: state.txt was changed earlier, by test_it.py::test_writes"
    assert (run.output.count(POINTER), run.output.count(line)) == (1, 1)
    assert [name for name, case in walled.report.cases.items() if line in case.text] == ["test_reads[a b]"]


def test_a_green_run_does_not_point_to_why(project):
    project.tests("def test_it(): pass")
    assert "why" not in project.isolated().expect(0).output.replace(str(project.base), "").split()


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("data/a.json", "FileNotFoundError: '/project/data/a.json'", True),
        ("data/a.json", "open(DATA / 'a.json')", True),
        ("data/a.json", "open(f'{folder}/a.json')", True),
        ("data/a.json", "PosixPath('/pro...ta/a.json')", True),
        ("data/a.json", "cannot parse a.json.", True),
        ("~/.app/my notes", "'/home/me/.app/my notes'", True),
        ("lock", "open('lock')", True),
        ("lock", "with lock:", False),
        ("data/a.json", "'/project/other/a.json'", False),
        ("data/a.json", "'data.json', 'a.json.bak'", False),
    ],
)
def test_what_counts_as_a_mention_of_a_file(path, text, expected):
    assert is_mentioned(path, text) is expected
