"""The marker and the two hooks, with and without the flag."""

import socket

import pytest


def test_only_marked_tests_are_isolated_without_the_flag(sandboxed):
    sandboxed.tests("""
    SEEN = []
    @pytest.mark.isolated
    def test_marked(tmp_path):
        SEEN.append(1)
        assert "MADE_UP" not in os.environ
        open("scribble", "w").close()
        (tmp_path / "shared").write_text("x")
    def test_unmarked(tmp_path):
        assert SEEN == [] and os.environ["MADE_UP"] == "secret"
        assert (tmp_path.parent / "test_marked0/shared").exists()
    """)
    sandboxed.pytest("--junitxml=r.xml", env={"MADE_UP": "secret"}).expect(
        0, "1 unmarked at none", "scribble", passed=2
    )
    report = sandboxed.report
    assert (report.suite["level"], report.suite["collection"], report.levels()["test_unmarked"]) == (
        "none",
        "host",
        "none",
    )
    assert report.levels()["test_marked"] in ("sandbox", "strict")
    assert not (sandboxed / "scribble").exists()
    assert sandboxed.leftovers() == []


@pytest.mark.parametrize("overlaps", [True, False])
def test_no_test_can_tell_that_the_last_sandbox_is_taken_down_meanwhile(strict, overlaps):
    strict.conftest(f"""
    import glob, tempfile
    from pytest_isolate._session.forking import sandbox_spawner as spawner
    if not {overlaps}: spawner._may_overlap = lambda _: False
    real = spawner.SandboxSpawner.close_later
    spawner.SandboxSpawner.close_later = lambda *given: (print(" ends later"), real(*given))
    def pytest_runtest_logfinish(nodeid):
        if nodeid.endswith("large"):
            assert not glob.glob(tempfile.gettempdir() + "/pytest-isolate-*/folders/*/large")
    """)
    strict.tests("""
    import glob, psutil, tempfile
    @pytest.mark.isolated
    @pytest.mark.parametrize("turn", range(4))
    def test_marked(tmp_path, turn):
        open("scribble", "x").close()
        targets = [os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")]
        (tmp_path / "open").write_text(str([sum(kind in one for one in targets) for kind in ("socket", "memfd")]))
    @pytest.mark.isolated
    def test_large():
        with open(tempfile.gettempdir() + "/large", "wb") as file: file.write(b"x" * 2**22)
    @pytest.mark.isolated
    def test_small(): pass
    def test_unmarked(tmp_path):
        assert psutil.Process().children() == []
        assert glob.glob(tempfile.gettempdir() + "/pytest-isolate-*") == []
        assert len({file.read_text() for file in tmp_path.parent.glob("test_marked*/open")}) == 1
    @pytest.mark.isolated
    def test_last(): pass
    """)
    run = strict.pytest().expect(0, passed=8)
    assert run.output.count("ends later") == 6 * overlaps
    assert strict.leftovers() == []


def test_the_marker_alone_works_in_a_locked_down_container(locked_down):
    locked_down.tests("""
    @pytest.mark.isolated
    def test_it(tmp_path):
        (tmp_path / "fine").write_text("x")
        open("scribble", "w").close()
        with pytest.raises(PermissionError): open("pytest.ini", "a")
    """)
    locked_down.pytest("--junitxml=r.xml").expect(0, passed=1)
    assert not (locked_down / "scribble").exists()
    assert locked_down.report.levels() == {"test_it": "sandbox"}


def test_the_nearest_marker_wins_argument_by_argument(project):
    project.conftest("def pytest_isolate_limits(item, limits): print(f'\\n{item.name}', limits)")
    project.tests("""
    pytestmark = pytest.mark.isolated(mem="128M", timeout=7)
    @pytest.mark.isolated(pids=9)
    class TestIt:
        @pytest.mark.isolated(mem="64M")
        def test_it(self): pass
    """)
    project.isolated("--isolate-pids=50", "--isolate-timeout=99").expect(
        0, "test_it Limits(memory_bytes=67108864, pids=9, cpu_cores=None, timeout_seconds=7.0)"
    )


@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_a_bad_marker_is_an_error_without_a_traceback(project, flags):
    errors = {
        "memory='1G'": "no argument 'memory' (did you mean 'mem'?)",
        "timout=1": "did you mean 'timeout'?",
        "mem='lots'": "invalid value 'lots'",
        "pids=True": "invalid value True",
        "network='no'": "expected True or False",
        "'256M'": "keyword arguments only, not '256M'",
    }
    bad = (f"@pytest.mark.isolated({given})\ndef test_{n}(): pass\n" for n, given in enumerate(errors))
    project.tests("".join(bad) + "def test_good(): pass")
    run = project.pytest("--junitxml=r.xml", *flags).expect(1, *errors.values(), error=len(errors), passed=1)
    assert "pytest_isolate/" not in run.output
    for n, words in enumerate(errors.values()):
        assert words in project.report.cases[f"test_{n}"].text


def test_a_marker_cannot_widen_the_sessions_walls(sandboxed):
    sandboxed.tests("""
    @pytest.mark.isolated(network=True)
    def test_network(): pass
    @pytest.mark.isolated(env=["MADE_UP"])
    def test_variable(): assert os.environ["MADE_UP"] == "secret"
    @pytest.mark.isolated(env=["MODE=quick"])
    def test_sets(): assert os.environ["MODE"] == "quick"
    """)
    secret = {"MADE_UP": "secret"}
    sandboxed.isolated(env=secret).expect(
        1, "--isolate-network=host", "--isolate-env=MADE_UP", error=2, passed=1
    )
    sandboxed.isolated("--isolate-network=host", "--isolate-env=MADE_*", env=secret).expect(0, passed=3)
    sandboxed.pytest(env=secret).expect(0, passed=3)


@pytest.mark.parametrize("flags", [[], ["--isolate", "--isolate-network=host"]])
def test_network_true_reaches_the_host_and_false_does_not(sandboxed, server, flags):
    address = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()
    sandboxed.tests(f"""
    import socket
    @pytest.mark.isolated(network=True)
    def test_with(): socket.create_connection({address}).close()
    @pytest.mark.isolated(network=False)
    def test_without():
        with pytest.raises(OSError): socket.create_connection({address})
    """)
    sandboxed.pytest(*flags).expect(0, passed=2)


def test_without_the_flag_a_parents_connection_does_not_lead_out(sandboxed, server):
    address = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()
    sandboxed.tests(f"""
    import socket
    CONNECTION = socket.create_connection({address})
    @pytest.mark.isolated
    def test_marked():
        with pytest.raises(OSError): CONNECTION.send(b"x")
    def test_unmarked(): assert CONNECTION.send(b"x") == 1
    """)
    sandboxed.pytest().expect(0, passed=2)


def test_a_marker_or_hook_cannot_pass_the_ceilings(strict):
    strict.conftest("""
    import dataclasses
    def pytest_isolate_limits(item, limits):
        return dataclasses.replace(limits, pids=10_000) if "forks" in item.name else None
    """)
    strict.tests("""
    @pytest.mark.isolated(mem="10G")
    def test_hog(): b"x" * (500 << 20)
    def test_forks(): [subprocess.Popen(["sleep", "30"]) for _ in range(60)]
    def test_next(): pass
    """)
    strict.isolated("--isolate-session-mem=200M", "--isolate-session-pids=30").expect(
        1, "ceiling of 200 MiB", "--isolate-session-pids", failed=2, passed=1
    )
    assert list(strict.report.endings().values()) == ["memory", "pids", "completed"]


@pytest.mark.parametrize("flags", [[], ["--isolate-scope=session"]])
def test_the_result_hook_sees_each_test(project, flags):
    project.conftest("""
    from pytest_isolate import Ending, Result
    def pytest_isolate_result(item, result):
        assert isinstance(result, Result) and result.peak_memory_bytes > 0
        print(f"\\nsaw {item.name} {result.ending} {result.ending is Ending.COMPLETED}")
    """)
    project.tests("def test_fine(): pass\n@pytest.mark.isolated\ndef test_dies(): os.abort()")
    project.isolated(*flags).expect(1, "saw test_fine completed True", "saw test_dies signal False")


def test_a_hook_that_returns_something_else_is_named(project):
    project.conftest("def pytest_isolate_limits(): return {'mem': 1}")
    project.tests("def test_it(): pass")
    project.isolated().expect(1, "must return a Limits or None, not {'mem': 1}", error=1)


@pytest.mark.parametrize(
    "tests", ["def test_it(): 1/0", "@pytest.mark.isolated(network=True)\ndef test_it(): 1/0"]
)
def test_a_requirement_holds_without_the_flag(project, tests):
    project.tests(tests)
    run = project.pytest("--isolate-require=sandbox", "--junitxml=r.xml").expect(
        69, "cannot isolate as required"
    )
    assert "ZeroDivisionError" not in run.output
    assert project.report.suite["level"] in ("none", "process")


def test_each_sandbox_is_laid_out_for_the_host_as_it_is_then(sandboxed):
    for name in ("one", "other"):
        sandboxed.write(f"../{name}/which", name)
    sandboxed.tests("""
    LINK = os.path.abspath("../current")
    os.symlink("one", LINK)
    sys.path.append(LINK)
    @pytest.mark.isolated
    def test_before(): assert open(f"{LINK}/which").read() == "one"
    def test_changes_the_host():
        os.unlink(LINK), os.symlink("other", LINK)
        with open(".env", "w") as file: file.write("MADE_UP=secret")
    @pytest.mark.isolated
    def test_after():
        assert open(f"{LINK}/which").read() == "other"
        assert open(".env").read() == "" and not os.path.exists("../one")
    """)
    sandboxed.pytest().expect(0, passed=3)
