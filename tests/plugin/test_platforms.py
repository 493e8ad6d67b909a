"""Hosts that we cannot run on here, simulated by a plugin that takes features away before we look."""

import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers.hosts import MACOS, NO_LANDLOCK, NO_MOUNTS, NO_NOTIFICATION, OLD_LANDLOCK, WINDOWS, on


@pytest.fixture
def macos(project):
    project.environment |= MACOS | {"MADE_UP": "x"}
    return project


def test_other_unix_gets_process(macos):
    macos.write("old.log", "old\n")
    macos.tests("""
    import logging, socket, sqlite3
    def test_simulated(): assert not hasattr(os, "O_TMPFILE") and sys.platform == "darwin"
    def test_hidden(): assert "MADE_UP" not in os.environ
    def test_needs_it(): os.environ["MADE_UP"]
    def test_writes(tmp_path):
        (tmp_path / "made").write_text("text")
        logging.warning("logged")
        open("missing/file", "w")
    def test_refused(): socket.socket(socket.AF_UNIX).connect("db.sock")
    def test_dies(): os.abort()
    @pytest.mark.isolated(timeout=1, mem="1G", pids=50)
    def test_hangs(): subprocess.run(["sleep", "30"])

    @pytest.fixture(scope="session")
    def database():
        connection = sqlite3.connect("shared.db")
        connection.executescript("pragma journal_mode=wal; create table t (a); begin; insert into t values (1)")
        return connection
    @pytest.mark.isolated(scope="test")
    def test_forked(database): assert database.execute("select a from t").fetchall() == [(1,)]
    def test_ends_the_session(database): os._exit(3)
    def test_in_the_next(): pass
    """)
    flags = (
        "--log-file=old.log",
        "--isolate-allow=./db.sock",
        "--isolate-json=r.json",
        "--isolate-changes=out",
    )
    macos.isolated(*flags).expect(1, "only Linux has", passed=4, failed=6)
    assert (macos.report.suite["level"], macos.report.suite["memory"]) == ("process", "none")
    assert "logged" in (macos / "old.log").read_text()
    assert macos.leftovers() == []
    macos.isolated("--isolate=sandbox").expect(69)


def test_other_unix_sees_the_files_that_an_import_left_open(macos):
    macos.write("lines", "first\nsecond\n")
    reads = 'lines = open("lines")\n@pytest.mark.parametrize("n", "ab")\ndef test_it(n): assert next(lines) == "first\\n"'
    macos.tests(reads)
    macos.isolated().expect(0, passed=2)
    macos.tests('results = open("results", "w")\ndef test_it(): results.write("kept")')
    macos.isolated().expect(0, "the file results, open for writing")
    assert macos.report.scopes() == {"test_it": "session"}


def test_other_unix_has_markers_workers_and_commands(macos):
    macos.tests("""
    def test_plain(): open("made", "w").write(os.environ.get("MADE_UP", ""))
    @pytest.mark.isolated
    def test_marked(): assert "MADE_UP" not in os.environ
    """)
    macos.pytest().expect(0, passed=2)
    macos.isolated("-p", "xdist.plugin", "-n1").expect(0, passed=2)
    macos.command("doctor").expect(0, "level: process")
    macos.command("suggest", "--", "-k", "plain").expect(0, '"MADE_UP"')
    macos.command("run", "--isolate-require=process", "--", "pytest").expect(0, passed=2)


def test_other_unix_has_a_pool(macos):
    """A warm process starts without PYTHONPATH, so the simulation is a part of its environment."""
    venv.create(environment := macos.base / "environment", symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    # Under another name, as Debian's own sitecustomize comes first.
    shutil.copy(Path(macos.environment.pop("PYTHONPATH"), "sitecustomize.py"), packages / "simulation.py")
    (packages / "simulation.pth").write_text("import simulation")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    macos.tests("def test_it(): assert sys.platform == 'darwin' and 'MADE_UP' not in os.environ")
    script = """if True:
    import sys, pytest_isolate
    with pytest_isolate.Pool([sys.executable, "-m", "pytest"], require="process") as pool:
        result = pool.run()
        print(result.status, result.level, len(result.tests), pool.cold_reason, result.reason)
    """
    macos.run(environment / "bin/python", "-c", script).expect(0, "passed process 1 None")


def test_other_unix_has_workers_under_a_long_temp_folder(macos):
    macos.tests("def test_it(): assert os.path.exists('pytest.ini')")
    (temp := macos.temp / ("long" * 30)).mkdir()
    macos.isolated("-p", "xdist", "-n1", env={"TMPDIR": str(temp)}).expect(0, passed=1)


def test_windows_runs_at_none_with_a_reason(project):
    on(project, WINDOWS).tests("@pytest.mark.isolated(mem='1G')\ndef test_it(): pass")
    project.isolated().expect(0, "this platform has no fork", passed=1)
    assert project.report.suite["level"] == project.report.levels()["test_it"] == "none"
    project.pytest().expect(0, "this platform has no fork", passed=1)
    project.isolated("--isolate=process").expect(69, "PYTEST_ISOLATE_REQUIRE=none")
    assert (project.report.cases, project.report.suite["memory.reason"]) == ({}, "this platform has no fork")


def test_an_older_landlock_without_notification_still_guards_the_network_and_files(locked_down):
    on(locked_down, OLD_LANDLOCK + NO_NOTIFICATION).tests("""
    import socket
    @pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
    def test_sockets(family):
        with pytest.raises(PermissionError): socket.socket(family)
    def test_pairs_still_work(): socket.socketpair()
    def test_files():
        with pytest.raises(PermissionError): open("scribble", "w")
        with pytest.raises(PermissionError): os.truncate("pytest.ini", 0)
    """)
    locked_down.isolated("--isolate-require=network,filesystem").expect(
        0, "Linux 6.12", "ptrace_scope is 2, so tests cannot use loopback or Unix sockets", passed=4
    )
    assert [locked_down.report.suite[key] for key in ("level", "processes")] == ["process", "none"]
    locked_down.isolated("--isolate-require=network,filesystem", "-p", "xdist.plugin", "-n1").expect(
        0, passed=4
    )
    locked_down.isolated("--isolate=sandbox").expect(69)


def test_without_landlock_the_network_is_still_guarded(locked_down):
    on(locked_down, NO_LANDLOCK).tests("def test_it(): pass")
    locked_down.isolated().expect(0, "Landlock is unavailable")
    assert [locked_down.report.suite[key] for key in ("network", "filesystem")] == ["seccomp", "none"]


@pytest.mark.usefixtures("locked_down")
def test_namespaces_that_allow_no_mounts_fall_back_and_keep_the_cgroup(strict):
    strict.prefix = []
    on(strict, NO_MOUNTS).tests("@pytest.mark.isolated(mem='64M')\ndef test_hog(): b'x' * (200 << 20)")
    strict.isolated("--isolate=strict").expect(1, "mount: Permission denied", "limit of 64 MiB", failed=1)
    assert strict.report.suite["filesystem"] == "landlock"
    assert strict.leftovers() == []


def test_a_cpu_limit_without_the_cpu_controller_is_not_strict(strict):
    on(
        strict,
        """
    from pytest_isolate._model.errors import Unavailable
    from pytest_isolate._linux.cgroups import discovery
    real = discovery.open_tree
    def without_cpu(*arguments):
        tree = real(*arguments)
        if "cpu" in tree.root.folders:
            tree.root.folders["unused"] = tree.root.folders.pop("cpu")
        tree.missing["cpu"] = Unavailable("no cpu controller")
        return tree
    discovery.open_tree = without_cpu
    """,
    ).tests("def test_free(): pass\n@pytest.mark.isolated(cpu=1)\ndef test_limited(): pass")
    strict.isolated().expect(0, passed=2)
    assert (strict.report.suite["level"], *strict.report.levels().values()) == (
        "sandbox",
        "strict",
        "sandbox",
    )
    strict.isolated("--isolate=strict").expect(69, "test_limited gets sandbox")
    assert strict.report.cases == {}
    strict.isolated("--isolate=strict", "-p", "xdist.plugin", "-n1").expect(69, "test_limited gets sandbox")
    assert "failure" not in strict.report.outcomes().values()
    strict.isolated("--isolate=strict", "-k", "free").expect(0)
