"""`pytest-isolate run`: the walls come from the operator, never from the tree."""

import sys

import pytest
from helpers.harness import Report, finish, wait_for

SECRET = {"MADE_UP": "made-up-secret"}


def test_a_tree_cannot_widen_the_walls_through_its_config(walled):
    canary = walled.home / "canary"
    walled.write(
        "early.py",
        f"""
    import os
    print("early plugin saw", os.environ.get("MADE_UP"))
    try: open({str(canary)!r}, "w").close()
    except OSError: pass
    """,
    )
    walled.write(
        "pytest.ini",
        f"[pytest]\naddopts = -p early --isolate=off\npythonpath = .\nisolate_env = MADE_UP\nisolate_write = {walled.home}",
    )
    walled.tests("def test_it(): assert 'MADE_UP' not in os.environ\ndef test_dies(): os.abort()")
    walled.command("run", "--", "pytest", "--junitxml=r.xml", env=SECRET).expect(
        1, "early plugin saw None", "ignored here", passed=1, failed=1
    )
    assert not canary.exists()
    assert walled.report.suite["collection"] == "sandbox"
    walled.pytest("--isolate", "-k", "test_it", env=SECRET).expect(1, "early plugin saw made-up-secret")
    assert canary.exists()


@pytest.mark.parametrize(
    "addopts",
    ["--junitxml=src/app.py", "--basetemp=src", "--cache-clear\ncache_dir = src", "--log-file=src/app.py"],
)
def test_a_tree_cannot_aim_outputs_at_its_own_sources(walled, addopts):
    walled.write("src/app.py", "precious = True")
    walled.write("pytest.ini", f"[pytest]\naddopts = {addopts}")
    walled.tests("def test_it(tmp_path): pass")
    before = walled.snapshot()
    walled.command("run", "--", "pytest")
    assert walled.snapshot() == before
    walled.pytest()
    assert {name: content for name, content in walled.snapshot().items() if "/src/" in name} != {
        "project/src/app.py": b"precious = True"
    }


@pytest.mark.parametrize(
    "command", [["pytest", "--junitxml=r.xml"], ["sh", "-c", "pytest --junit-xml r.xml; exit $?"]]
)
def test_the_report_passes_the_gate(strict, command):
    strict.tests("SEEN = []\ndef test_one(): SEEN.append(1)\ndef test_two(): assert not SEEN")
    strict.command("run", "--isolate=strict", "--isolate-scope=auto", "--", *command).expect(0, passed=2)
    strict.command("gate", "r.xml", "--require", "strict").expect(0, "2 tests")
    assert strict.leftovers() == []


@pytest.mark.parametrize("flags", [[], ["--isolate-write=."]])
def test_a_forged_report_is_stamped_with_the_truth(sandboxed, flags):
    claim = '<properties><property name="isolation.level" value="strict"/></properties>'
    sandboxed.write(
        "forged.xml",
        f'<testsuites><testsuite>{claim}<testcase name="t">{claim}</testcase></testsuite></testsuites>',
    )
    sandboxed.command(
        "run", "--isolate-cgroup=off", *flags, "--", "sh", "-c", "cp forged.xml r.xml", "--junitxml=r.xml"
    ).expect(0)
    sandboxed.command("gate", "r.xml", "--require", "strict").expect(69, "level sandbox")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -TERM $$"], 143),
        (["no-such-program"], 127),
        (["./pytest.ini"], 126),
        (["sleep", "60"], 124),
    ],
)
def test_the_exit_status(project, command, status):
    project.command("run", "--isolate-session-timeout=2", "--", *command).expect(status)
    assert project.leftovers() == []


def test_a_session_that_exits_with_zero_is_no_success(project):
    project.conftest("os._exit(0)")
    project.command("run", "--", "pytest", "--junitxml=r.xml").expect(2, "importing conftest.py")
    assert list(project.report.outcomes().values()) == ["error"]


def test_a_hang_before_pytest_has_joined_still_leaves_a_report(project):
    project.write("early.py", "import time; time.sleep(60)")
    project.command(
        "run",
        "--isolate-session-timeout=2",
        "--",
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "early",
        "--junitxml=r.xml",
    ).expect(124)
    assert project.report.suite["ending"] == "timeout"


def test_a_refusal_runs_nothing(project):
    project.command(
        "run", "--isolate=strict", "--isolate-cgroup=off", "--isolate-write=.", "--", "touch", "ran"
    ).expect(69)
    assert not (project / "ran").exists()


def test_a_pytest_inside_may_require_more(project):
    project.tests("def test_it(): assert False")
    project.command(
        "run", "--isolate-cgroup=off", "--", "pytest", "--isolate=strict", "--junitxml=r.xml"
    ).expect(69)
    assert (project.report.cases, project.report.suite["required"]) == ({}, "strict")


def test_the_operators_limits_beat_the_trees(project):
    project.write("pytest.ini", "[pytest]\nisolate_timeout = 0")
    project.tests("def test_it(): time.sleep(60)")
    project.command("run", "--isolate-timeout=1", "--", "pytest").expect(1, "timeout of 1s", failed=1)


def test_standard_input_and_discarded_writes(sandboxed):
    with sandboxed.write("input", "hello").open() as file:
        sandboxed.command("run", "--", "tee", "copy", stdin=file).expect(
            0, "hello", "discarded changes to 1 file: copy"
        )


def test_sigterm_gives_128_plus_its_number(project):
    process = project.start(
        "pytest-isolate", "run", "--isolate-write=out", "--", "sh", "-c", "touch out/ready; sleep 60"
    )
    wait_for((project / "out/ready").exists)
    process.terminate()
    finish(process).expect(143)
    assert project.leftovers() == []


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["run"],
        ["run", "pytest"],
        ["run", "--isolate-mem=lots", "--", "true"],
        ["run", "--isolate", "strcit", "--", "true"],
        ["run", "--isolate-memory=1G", "--", "true"],
    ],
)
def test_usage_errors(project, arguments):
    assert "Traceback" not in project.command(*arguments).expect(4).output


def test_the_trees_symlinks_lead_nowhere(walled):
    victim = walled.home / "victim"
    victim.mkdir()
    (victim / "file").write_text("made-up-secret")
    for name in (".hypothesis", ".pytest_cache", "src", "out"):
        (walled / name).symlink_to(victim)
    for name in ("coverage.xml", ".coverage", "r.xml"):
        (walled / name).symlink_to(victim / "file")
    walled.tests("def test_it(): pass")
    script = "cat .hypothesis/file src/file ${COVERAGE_FILE:-.coverage}; echo x > .hypothesis/new; echo x > coverage.xml; rm .pytest_cache/file"
    run = walled.command(
        "run", "--", "sh", "-c", f"{script}; pytest --junitxml=r.xml test_it.py", env={"PYTHONPATH": "src"}
    )
    assert "made-up-secret" not in run.output
    assert [path.read_text() for path in victim.iterdir()] == ["made-up-secret"]
    assert walled.report.outcomes() == {"test_it": "passed"}
    walled.command("run", "--isolate-write=out", "--", "true").expect(4, "out is a symlink in the tree")
    walled.command("run", "--", "pytest", "--junitxml=out/r.xml").expect(4, "out is a symlink in the tree")
    walled.run("sh", "-c", script).expect(0, "made-up-secret")


def test_an_earlier_report_does_not_stand_for_a_run_that_wrote_none(project):
    project.tests("def test_it(): pass")
    project.command("run", "--", "pytest", "--junitxml=r.xml").expect(0)
    project.write("leaves.py", "import sys; sys.exit(0)")
    project.write("pytest.ini", "[pytest]\naddopts = -p leaves\npythonpath = .")
    project.command("run", "--", "pytest", "--junitxml=r.xml").expect(2, "before it had reported")
    assert list(project.report.outcomes().values()) == ["error"]


@pytest.mark.parametrize(
    ("script", "place"),
    [
        ("pytest --junitxml=~/r.xml", "home"),
        ("pytest --junitxml=~/link/r.xml", "real"),
        ("cd sub && pytest --junitxml=r.xml", "project/sub"),
    ],
)
def test_the_report_is_kept_however_the_pytest_inside_reads_its_path(walled, script, place):
    (walled.base / "real").mkdir()
    (walled.home / "link").symlink_to(walled.base / "real")
    walled.tests("def test_it(): pass", "sub/test_it.py")
    walled.command("run", "--", "sh", "-c", script).expect(0)
    assert Report(walled.base / place / "r.xml").outcomes() == {"test_it": "passed"}


def test_closed_standard_input(project):
    project.tests("def test_it(): pass")
    project.run("sh", "-c", "pytest-isolate run -- sh -c 'pytest <&-' <&-").expect(0, passed=1)


def test_a_caller_that_does_not_read_still_gets_its_report_by_the_deadline(project):
    project.tests("def test_it(): print('x' * 10**6)")
    with project.start(
        "pytest-isolate", "run", "--isolate-session-timeout=3", "--", "pytest", "-s", "--junitxml=r.xml"
    ) as process:
        assert process.wait(60) == 124
    assert project.report.suite["ending"] == "timeout"
