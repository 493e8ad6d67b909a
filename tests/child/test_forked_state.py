"""What SQLite, coverage and syrupy hold when a test is forked from the process that has its wide fixtures."""

import sys

import pytest

FORK_EACH = "--isolate-scope=test"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_sqlite_transaction_is_copied_into_each_child(project, mode):
    project.tests(f"""
    import sqlite3

    def connect(path):
        connection = sqlite3.connect(path, isolation_level=None, timeout=0)
        connection.executescript("pragma journal_mode={mode}; pragma cache_size=5; create table things (a)")
        return connection
    def add(connection, count): connection.executemany("insert into things values (?)", [["x" * 999]] * count)
    def count(connection): return connection.execute("select count(*) from things").fetchone()[0]

    @pytest.fixture(scope="module")
    def busy(tmp_path_factory):
        connection = connect(path := tmp_path_factory.mktemp("busy") / "db")
        add(connection, 1)
        connection.execute("begin")
        add(connection, 100)
        yield connection
        assert count(connection) == 101
        connection.execute("commit")
        other = sqlite3.connect(path)
        assert (count(other), *other.execute("pragma integrity_check")) == (101, ("ok",))

    @pytest.mark.parametrize("end", ["stays", "rolls back", "dies", "commits", "closes", "stays"])
    def test_busy(busy, end):
        assert count(busy) == 101
        busy.execute("savepoint test")
        busy.execute("delete from things where rowid % 2")
        add(busy, 300)
        assert count(busy) == 350
        if end == "rolls back": busy.execute("rollback to test")
        if end == "dies": os.abort()
        if end == "commits": busy.execute("commit")
        if end == "closes": busy.close()

    @pytest.fixture(scope="module")
    def idle(tmp_path_factory):
        yield (connection := connect(tmp_path_factory.mktemp("idle") / "db"))
        assert count(connection) == 2

    @pytest.mark.parametrize("again", range(2))
    def test_idle(idle, again): add(idle, 1)
    """)
    project.isolated(FORK_EACH).expect(1, passed=7, failed=1)
    assert project.report.outcomes()["test_busy[dies]"] == "failure"


def test_a_django_test_case_on_a_sqlite_file_does_not_wait_for_its_parent(sandboxed):
    sandboxed.write(
        "settings.py",
        """
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "TEST": {"NAME": "test.db"}}}
        """,
    )
    sandboxed.tests("""
    from django.contrib.auth.models import Group
    from django.test import TestCase

    class TestShared(TestCase):
        @classmethod
        def setUpTestData(cls): Group.objects.create(name="class")
        def test_more_than_the_cache_holds(self):
            Group.objects.bulk_create(Group(name=f"{n:04}" * 500) for n in range(2000))
            assert Group.objects.count() == 2001
        def test_next(self): assert Group.objects.get().name == "class"

    def test_after(transactional_db): assert Group.objects.create(name="class") == Group.objects.get()
    """)
    flags = "-p", "pytest_django.plugin", "--ds=settings", "--isolate-timeout=30"
    sandboxed.isolated(FORK_EACH, *flags).expect(0, passed=3)


@pytest.mark.parametrize("scope", ["test", "session"])
def test_coverage_has_what_a_tests_own_fork_ran(project, scope):
    project.write(".coveragerc", "[run]\npatch = _exit\n")
    project.write("shapes.py", "def one():\n    return 1\ndef two():\n    return 2\n")
    project.tests("""
    import shapes
    def test_forks():
        if not (pid := os.fork()):
            shapes.one()
            os._exit(0)
        os.waitpid(pid, 0)
        shapes.two()
    """)
    project.isolated(f"--isolate-scope={scope}", "-p", "pytest_cov.plugin", "--cov=shapes").expect(0)
    project.run(sys.executable, "-m", "coverage", "report", "--fail-under=100").expect(0)


def test_a_syrupy_that_knows_no_outcomes_keeps_the_snapshots(sandboxed):
    sandboxed.conftest("""
    from syrupy.session import SnapshotSession
    ran_item = SnapshotSession.ran_item
    SnapshotSession.ran_item = lambda self, nodeid: ran_item(self, nodeid, "passed")  # as before 4.7
    def pytest_sessionstart(session):
        hook = session.config.hook.pytest_runtest_logreport
        hook._remove_plugin(session.config.pluginmanager.get_plugin("syrupy"))
    """)
    sandboxed.tests("""
    @pytest.mark.isolated(scope="test")
    def test_forked(snapshot): assert snapshot == "forked"
    def test_plain(snapshot): assert snapshot == "plain"
    """)
    update = "-p", "syrupy", "--snapshot-update", "--isolate-write=__snapshots__"
    (sandboxed / "__snapshots__").mkdir()
    sandboxed.pytest(*update).expect(0, passed=2)
    assert "'forked'" in (sandboxed / "__snapshots__/test_it.ambr").read_text()
