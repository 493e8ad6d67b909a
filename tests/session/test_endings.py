"""Every way in which a test can end, and what the user is told."""

import pytest
from helpers.harness import MIB

MEMORY = """
    @pytest.mark.isolated(mem="256M")
    def test_hog(): assert b"x" * (600 << 20)

    @pytest.mark.isolated(mem="256M")
    def test_modest(): assert b"x" * (100 << 20)
"""


def test_one_file_shows_every_ending(strict):
    strict.tests(
        MEMORY
        + """
    SEEN = []
    def test_pollutes(): SEEN.append(1)
    def test_clean(): assert SEEN == []

    @pytest.mark.isolated(timeout=1)
    def test_sleeps(): time.sleep(30)

    @pytest.mark.isolated(pids=10)
    def test_forks(): [subprocess.Popen(["sleep", "30"]) for _ in range(40)]

    def test_aborts(): os.abort()
    def test_vanishes(): os._exit(0)
    def test_last(): pass
    """
    )
    run = strict.isolated("--isolate=strict").expect(1, "isolation: strict (", failed=5, passed=4)
    report = strict.report
    failures = {
        "test_hog": "memory",
        "test_sleeps": "timeout",
        "test_forks": "pids",
        "test_aborts": "signal",
        "test_vanishes": "exit",
    }
    assert report.endings() == dict.fromkeys(report.cases, "completed") | failures
    assert report.outcomes() == dict.fromkeys(report.cases, "passed") | dict.fromkeys(failures, "failure")
    assert {report.suite["level"], *report.levels().values()} == {"strict"}
    assert 100 * MIB < int(report.cases["test_modest"].isolation["peak_memory_bytes"]) < 115 * MIB
    for words in (
        "limit of 256 MiB",
        "--isolate-mem",
        "timeout of 1s",
        "--isolate-timeout",
        "limit of 10 ",
        "--isolate-pids",
        "SIGABRT",
        "status 0",
    ):
        assert words in run.output
    assert strict.leftovers() == []


def test_the_marker_alone_limits_memory(strict):
    strict.tests(MEMORY)
    strict.pytest("--junitxml=r.xml").expect(1, failed=1, passed=1)
    assert strict.report.endings() == {"test_hog": "memory", "test_modest": "completed"}
    assert set(strict.report.levels().values()) == {"strict"}
    assert 100 * MIB < int(strict.report.cases["test_modest"].isolation["peak_memory_bytes"]) < 115 * MIB
    assert strict.leftovers() == []


def test_a_cpu_limit_is_a_share_of_a_core(with_cpu_cgroup):
    with_cpu_cgroup.tests("""
    @pytest.mark.isolated(cpu=0.2)
    def test_spins():
        end = time.monotonic() + 2
        while time.monotonic() < end: pass
    """)
    with_cpu_cgroup.isolated().expect(0, passed=1)
    assert 0.2 < float(with_cpu_cgroup.report.cases["test_spins"].isolation["cpu_seconds"]) < 0.55


@pytest.mark.parametrize("flags", [[], ["-s"]])
def test_a_limit_holds_the_whole_tree_even_if_the_test_passes(strict, flags):
    strict.tests("""
    pytestmark = pytest.mark.isolated(mem="128M", pids=5)
    def test_helper_is_killed(): subprocess.run([sys.executable, "-c", "b'x' * (300 << 20)"])
    def test_refusal_is_swallowed():
        try: [subprocess.Popen(["sleep", "30"]) for _ in range(10)]
        except OSError: pass
    """)
    strict.isolated(*flags).expect(1, failed=2)
    assert list(strict.report.endings().values()) == ["memory", "pids"]


def test_a_crash_shows_its_traceback_output_and_properties(project):
    project.tests("""
    @pytest.fixture
    def labelled(record_property): record_property("owner", "blue")
    def doomed_helper(): os.kill(os.getpid(), signal.SIGSEGV)
    def test_dies(labelled):
        print("last words".upper())
        doomed_helper()
    """)
    project.isolated().expect(1, "SIGSEGV", "in doomed_helper", "LAST WORDS", failed=1)
    assert project.report.cases["test_dies"].element.find("properties/property[@name='owner']") is not None


def test_a_timeout_shows_where_the_test_was_and_ends_its_tree(project):
    project.tests("""
    def stuck_here(): time.sleep(30)
    def test_hangs():
        subprocess.Popen(["sleep", "30"], start_new_session=True)
        stuck_here()
    def test_ignores_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(30)
    """)
    project.isolated("--isolate-timeout=1").expect(1, "in stuck_here", failed=2)
    assert set(project.report.endings().values()) == {"timeout"}
    assert project.leftovers() == []


@pytest.mark.parametrize("body", ["os.abort(); yield", "yield; os.abort()"])
def test_a_crash_in_a_narrow_fixture_is_a_failure(project, body):
    project.tests(f"""
    @pytest.fixture
    def doomed(): {body}
    def test_it(doomed): pass
    def test_next(): pass
    """)
    project.isolated().expect(1, failed=1, passed=1)
    assert project.report.outcomes() == {"test_it": "failure", "test_next": "passed"}


def test_only_an_xfail_that_holds_and_names_no_exception_excuses_a_crash(project):
    project.tests("""
    @pytest.mark.xfail(reason="known")
    def test_excused(): os.abort()
    @pytest.fixture
    def marks(request): request.applymarker(pytest.mark.xfail)
    def test_excused_by_fixture(marks): os.abort()
    @pytest.mark.xfail(False, reason="elsewhere")
    def test_false(): os.abort()
    @pytest.mark.xfail(raises=KeyError)
    def test_other(): os.abort()
    """)
    project.isolated().expect(1, xfailed=2, failed=2)


def test_a_test_that_signals_its_group_ends_only_itself(project):
    project.tests("def test_kills(): os.killpg(0, signal.SIGKILL)\ndef test_next(): pass")
    project.isolated().expect(1, "SIGKILL", failed=1, passed=1)


def test_a_crash_is_noticed_while_a_forked_copy_holds_the_channel(project):
    project.tests("def test_it():\n    time.sleep(60) if os.fork() == 0 else os.abort()")
    project.isolated("--isolate-timeout=30").expect(1, "SIGABRT", failed=1)
    assert project.leftovers() == []


def test_doctests_are_isolated_too(project):
    project.write(
        "sums.py",
        '''
    def crashes():
        """
        >>> import os; os.abort()
        """
    def works():
        """
        >>> 1 + 1
        2
        """
    ''',
    )
    project.isolated("--doctest-modules").expect(1, "SIGABRT", failed=1, passed=1)


class TestWithoutCgroups:
    def test_memory_still_ends_as_memory(self, sandboxed):
        sandboxed.tests(
            MEMORY
            + """
    @pytest.mark.isolated(mem="64M")
    def test_creeps():
        held = []
        for _ in range(10**7): held.append(str(len(held)) * 10)
    """
        )
        sandboxed.isolated("--isolate-cgroup=off").expect(1, "memory=watchdog", failed=2, passed=1)
        assert list(sandboxed.report.endings().values()) == ["memory", "completed", "memory"]
        assert sandboxed.report.suite["level"] == "sandbox"

    def test_cpu_seconds_are_capped(self, project):
        project.tests("""
        @pytest.mark.isolated(cpu=0.02, timeout=50)
        def test_spins():
            while time.process_time() < 10: pass
        """)
        project.isolated("--isolate-cgroup=off").expect(1, "used up the CPU time", failed=1)

    def test_a_daemon_is_gone_before_the_next_test(self, project):
        project.tests("""
        def test_starts():
            subprocess.run(["sh", "-c", "setsid sleep 30 & echo $! > pid"])
            os.kill(int(open("pid").read()), 0)
        def test_finds_it_gone():
            import psutil
            try: assert psutil.Process(int(open("pid").read())).status() == "zombie"
            except psutil.NoSuchProcess: pass
        """)
        project.isolated("--isolate=process", "--isolate-cgroup=off").expect(0, passed=2)
