"""Without mounts, a test that goes on after an old file could not be changed does not pass."""

import os
import sqlite3

import pytest
from helpers.harness import finish, wait_for

LAYER = "--isolate-layer=."
TESTS = """
import contextlib, shutil, sqlite3
quietly = lambda: contextlib.suppress(OSError)
@pytest.fixture(scope="module")
def cleared(): shutil.rmtree("by_fixture", ignore_errors=True)

def test_own(): shutil.rmtree("own", ignore_errors=True)
def test_subprocess(): subprocess.run("rm -rf by_program", shell=True)
def test_first_user(cleared): pass
def test_second_user(cleared): pass
def test_update():
    with quietly(): open("page", "r+").close()
def test_skip():
    try: open("page", "w").close()
    except OSError: pytest.skip("read-only")
def test_raised(): os.utime("page", (1, 1))
def test_later():
    with quietly(): os.remove("stale")
    assert not os.path.exists("stale")

def test_fine_accepted(): shutil.rmtree("cache", ignore_errors=True)
def test_fine_bytecode(): shutil.rmtree("lib/__pycache__", ignore_errors=True)
def test_fine_protected():
    with quietly(): open("pytest.ini", "w")
def test_fine_refused_anyway():
    for attempt in (lambda: open("sealed", "w"), lambda: os.rmdir("lib"), lambda: os.remove("lib")):
        with pytest.raises(OSError): attempt()
def test_fine_git(): subprocess.run("git -C clone status", shell=True, check=True)
def test_fine_same_mode(): os.chmod("sealed", 0o444)
def test_fine_reading_a_database(): assert sqlite3.connect("old.db").execute("select * from t").fetchall() == []
"""


def test_each_refusal_fails_the_tests_that_rest_on_it_and_names_the_copy(locked_down):
    folders = ("own", "by_program", "by_fixture", "by_import", "cache", "lib", "lib/__pycache__")
    for name in ("page", "stale", "sealed", *(f"{folder}/old" for folder in folders)):
        locked_down.write(name, "old")
    (locked_down / "sealed").chmod(0o444)
    sqlite3.connect(locked_down / "old.db").execute("create table t(a)").connection.close()
    tracked = locked_down.write("clone/tracked", "old")
    locked_down.run("sh", "-c", "cd clone && git init -q && git add .").expect(0)
    os.utime(tracked, (1, 1))
    locked_down.tests(TESTS)
    importing = "import shutil\nshutil.rmtree('by_import', ignore_errors=True)\ndef test_imported(): pass"
    locked_down.tests(importing, "test_import.py")
    run = locked_down.isolated("--isolate-accept=file:cache")
    run.expect(1, "the module fixture 'cleared' went on", "--isolate-accept=file:own/old", failed=9, passed=7)
    for name, case in locked_down.report.cases.items():
        assert (case.outcome == "passed") == ("fine" in name) != (LAYER in case.text), name
    locked_down.isolated(LAYER).expect(0, passed=16)


@pytest.mark.parametrize("way", ["controller", "marker", "command", "collection"])
def test_the_copy_is_named_wherever_the_refusal_came(locked_down, way):
    locked_down.write("build/old", "old")
    clearing = "__import__('shutil').rmtree('build', ignore_errors=True)"
    if way == "controller":
        locked_down.conftest(f"def pytest_configure(config): hasattr(config, 'workerinput') or {clearing}")
        locked_down.tests("def test_it(): pass")
        locked_down.isolated("-p", "xdist.plugin", "-n1").expect(1, LAYER, failed=1)
    elif way == "marker":
        locked_down.tests(f"@pytest.mark.isolated\ndef test_it(): {clearing}")
        locked_down.pytest().expect(1, f"--isolate {LAYER}", failed=1)
    elif way == "command":
        command = ["--", "sh", "-c", "rm -rf build; true"]
        locked_down.command("run", *command).expect(3, LAYER)
        locked_down.command("run", "--isolate-accept=file:build", *command).expect(0)
    else:
        locked_down.tests("os.utime('build/old')")
        locked_down.isolated().expect(2, LAYER)


def test_a_file_that_a_test_made_is_not_called_hidden(locked_down):
    locked_down.write("../temp/theirs", "old")
    locked_down.tests(f"""
    @pytest.mark.parametrize("name", ["own", "theirs"])
    def test_it(name):
        try: open(path := "{locked_down.temp}/" + name)
        finally: os.path.exists(path) or open(path, "w").close()
    @pytest.fixture
    def made_later():
        yield (path := "{locked_down.temp}/later")
        open(path, "w").close()
    def test_later(made_later): open(made_later)
    """)
    locked_down.isolated().expect(1, failed=3)
    hinted = [name for name, case in locked_down.report.cases.items() if "--isolate-read" in case.text]
    assert hinted == ["test_it[theirs]"]


def test_two_runs_do_not_take_each_others_processes_for_leaks(locked_down):
    locked_down.tests("""
    @pytest.fixture(scope="session")
    def server():
        with subprocess.Popen("cat", stdin=subprocess.PIPE): yield
    def test_it(server):
        with subprocess.Popen("cat", stdin=subprocess.PIPE):
            open(f"out/{os.environ['NAME']}", "w").close()
            while not os.path.exists(f"out/go-{os.environ['NAME']}"): time.sleep(0.01)
    """)
    flags, runs = ["--isolate", "--isolate-write=out", "--isolate-timeout=60"], {}
    for name in ("first", "second"):
        runs[name] = locked_down.start_pytest(*flags, f"--isolate-env=NAME={name}")
        wait_for((locked_down / "out" / name).exists)
    for name, process in runs.items():
        (locked_down / f"out/go-{name}").touch()
        assert "left running" not in finish(process).expect(0, passed=1).output
