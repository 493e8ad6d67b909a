"""Hooks keep their order, and what they gather in a child reaches the session."""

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


@pytest.mark.parametrize(
    ("flags", "observer"),
    [([], ""), ([], OBSERVER), (["--isolate-scope=module"], ""), (["--isolate-scope=class"], OBSERVER)],
    ids=["test", "observed", "module", "class observed"],
)
def test_plain_data_reaches_the_session(project, flags, observer):
    project.conftest(GATHERING + observer)
    project.tests(SUITE)
    run = project.isolated(*flags).expect(1, passed=2, failed=1)
    assert gathered(run) == gathered(project.pytest())
    assert "--isolate-scope=session" not in run.output


def test_the_incremental_recipe_works_and_a_tests_own_changes_stay_with_it(project):
    project.conftest("""
    FAILED, LEAKED, is_patched = {}, [], False
    def pytest_runtest_makereport(item, call):
        if call.excinfo: FAILED.setdefault(str(item.cls), {}).setdefault((), item.name)
    def pytest_runtest_setup(item):
        global is_patched
        if not is_patched: is_patched, os.environ["PATCHED"] = True, "yes"
        if str(item.cls) in FAILED: pytest.xfail("after " + FAILED[str(item.cls)][()])
    """)
    project.tests("""
    from conftest import LEAKED
    class TestSteps:
        def test_first(self): LEAKED.append(1)
        def test_second(self): assert False
        def test_third(self): pass
    def test_apart(): assert LEAKED == [] and os.environ["PATCHED"]
    """)
    project.isolated("-rx").expect(1, "after test_second", passed=2, failed=1, xfailed=1)


@pytest.mark.parametrize("gather", ["HELD.append(threading.Lock())", "QUEUE.put(1)"])
def test_a_plugin_that_loses_state_is_named_and_no_other(project, gather):
    project.write(
        "lossy.py",
        f"""
    import queue, threading
    HELD, QUEUE = [], queue.Queue()
    def pytest_runtest_call(): {gather}
    def pytest_terminal_summary(terminalreporter): terminalreporter.line(f"held {{len(HELD) + QUEUE.qsize()}}")
    """,
    )
    project.conftest("""
    import re
    PATTERNS, current = {}, None
    def pytest_runtest_call(item):
        global current
        current, PATTERNS[item.name] = object(), re.compile(item.name)
    """)
    project.tests("def test_one(): pass\ndef test_two(): pass")
    run = project.isolated("-p", "lossy").expect(
        0, "2 tests changed state of lossy", "--isolate-scope=session"
    )
    assert "conftest.py" not in run.output
    assert (
        "changed state"
        not in project.isolated("-p", "lossy", "--isolate-scope=session").expect(0, "held 2").output
    )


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


def test_a_large_library_that_a_hook_calls_is_not_taken_for_its_state(project):
    steps = "".join(f"def step_{number}(): return step_{number + 1}()\n" for number in range(200))
    (project / "library.py").write_text(f"{steps}def step_200(): return len(CACHE)\nCACHE = []\n")
    (project / "conftest.py").write_text(
        "import library\nSEEN = []\n"
        "def pytest_runtest_makereport(call): SEEN.append(library.step_0())\n"
        "def pytest_terminal_summary(terminalreporter): terminalreporter.write_line(f'seen {SEEN}')\n"
    )
    project.tests(
        """
    import library
    @pytest.mark.parametrize("turn", range(2))
    def test_it(turn): library.CACHE.append(turn)
    """
    )
    project.isolated().expect(0, "seen [0, 1, 1, 0, 1, 1]", passed=2)


def test_state_that_a_teardown_puts_back_is_not_called_lost(project):
    project.conftest("""
    import os, threading
    CURRENT = threading.Lock()
    def pytest_runtest_setup():
        global CURRENT, BEFORE
        BEFORE, CURRENT = CURRENT, threading.Lock()
    def pytest_runtest_teardown():
        global CURRENT
        if "KEEP" not in os.environ: CURRENT = BEFORE
    def pytest_runtest_logreport(): CURRENT.locked()
    """)
    project.tests("def test_it(): pass")
    assert "fork loses" not in project.isolated().expect(0, passed=1).output
    project.isolated("--isolate-env=KEEP=1").expect(0, "fork loses", passed=1)
