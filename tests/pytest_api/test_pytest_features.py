"""pytest's own features work as they do without isolation."""

import re
import sys

import pytest


def same_as_plain(project, *flags):
    def comparable(run):
        """Without our own lines, addresses, times, padding, and the letters of subtests."""
        text = re.sub(r"^isolation: .*\n(  .*\n)*", "", run.output, flags=re.M)
        return run.status, re.sub(r"0x[0-9a-f]+| in [\d.]+s|=+|u(?=[.F])| +(?=\[)", "", text).splitlines()

    project.environment["PYTHONUNBUFFERED"] = "1"
    plain = project.pytest(*flags)
    assert comparable(project.pytest("--isolate", *flags)) == comparable(plain)
    return plain


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-s"],
        ["-v", "-rA"],
        ["--capture=sys"],
        ["--setup-show"],
        ["-x"],
        ["--maxfail=2"],
        ["--log-cli-level=INFO"],
        ["--tb=short", "-l"],
    ],
)
def test_the_terminal_shows_the_same(project, flags):
    project.tests("""
    import logging
    @pytest.fixture
    def talks():
        print("setting up", flush=True)
        yield
        print("tearing down", flush=True)
    def test_passes(talks): logging.getLogger("it").warning("logged")
    def test_fails(talks):
        os.write(2, b"raw\\n")
        assert [1, 2] == [1, 3]
    def test_chained():
        try: {}["key"]
        except KeyError as error: raise ValueError("é") from error
    @pytest.mark.skip(reason="not today")
    def test_skipped(): pass
    @pytest.mark.xfail(strict=True)
    def test_unexpected(): pass
    def test_capture(capfd, caplog):
        print("a")
        assert capfd.readouterr().out == "a\\n"
    """)
    assert same_as_plain(project, *flags).status == 1


@pytest.mark.parametrize("flags", [[], ["-W", "error"]])
def test_warnings(project, flags):
    project.tests("""
    import gc, warnings
    def test_ordinary(): warnings.warn("old", DeprecationWarning)
    def test_local_class():
        class Retired(UserWarning):
            def __init__(self, what, when): super().__init__(f"{what} retired in {when}")
        warnings.warn(Retired("knob", 4))
    @pytest.mark.filterwarnings("ignore")
    def test_ignored(): warnings.warn("quiet")
    def test_filter_did_not_leak(): warnings.warn("loud")
    def test_we_leak_nothing(): gc.collect()
    """)
    assert same_as_plain(project, *flags).counts == (
        {"failed": 3, "passed": 2} if flags else {"passed": 5, "warning": 3}
    )


def test_subtests(project):
    fixture = "def test_new(subtests):\n    for size in (1, '2'):\n        with subtests.test(size=size): assert size == 1\n"
    project.tests(
        fixture
        * hasattr(pytest, "Subtests")
        + "import unittest\nclass TestOld(unittest.TestCase):\n    def test_old(self):\n"
        "        for width in (1, 2):\n            with self.subTest(width=width): self.assertEqual(width, 1)\n"
    )
    assert same_as_plain(project).status == 1


def test_the_record_fixtures_take_any_value(project):
    project.tests("""
    import datetime, threading
    def test_it(record_property, record_testsuite_property, record_xml_attribute):
        loop = []
        loop.append(loop)
        values = [(1, 2), {1: b"x"}, {3}, datetime.date(2020, 1, 2), float("nan"), "<&\\x00\\ud800>", 10**50, None]
        for number, value in enumerate(values): record_property(f"p{number}", value)
        record_property("loop", loop), record_property("lock", threading.Lock())
        record_testsuite_property("suite", (1, 2))
        record_xml_attribute("assertions", 3)
    """)
    recorded = []
    for flags in ([], ["--isolate"]):
        project.pytest("--junitxml=r.xml", "-o", "junit_family=xunit1", *flags).expect(0)
        pairs = {entry.get("name"): entry.get("value") for entry in project.report.element.iter("property")}
        recorded.append({name: value for name, value in pairs.items() if name[0] in "ps"})
        assert {"loop", "lock"} <= set(pairs)
        assert project.report.cases["test_it"].element.get("assertions") == "3"
    assert recorded[0] == recorded[1]
    assert len(recorded[0]) == 9


@pytest.mark.parametrize(
    ("flag", "counts"), [("--lf", {"failed": 1}), ("--sw", {"failed": 1, "deselected": 1})]
)
def test_the_cache_carries_over(walled, flag, counts):
    walled.tests("def test_passes(): pass\ndef test_dies(): os.abort()\ndef test_later(): pass")
    walled.isolated(flag)
    assert walled.isolated(flag).counts == counts


def test_durations_include_a_wide_fixtures_set_up(project):
    project.tests("@pytest.fixture(scope='session')\ndef slow(): time.sleep(0.3)\ndef test_it(slow): pass")
    assert re.search(
        r"\ds setup +test_it.py::test_it", project.isolated("--durations=1", "--durations-min=0.3").output
    )


def test_pytest_exit_ends_the_run_after_teardown(project):
    project.tests("""
    @pytest.fixture
    def rented():
        yield
        open("events", "a").write("returned")
    def test_fine(): pass
    def test_stops(rented): pytest.exit("enough", returncode=7)
    def test_never(): open("events", "a").write("never")
    """)
    project.isolated("--isolate-write=events.d", f"--isolate-write={project.write('events', '')}").expect(
        7, "enough", passed=1
    )
    assert (project / "events").read_text() == "returned"


def test_a_test_can_stop_the_session(project):
    project.tests(
        "def test_stops(request): request.session.shouldstop = 'enough'\ndef test_never(): assert False"
    )
    project.isolated().expect(2, "enough", passed=1)


def test_tests_never_overlap_and_find_locks_free(project):
    project.tests("""
    import fcntl
    @pytest.mark.parametrize("n", range(100))
    def test_it(n, tmp_path):
        fcntl.flock(os.open(tmp_path.parent / "lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    """)
    project.isolated().expect(0, passed=100)


def test_faulthandlers_timeout_still_dumps(project):
    project.tests("def test_quick(): pass\ndef test_slow(): time.sleep(1.5)")
    project.isolated("-o", "faulthandler_timeout=0.5").expect(0, "in test_slow", passed=2)


def test_patching_the_standard_library_does_not_break_the_relay(project):
    project.tests("""
    import builtins, json, select, socket, struct
    def test_it():
        for module, names in {
            json: "dumps loads JSONEncoder", os: "write getpid _exit closerange fork", struct: "pack",
            socket: "socket socketpair", select: "poll select", time: "monotonic", builtins: "open",
        }.items():
            for name in names.split(): setattr(module, name, None)
    def test_next(): json.dumps(1)
    """)
    project.isolated().expect(0, passed=2)


@pytest.mark.parametrize("scope", ["test", "session"])
def test_a_forked_copy_that_returns_into_pytest_reports_nothing(project, scope):
    project.tests("""
    def test_forks():
        if pid := os.fork(): os.waitpid(pid, 0)
        else: assert False
    def test_next(): pass
    """)
    project.isolated(f"--isolate-scope={scope}", "-Wignore").expect(0, passed=2)


def test_atexit_handlers_run_where_they_were_registered(project):
    project.tests("""
    import atexit
    atexit.register(print, "session".upper())
    def test_one(): atexit.register(print, "child".upper())
    def test_two(): pass
    """)
    output = project.isolated().expect(0).output
    assert (output.count("SESSION"), output.count("CHILD")) == (1, 1)


def test_pytest_main_returns_once_and_leaves_its_caller_as_it_was(project):
    project.tests("def test_it(): assert 'MADE_UP' not in os.environ\ndef test_fails(): assert False")
    project.write("broken/conftest.py", "raise KeyError('in conftest')")
    script = """
import contextlib, io, os, signal, pytest
before = sorted(os.listdir("/proc/self/fd")), signal.getsignal(signal.SIGINT), os.getpid()
with contextlib.redirect_stdout(io.StringIO()) as text:
    first = pytest.main(["--isolate", "test_it.py"])
second = pytest.main(["--isolate", "broken"])
third = pytest.main(["--isolate", "--no-such-option"])
assert before == (sorted(os.listdir("/proc/self/fd")), signal.getsignal(signal.SIGINT), os.getpid())
print("returned", int(first), int(second), int(third), os.environ["MADE_UP"], "1 failed, 1 passed" in text.getvalue())
"""
    run = project.run(sys.executable, "-W", "error", "-c", script, env={"MADE_UP": "kept"})
    assert run.expect(0, "in conftest", "--no-such-option").output.count("returned 1 4 4 kept True") == 1


def test_a_conftests_own_options_and_help_work(project):
    project.conftest("def pytest_addoption(parser): parser.addoption('--colour', required=False)")
    project.tests("def test_it(pytestconfig): assert pytestconfig.getoption('colour') == 'red'")
    project.isolated("--colour=red").expect(0, passed=1)
    assert project.pytest("--isolate", "--help").expect(0, "--colour").output.count("usage:") == 1


def test_an_error_in_a_hook_is_internal_and_not_a_test_failure(project):
    project.conftest("def pytest_runtest_makereport(): raise KeyError('in the hook')")
    project.tests("def test_it(): pass")
    project.isolated().expect(3, "INTERNALERROR", "in the hook")
    assert project.leftovers() == []


def test_a_pytest_that_a_test_starts_is_plain(project):
    project.write("inner/check_it.py", "def test_inner(): pass")
    project.tests("""
    def test_it():
        done = subprocess.run([sys.executable, "-m", "pytest", "inner/check_it.py"], capture_output=True, text=True)
        assert "1 passed" in done.stdout and "isolation" not in done.stdout
    """)
    project.isolated().expect(0, passed=1)
    project.command("run", "--", "pytest").expect(0, passed=1)


def test_a_pytest_whose_internals_have_moved_is_refused_at_start_up(project):
    project.write("moved.py", "import _pytest.skipping\ndel _pytest.skipping.evaluate_skip_marks")
    project.tests("def test_it(): pass")
    run = project.pytest("-p", "moved", "--isolate").expect(
        3, "lacks _pytest.skipping.evaluate_skip_marks", "--isolate=off"
    )
    assert "collected" not in run.output


def test_unusual_reports_and_warnings_still_cross(project):
    project.conftest("""
    import collections
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item):
        report = yield
        report.node, report.table = item, collections.OrderedDict(a=1)
        return report
    def pytest_runtest_logreport(report): assert report.table["a"] == 1
    def pytest_warning_recorded(warning_message): assert warning_message.message.args == (str(warning_message.message),)
    """)
    project.tests("""
    import warnings
    class Worded(UserWarning):
        def __init__(self, what): self.what = what
        def __str__(self): return self.what
    @pytest.mark.xfail(reason=None)
    def test_no_reason(): assert False
    def test_odd_property(request): request.node.user_properties.append("single")
    def test_warns(): warnings.warn(Worded("in words"))
    """)
    for scope in ("test", "auto"):
        project.pytest("--isolate", f"--isolate-scope={scope}").expect(
            0, "Worded: in words", xfailed=1, passed=2, warning=1
        )


@pytest.mark.parametrize("scope", ["test", "session"])
def test_a_test_that_removes_parts_of_os_is_at_most_one_failure(project, scope):
    project.tests("""
    import shutil
    def guard():
        for name in "kill system putenv remove rmdir fchdir fork rename chdir getcwd listdir unlink".split():
            setattr(os, name, None)
        shutil.rmtree = None
    def test_passes(tmp_path): guard()
    def test_fails(tmp_path): guard(); assert False
    def test_fakes_it(): os.getcwd = lambda: 1 / 0; assert False
    def test_next(tmp_path): assert os.getcwd()
    """)
    project.isolated(f"--isolate-scope={scope}").expect(1, passed=2, failed=2)
