"""The docs' examples run."""

import sys

import pytest
from helpers.docs import blocks, write_files
from helpers.harness import ROOT, Project


def test_the_references_examples(project):
    (project / "pytest.ini").unlink()
    pages = [f"docs/reference/{topic}.md" for topic in ("options", "marker", "hooks")]
    names = [name for page in pages for name in write_files(project, page)]
    assert names == ["pyproject.toml", "test_marker.py", "conftest.py"]
    project.tests("def test_large(): assert os.environ['MODE'] == 'test'\ndef test_dies(): os.abort()")
    project.pytest("--strict-config", "--strict-markers").expect(1, passed=2, failed=1)


@pytest.mark.parametrize("page", ["docs/ci.md", "docs/daemon.md"])
def test_shell_examples(sandboxed, page):
    sandboxed.tests("def test_it(): pass")
    (script,) = blocks(page, "sh")
    sandboxed.run("sh", "-ec", script).expect(0, passed=1)


def test_the_example_suite(tmp_path):
    project = Project(tmp_path)
    project.write("test_example.py", (ROOT / "examples/test_example.py").read_text())
    project.isolated().expect(0, passed=3, xfailed=3)


@pytest.mark.parametrize(
    ("code", "variables", "verdict"),
    [
        ("def test_it(): pass", {}, "passed"),
        ("def test_it(): pytest.exit('not really', 69)", {}, "failed"),
        ("os._exit(0)", {}, "failed"),
        ("def test_it(): pass", {"PYTEST_ISOLATE_NETWORK": "host"}, "not_isolated"),
    ],
)
def test_the_daemons_judge(sandboxed, code, variables, verdict):
    write_files(sandboxed, "docs/daemon.md")
    sandboxed.tests(code)
    script = "import judge, pathlib; print('verdict:', *judge.judge(pathlib.Path.cwd(), ['test_it.py']))"
    sandboxed.run(sys.executable, "-c", script, env=variables).expect(0, f"verdict: {verdict}")


def test_the_daemons_judge_of_a_patch(sandboxed):
    write_files(sandboxed, "docs/daemon.md")
    sandboxed.tests("import answer\ndef test_it(): pass\ndef test_other(): assert 0", "tests/test_it.py")
    sandboxed.write("conftest.py", "")
    patch = "--- /dev/null\n+++ b/answer.py\n@@ -0,0 +1 @@\n+pass\n"
    script = f"import judge_patch as j; print('verdict:', j.judge('.', {patch!r}, 'tests/test_it.py::test_it').status)"
    sandboxed.run(sys.executable, "-c", script).expect(0, "verdict: passed")


def test_the_example_scorer(sandboxed):
    sandboxed.tests("def test_it(): pass", "right/test_it.py")
    sandboxed.tests("def test_it(): pytest.skip()", "skips/test_it.py")
    (sandboxed / "pytest.ini").unlink()
    sandboxed.run(sys.executable, ROOT / "examples/score.py", "right", "skips").expect(
        0, "[2/2]", "1 failed, 1 passed"
    )
