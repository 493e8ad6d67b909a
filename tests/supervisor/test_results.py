"""The result of a run: what the JSON holds, and what a run says when it broke."""

import json
import os
import signal
import time

import pytest
from helpers.harness import STORED_REPORTS, finish, wait_for
from helpers.results import VALIDATOR, by_name, make_own_environment, read_result
from stress.interrupts import interrupted_runs

from pytest_isolate._model import commands, options, run_result
from pytest_isolate._model.errors import BadValue
from pytest_isolate._supervisor.result import expectations

JSON = "--isolate-json=r.json"
EVERY_OUTCOME = """
    @pytest.fixture
    def broken(): raise OSError("no database")
    def test_passed(): open("made", "w").write("new")
    def test_failed(): assert 1 == 2, "\\x1b[2J\\udc80"
    def test_error(broken): pass
    def test_skipped(): pytest.skip("not today")
    @pytest.mark.xfail
    def test_xfailed(): assert False
    @pytest.mark.xfail
    def test_xpassed(): pass
"""
OUTCOMES = {f"test_{word}": word for word in ("passed", "failed", "error", "skipped", "xfailed", "xpassed")}


@pytest.mark.parametrize("sample", sorted(STORED_REPORTS.glob("*.json")), ids=lambda path: path.name)
def test_stored_results_are_still_read(sample):
    stored = read_result(sample)
    again = json.loads(json.dumps(run_result.to_json(run_result.from_json(stored))))
    assert [test.pop("details") for test in again["tests"]] == [None] * len(stored["tests"])
    assert {key: again[key] for key in stored} == stored
    assert not VALIDATOR.is_valid(stored | {"status": "fine"})


def test_what_the_json_holds(walled):
    walled.tests(EVERY_OUTCOME)
    walled.isolated(JSON, "--isolate-changes=../changes").expect(1)
    result, suite = read_result(walled / "r.json"), walled.report.suite
    assert by_name(result) == OUTCOMES
    assert by_name(result, "message")["test_error"] == "OSError: no database"
    assert by_name(result, "level") == walled.report.levels()
    assert by_name(result, "peak_memory_bytes")["test_passed"] > 0
    assert (result["status"], result["exit_code"], result["changed_files"]) == ("failed", 1, ["made"])
    assert (result["level"], result["ending"]) == (suite["level"], suite["ending"])
    assert result["guarantees"]["network"]["mechanism"] == suite["network"]
    assert all(amount > 0 for amount in result["usage"].values())
    assert [path.read_text() for path in (walled.base / "changes").iterdir()] == ["new"]
    assert not (walled / "made").exists()


@pytest.mark.parametrize("flags", [[], ["--isolate=off"]])
def test_a_result_without_a_supervisor(project, flags):
    project.tests("@pytest.mark.isolated\ndef test_marked(): pass\ndef test_plain(): pass")
    project.write("ids", "\ufeff./test_it.py::test_marked\r\n\r\n test_it.py::test_plain \r\n")
    project.pytest(JSON, "--isolate-expect", "@ids", *flags).expect(0, passed=2)
    result = read_result(project / "r.json")
    assert (result["status"], result["level"]) == ("passed", "none")
    assert (by_name(result, "level")["test_marked"] == "none") == bool(flags)
    project.pytest(JSON, "--isolate-expect", "@ids", "-k", "marked", *flags).expect(
        1, "test_plain (deselected)"
    )
    assert read_result(project / "r.json")["status"] == "failed"


def test_the_flags_of_the_result_need_no_marked_test(project):
    project.tests("def test_it(): pass")
    assert "applies only" not in project.pytest(JSON).expect(0, passed=1).output
    assert read_result(project / "r.json")["status"] == "passed"


def test_an_older_result_never_stays(project):
    project.conftest("open('out/ready', 'w').close(); time.sleep(30)")
    project.write("r.json", "older")
    process = project.start_pytest("--isolate", "--isolate-write=out", JSON)
    wait_for((project / "out/ready").exists)
    process.kill()
    finish(process)
    assert not (project / "r.json").exists()
    project.pytest("--isolate=strcit", JSON).expect(4)
    assert read_result(project / "r.json")["status"] == "not_started"


def test_the_trees_symlinks_do_not_aim_the_result(project):
    victim = project.write("../home/r.json", "precious")
    (project / "out").symlink_to(project.home)
    (project / "r.json").symlink_to(victim)
    project.command("run", "--isolate-json=out/r.json", "--", "true").expect(4, "symlink in the tree")
    project.command("run", "--isolate-changes=out", "--", "true").expect(4, "symlink in the tree")
    project.command("run", "--isolate-changes=.", "--", "true").expect(4, "holds the project")
    project.command("run", JSON, "--", "true").expect(0)
    assert (victim.read_text(), read_result(project / "r.json")["status"]) == ("precious", "passed")


def test_output_stops_at_its_ceiling(project):
    run = project.command(
        "run", "--isolate-session-output=1K", "--", "sh", "-c", "echo a; echo b >&2; yes Y | head -c 9M"
    )
    assert run.expect(2, "output ceiling").output.index("pytest-isolate") == 1024
    assert run.output.startswith("a\nb\nY\n")


def test_a_build_step_installs_into_a_layer(sandboxed):
    own = make_own_environment(sandboxed.base / "own")
    sandboxed.write("src/built.py", "")
    sandboxed.tests("def test_it(): import built")
    sandboxed.load_installed_plugins()
    environment = own.parent.parent
    script = f"echo $PWD/src > $(echo {environment}/lib/*/site-packages)/built.pth && {own} -m pytest"
    sandboxed.command("run", f"--isolate-layer={environment}", "--", "sh", "-c", script).expect(0, passed=1)
    assert not list(environment.rglob("built.pth"))
    assert "Read-only" in sandboxed.command("run", "--", "sh", "-c", script).output


class TestOwnEnvironment:
    SUITE = """
    import threading
    STARTED = threading.Thread(target=time.sleep, args=(60,), daemon=True); STARTED.start()
    def test_first(): pytest.skip("replayed")
    def test_crashes(): os.abort()
    def test_hangs(): time.sleep(30)
    def test_hog(): kept = b"x" * (400 << 20); time.sleep(0.5)
    def test_last(): assert STARTED.is_alive() and "isolate" not in os.environ.get("PYTHONPATH", "")
    """

    def run(self, project, arguments):
        own = make_own_environment(project.base / "own")
        project.tests(self.SUITE)
        project.load_installed_plugins()
        flags = [JSON, "--isolate-timeout=2", "--isolate-mem=128M"]
        run = project.command(
            "run", *flags, "--", "sh", "-c", f"{own} -m pytest --junitxml=r.xml {arguments}"
        )
        run.expect(1, failed=3, passed=1, skipped=1)
        return read_result(project / "r.json")

    def test_the_rest_run_after_a_crash_a_hang_and_a_hog(self, walled):
        result = self.run(walled, "")
        endings = ["completed", "signal", "timeout", "memory", "completed"]
        assert list(by_name(result, "ending").values()) == endings
        assert by_name(result, "ending") == walled.report.endings()
        assert "in test_hangs" in walled.report.cases["test_hangs"].text
        assert (result["status"], walled.report.suite["scope"]) == ("ran_away", "session")

    @pytest.mark.parametrize("scheduler", ["load", "loadfile"])
    def test_under_xdist(self, strict, scheduler):
        result = self.run(strict, f"-n2 --dist={scheduler}")
        endings = by_name(result, "ending")
        names = ("test_crashes", "test_hangs", "test_hog", "test_last")
        assert [endings[name] for name in names] == ["signal", "timeout", "memory", "completed"]
        assert endings == strict.report.endings()
        assert len(result["tests"]) == 5

    def test_much_output_and_each_tests_own_peak(self, walled):
        own = make_own_environment(walled.base / "own")
        walled.tests("""
        def test_prints(): print("x" * (30 << 20))
        def test_large(): b"x" * (200 << 20)
        def test_small(): pass
        def test_crashes(): os.abort()
        """)
        walled.load_installed_plugins()
        walled.command("run", JSON, "--", own, "-m", "pytest").expect(1, passed=3, failed=1)
        result = read_result(walled / "r.json")
        peaks = by_name(result, "peak_memory_bytes")
        assert (result["status"], len(result["tests"])) == ("failed", 4)
        assert peaks["test_large"] > 150 << 20
        assert max(peaks["test_small"], peaks["test_crashes"]) < 20 << 20

    def test_the_runs_timeout_is_not_a_crash_of_the_test(self, walled):
        own = make_own_environment(walled.base / "own")
        walled.tests("def test_waits(): time.sleep(60)")
        walled.load_installed_plugins()
        run = walled.command("run", JSON, "--isolate-session-timeout=3", "--", own, "-m", "pytest")
        result = read_result(walled / "r.json")
        assert (result["status"], result["ending"]) == ("ran_away", "timeout")
        assert "SIGRT" not in run.output and "starts again" not in run.output


class TestARunThatBroke:
    def assert_says_so(self, project, ending, status, blamed):
        report, result = project.report, read_result(project / "r.json")
        assert (report.suite["ending"], result["ending"], result["status"]) == (ending, ending, status)
        assert report.outcomes()[blamed] == "error"
        assert None not in report.cases
        assert report.element.get("tests") == str(len(report.element.findall("testcase")))

    @pytest.mark.parametrize("flags", [["--isolate"], ["--isolate", "--isolate-scope=session"], []])
    def test_ctrl_c(self, project, flags):
        project.tests("""
        pytestmark = [] if "--isolate" in sys.argv else pytest.mark.isolated
        def test_first(): pass
        def test_waits(): open("out/ready", "w").close(); time.sleep(30)
        """)
        process = project.start_pytest(JSON, "--junitxml=r.xml", "--isolate-write=out", *flags)
        wait_for((project / "out/ready").exists)
        os.killpg(process.pid, signal.SIGINT)
        finish(process).expect(2)
        self.assert_says_so(project, "signal", "cancelled", "test_waits")

    def test_an_interrupt_that_the_session_swallows(self, project):
        project.tests("""
        signal.signal(signal.SIGINT, lambda *_: open("out/seen", "w").close())
        open("out/ready", "w").close()
        while not os.path.exists("out/seen"): time.sleep(0.01)
        def test_it(): pass
        """)
        process = project.start_pytest("--isolate", JSON, "--junitxml=r.xml", "--isolate-write=out")
        wait_for((project / "out/ready").exists)
        process.send_signal(signal.SIGINT)
        finish(process).expect(2, "was interrupted", passed=1)
        self.assert_says_so(project, "signal", "cancelled", "session")

    def test_an_interrupted_test_is_no_pass_under_a_junit_prefix(self, project):
        project.tests("def test_it(): pass", "inner/test_same.py")
        project.tests("def test_it(): raise KeyboardInterrupt", "test_same.py")
        arguments = ("--junit-prefix=py.3", "--import-mode=importlib", "inner", "test_same.py")
        project.isolated(*arguments).expect(2)
        cases = project.report.element.iter("testcase")
        assert [(case.get("classname"), case.find("error") is not None) for case in cases] == [
            ("py.3.inner.test_same", False),
            ("py.3.test_same", True),
        ]

    def test_interrupts_at_random_moments(self):
        assert interrupted_runs(4) == [2] * 4

    def test_a_reader_that_goes_away(self, project):
        project.tests("""
        def test_first(): open("out/ready", "w").close()
        def test_second():
            while not os.path.exists("out/go"): time.sleep(0.01)
        def test_third(): assert False
        """)
        with project.start_pytest(
            "--isolate", "-v", JSON, "--junitxml=r.xml", "--isolate-write=out"
        ) as process:
            wait_for((project / "out/ready").exists)
            process.stdout.close()
            (project / "out/go").touch()
            assert process.wait(60) == 3
        result = read_result(project / "r.json")
        assert (result["status"], project.report.suite["ending"]) == ("failed", "exit")
        assert "BrokenPipeError" in result["reason"]

    def test_an_internal_error(self, project):
        project.conftest("def pytest_runtest_logfinish(): raise RuntimeError('a plugin broke')")
        project.tests("def test_first(): pass\ndef test_second(): pass")
        project.isolated(JSON).expect(3, "the session broke")
        assert (project.report.suite["ending"], read_result(project / "r.json")["status"]) == (
            "exit",
            "failed",
        )

    def test_a_full_temp_folder(self, sandboxed, as_root):
        sandboxed.tests("""
        def test_first(): pass
        def test_fills():
            with open(os.environ["TMPDIR"] + "/big", "wb") as file: file.write(bytes(9 << 20))
        @pytest.mark.parametrize("number", range(30))
        def test_prints(number): print("x" * 9000)
        """)
        script = (
            'mount -t tmpfs -o size=2M none "$TMPDIR" && "$@"; status=$?; cp "$TMPDIR"/r.* .; exit $status'
        )
        flags = [f"--junitxml={sandboxed.temp}/r.xml", f"--isolate-json={sandboxed.temp}/r.json"]
        run = sandboxed.pytest("--isolate", *flags, first=["unshare", "--mount", "sh", "-c", script, "sh"])
        result, outcomes = read_result(sandboxed / "r.json"), sandboxed.report.outcomes()
        assert (run.status != 0, result["status"], outcomes["test_first"]) == (True, "failed", "passed")
        assert (len(by_name(result)) >= 32) or sandboxed.report.suite["ending"] == "exit"
        assert set(outcomes.values()) != {"passed"}


@pytest.mark.parametrize("whom", ["the supervisor", "every process"])
def test_a_pause_trips_no_deadline_of_the_supervisors(project, whom):
    project.conftest("open('out/ready', 'w').close()\nwhile not os.path.exists('out/go'): time.sleep(0.01)")
    project.tests("def test_it(): pass")
    process = project.start_pytest("--isolate", "--isolate-write=out", "--isolate-timeout=2")
    wait_for((project / "out/ready").exists)
    time.sleep(0.1)
    paused = [one for one in project.processes() if whom == "every process" or one.pid == process.pid]
    for one in paused:
        one.suspend()
    time.sleep(2.2)
    for one in paused:
        one.resume()
    time.sleep(0.2)
    (project / "out/go").touch()
    finish(process).expect(0, passed=1)


@pytest.mark.parametrize(
    ("expected", "unmet"),
    [
        ("t/a.py::C::x", ["t/a.py::C::x[2] (skipped)"]),
        ("t/a.py::C::x[1/a::b]", []),
        ("t/a.py::y", []),
        ("t/", ["t/a.py::C::x[2] (skipped)"]),
        ("t/a", ["t/a (not collected)"]),
        ("t/a.py::C::x[1", ["t/a.py::C::x[1 (not collected)"]),
    ],
)
def test_what_an_expected_id_covers(expected, unmet):
    outcomes = {"t/a.py::C::x[1/a::b]": "passed", "t/a.py::C::x[2]": "skipped", "t/a.py::y@group": "passed"}
    policy = options.resolve([options.Setting("expect", expected, "here", "/")])
    assert expectations.unmet(policy.expect, outcomes, ["passed"], {}).phrases == unmet


@pytest.mark.parametrize("content", [b"", b"\n \n", b"\xff\xfe", None])
def test_a_file_of_ids_that_would_expect_nothing_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "ids").write_bytes(content)
    with pytest.raises(BadValue, match="node id"):
        options.resolve([options.Setting("expect", "@ids", "here", str(tmp_path))])


@pytest.mark.parametrize(
    ("command", "starts_pytest"),
    [
        (["/env/bin/python3", "-X", "dev", "-m", "pytest"], True),
        (["sh", "-c", "pytest"], True),
        (["sh", "-c", "cd sub && A=1 pytest -q"], True),
        (["uv", "run", "pytest"], True),
        (["sh", "-c", "pip install pytest && python check.py"], False),
    ],
)
def test_which_commands_start_pytest(command, starts_pytest):
    assert commands.starts_pytest(command) == starts_pytest


def test_every_changed_file_is_listed(sandboxed):
    sandboxed.tests("def test_it(): [os.mknod(f'{number}') for number in range(10_050)]")
    sandboxed.isolated(JSON).expect(0, "10050 files")
    assert len(read_result(sandboxed / "r.json")["changed_files"]) == 10_050
