"""Django and FastAPI suites, written as their guides teach, pass on a real PostgreSQL under strict isolation."""


def passing_scopes(project, postgres, *arguments, passed):
    flags = "--isolate=strict", f"--isolate-allow={postgres.port}", "--junitxml=r.xml"
    project.pytest(*flags, *arguments).expect(0, passed=passed)
    return project.report.scopes()


def test_django(strict, postgres):
    strict.write("pytest.ini", "[pytest]\nDJANGO_SETTINGS_MODULE = settings\n")
    strict.write(
        "settings.py",
        f"""
        SECRET_KEY, USE_TZ, INSTALLED_APPS = "made-up", True, ["django.contrib.contenttypes", "django.contrib.auth"]
        ROOT_URLCONF, STATIC_URL = "urls", "/static/"
        DATABASES = {{"default": dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres",
                                     PASSWORD={postgres.password!r}, HOST="127.0.0.1", PORT={postgres.port})}}
        """,
    )
    strict.write(
        "urls.py",
        """
        from django.contrib.auth.models import Group
        from django.http import HttpResponse
        from django.urls import path
        urlpatterns = [
            path("", lambda request: HttpResponse(Group.objects.count())),
            path("health", lambda request: HttpResponse("well")),
        ]
        """,
    )
    strict.tests("""
    import urllib.request
    from django.contrib.auth.models import Group
    from django.core import mail
    from django.test import SimpleTestCase, TestCase, TransactionTestCase

    def add_one(client, total=b"1"):
        Group.objects.create(name="new")
        assert client.get("/").content == total

    class TestRolledBack(TestCase):
        @classmethod
        def setUpTestData(cls): Group.objects.create(name="class")
        def test_case(self): add_one(self.client, b"2")
        def test_case_again(self): add_one(self.client, b"2")
    class TestFlushed(TransactionTestCase):
        def test_flushed(self): add_one(self.client)
        def test_flushed_again(self): add_one(self.client)
    class TestSimple(SimpleTestCase):
        def test_simple(self): assert self.client.get("/health").content == b"well"

    def test_fixture(db, client): add_one(client)
    @pytest.mark.django_db
    def test_marked(client): add_one(client)
    @pytest.mark.django_db(transaction=True)
    def test_transactional(client): add_one(client)
    def test_live(live_server, client):
        add_one(client)
        assert urllib.request.urlopen(live_server.url).read() == b"1"

    def test_view(client): assert client.get("/health").content == b"well"
    def test_mail(mailoutbox):
        mail.send_mail("subject", "text", "a@example.com", ["b@example.com"])
        assert len(mailoutbox) == 1
    def test_blocked():
        with pytest.raises(RuntimeError, match="Database access not allowed"): Group.objects.count()
    """)
    scopes = passing_scopes(strict, postgres, "-p", "pytest_django.plugin", passed=12)
    forked = {name for name, scope in scopes.items() if scope == "test"}
    assert forked == {"test_view", "test_mail", "test_blocked"}


def test_fastapi(strict, postgres):
    strict.write(
        "app.py",
        f"""
        import contextlib, fastapi, sqlalchemy

        engine = sqlalchemy.create_engine({postgres.url("postgresql+psycopg")!r})

        @contextlib.asynccontextmanager
        async def lifespan(app):
            with engine.begin() as connection: connection.exec_driver_sql("create table notes (text text)")
            yield
            with engine.begin() as connection: connection.exec_driver_sql("drop table notes")

        def connect():
            with engine.begin() as connection: yield connection

        def tidy(text): return text.strip()

        app = fastapi.FastAPI(lifespan=lifespan)

        @app.post("/notes")
        def add(text: str, connection=fastapi.Depends(connect)):
            connection.execute(sqlalchemy.text("insert into notes values (:text)"), dict(text=tidy(text)))
            return connection.exec_driver_sql("select text from notes").scalars().all()
        """,
    )
    strict.tests("""
    import app
    from fastapi.testclient import TestClient

    @pytest.fixture(scope="session")
    def engine():
        yield app.engine
        with app.engine.connect() as connection:
            assert connection.exec_driver_sql("select to_regclass('notes')").scalar() is None
        app.engine.dispose()

    @pytest.fixture(scope="session")
    def client(engine):
        with TestClient(app.app) as client: yield client

    @pytest.fixture
    def rolled_back(engine):
        with engine.connect() as connection:
            app.app.dependency_overrides[app.connect] = lambda: connection
            yield
            app.app.dependency_overrides.clear()

    @pytest.mark.parametrize("text", "ab")
    def test_add(client, rolled_back, text): assert client.post(f"/notes?text={text}+").json() == [text]
    def test_tidy(): assert app.tidy(" a ") == "a"
    def test_own_client(): assert "/notes" in TestClient(app.app).get("/openapi.json").json()["paths"]
    def test_commits(client): assert client.post("/notes?text=c").json() == ["c"]
    def test_committed(client): assert client.post("/notes?text=d").json() == ["c", "d"]
    """)
    scopes = passing_scopes(strict, postgres, "-p", "anyio.pytest_plugin", "-Wignore", passed=6)
    assert list(scopes.values()) == ["session", "session", "test", "test", "session", "session"]
