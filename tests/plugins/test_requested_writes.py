"""Files that the user asked for arrive, and a test's other writes in the same run do not."""

import os
import sqlite3

import pytest
from helpers.harness import Report, finish, wait_for

XDIST = ["-p", "xdist.plugin", "-n2"]
UPDATERS = ["-p", "syrupy", "-p", "pytest_regressions.plugin", "-p", "pytest_datadir.plugin"]
UPDATERS += ["-p", "pytest_recording.plugin"]
UPDATES = ["--snapshot-update", "--record-mode=rewrite"]
PLUGINS = """
import contextlib, http.server, threading, urllib.request
from syrupy.extensions.json import JSONSnapshotExtension
VALUE = open("value").read()
pytestmark = [pytest.mark.isolated] if os.path.exists("marked") else []

class Elsewhere(JSONSnapshotExtension):
    @classmethod
    def dirname(cls, *, test_location): return os.path.abspath("expected/test_it")

@pytest.mark.parametrize("number", range(4))
def test_amber(snapshot, number): assert snapshot == VALUE
def test_own_folder(snapshot): assert snapshot.use_extension(Elsewhere) == VALUE
def test_regression(data_regression): data_regression.check({"value": VALUE})

@pytest.mark.vcr
def test_cassette():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self): self.send_response(200), self.end_headers(), self.wfile.write(VALUE.encode())
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}").read().decode() == VALUE
    if VALUE == "fresh":
        for name in ("stray", "cassettes/stray", "test_it/stray", "expected/stray", "value"):
            with contextlib.suppress(PermissionError), open(name, "a") as file: file.write("!")
"""
FILES = {
    "__snapshots__/test_it.ambr": 4,
    "expected/test_it/test_own_folder.json": 1,
    "test_it/test_regression.yml": 1,
    "cassettes/test_it/test_cassette.yaml": 1,
}


def contents(project):
    found = (path for path in project.path.rglob("*") if path.is_file())
    left_out = {"__pycache__", ".pytest_cache", "r.xml"}
    return {
        str(path.relative_to(project.path)): path.read_text()
        for path in found
        if not left_out & {*path.parts}
    }


@pytest.mark.parametrize(
    ("host", "flags"),
    [
        ("locked_down", ["--isolate"]),
        ("locked_down", ["--isolate", "--isolate-layer=."]),
        ("sandboxed", []),
        ("locked_down", []),
        ("sandboxed", ["--isolate", *XDIST]),
        ("locked_down", ["--isolate", *XDIST]),
        ("sandboxed", ["--isolate", "--isolate-workers=private", *XDIST]),
        ("sandboxed", XDIST),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value) or "marker",
)
def test_snapshots_regressions_and_cassettes_are_updated(request, host, flags):
    project = request.getfixturevalue(host)
    project.tests(PLUGINS)
    project.write("value", "fresh")
    if "--isolate" not in flags:
        project.write("marked", "")
    project.write(
        "__snapshots__/test_it.ambr", "# serializer version: 1\n# name: test_amber[0]\n  'stale'\n# ---\n"
    )
    for name in [*FILES][1:]:
        project.write(name, "value: stale\n")
    before = contents(project)
    run = project.pytest(*UPDATERS, *UPDATES, "--regen-all", *flags).expect(0, "stray", passed=7)
    after = contents(project)
    assert {name: after[name].count("fresh") for name in FILES} == FILES
    assert after | dict.fromkeys(FILES) == before | dict.fromkeys(FILES)
    assert "test_regression.yml" not in run.output


def test_new_files_arrive_and_unused_ones_go_but_only_under_the_flag(walled):
    walled.tests(PLUGINS)
    walled.write("value", "first")
    walled.conftest("def pytest_configure(config): config.option.regen_all = os.path.exists('forced')")
    forced = walled.write("forced", "")
    walled.isolated(*UPDATERS, "-k", "regression").expect(0, "discarded changes to 1 file: test_it/")
    assert not (walled / "test_it").exists()
    forced.unlink()
    unused = walled.write(
        "__snapshots__/test_gone.ambr", "# serializer version: 1\n# name: test_x\n  1\n# ---\n"
    )
    run = walled.isolated(*UPDATERS, *UPDATES, "--force-regen", "--isolate-fail-on=files")
    assert "discarded" not in run.expect(1, "File not found in data directory", passed=6, failed=1).output
    assert {name: contents(walled)[name].count("first") for name in FILES} == FILES
    assert not unused.exists()


def test_regression_artifacts_of_every_test_are_kept_and_can_be_applied(walled):
    walled.tests("""
    @pytest.mark.parametrize("number", range(2))
    def test_it(data_regression, number): data_regression.check({"value": 2})
    """)
    expected = [walled.write(f"test_it/test_it_{number}_.yml", "value: 1\n") for number in range(2)]
    walled.isolated(*UPDATERS, "--regression-artifacts=artifacts").expect(1, failed=2)
    walled.isolated(*UPDATERS, "--regen-from=artifacts").expect(0)
    assert [path.read_text() for path in expected] == ["value: 2\n"] * 2


def test_inline_snapshot_rewrites_its_own_files_and_no_other_source(walled):
    source = walled.tests("""
    import contextlib
    from inline_snapshot import external, snapshot
    def test_it():
        with contextlib.suppress(PermissionError): open("test_other.py", "w").close()
        assert 42 == snapshot(41)
        assert "outsourced" == external()
    """)
    other = walled.write("test_other.py", "# no snapshot here\n")
    walled.write("pyproject.toml", "")
    walled.isolated("-p", "inline_snapshot.pytest_plugin", "--fix").expect(1)
    assert "snapshot(42)" in source.read_text() and other.read_text() == "# no snapshot here\n"
    assert "outsourced" in contents(walled).values()


def test_an_update_never_replaces_an_edit_and_then_fails_the_run(sandboxed):
    sandboxed.tests("""
    def test_it(data_regression):
        data_regression.check({"value": 2})
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
    """)
    expected = sandboxed.write("test_it/test_it.yml", "value: 1\n")
    flags = ["--isolate", "--isolate-write=out", "--isolate-timeout=60", "--regen-all"]
    process = sandboxed.start_pytest(*UPDATERS, *flags)
    wait_for((sandboxed / "out/ready").exists)
    expected.write_text("edited")
    (sandboxed / "out/go").touch()
    finish(process).expect(3, "could not update test_it/test_it.yml")
    sandboxed.command("apply").expect(1, "edited since")
    assert expected.read_text() == "edited"


def test_a_forged_claim_opens_nothing_that_was_not_asked_for(walled):
    names = ["conftest.py", "notes.xml", "notes.html", "Makefile", "pytest.ini", ".git/config"]
    for name in names[:4] + names[5:]:
        walled.write(name, "# snapshot\n")
    walled.tests(f"""
    import contextlib
    from pytest_isolate._explain import touches
    from pytest_isolate._protocol.touch_log import Requested
    def test_it():
        for name in [*{names}, "new.xml", "new.html", "../outside.xml"]:
            for reason in ("update", "inline", "database", "report", "log", "junit", "html"):
                touches._log.append(Requested(os.path.abspath(name), reason))
            with contextlib.suppress(OSError), open(name, "w") as file: file.write("forged")
    """)
    before = walled.snapshot()
    walled.isolated("--isolate-accept=file:*").expect(0, passed=1)
    assert walled.snapshot() == before


def test_a_reused_sqlite_database_is_kept_and_the_real_one_is_not_opened(walled):
    walled.write(
        "settings.py",
        """
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "real.db", "TEST": {"NAME": "test.db"}}}
        """,
    )
    walled.tests("""
    from django.db import connection
    @pytest.mark.django_db(transaction=True)
    def test_it():
        open("real.db", "w").close()
        with connection.cursor() as cursor:
            cursor.execute("create table if not exists runs (number)")
            cursor.execute("insert into runs values (1)")
    """)
    for _ in range(2):
        walled.isolated("-p", "pytest_django.plugin", "--ds=settings", "--reuse-db").expect(0, passed=1)
    database = sqlite3.connect(walled / "test.db")
    assert database.execute("select count(*) from runs").fetchall() == [(2,)]
    database.close()
    assert [path.name for path in walled.path.glob("*.db*")] == ["test.db"]


def test_files_that_options_name(walled):
    walled.conftest("""
    STREAMED = ("new", "temp", "home", "far")
    def pytest_addoption(parser):
        for name in (*STREAMED, "old", "old_temp", "data", "source", "folder"): parser.addoption(f"--{name}")
        parser.addini("timings", "")
    def write(path, mode):
        with open(path, mode) as file: file.write("x")
    def pytest_configure(config):
        for path in (*map(config.getoption, STREAMED), config.getini("timings")): write(path, "a")
        write(os.environ["GITHUB_STEP_SUMMARY"], "a")
    def pytest_sessionfinish(session):
        write(session.config.getoption("old"), "w"), write(session.config.getoption("old_temp"), "a")
    """)
    walled.tests("""
    import contextlib
    def test_it(tmp_path):
        (tmp_path / "left").write_text("x")
        os.mkdir("build")
        for name in ("data.json", "new.py", "build/inner", "short"):
            with contextlib.suppress(PermissionError), open(name, "w") as file: file.write("x")
    """)
    walled.write("pytest.ini", "[pytest]\ntimings = timings\ntmp_path_retention_policy = all\n")
    (walled.base / "far").mkdir()
    streamed = {"new": walled / "new.txt", "temp": walled.temp / "t.txt", "home": walled.home / "h.txt"}
    streamed["far"] = walled.base / "far/f.txt"
    old, old_temp, data, summary = (
        walled.write(name, "-") for name in ("old.txt", "../temp/o", "data.json", "../home/summary")
    )
    flags = [f"--{name}={path}" for name, path in streamed.items()]
    flags += ["--old", "old.txt", f"--old_temp={old_temp}", "--data=data.json", "--source=new.py"]
    flags += ["--folder=build", "--tb=short", "--rootdir=.", "--isolate-accept=file:data.json", "test_it.py"]
    for _ in range(2):
        walled.isolated(*flags, env={"GITHUB_STEP_SUMMARY": str(summary)}).expect(0, passed=1)
    assert [path.read_text() for path in (*streamed.values(), walled / "timings")] == ["xx"] * 5
    assert [path.read_text() for path in (old, old_temp, data, summary)] == ["x", "-xx", "-", "-xx"]
    assert not any((walled / name).exists() for name in ("new.py", "build", "short"))
    assert len([*walled.temp.glob("**/test_it0/left")]) == 2


def test_reports_that_a_conftest_asks_for(walled):
    walled.conftest("""
    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(config): config.option.xmlpath, config.option.htmlpath = open("paths").read().split()
    """)
    walled.write("paths", "out/junit.xml out/report.html")
    flags = ["--isolate", "-p", "pytest_html.plugin", "-p", "pytest_metadata.plugin"]
    for name in ("test_first", "test_second"):
        walled.tests(f"def {name}(): pass")
        assert "discarded" not in walled.pytest(*flags).expect(0, passed=1).output
        report = Report(walled / "out/junit.xml")
        assert report.outcomes() == {name: "passed"} and report.suite["level"] in ("sandbox", "strict")
        assert name in (walled / "out/report.html").read_text()
    assert (walled / "out/assets/style.css").exists()
    walled.write("paths", "pom.xml out/report.html")
    precious = walled.write("pom.xml", "<project/>")
    walled.pytest(*flags)
    assert precious.read_text() == "<project/>"


def test_run_keeps_and_saves_none_of_it(sandboxed):
    sandboxed.conftest("def pytest_addoption(parser): parser.addoption('--timings')")
    sandboxed.tests("""
    def test_it(snapshot):
        assert snapshot == 1 and "GITHUB_STEP_SUMMARY" not in os.environ
        open("timings.txt", "w").close()
    """)
    before = sandboxed.snapshot()
    command = ["pytest", "-p", "syrupy", "--snapshot-update", "--timings=timings.txt"]
    run = sandboxed.command("run", "--", *command, env={"GITHUB_STEP_SUMMARY": str(sandboxed / "summary")})
    assert "apply" not in run.expect(0, "discarded changes to 2 files", passed=1).output
    assert sandboxed.snapshot() == before and os.listdir(sandboxed.temp) == []


def test_the_pid_that_xprocess_notes_stays_inside(sandboxed):
    sandboxed.tests("""
    from xprocess import ProcessStarter
    def test_it(xprocess):
        class Starter(ProcessStarter):
            args, pattern = ["sh", "-c", "echo ready; exec sleep 30"], "ready"
        xprocess.ensure("server", Starter)
        assert xprocess.getinfo("server").pidpath.check()
        xprocess.getinfo("server").terminate()
    """)
    sandboxed.isolated("-p", "xprocess.pytest_xprocess").expect(0, passed=1)
    assert os.listdir(sandboxed / ".pytest_cache/d/.xprocess/server") == ["xprocess.log"]
