"""What keeps a verdict honest: options that cannot take effect, older results, and ids as people save them."""

import pytest
from results import read_result

JSON = "--isolate-json=r.json"


@pytest.mark.parametrize("source", ["variable", "ini", "toml", "run"])
def test_a_list_that_cannot_be_read_leaves_no_older_result(project, source):
    project.write("r.json", "older")
    if source == "ini":
        project.write("pytest.ini", "[pytest]\nisolate_env = NAME=it's")
    if source == "toml":
        (project / "pytest.ini").unlink()
        project.write("pyproject.toml", "[tool.pytest.ini_options]\nisolate_mem = ['1G']")
    variables = {"PYTEST_ISOLATE_ENV": "NAME=it's"} if source in ("variable", "run") else {}
    if source == "run":
        project.command("run", JSON, "--", "true", env=variables).expect(4, "invalid value")
    else:
        project.pytest("--isolate", JSON, env=variables).expect(4, "invalid value")
    assert read_result(project / "r.json")["status"] == "not_started"


def test_a_forgotten_file_name_does_not_cost_a_test_file(project):
    project.tests("def test_it(): pass")
    project.pytest("--isolate", "--isolate-json", "test_it.py").expect(4, "would replace")
    assert "def test_it" in (project / "test_it.py").read_text()
