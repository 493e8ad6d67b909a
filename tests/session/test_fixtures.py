"""Fixtures are built and finalised as in plain pytest, and scopes share what they say."""

import pytest

NOTE = """
def note(word):
    with open("events", "a") as file:
        file.write(word + " ")
"""


@pytest.fixture
def events(project):
    project.write("notes.py", NOTE)

    def run(*flags, status=0):
        (project / "events").write_text("")
        finished = project.pytest("--isolate-write=events", *flags).expect(status)
        return (project / "events").read_text().split(), finished.counts

    return run


def test_every_scope_and_style_matches_plain_pytest(project, events):
    project.conftest("""
    from notes import note
    @pytest.fixture(scope="session", params="ab")
    def wide(request):
        try:
            note("wide-" + request.param)
            yield
        finally:
            note("wide-end")
    @pytest.fixture(scope="module")
    def broken():
        note("broken")
        raise KeyError
    @pytest.fixture(scope="module")
    def breaks_late():
        yield
        raise KeyError
    @pytest.fixture(scope="session")
    def extended(): note("base")
    """)
    project.write(
        "pack/__init__.py",
        "from notes import note\ndef setup_module(): note('package')\ndef teardown_module(): note('package-end')",
    )
    project.tests(
        """
    import unittest
    from notes import note
    def setup_module(): note("module")
    def teardown_module(): note("module-end")
    def setup_function(): note("function")
    @pytest.fixture
    def extended(extended): pass
    def test_one(wide, breaks_late): note("one")
    def test_broken(broken): pass
    def test_broken_again(broken): pass
    class TestOld(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            note("class")
            cls.addClassCleanup(note, "cleanup")
        def test_a(self): note("a")
        def test_b(self): note("b")
    """,
        "pack/test_it.py",
    )
    project.tests(
        "@pytest.fixture\ndef extended(extended): pass\ndef test_x(extended): pass\ndef test_y(extended): pass",
        "test_z.py",
    )
    assert events("--isolate", status=1) == events(status=1)


def test_a_skipped_test_builds_nothing_and_each_hook_runs_once(project, events):
    project.conftest("""
    from notes import note
    def pytest_runtest_setup(item):
        note("setup")
        if "hooked" in item.name: pytest.skip("by the conftest")
    def pytest_runtest_teardown(item): note("teardown")
    def pytest_runtest_logreport(report): note(report.when + "-report")
    def pytest_runtest_logstart(): note("start")
    def pytest_runtest_logfinish(): note("finish")
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        note("before")
        return (yield)
    """)
    project.tests("""
    from notes import note
    @pytest.fixture(scope="session")
    def costly(): note("costly")
    @pytest.fixture(scope="module")
    def used(): note("used")
    @pytest.mark.skip
    def test_marked(costly): pass
    def test_hooked(costly): pass
    def test_runs(used): note("runs")
    """)
    assert events("--isolate") == events()


def test_a_variable_that_a_set_up_hook_sets_stays_with_its_test(project):
    project.conftest("""
    def pytest_runtest_setup(item):
        if "first" in item.name: os.environ["FOR_ONE"] = "1"
    def pytest_runtest_teardown(): os.environ.pop("FOR_ONE", None)
    """)
    project.tests(
        "def test_first(tmp_path): assert os.environ['FOR_ONE']\ndef test_second(): assert 'FOR_ONE' not in os.environ"
    )
    project.isolated().expect(0, passed=2)


def test_a_wide_fixture_that_another_asks_for_by_name_is_built_once(project, events):
    project.tests("""
    from notes import note
    @pytest.fixture(scope="session")
    def database():
        note("up")
        yield
        note("down")
    @pytest.fixture
    def row(request): request.getfixturevalue("database")
    @pytest.mark.parametrize("n", range(3))
    def test_it(row, n): note("test")
    """)
    assert events("--isolate") == events()


def test_what_a_test_adds_to_a_wide_fixture_is_finalised_with_it(project, events):
    project.tests("""
    import unittest
    from notes import note
    @pytest.fixture(scope="session")
    def factory(request): return lambda: request.addfinalizer(lambda: note("released"))
    @pytest.fixture(scope="module")
    def late():
        yield
        note("late-end")
    def test_factory(factory): factory()
    def test_asks_late(request): request.getfixturevalue("late")
    class TestOld(unittest.TestCase):
        def test_cleanup(self): self.addClassCleanup(note, "cleaned")
    """)
    assert events("--isolate", "--isolate-scope=test")[0] == ["released", "late-end", "cleaned"]
    assert events("--isolate") == events()


def test_marked_and_unmarked_tests_share_a_fixture(project, events):
    project.tests("""
    from notes import note
    @pytest.fixture(scope="session")
    def ledger():
        note("up")
        yield
        note("down")
    def test_before(ledger): pass
    @pytest.mark.isolated
    def test_middle(ledger): note("middle")
    def test_after(ledger): pass
    """)
    assert events()[0] == ["up", "middle", "down"]


def test_wide_fixtures_output_and_warnings_belong_to_the_test(project):
    project.tests("""
    import logging, warnings
    @pytest.fixture(scope="module")
    def wide():
        print("from wide".upper())
        warnings.warn("careful")
        yield
        logging.warning("leaving".upper())
        raise KeyError
    @pytest.fixture
    def narrow(): print("from narrow".upper())
    def test_it(wide, narrow): assert False
    """)
    run = project.isolated().expect(1, "FROM WIDE\nFROM NARROW", "LEAVING", failed=1, error=1, warning=1)
    assert run.counts == project.pytest().counts


def test_a_child_reaches_a_server_that_a_session_fixture_runs(sandboxed):
    sandboxed.tests("""
    import http.server, threading, urllib.request
    @pytest.fixture(scope="session")
    def address():
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield "http://127.0.0.1:%d/pytest.ini" % server.server_port
        server.shutdown()
    @pytest.mark.parametrize("n", range(2))
    def test_it(address, n): assert b"[pytest]" in urllib.request.urlopen(address).read()
    """)
    sandboxed.isolated().expect(0, passed=2)


def test_no_child_keeps_a_wide_fixtures_pipe_open(project):
    project.tests("""
    @pytest.fixture(scope="module")
    def helper():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE): yield
    def test_one(helper): pass
    def test_two(helper): pass
    """)
    project.tests("def test_three(): pass", "test_later.py")
    project.isolated("--isolate-timeout=20").expect(0, passed=3)


def test_a_seed_holds_and_children_do_not_repeat_each_other(project):
    project.tests("""
    import random
    random.seed(1)
    def test_idle(): pass
    def test_first(): assert random.random() == random.Random(1).random()
    @pytest.mark.parametrize("n", range(3))
    def test_later(n): print("\\ndrew", random.random())
    """)
    runs = [project.isolated("-rP").expect(0).output for _ in range(2)]
    first, second = ([line for line in output.splitlines() if line.startswith("drew")] for output in runs)
    assert first == second
    assert len(set(first)) == 3


class TestScopes:
    SUITE = """
    import builtins
    from notes import note
    def count():
        builtins.seen = getattr(builtins, "seen", 0) + 1
        note(str(builtins.seen))
    def test_a(): count()
    class TestGroup:
        def test_b(self): count()
        def test_c(self, tmp_path): count()
    def test_d(): count()
    """

    @pytest.mark.parametrize(
        ("scope", "expected"),
        [("test", "11111111"), ("class", "11211121"), ("module", "12341234"), ("session", "12345678")],
    )
    @pytest.mark.parametrize("by", ["flag", "marker", "marker alone"])
    def test_what_shares_a_child(self, project, events, scope, expected, by):
        marker = "" if by == "flag" else f"pytestmark = pytest.mark.isolated(scope={scope!r})"
        for name in ("test_one.py", "test_two.py"):
            project.tests(self.SUITE + marker, name)
        flags = {
            "flag": ["--isolate", f"--isolate-scope={scope}"],
            "marker": ["--isolate"],
            "marker alone": [],
        }[by]
        assert "".join(events(*flags)[0]) == expected

    def test_a_shared_child_that_dies_is_replaced(self, project, events):
        project.tests("""
        from notes import note
        @pytest.fixture(scope="module", autouse=True)
        def shelf(): note("built")
        def test_one(): pass
        def test_dies(): os.abort()
        def test_three(): pass
        """)
        assert events("--isolate", "--isolate-scope=module", status=1) == (
            ["built", "built"],
            {"failed": 1, "passed": 2},
        )

    def test_a_test_with_limits_of_its_own_does_not_end_the_shared_child(self, project):
        project.tests("""
        SEEN = []
        def test_one(): SEEN.append(1)
        @pytest.mark.isolated(mem="200M")
        def test_apart(): assert SEEN == []
        def test_three(): assert SEEN == [1]
        """)
        project.isolated("--isolate-scope=module").expect(0, passed=3)

    def test_stopping_early_finalises_the_shared_childs_fixtures(self, project, events):
        project.tests("""
        from notes import note
        @pytest.fixture(scope="module")
        def shelf():
            yield
            note("down")
            raise KeyError
        def test_fails(shelf): assert False
        def test_never(shelf): note("never")
        """)
        assert events("--isolate", "--isolate-scope=module", "-x", status=1) == events("-x", status=1)

    @pytest.mark.parametrize(("made_in", "scope"), [("POOL = warm()", "session"), ("", "module")])
    def test_a_lost_thread_is_named_with_the_option_that_keeps_it(self, project, made_in, scope):
        project.tests(f"""
        from concurrent.futures import ThreadPoolExecutor
        def warm():
            pool = ThreadPoolExecutor(1, "pool")
            pool.submit(int).result()
            time.sleep(0.2)
            return pool
        POOL = None
        {made_in}
        @pytest.fixture(scope="module")
        def pool(): return POOL or warm()
        def test_it(pool): pool.submit(int).result(timeout=2)
        """)
        project.isolated("--isolate-scope=test").expect(1, "pool_0", "--isolate-scope", failed=1)
        project.isolated(f"--isolate-scope={scope}").expect(0, passed=1)

    def test_session_scope_is_strict_and_carries_the_limits(self, strict):
        strict.tests("def test_fine(): pass\ndef test_hog(): b'x' * (400 << 20)")
        strict.isolated("--isolate=strict", "--isolate-scope=session", "--isolate-mem=128M").expect(
            1, "limit of 128 MiB"
        )
        assert strict.report.outcomes() == {"test_fine": "passed", "test_hog": "failure"}
        assert (strict.report.suite["level"], strict.report.endings()["test_hog"]) == ("strict", "memory")


@pytest.mark.parametrize("flags", [["--isolate"], ["--isolate", "-s"], []])
@pytest.mark.parametrize(
    "patch",
    [
        "mock.patch('socket.socket', side_effect=RuntimeError)",
        "mock.patch.multiple('time', monotonic=lambda: 0, time=lambda: 0)",
        "mock.patch.multiple('os', read=None, pread=None, lseek=None, fork=None, waitpid=None, wait4=None, kill=None)",
    ],
)
def test_a_wide_fixture_that_patches_the_standard_library(project, flags, patch):
    project.tests(f"""
    from unittest import mock
    pytestmark = pytest.mark.isolated(timeout=1)
    @pytest.fixture(scope="module", autouse=True)
    def patched():
        with {patch}: yield
    def test_passes(): pass
    def test_hangs(): time.sleep(20)
    """)
    project.pytest(*flags).expect(1, "timeout of 1s", passed=1, failed=1)


def test_a_class_cleanup_that_a_test_adds_can_fail(project):
    project.tests(
        "import unittest\nclass TestIt(unittest.TestCase):\n    def test_it(self): self.addClassCleanup(self.fail, 'late')"
    )
    project.isolated().expect(1, "late", passed=1, error=1)


def test_a_fixture_sees_its_own_test_fail(project):
    project.tests("""
    @pytest.fixture
    def watchful(request):
        before = request.session.testsfailed
        yield
        print("more failures:", request.session.testsfailed - before)
    def test_it(watchful): assert False
    """)
    project.isolated().expect(1, "more failures: 1")


def test_a_markers_timeout_covers_its_wide_fixture(project):
    project.tests(
        "@pytest.fixture(scope='module')\ndef slow(): time.sleep(2)\n@pytest.mark.isolated(timeout=30)\ndef test_it(slow): pass"
    )
    project.isolated("--isolate-timeout=1").expect(0, passed=1)
