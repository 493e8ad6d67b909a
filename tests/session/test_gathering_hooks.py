"""Hooks keep their order, and the tests that one may gather from run in the session."""

import pytest

GATHERING = """
    import collections, dataclasses, io, pathlib
    @dataclasses.dataclass
    class Row:
        name: str
        where: pathlib.Path
    class Tracker:
        total = 0
        def __init__(self): self.by_outcome, self.text = collections.defaultdict(list), io.StringIO()
        def add(self, report):
            Tracker.total += 1
            self.by_outcome[report.outcome].append(report.nodeid)
            self.text.write(report.outcome[0])
    TRACKER, ROWS, CLASSES, COUNTS, CALLS, FAILED = Tracker(), [], set(), collections.Counter(), 0, None
    KEY = pytest.StashKey()
    def pytest_configure(config): config.stash[KEY], config.own = [], {}
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item, call):
        global CALLS, FAILED
        report = yield
        setattr(item, f"rep_{report.when}", report)
        COUNTS[report.when] += 1
        if report.when == "call":
            CALLS += 1
            FAILED = item.name if report.failed else FAILED
            TRACKER.add(report)
            ROWS.append(Row(item.name, pathlib.Path("here")))
            CLASSES.add(item.cls)
            item.config.stash[KEY].append(report)
            item.config.own.setdefault(item.parent.name, {})[item.name] = (1, b"x")
        return report
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        result = yield
        assert item.rep_setup.passed
        return result
    def pytest_terminal_summary(terminalreporter, config):
        names = sorted(str(kind and kind.__name__) for kind in CLASSES)
        outcomes = [report.outcome for report in config.stash[KEY]]
        state = ROWS, names, COUNTS, CALLS, FAILED, Tracker.total, TRACKER.by_outcome, TRACKER.text.getvalue()
        terminalreporter.line(f"gathered {state} {outcomes} {config.own}")
"""
OBSERVER = """
    def pytest_runtest_logreport(report):
        if report.when == "call": assert ROWS[-1].name in report.nodeid
"""
SUITE = """
    @pytest.fixture(scope="module")
    def wide(): pass
    def test_one(wide): pass
    class TestGroup:
        def test_two(self): assert False
        def test_three(self): pass
"""


def gathered(run):
    (line,) = [line for line in run.output.splitlines() if line.startswith("gathered")]
    return line


@pytest.mark.parametrize("observer", ["", OBSERVER], ids=["alone", "observed"])
def test_hooks_gather_as_in_plain_pytest(project, observer):
    project.conftest(GATHERING + observer)
    project.tests(SUITE)
    run = project.isolated().expect(1, passed=2, failed=1)
    assert gathered(run) == gathered(project.pytest())
    assert "--isolate-scope=session" not in run.output


def test_the_incremental_recipe_works(project):
    project.conftest("""
    FAILED, is_patched = {}, False
    def pytest_runtest_makereport(item, call):
        if call.excinfo: FAILED.setdefault(str(item.cls), {}).setdefault((), item.name)
    def pytest_runtest_setup(item):
        global is_patched
        if not is_patched: is_patched, os.environ["PATCHED"] = True, "yes"
        if str(item.cls) in FAILED: pytest.xfail("after " + FAILED[str(item.cls)][()])
    """)
    project.tests("""
    class TestSteps:
        def test_first(self): pass
        def test_second(self): assert False
        def test_third(self): pass
    def test_apart(): assert os.environ["PATCHED"]
    """)
    project.isolated("-rx").expect(1, "after test_second", passed=2, failed=1, xfailed=1)


def test_under_a_named_scope_nothing_is_carried_back_and_the_plugin_is_named(project):
    project.write(
        "lossy.py",
        """
    HELD = []
    def pytest_runtest_call(): HELD.append(1)
    def pytest_terminal_summary(terminalreporter): terminalreporter.line(f"held {len(HELD)}")
    """,
    )
    project.tests(
        "import lossy\n@pytest.mark.parametrize('n', 'ab')\ndef test_it(n): assert lossy.HELD == [1]"
    )
    project.isolated("-p", "lossy", "--isolate-scope=test").expect(
        0, "2 tests had to be forked, so what the hooks of lossy gather is lost", "held 0", passed=2
    )
    run = project.isolated("-p", "lossy").expect(
        1, "held 2", "the hook pytest_runtest_call of lossy", failed=1, passed=1
    )
    assert "had to be forked" not in run.output


@pytest.mark.parametrize(
    ("hook", "outside"),
    [
        ("pytest_runtest_setup", "test"),
        ("pytest_fixture_post_finalizer", "test"),
        ("pytest_runtest_logreport", "test"),
        ("pytest_runtest_protocol", "session"),
        ("pytest_sessionfinish", "session"),
    ],
)
def test_a_nested_conftest_sees_the_tests_beneath_it_or_all(project, hook, outside):
    project.write("nested/conftest.py", f"def {hook}(): pass")
    project.conftest("def pytest_collection_modifyitems(): pass\ndef pytest_configure(): pass")
    project.tests("def test_inside(): pass", "nested/test_inside.py")
    project.tests("def test_outside(): pass")
    project.isolated().expect(0, passed=2)
    assert project.report.scopes() == {"test_inside": "session", "test_outside": outside}


def test_what_a_hook_writes_to_an_open_file_arrives_once(project):
    project.conftest("""
    LOG = open("out/log", "w")
    LOG.write("start ")
    def pytest_runtest_call(item): LOG.write(item.name + " ")
    """)
    project.tests("def test_one(): pass\ndef test_two(): pass")
    project.isolated("--isolate-write=out").expect(0)
    assert (project / "out/log").read_text() == "start test_one test_two "


def test_set_up_hooks_come_before_wide_fixtures_and_end_with_their_test(project):
    project.write(
        "guard.py",
        """
    import os, pytest
    from unittest import mock
    CALLS = []
    def pytest_runtest_setup(item): os.environ[item.name] = "on"
    def pytest_runtest_teardown(item):
        del os.environ[item.name]
        CALLS.append(item.name)
    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
    def pytest_around(item):
        CALLS.append("before")
        with mock.patch.dict(vars(os), SETTING_UP=item.name):
            result = yield
        CALLS.append("after")
        return result
    def pytest_terminal_summary(terminalreporter): terminalreporter.line(f"gathered {CALLS}")
    """,
    )
    project.tests("""
    @pytest.fixture(scope="module")
    def wide(): return os.environ["test_one"], os.SETTING_UP
    @pytest.fixture
    def narrow(): return os.SETTING_UP
    def test_one(wide, narrow): assert (wide, narrow, hasattr(os, "SETTING_UP")) == (("on", "test_one"), "test_one", False)
    def test_two(): assert "test_one" not in os.environ and not hasattr(os, "SETTING_UP")
    """)
    project.isolated("-p", "guard", "--isolate-scope=test").expect(0, passed=2)
    run = project.isolated("-p", "guard").expect(0, passed=2)
    assert gathered(run) == gathered(project.pytest("-p", "guard"))


@pytest.mark.parametrize("scope", ["test", "class"])
def test_hooks_that_track_the_current_class_see_each_class_begin(project, scope):
    project.conftest("""
    current = None
    def pytest_runtest_setup(item):
        global current
        if current is None:
            current = item.parent
            item.cls.is_prepared = True
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_teardown(item, nextitem):
        global current
        yield
        if nextitem is None or nextitem.parent is not current: current = None
    @pytest.fixture(scope="session", autouse=True)
    def wide(): pass
    """)
    project.tests("""
    class TestOne:
        def test_a(self): assert self.is_prepared
        def test_b(self): assert self.is_prepared
    class TestTwo:
        def test_c(self): assert self.is_prepared
    """)
    project.isolated(f"--isolate-scope={scope}").expect(0, passed=3)
