"""With no scope named, a test gets its own process unless it shares something, and then it shares that."""

import sys

import pytest
from helpers.harness import MIB

XDIST = ["-p", "xdist.plugin", "-n2"]
PLACES = """
    import unittest
    def fixture(scope):
        @pytest.fixture(scope=scope)
        def pid():
            yield (made_in := os.getpid())
            with open("out/finalised", "a") as file: file.write(f"{scope} ")
        return pid
    of_class, of_module, tied, of_session = map(fixture, ["class", "module", "module", "session"])
    LEAKED = []
    def alone():
        assert LEAKED == []
        LEAKED.append(1)
    def shares(*pids):
        LEAKED.append(1)
        assert set(pids) == {os.getpid()}
    def test_ties(tied, of_session): shares(tied, of_session)
    def test_module(of_module): shares(of_module)
    class TestGroup:
        def test_class(self, of_class): shares(of_class)
        def test_in_class(self, tmp_path, record_testsuite_property, pytestconfig): alone()
        class TestInner:
            def test_nested(self, of_class): shares(of_class)
    def test_class_scope_outside_a_class(of_class): alone()
    def test_tied(tied): shares(tied)
    class TestEmpty(unittest.TestCase):
        def test_unittest(self): alone()
    class TestSetUp(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.pid = os.getpid()
        def test_set_up_class(self): shares(self.pid)
    def test_module_again(of_module): shares(of_module)
    def test_last(): alone()
"""
EXPECTED = {
    **dict.fromkeys(["test_ties", "test_tied"], "session"),
    **dict.fromkeys(["test_module", "test_module_again"], "module"),
    **dict.fromkeys(["test_class", "test_nested", "test_set_up_class"], "class"),
    **dict.fromkeys(
        ["test_in_class", "test_class_scope_outside_a_class", "test_unittest", "test_last"], "test"
    ),
}


def test_each_test_runs_where_its_fixtures_live(walled):
    walled.tests(PLACES)
    walled.isolated("--isolate-write=out", "-v").expect(
        0,
        "11 tests at level",
        "; 4 had their own process",
        "2 tests shared a process because of the session fixture 'of_session'",
        passed=11,
    )
    assert walled.report.scopes() == EXPECTED
    assert (walled.report.suite["scope"], walled.report.suite["widest_scope"]) == ("auto", "session")
    assert (walled / "out/finalised").read_text() == "class class module module session "
    assert walled.leftovers() == []


@pytest.mark.parametrize(
    "flags",
    [XDIST, ["-p", "pytest_randomly", "-p", "pytest_rerunfailures", "--reruns=1", "--isolate-scope=Auto"]],
    ids=["xdist", "random order"],
)
def test_the_rule_holds_in_any_order(project, flags):
    project.tests(PLACES)
    project.isolated("--isolate-write=out", *flags).expect(0, "4 had their own process", passed=11)
    assert project.report.scopes() == EXPECTED


def test_only_the_selected_tests_tie_fixtures_together(project):
    project.tests(PLACES.replace("shares(tied)", "assert False"))
    project.isolated("--isolate-write=out", "-k", "test_tied or test_last").expect(1)
    assert project.report.scopes() == {"test_tied": "module", "test_last": "test"}
    project.isolated("--isolate-write=out", "--lf").expect(
        1, "none had its own process, because of the module fixture 'tied'"
    )


@pytest.mark.parametrize(("text", "scope"), [("", "test"), ("def teardown_module(): pass", "session")])
def test_a_package_counts_only_with_a_set_up_of_its_own(project, text, scope):
    project.write("pack/__init__.py", text)
    project.tests("def test_it(): pass", "pack/test_it.py")
    project.isolated().expect(0)
    assert project.report.scopes() == {"test_it": scope}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            "threading.Thread(target=time.sleep, args=(30,), daemon=True, name='poller').start()",
            "the thread poller",
        ),
        ("HELD = subprocess.Popen(['sleep', '30'])", "a running process"),
        ("HELD = socket.socketpair()", "an open socket"),
        ("HELD = os.pipe()", "an open pipe"),
        ("HELD = open('results', 'w')", "the file results, open for writing"),
        ("HELD = open(__file__), logging.FileHandler('log'), os.dup(2); import numpy", None),
    ],
)
def test_what_an_import_leaves(sandboxed, line, reason):
    sandboxed.tests(f"import logging, socket, threading\n{line}\ndef test_it(): pass")
    sandboxed.isolated().expect(
        0, f"because of {reason}, which an import left" if reason else "1 had its own"
    )


def test_a_file_that_an_import_reads_is_where_it_was_for_each_child(project):
    project.write("data", "row\n" * 9000)
    project.tests("""
    DATA = open("data")
    @pytest.fixture(scope="session")
    def wide(): pass
    def test_before(): assert len(DATA.readlines()) == 9000
    def test_in_session(wide): assert len(DATA.readlines()) == 9000
    def test_after(): assert len(DATA.readlines()) == 9000
    """)
    project.isolated().expect(0, "2 had their own process", passed=3)


def test_a_fixture_that_is_asked_for_by_name_is_foreseen_or_refused(project):
    project.write("helper.py", "def get(request): return request.getfixturevalue('wide')")
    project.tests("""
    import helper
    @pytest.fixture(scope="module")
    def wide():
        with open("out/built", "a") as file: file.write("x")
    @pytest.fixture
    def indirect(request): (lambda: request.getfixturevalue("wide"))()
    def test_own_code(request): request.getfixturevalue("wide")
    def test_fixtures_code(indirect): pass
    def test_unforeseen(request): helper.get(request)
    """)
    project.isolated("--isolate-write=out").expect(
        1, "asked for the module fixture 'wide'", "usefixtures('wide')", passed=2, failed=1
    )
    assert (project / "out/built").read_text() == "x"


def test_a_child_ends_as_python_does(project):
    project.tests("""
    import gzip, threading
    HELD = []
    def late():
        threading.main_thread().join()
        with open("out/late", "w") as file: file.write("waited for")
    def test_thread(): threading.Thread(target=late).start()
    def test_failing_thread(): threading.Timer(0.1, lambda: 1 / 0).start()
    @pytest.mark.isolated(timeout=1)
    def test_endless_thread(): threading.Thread(target=time.sleep, args=(30,)).start()
    def test_cycle():
        cycle = [open(__file__)]
        cycle.append(cycle)
        HELD.extend([] for _ in range(50_000))
    def test_open_files():
        HELD.extend([open("out/plain", "w"), gzip.open("out/packed", "wt")])
        for file in HELD: file.write("flushed")
    """)
    project.isolated("--isolate-write=out", "-Werror").expect(1, "unclosed file", "ZeroDivisionError")
    assert list(project.report.outcomes().values()) == ["passed", "error", "failure", "error", "passed"]
    assert project.report.endings()["test_endless_thread"] == "timeout"
    assert [(project / f"out/{name}").read_text() for name in ("late", "plain")] == ["waited for", "flushed"]
    assert project.run("zcat", "-f", "out/packed").output == "flushed"


def test_a_fixture_that_ends_its_child_is_not_tried_for_each_test(project):
    project.tests("""
    @pytest.fixture(scope="module")
    def broken():
        with open("out/tries", "a") as file: file.write("x")
        os.abort()
    @pytest.mark.parametrize("turn", range(3))
    def test_it(broken, turn): pass
    def test_apart(): pass
    """)
    project.isolated("--isolate-write=out").expect(
        1, "while setting up the module fixture 'broken'", failed=1, error=2, passed=1
    )
    assert (project / "out/tries").read_text() == "x"


@pytest.mark.parametrize("scope", ["module", "session"])
@pytest.mark.parametrize("host", ["strict", "locked_down"])
def test_in_a_shared_process_each_test_has_its_own_limits_and_peak(request, host, scope):
    project = request.getfixturevalue(host)
    project.tests(f"""
    HELD = []
    @pytest.fixture(scope={scope!r}, autouse=True)
    def large():
        time.sleep(1.2)
        return b"x" * (150 << 20)
    @pytest.mark.isolated(mem="100M", timeout=1)
    def test_first(): pass
    @pytest.mark.isolated(mem="100M")
    @pytest.mark.parametrize("turn", range(2))
    def test_modest(turn): HELD.append(b"x" * (70 << 20))
    def test_unlimited(): HELD.append(b"x" * (200 << 20))
    def test_trivial(): assert len(HELD) == 3
    @pytest.mark.isolated(mem="100M")
    def test_hog():
        held = b"x" * (300 << 20)
        time.sleep(5)
    """)
    project.isolated().expect(1, "memory limit of 100 MiB", passed=5, failed=1)
    peaks = {
        name: int(case.isolation["peak_memory_bytes"]) // MIB for name, case in project.report.cases.items()
    }
    assert peaks["test_first"] < 20 and peaks["test_trivial"] < 20
    assert 65 < peaks["test_modest[1]"] < 100 and 195 < peaks["test_unlimited"] < 240
    assert set(project.report.scopes().values()) == {scope}


def test_a_marker_that_needs_a_fork_inherits_the_fixture_that_others_share(project):
    project.tests("""
    @pytest.fixture(scope="module")
    def seen(): return []
    def test_before(seen): seen.append("before")
    @pytest.mark.isolated(scope="test")
    def test_forked(seen):
        assert seen == ["before"]
        seen.append("forked")
    def test_after(seen): assert seen == ["before"]
    """)
    project.isolated().expect(0, "1 had its own process", passed=3)


@pytest.mark.parametrize(
    ("made", "held"),
    [
        (
            "threading.Thread(target=time.sleep, args=(5,), daemon=True, name='poller').start()",
            "the thread poller",
        ),
        ("subprocess.Popen(['sleep', '5'])", "a running process"),
        ("open('results', 'w')", "the file results, open for writing"),
    ],
)
def test_with_the_marker_alone_a_fixture_that_a_fork_breaks_is_an_error(project, made, held):
    project.tests(f"""
    import threading
    @pytest.fixture(scope="module")
    def wide():
        yield (value := {made})
        if isinstance(value, subprocess.Popen): value.kill(), value.wait()
    @pytest.mark.isolated
    def test_refused(wide): pass
    @pytest.mark.isolated(scope="test")
    def test_insists(wide): pass
    """)
    project.pytest().expect(
        1, f"the module fixture 'wide' holds {held}", "--isolate,", 'scope="test"', passed=1, error=1
    )


def test_run_gives_plain_pytests_verdict_unless_a_scope_is_named(project):
    project.tests("SEEN = []\ndef test_a(): SEEN.append(1)\ndef test_b(): assert SEEN")
    pytest_command = ["--", sys.executable, "-m", "pytest", "--junitxml=r.xml"]
    project.command("run", *pytest_command).expect(0, passed=2)
    assert project.report.suite["scope"] == "session"
    project.command("run", "--isolate-scope=auto", *pytest_command).expect(1, passed=1, failed=1)


def test_a_real_failure_is_not_tried_again_beside_a_thread(project):
    project.tests("""
    import threading
    @pytest.fixture(scope="module")
    def poller(): threading.Thread(target=time.sleep, args=(30,), daemon=True).start()
    def test_it(poller):
        existed = os.path.exists("made")
        os.makedirs("made", exist_ok=True)
        assert existed
    """)
    project.isolated().expect(1, failed=1)


def test_a_suite_that_leaks_state_beside_a_server_thread_can_keep_its_forks(project):
    project.tests("""
    import http.server, threading, urllib.request
    LEAKED = []
    @pytest.fixture(scope="session")
    def url():
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return "http://127.0.0.1:%d/pytest.ini" % server.server_port
    @pytest.mark.parametrize("turn", range(3))
    def test_it(url, turn):
        assert LEAKED == []
        LEAKED.append(urllib.request.urlopen(url).read())
    """)
    project.isolated("--isolate-scope=test").expect(
        0, "ran without the threads of the session fixture 'url'", passed=3
    )
    project.command("gate", "r.xml", "--scope", "test").expect(0, "gate passed", "met scope test")
    project.isolated().expect(1, passed=1, failed=2)
    project.command("gate", "r.xml", "--scope", "test").expect(69)


def test_a_test_in_the_session_keeps_its_limits_and_its_deadline(strict):
    strict.conftest("def pytest_isolate_scope(item): return None if 'forked' in item.name else 'session'")
    strict.tests("""
    HELD = []
    @pytest.fixture(scope="module")
    def large(): return b"x" * (150 << 20)
    @pytest.mark.parametrize("turn", range(2))
    def test_modest(large, turn): HELD.append(b"x" * (70 << 20))
    def test_helper_is_killed(): subprocess.run([sys.executable, "-c", "b'x' * (300 << 20)"])
    def test_hangs(): time.sleep(60)
    def test_hog(): b"x" * (300 << 20)
    def test_forked(): pass
    """)
    strict.isolated("--isolate=strict", "--isolate-mem=100M", "--isolate-timeout=3").expect(
        1, passed=3, failed=3
    )
    assert list(strict.report.endings().values()) == [
        "completed",
        "completed",
        "memory",
        "timeout",
        "memory",
        "completed",
    ]
    assert set(strict.report.levels().values()) == {"strict"}


@pytest.mark.parametrize("junit", ["full", "suite"])
def test_the_hook_chooses_a_scope_and_the_gate_sees_it(project, junit):
    project.conftest(
        "def pytest_isolate_scope(item): return {'test_one': 'Module', 'test_marked': 'session'}.get(item.name)"
    )
    project.tests("def test_one(): pass\n@pytest.mark.isolated\ndef test_marked(): pass")
    project.isolated(f"--isolate-junit={junit}").expect(0, passed=2)
    assert junit == "suite" or project.report.scopes() == {"test_one": "module", "test_marked": "test"}
    project.command("gate", "r.xml", "--require=process", "--scope=test").expect(69, "scope module")
    project.command("gate", "r.xml", "--scope=module").expect(0)
    project.isolated(f"--isolate-junit={junit}", "--isolate-scope=test").expect(0)
    project.command("gate", "r.xml", "--scope=test").expect(0)


def test_a_scope_that_does_not_exist_is_named(project):
    project.conftest("def pytest_isolate_scope(): return 'sesion'")
    project.tests("def test_it(): pass")
    project.isolated().expect(1, "pytest_isolate_scope returned 'sesion'", "did you mean 'session'", error=1)
    project.command("gate", "r.xml", "--scope=tset").expect(4, "did you mean 'test'")
