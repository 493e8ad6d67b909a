"""What keeps a verdict honest: options that cannot take effect, older results, and ids as people save them."""

import pytest
from helpers.results import by_name, make_own_environment, read_result

from pytest_isolate._model import options
from pytest_isolate._model.errors import BadValue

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


def expected(text, folder="/"):
    return options.resolve([options.Setting("expect", text, "here", str(folder))]).expect


@pytest.mark.parametrize(
    "text",
    [
        "t/a b.py::x[1, c.py]\nt/c.py::y\n\n2 tests collected in 0.01s\n",
        "t/a b.py::x[1, c.py]\nt/c.py::y\n\n2/3 tests collected (1 deselected) in 0.01s\n",
        "# must pass\r\nt\\a b.py::x[1, c.py]\r\n  # these too\r\n.\\t\\c.py::y",
    ],
)
def test_ids_as_people_save_them(tmp_path, text):
    (tmp_path / "ids").write_text(text)
    assert expected("@ids", tmp_path) == expected(text) == ("t/a b.py::x[1, c.py]", "t/c.py::y")


@pytest.mark.parametrize(
    "text",
    [
        '["a.py::x", "a.py::y"]',
        '[\n  "a.py::x"\n]',
        "'a.py::x'",
        "/project/a.py::x",
        "a.py::x,a.py::y",
        "a.py::C::x b.py::y",
        "=== test session starts ===\n<Module a.py>",
        "# nothing",
    ],
)
def test_what_can_be_no_id_is_refused(text):
    with pytest.raises(BadValue, match="node id"):
        expected(text)


def test_flags_after_the_dashes_are_never_silently_ignored(project):
    project.tests("def test_it(): pass")
    for command in (["pytest", "-q", "--isolate-expect=other.py"], ["sh", "-c", f"pytest -q {JSON}"]):
        project.command("run", "--", *command).expect(4, "give it before the --")
    run = project.command("run", "--", "pytest", "-q", "--isolate-session-mem=1G", "--isolate-mem=1G")
    assert run.expect(0, "--isolate-session-mem has no effect").output.count("no effect") == 1


def test_files_that_went_with_a_folder_that_was_made_anew_are_changes(sandboxed):
    for name in ("build/old", "build/sub/old", "build/sub/again", "other/stays"):
        sandboxed.write(name, "old")
    (sandboxed / "link").symlink_to("other")
    script = "rm -r build link; mkdir -p build/sub link; echo new > build/sub/again"
    sandboxed.command("run", JSON, "--isolate-changes=../changes", "--", "sh", "-c", script).expect(0)
    changed = read_result(sandboxed / "r.json")["changed_files"]
    assert changed == ["build/old", "build/sub/again", "build/sub/old"]
    copies = [path for path in (sandboxed.base / "changes").rglob("*") if path.is_file()]
    assert [path.read_text() for path in copies] == ["new\n"]


def test_a_disk_ceiling_says_when_it_has_no_files_to_count(sandboxed):
    command = ["--isolate-session-disk=1M", "--", "true"]
    sandboxed.command("run", "--isolate=process", *command).expect(0, "session-disk had no effect")
    assert "no effect" not in sandboxed.command("run", *command).expect(0).output


def test_a_crash_with_a_changing_id_runs_once_in_an_own_environment(project):
    own = make_own_environment(project.base / "own")
    project.tests("""
    @pytest.mark.parametrize("dies", [False, True, True, False], ids=lambda _: os.urandom(4).hex())
    def test_it(dies): dies and os.abort()
    def test_last(): pass
    """)
    project.load_installed_plugins()
    run = project.command("run", JSON, "--isolate-session-timeout=30", "--", own, "-m", "pytest")
    run.expect(1, passed=3, failed=2)
    outcomes = by_name(read_result(project / "r.json"))
    assert list(outcomes.values()) == ["passed", "failed", "failed", "passed", "passed"]


def test_markers_alone_say_that_they_apply_no_ceiling_of_the_whole_run(project):
    project.tests("@pytest.mark.isolated\ndef test_marked(): pass\ndef test_plain(): pass")
    project.write("pytest.ini", "[pytest]\nisolate_session_timeout = 1h")
    flags = ["--isolate-session-disk=1G", "--isolate-session-output=1M"]
    for selection in (["-k", "plain"], ["-q"]):
        run = project.pytest(*flags, *selection).expect(
            0, "session-disk had no effect", "output had no effect"
        )
        assert "applies only" not in run.output
    assert "--isolate-session-timeout had no effect" in run.output
    assert "output had no effect" not in project.pytest("--isolate", *flags).expect(0).output


def test_hard_links_do_not_multiply_what_is_copied_out(walled):
    walled.write("../changes/b", "older")
    script = "echo new > a; ln a b; mkdir sub; ln a sub/c"
    walled.command("run", "--isolate-changes=../changes", "--", "sh", "-c", script).expect(0)
    copies = [walled.base / "changes" / name for name in ("a", "b", "sub/c")]
    assert [(path.read_text(), path.stat().st_nlink) for path in copies] == [("new\n", 3)] * 3
