"""Suites that use a real PostgreSQL keep one process for each test, and outlive a test killed in mid-query."""

import pytest
from helpers.servers import running_postgres

KILLED_IN_MID_QUERY = """
    def kill_soon():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
"""


FORKED = "--isolate-scope=test"


def failures(project):
    return [name for name, outcome in project.report.outcomes().items() if outcome != "passed"]


def test_django(walled, postgres):
    walled.write("pytest.ini", "[pytest]\nDJANGO_SETTINGS_MODULE = settings\n")
    walled.write(
        "settings.py",
        f"""
        SECRET_KEY, USE_TZ, INSTALLED_APPS = "made-up", True, ["django.contrib.contenttypes", "django.contrib.auth"]
        ROOT_URLCONF, STATIC_URL = "urls", "/static/"
        DATABASES = {{"default": dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres",
                                     PASSWORD={postgres.password!r}, HOST="127.0.0.1", PORT={postgres.port})}}
        """,
    )
    walled.write(
        "urls.py",
        """
        from django.contrib.auth.models import Group
        from django.http import HttpResponse
        from django.urls import path
        urlpatterns = [path("", lambda request: HttpResponse(Group.objects.get().name))]
        """,
    )
    walled.tests(
        KILLED_IN_MID_QUERY
        + """
    import urllib.request
    from django.contrib.auth.models import Group
    from django.db import connection
    from django.test import TestCase

    def add_one(*earlier):
        Group.objects.create(name="new")
        assert sorted(Group.objects.values_list("name", flat=True)) == [*earlier, "new"]
    def die():
        Group.objects.create(name="new")
        kill_soon()
        connection.cursor().execute("select pg_sleep(1)")

    def test_plain(db): add_one()
    def test_plain_killed(db): die()
    def test_plain_after(db): add_one()

    class TestShared(TestCase):
        @classmethod
        def setUpTestData(cls): cls.group = Group.objects.create(name="class")
        def test_1(self): add_one("class")
        def test_2(self): add_one("class")
        def test_3_killed(self): die()
        def test_4(self):
            add_one("class")
            self.group.refresh_from_db()

    def test_transactional(transactional_db): add_one()
    def test_transactional_again(transactional_db): add_one()
    def test_transactional_killed(transactional_db): die()
    def test_transactional_after(transactional_db): add_one()
    def test_live(live_server):
        add_one()
        assert urllib.request.urlopen(live_server.url).read() == b"new"
    def test_after_live(transactional_db): add_one()
    """
    )
    walled.conftest("def pytest_isolate_scope(item): return None if item.name == 'test_live' else 'test'")
    run = walled.isolated("-p", "pytest_django.plugin", f"--isolate-allow={postgres.port}", "-Werror")
    run.expect(1, failed=3, passed=10)
    assert failures(walled) == ["test_plain_killed", "test_3_killed", "test_transactional_killed"]
    assert [name for name, scope in walled.report.scopes().items() if scope != "test"] == ["test_live"]


def test_sqlalchemy(sandboxed, postgres):
    sandboxed.tests(
        KILLED_IN_MID_QUERY
        + f"""
    import sqlalchemy
    from sqlalchemy.orm import Session

    @pytest.fixture(scope="session")
    def engine():
        engine = sqlalchemy.create_engine({postgres.url("postgresql+psycopg")!r})
        with engine.begin() as connection:
            connection.exec_driver_sql("create table things (name text unique)")
        yield engine
        with engine.begin() as connection:
            connection.exec_driver_sql("drop table things")
        engine.dispose()

    @pytest.fixture
    def pooled(engine):
        with engine.connect() as connection:
            yield connection

    @pytest.fixture(scope="session")
    def connection(engine):
        with engine.connect() as connection:
            yield connection

    @pytest.fixture
    def checked_out(connection):
        with connection.begin() as transaction:
            yield connection
            transaction.rollback()

    @pytest.fixture(scope="module")
    def seeded(engine):
        with engine.connect() as connection:
            connection.exec_driver_sql("create temporary table seed as select 1")
            yield connection

    @pytest.fixture
    def in_transaction(seeded):
        with seeded.begin_nested() as savepoint:
            seeded.exec_driver_sql("select * from seed")
            yield seeded
            savepoint.rollback()

    def use(connection, step):
        # Often enough for psycopg to prepare the statements.
        for number in range(8):
            connection.execute(sqlalchemy.text("insert into things values (:name)"), dict(name=str(number)))
        if step == "killed":
            kill_soon()
            connection.exec_driver_sql("select pg_sleep(1)")
        assert connection.exec_driver_sql("select count(*) from things").scalar() == 8

    steps = pytest.mark.parametrize("step", ["first", "second", "killed", "after"])
    @steps
    def test_pooled(pooled, step): use(pooled, step)
    @steps
    def test_checked_out(checked_out, step): use(checked_out, step)
    @steps
    def test_in_transaction(in_transaction, step): use(in_transaction, step)
    """
    )
    sandboxed.isolated(f"--isolate-allow={postgres.port}", "-Werror", FORKED).expect(1, failed=3, passed=9)
    assert all("killed" in name for name in failures(sandboxed))
    assert set(sandboxed.report.scopes().values()) == {"test"}


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_async_sqlalchemy(sandboxed, postgres, driver):
    sandboxed.write(
        "pytest.ini",
        """
        [pytest]
        asyncio_mode = auto
        asyncio_default_fixture_loop_scope = session
        asyncio_default_test_loop_scope = session
        """,
    )
    sandboxed.tests(
        KILLED_IN_MID_QUERY
        + f"""
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    @pytest.fixture(scope="session")
    async def engine():
        engine = create_async_engine({postgres.url(f"postgresql+{driver}", "localhost")!r})
        async with engine.begin() as connection:
            await connection.execute(text("create table things (name text unique)"))
        yield engine
        async with engine.begin() as connection:
            await connection.execute(text("drop table things"))
        await engine.dispose()

    @pytest.mark.parametrize("step", ["first", "second", "killed", "after"])
    async def test_it(engine, step):
        async with engine.connect() as connection:
            await connection.execute(text("insert into things values ('one')"))
            if step == "killed":
                kill_soon()
                await connection.execute(text("select pg_sleep(1)"))
            assert await connection.scalar(text("select count(*) from things")) == 1
    """
    )
    run = sandboxed.isolated("-p", "pytest_asyncio.plugin", f"--isolate-allow={postgres.port}", FORKED)
    run.expect(1, failed=1, passed=3)
    assert failures(sandboxed) == ["test_it[killed]"]
    assert set(sandboxed.report.scopes().values()) == {"test"}


def test_a_tls_connection_that_a_fixture_keeps_serves_its_tests(sandboxed):
    with running_postgres(tls=True) as postgres:
        sandboxed.tests(f"""
        import sqlalchemy

        @pytest.fixture(scope="session")
        def engine():
            engine = sqlalchemy.create_engine({postgres.url("postgresql+psycopg")!r} + "?sslmode=require")
            engine.connect().close()
            return engine

        @pytest.fixture(scope="class")
        def connection(engine):
            with engine.connect() as connection:
                yield connection

        @pytest.mark.parametrize("again", range(2))
        class TestShared:
            def test_shared(self, connection, again): connection.exec_driver_sql("select 1")

        @pytest.mark.parametrize("again", range(2))
        def test_pooled(engine, again): engine.connect().exec_driver_sql("select 1")
        """)
        sandboxed.isolated(f"--isolate-allow={postgres.port}").expect(0, passed=4)


def test_sqlite_in_memory_keeps_its_tables(project):
    project.tests("""
    import socket, sqlalchemy

    @pytest.fixture(scope="session", params=[sqlalchemy.StaticPool, None])
    def engine(request):
        engine = sqlalchemy.create_engine("sqlite://", poolclass=request.param)
        with engine.begin() as connection:
            connection.exec_driver_sql("create table things as select 1")
        with socket.socket():  # makes the session look for pools
            yield engine

    @pytest.mark.parametrize("again", range(2))
    def test_it(engine, again):
        with engine.connect() as connection:
            assert connection.exec_driver_sql("select count(*) from things").scalar() == 1
    """)
    project.isolated(FORKED).expect(0, passed=4)
    assert set(project.report.scopes().values()) == {"test"}


def test_a_failure_names_any_other_connection_or_process_pool(sandboxed, postgres):
    sandboxed.tests(f"""
    import multiprocessing, psycopg

    @pytest.fixture(scope="module")
    def connection():
        with psycopg.connect({postgres.url()!r}) as made:
            yield made

    @pytest.fixture(scope="class")
    def pool():
        with multiprocessing.Pool(1) as made:
            yield made

    def test_alone(): assert False
    def test_connection(connection): assert False
    class TestPool:
        def test_pool(self, pool): assert False
    """)
    sandboxed.isolated(f"--isolate-allow={postgres.port}", "--isolate-scope=test").expect(1, failed=3)
    texts = {name: case.text for name, case in sandboxed.report.cases.items()}
    assert "pytest-isolate" not in texts["test_alone"]
    assert (
        f"127.0.0.1:{postgres.port} that the module fixture 'connection' opened" in texts["test_connection"]
    )
    assert "the process pool that the class fixture 'pool' started" in texts["test_pool"]
    assert all("--isolate-scope=session" in texts[name] for name in ("test_connection", "test_pool"))
