"""A test that ends or hangs the session fails by itself, and the others run."""

import json
import sys

import pytest
from helpers.results import make_own_environment

SESSION = "--isolate-scope=session"
XDIST = ("-p", "xdist.plugin", "-n2")
SUITE = """
    import ctypes, warnings
    from concurrent.futures import ThreadPoolExecutor
    @pytest.fixture(scope="session")
    def pool():
        with ThreadPoolExecutor(1) as made:
            made.submit(int).result()
            yield made
    def test_first(pool, request):
        request.node.user_properties.append(("owner", "blue"))
        warnings.warn("early")
    def test_fails(): assert "left" == "right"
    def test_aborts():
        print("last words".upper())
        os.abort()
    def test_vanishes(): os._exit(0)
    def test_sleeps(): time.sleep(60)
    def test_hangs_in_c():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(60)
    def test_hog(): b"x" * (400 << 20)
    @pytest.fixture
    def doomed():
        yield
        os.killpg(0, signal.SIGKILL) if "PYTEST_XDIST_WORKER" not in os.environ else os.abort()
    def test_dies_late(doomed): pass
    @pytest.mark.xfail(reason="known")
    def test_excused(): os.abort()
    def test_last(pool): assert pool.submit(abs, -1).result(timeout=10) == 1
"""
ENDINGS = {
    "test_aborts": "signal",
    "test_vanishes": "exit",
    "test_sleeps": "timeout",
    "test_hangs_in_c": "timeout",
    "test_hog": "memory",
    "test_dies_late": "signal",
    "test_excused": "signal",
}


@pytest.mark.parametrize("way", ["alone", "xdist", "container"])
def test_each_ending_is_one_failure_in_one_summary_and_one_report(request, way):
    project = request.getfixturevalue("locked_down" if way == "container" else "strict")
    project.tests(SUITE)
    flags = [
        SESSION,
        "--isolate-timeout=2",
        "--isolate-mem=128M",
        "--isolate-json=r.json",
        *XDIST * (way == "xdist"),
    ]
    run = project.isolated(*flags).expect(
        1, "'left' == 'right'", "in test_aborts", passed=2, failed=7, xfailed=1, warning=1
    )
    report = project.report
    assert report.endings() == dict.fromkeys(report.cases, "completed") | ENDINGS
    assert (report.element.get("tests"), report.element.get("failures"), report.suite["ending"]) == (
        "10",
        "7",
        "completed",
    )
    assert report.cases["test_first"].element.find("properties/property[@name='owner']") is not None
    assert run.output.count("test session starts") == 1
    assert way == "xdist" or "LAST WORDS" in run.output
    listed = json.loads((project / "r.json").read_text())["tests"]
    assert sorted(test["id"].partition("::")[2] for test in listed) == sorted(report.cases)
    last_failed = json.loads((project / ".pytest_cache/v/cache/lastfailed").read_text())
    assert {nodeid.partition("::")[2] for nodeid in last_failed} == {*ENDINGS, "test_fails"} - {
        "test_excused"
    }
    assert project.leftovers() == []


def test_a_hang_that_can_be_interrupted_keeps_the_session(project):
    project.tests("""
    SEEN = []
    @pytest.fixture
    def rented():
        yield
        SEEN.append("returned")
    def stuck_here(): time.sleep(60)
    def test_hangs(rented): stuck_here()
    def test_swallows_it():
        try: time.sleep(60)
        except BaseException: pass
    def test_next(): assert SEEN == ["returned"]
    """)
    project.isolated(SESSION, "--isolate-timeout=1").expect(
        1, "stuck_here", "timeout of 1s", failed=2, passed=1
    )


def test_under_run_and_with_last_failed_and_maxfail(walled):
    walled.tests(
        "def test_one(): pass\ndef test_dies(): os.abort()\ndef test_two(): pass\ndef test_also(): os.abort()"
    )
    walled.command("run", "--isolate-write=.pytest_cache", "--", "pytest", SESSION).expect(
        1, passed=2, failed=2
    )
    assert "passed" not in walled.isolated(SESSION, "--lf").expect(1, failed=2).output
    walled.isolated(SESSION, "-x").expect(1, "stopping after 1 failures", passed=1, failed=1)


def test_a_fault_in_a_wide_fixture_still_ends_the_run(project):
    project.tests("""
    @pytest.fixture(scope="module")
    def database(): os.abort()
    def test_dies(): os.abort()
    def test_needs_it(database): pass
    def test_never(): pass
    """)
    project.isolated(SESSION).expect(2, "fixture 'database'")
    assert project.report.outcomes() == {"test_dies": "failure", "test_needs_it": "error"}


def test_tests_that_are_named_anew_each_time_cannot_restart_for_ever(project):
    project.tests("@pytest.mark.parametrize('name', [os.urandom(4).hex()])\ndef test_dies(name): os.abort()")
    project.isolated(SESSION).expect(2, "collected under other names", failed=1)


def test_coverage_outlives_the_session_and_a_plugin_that_forgot_is_named(project):
    project.write(
        "shapes.py", "def one():\n    return 1\ndef two():\n    return 2\ndef three():\n    return 3\n"
    )
    project.conftest("""
    CALLS = []
    def pytest_runtest_call(item): CALLS.append(item.name)
    def pytest_deselected(items): print("deselected", *(item.name for item in items), file=open("out/seen", "a"))
    def pytest_terminal_summary(): assert CALLS == ["test_three"]
    """)
    project.tests("""
    import shapes
    def test_one(): shapes.one()
    @pytest.mark.isolated
    def test_two(): shapes.two()
    def test_dies(): os.abort()
    def test_three(): shapes.three()
    """)
    flags = "-p", "pytest_cov.plugin", "--cov=shapes", "--isolate-write=out"
    project.isolated(SESSION, *flags).expect(1, "conftest.py lost what it had gathered", passed=3, failed=1)
    project.run(sys.executable, "-m", "coverage", "report", "--fail-under=100").expect(0)
    assert (project / "out/seen").read_text() == "deselected test_one test_two test_dies\n"


@pytest.mark.parametrize("has_package", [True, False])
@pytest.mark.parametrize(("leaves_thread", "collections"), [(False, 2), (True, 4)])
def test_further_crashes_collect_again_only_if_a_fork_would_lose_something(
    sandboxed, tmp_path_factory, has_package, leaves_thread, collections
):
    sandboxed.tests(f"""
        import threading
        with open("out/collections", "a") as file: file.write("x")
        thread, seen = threading.Thread(target=time.sleep, args=[60], daemon=True), []
        if {leaves_thread}: thread.start()
        @pytest.mark.parametrize("number", range(8))
        def test_it(number):
            assert (thread.is_alive(), seen) == ({leaves_thread}, [number - 1] * (number % 2))
            seen.append(number)
            if number in (1, 3, 5): os.abort()
    """)
    python = sys.executable if has_package else make_own_environment(tmp_path_factory.mktemp("environment"))
    if not has_package:
        sandboxed.load_installed_plugins()
    sandboxed.command("run", "--isolate-write=out", "--", python, "-m", "pytest").expect(
        1, passed=5, failed=3
    )
    assert (sandboxed / "out/collections").read_text() == "x" * collections


def test_the_next_session_finds_the_last_ones_servers_gone(project):
    project.tests("""
    import fcntl
    @pytest.fixture(scope="session", autouse=True)
    def server():
        lock = os.open("out/lock", os.O_CREAT)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        subprocess.Popen(["sleep", "60"], pass_fds=[lock], start_new_session=True)
    @pytest.mark.flaky(reruns=1)
    def test_dies(): os.abort()
    def test_next(): pass
    """)
    project.isolated(SESSION, "--isolate-write=out", "-p", "pytest_rerunfailures").expect(
        1, failed=1, passed=1, rerun=1
    )


RERUNS = ("-p", "pytest_rerunfailures", "--reruns=1")
FLAKY = ("-p", "flaky.flaky_pytest_plugin", "--force-flaky", "--max-runs=2")
repeating = pytest.mark.parametrize("plugin", [RERUNS, FLAKY], ids=["rerunfailures", "flaky"])
FIRST_TRY = """
    def is_first_try():
        os.makedirs("out/tries", exist_ok=True)
        os.mkdir(f"out/tries/{len(os.listdir('out/tries'))}")
        return len(os.listdir("out/tries")) == 1
"""


@pytest.mark.parametrize(
    ("plugin", "phase", "counts"),
    [
        (RERUNS, "setup", {"passed": 2, "rerun": 1}),
        (RERUNS, "call", {"passed": 2, "rerun": 1}),
        (RERUNS, "teardown", {"passed": 3, "rerun": 1}),  # the plugin has logged the first call
        (FLAKY, "setup", {"passed": 2}),
        (FLAKY, "call", {"passed": 2}),
    ],
)
def test_a_test_that_hangs_only_once_passes_when_it_is_repeated(project, plugin, phase, counts):
    project.tests(f"""{FIRST_TRY}
    def reach(phase):
        if phase == "{phase}" and is_first_try(): time.sleep(20)
    @pytest.fixture
    def around():
        reach("setup")
        yield
        reach("teardown")
    def test_hangs(around): reach("call")
    def test_next(): pass
    """)
    flags = "--isolate-timeout=1", "--isolate-write=out", "--isolate-json=result.json"
    project.isolated(SESSION, *flags, *plugin).expect(0, **counts)
    result = json.loads((project / "result.json").read_text())
    assert (result["status"], len(result["tests"])) == ("passed", 2)


@repeating
def test_the_run_goes_on_after_a_repeated_hang_and_a_crash(project, plugin):
    project.tests("""
    def test_hangs(): time.sleep(20)
    def test_dies(): os.abort()
    def test_next(): pass
    """)
    run = project.isolated(SESSION, "--isolate-timeout=1", *plugin)
    run.expect(1, "Timeout", "SIGABRT", failed=2, passed=1, **({"rerun": 2} if plugin is RERUNS else {}))


@repeating
def test_a_repeat_does_not_excuse_what_the_first_try_touched(sandboxed, plugin):
    sandboxed.tests("""
    def test_it():
        if not os.path.exists("litter"):
            open("litter", "w").close()
            assert False
    """)
    run = sandboxed.isolated(SESSION, "--isolate-fail-on=files", *plugin)
    run.expect(1, "litter", "forbids", failed=1, **({"rerun": 1} if plugin is RERUNS else {}))


def test_a_pass_that_flaky_counts_is_held_to_the_limits(project):
    project.tests(f"""{FIRST_TRY}
    def test_it():
        try:
            time.sleep(20 * is_first_try())
        except BaseException:
            pass
    """)
    run = project.isolated(SESSION, "--isolate-timeout=1", "--isolate-write=out", *FLAKY, "--min-passes=2")
    run.expect(1, "Timeout", failed=1)
