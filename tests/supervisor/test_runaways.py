"""Whatever happens outside a test, the caller gets a true report in bounded time."""

import signal

import pytest
from helpers.harness import finish, run_cgroups, wait_for
from stress.soak import soak

RUNAWAYS = {
    "timeout": "time.sleep(60)",
    "memory": "b'x' * (600 << 20)",
    "signal": "os.abort()",
    "exit": "os._exit(0)",
}
FLAGS = ("--isolate-timeout=2", "--isolate-session-mem=300M")


def assert_blames(project, ending, *words):
    report = project.report
    (error,) = [case for case in report.cases.values() if case.outcome == "error"]
    for word in words:
        assert word in error.text
    assert report.suite["ending"] == ending
    assert (report.element.get("errors"), report.element.get("tests")) == ("1", str(len(report.cases)))
    assert project.leftovers() == []


@pytest.mark.parametrize("ending", RUNAWAYS)
@pytest.mark.parametrize("file", ["conftest.py", "deep/conftest.py", "test_it.py"])
def test_at_import(strict, ending, file):
    strict.tests(RUNAWAYS[ending], file)
    strict.isolated(*FLAGS).expect(2, f"importing {file}")
    assert_blames(strict, ending, file)


@pytest.mark.parametrize("ending", RUNAWAYS)
@pytest.mark.parametrize("body", ["{}; yield", "yield; {}"])
def test_in_a_wide_fixture(strict, ending, body):
    strict.tests(f"""
    @pytest.fixture(scope="session")
    def database(): {body.format(RUNAWAYS[ending])}
    def test_passes(): pass
    def test_fails(): assert "left" == "right"
    def test_needs_it(database): pass
    """)
    strict.isolated(*FLAGS).expect(2)
    assert_blames(strict, ending, "fixture 'database'")
    assert strict.report.outcomes() == {
        "test_passes": "passed",
        "test_fails": "failure",
        "test_needs_it": "error",
    }
    assert strict.report.levels()["test_passes"] == "strict"


@pytest.mark.parametrize("ending", ["timeout", "signal", "exit"])
def test_in_a_locked_down_container(locked_down, ending):
    locked_down.conftest(RUNAWAYS[ending])
    locked_down.isolated(*FLAGS).expect(2)
    assert_blames(locked_down, ending, "conftest.py")


def test_a_hog_in_a_conftest_under_rlimits(locked_down):
    locked_down.conftest(RUNAWAYS["memory"])
    locked_down.isolated(*FLAGS).expect(2)
    assert_blames(locked_down, "memory", "conftest.py")


def test_sys_exit_in_a_conftest_is_no_success(project):
    project.conftest("sys.exit(0)")
    project.isolated().expect(2)
    assert_blames(project, "exit", "conftest.py")


@pytest.mark.parametrize("hook", ["pytest_configure", "pytest_sessionfinish", "pytest_unconfigure"])
def test_in_a_conftests_hook(project, hook):
    project.conftest(f"def {hook}(): time.sleep(60)")
    project.tests("def test_it(): pass")
    project.isolated(*FLAGS).expect(2)
    assert_blames(project, "timeout", f"{hook} of conftest.py")


def test_a_fork_bomb_at_import(strict):
    strict.tests("[subprocess.Popen(['sleep', '30']) for _ in range(60)]")
    strict.isolated("--isolate-session-pids=20").expect(2, "--isolate-session-pids")
    assert strict.report.suite["ending"] == "pids"
    assert strict.leftovers() == []


def test_the_session_deadline(walled):
    walled.tests("def test_quick(): pass\n@pytest.mark.isolated(timeout=0)\ndef test_slow(): time.sleep(60)")
    walled.isolated("--isolate-session-timeout=4").expect(2, "--isolate-session-timeout")
    assert_blames(walled, "timeout", "test_slow")
    assert walled.report.outcomes()["test_quick"] == "passed"


def test_a_test_that_kills_the_session(project):
    project.tests(
        "def test_quick(): pass\ndef test_kills(): os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)"
    )
    project.isolated().expect(2)
    assert_blames(project, "signal", "test_kills", "SIGKILL")
    assert project.report.outcomes()["test_quick"] == "passed"


class TestSupervisorIsKilled:
    def start(self, project, *flags):
        project.tests("""
        def test_quick(): pass
        @pytest.mark.isolated
        def test_waits():
            subprocess.Popen(["sleep", "60"], start_new_session=True)
            open("out/ready", "w").close()
            time.sleep(60)
        """)
        process = project.start_pytest("--isolate-write=out", "--junitxml=r.xml", *flags)
        wait_for((project / "out/ready").exists)
        (supervisor,) = [
            one
            for one in project.processes()
            if one.name() != "bwrap" and process.pid in (one.pid, one.ppid() * bool(project.prefix))
        ]
        return process, supervisor, {folder for one in project.processes() for folder in run_cgroups(one.pid)}

    def test_sigterm_cleans_up_and_writes_the_report(self, walled):
        process, supervisor, cgroups = self.start(walled, "--isolate")
        supervisor.terminate()
        finish(process).expect(2, "SIGTERM")
        assert_blames(walled, "signal", "test_waits")
        assert walled.report.outcomes()["test_quick"] == "passed"
        assert not any(folder.exists() for folder in cgroups)

    @pytest.mark.parametrize("flags", [["--isolate"], ["--isolate=process"], []])
    def test_nothing_survives_sigkill(self, walled, flags):
        process, supervisor, cgroups = self.start(walled, *flags)
        supervisor.kill()
        wait_for(lambda: not walled.leftovers() and not any(folder.exists() for folder in cgroups), seconds=2)
        assert finish(process).status != 0

    def test_the_next_run_clears_what_a_killed_keeper_left(self, strict):
        process, supervisor, cgroups = self.start(strict, "--isolate")
        (keeper,) = supervisor.children()
        supervisor.send_signal(signal.SIGSTOP)
        keeper.kill()
        supervisor.kill()
        finish(process)
        wait_for(lambda: not strict.processes(), seconds=2)
        assert strict.leftovers()
        assert cgroups
        strict.command("doctor").expect(0)
        assert strict.leftovers() == []
        # Another test's run may have come first, and still be waiting for the kernel.
        wait_for(lambda: not any(folder.exists() for folder in cgroups))


class TestFloods:
    def test_output_past_the_limit_is_truncated_and_says_so(self, strict):
        strict.tests("""
        @pytest.mark.isolated(mem="2G")
        def test_floods():
            print("first".upper())
            for _ in range(200): os.write(1, b"x" * (1 << 20))
            print("last".upper())
            assert False
        """)
        run = strict.isolated().expect(1, "pytest-isolate truncated", "FIRST", "LAST", failed=1)
        assert len(run.output) < 3 * 2**20

    def test_output_below_the_limit_arrives_whole(self, project):
        project.tests("def test_talks():\n    print('x' * (8 << 20))\n    assert False")
        assert "x" * (8 << 20) in project.isolated().expect(1, failed=1).output

    @pytest.mark.parametrize(
        "garbage",
        [
            "b'garbage'",
            "b'\\xf1iso\\xff\\xff\\xff\\xff'",
            "channel.frame(messages.Reported({}))",
            "channel.frame(messages.Done(messages.Effects(messages.Usage())))",
            "channel.frame(messages.ChildBroke('x'))[:-1] + b'!'",
        ],
    )
    def test_garbage_on_the_channel_fails_only_that_test(self, project, garbage):
        project.tests(f"""
        import stat
        from pytest_isolate._protocol import channel, child_messages as messages
        @pytest.mark.xfail(reason="no excuse")
        def test_scribbles():
            for number in range(3, 100):
                try:
                    if stat.S_ISSOCK(os.fstat(number).st_mode): os.write(number, {garbage})
                except OSError: pass
        def test_next(): pass
        """)
        project.isolated().expect(1, failed=1, passed=1)

    def test_garbage_on_the_supervisors_socket_fails_only_that_test(self, strict):
        strict.tests("""
        import socket
        @pytest.mark.parametrize("garbage", [b"garbage", b"", b'["Hello", 1, true, null]'])
        def test_scribbles(garbage):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.connect("/dev/pytest-isolate/supervisor")
                connection.send(garbage)
                time.sleep(10)
        def test_next(): pass
        """)
        strict.command("run", "--isolate-scope=test", "--", "pytest").expect(1, failed=3, passed=1)


def test_a_conftest_that_fails_to_import_leaves_a_report_too(project):
    project.conftest("import no_such_module")
    project.isolated().expect(4, "ImportError while loading conftest")
    assert "no_such_module" in project.report.cases["conftest.py"].text


def test_a_short_soak_leaves_nothing(strict):
    assert soak(12) == []
