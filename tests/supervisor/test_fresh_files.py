"""`--isolate-files=fresh`."""

import json
import sys

import pytest

import pytest_isolate

FRESH = "--isolate-files=fresh"
# Every test compares the files with those that collection left, and then makes its own kind of mess.
MESSY = """
    import logging, shutil, stat, tempfile
    from pathlib import Path

    TEMP = Path(tempfile.mkdtemp())
    SHARED = Path(f"/tmp/fresh-{TEMP.name}")
    for folder in (Path("made"), TEMP, SHARED):
        (folder / "sub").mkdir(parents=True)
        (folder / "sub/file").write_text("collected")
        (folder / "link").symlink_to("sub/file")
    TOPS = [Path("made"), TEMP, SHARED, *[Path("old")] * (os.environ["OLD"] == "1")]
    log = logging.Logger("log")
    log.addHandler(logging.FileHandler("made/log"))

    def state():
        found = {}
        for path in (path for top in TOPS for path in (top, *top.rglob("*"))):
            status = path.lstat()
            content = (path.read_bytes(), status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
            found[path] = status.st_mode, os.readlink(path) if path.is_symlink() else content
        return found, Path("new").exists(), (Path.home() / ".rc").exists(), Path("notes").read_text()

    START = state()

    def add(top):
        (top / "a/b").mkdir(parents=True)
        (top / "a/b/c").write_text("x")
        os.mkfifo(top / "pipe")
        (top / "a").chmod(0)
    def rewrite(top): (top / "sub/file").write_text("COLLECTED")
    def remove(top): shutil.rmtree(top)
    def remake(top):
        shutil.rmtree(top / "sub")
        (top / "sub").mkdir()
    def swap(top):
        shutil.rmtree(top / "sub")
        (top / "sub").symlink_to(os.environ["CANARY"])
        (top / "link").unlink()
        (top / "link").mkdir()
    def lock(top):
        (top / "sub/file").chmod(0o400)
        (top / "sub").chmod(0o500)
    def nothing(top): pass

    @pytest.mark.parametrize("mess", [add, rewrite, nothing, remove, rewrite, remake, swap, lock, rewrite, add])
    def test_mess(mess):
        assert state() == START
        if mess is not nothing:
            Path("new").write_text(mess.__name__)
            (Path.home() / ".rc").touch()
            with open("notes", "a") as notes:
                notes.write("more")
        for top in TOPS:
            mess(top)

    def test_last():
        assert state() == START
"""


@pytest.mark.parametrize("host", ["layer", "workers", "container", "copy"])
def test_each_child_starts_with_the_files_of_collection(request, host):
    project = request.getfixturevalue("sandboxed" if host in ("layer", "workers") else "locked_down")
    project.tests(MESSY)
    project.write("notes", "notes")
    project.write("old/sub/file", "collected")
    (project / "old/link").symlink_to("sub/file")
    (canary := project.base / "canary").mkdir()
    (canary / "file").write_text("canary")
    arguments = [f"--isolate-env=OLD={int(host != 'container')}", f"--isolate-env=CANARY={canary}"]
    arguments += {
        "workers": ["-p", "xdist", "-n2", "--isolate-workers=private"],
        "copy": ["--isolate-layer=."],
    }.get(host, [])
    before = project.snapshot()
    run = project.isolated(FRESH, *arguments).expect(0, passed=11)
    assert "despite" not in run.output
    assert project.snapshot() == before
    assert not project.leftovers()
    if host == "layer":
        project.isolated(*arguments).expect(1, passed=1, failed=10)


def test_nothing_that_a_child_wrote_is_lost(walled):
    walled.tests("""
        from pathlib import Path
        @pytest.fixture(scope="class")
        def wide(): Path("of_fixture").write_text("x")
        class TestWide:
            def test_wide(self, wide): pass
        def test_first(tmp_path):
            Path("first").write_text("1")
            Path("out/kept").write_text("kept")
            Path("module.py").write_text("X = 1")
            assert __import__("module").X == 1
            (tmp_path / "evidence").write_text("seen")
            assert 0
        def test_second(cache):
            assert not Path("first").exists() and Path("out/kept").exists()
            Path("module.py").write_text("X = 2")
            assert __import__("module").X == 2
            cache.set("a/b", 1)
        def test_clean(cache): assert cache.get("a/b", 0) == 1
    """)
    walled.isolated(FRESH, "--isolate-json=r.json", "--basetemp=../base", "--isolate-write=out").expect(
        1, "discarded changes to 3 files", failed=1, passed=3
    )
    result = json.loads((walled / "r.json").read_text())
    assert result["changed_files"] == ["first", "module.py", "of_fixture"]
    assert [test.get("changed_files") for test in result["tests"]] == [
        None,
        ["first", "module.py"],
        ["module.py"],
        None,
    ]
    assert [(one["name"], one["changed_files"]) for one in result["outside_tests"]] == [
        ("the class fixture 'wide'", ["of_fixture"])
    ]
    assert (walled.base / "base/test_first0/evidence").read_text() == "seen"
    assert not (walled / "first").exists()
    walled.command("apply").expect(0)
    assert [(walled / name).read_text() for name in ("first", "module.py", "out/kept")] == [
        "1",
        "X = 2",
        "kept",
    ]


def test_what_a_living_process_wrote_is_spared_and_named(walled):
    walled.tests("""
        from pathlib import Path
        @pytest.fixture(scope="session")
        def database(): Path("db").write_text("x")
        @pytest.fixture(scope="module")
        def folder(): Path("folder").mkdir()
        def test_child(): Path("mess").touch()
        def test_session(database): assert not Path("mess").exists()
        def test_module(folder): Path("folder/file").touch()
        def test_between(): Path("mess").touch()
        def test_module_again(folder): assert Path("folder/file").exists() and not Path("mess").exists()
        def test_crash(): Path("mess").touch(); os.abort()
    """)
    walled.tests(
        "def test_later(): assert {'db', 'folder', 'mess'} & {*os.listdir()} == {'db'}", "test_later.py"
    )
    walled.isolated(FRESH).expect(1, "tests shared db, folder despite", passed=6, failed=1)


def test_no_file_is_looked_at_after_a_child_that_wrote_nothing(walled):
    walled.tests("""
        @pytest.mark.parametrize("turn", range(12))
        def test_it(turn, tmp_path):
            print(open(__file__).read())
            (tmp_path / "own").touch()
            if turn == 6:
                open("new", "x").close()
    """)
    walled.write(
        "counting.py",
        """
        import sys, pytest
        from pytest_isolate._supervisor.fresh.scan import Scanner
        scan = Scanner.scan
        Scanner.scan = lambda *arguments: print("SCAN", flush=True) or scan(*arguments)
        sys.exit(pytest.main(sys.argv[1:]))
        """,
    )
    run = walled.run(sys.executable, "-B", "counting.py", "--isolate", FRESH).expect(0, passed=12)
    assert run.output.count("SCAN") == 2  # for the snapshot, and for the one that wrote


def test_a_requested_snapshot_arrives(sandboxed):
    sandboxed.tests("def test_a(snapshot): assert snapshot == 1\ndef test_b(snapshot): assert snapshot == 2")
    sandboxed.isolated(FRESH, "-p", "syrupy", "--snapshot-update").expect(0)
    sandboxed.pytest("-p", "syrupy").expect(0, "2 snapshots passed")


def test_with_a_candidate_in_the_python_call(sandboxed):
    sandboxed.tests("""
        @pytest.mark.parametrize("turn", range(2))
        def test_it(turn):
            assert open("data").read() == "candidate"
            open("data", "w").write("changed")
            open("new", "x").write(str(turn))
    """)
    sandboxed.write("data", "base")
    result = pytest_isolate.run(
        [sys.executable, "-m", "pytest"],
        cwd=sandboxed.path,
        files={"data": "candidate"},
        fresh_files=True,
        changes=sandboxed.base / "changes",
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_isolate._plugin"},
    )
    assert result.status == "passed", result.output
    assert result.changed_files == ("new",)
    assert (sandboxed.base / "changes/new").read_text() == "1"


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["-p", "xdist", "-n2"], "--isolate-workers=private"),
        (["--isolate=process"], "--isolate-files=shared"),
        (["--isolate-scope=session"], "--isolate-scope=auto"),
        (["--isolate-write=."], "a narrower path"),
    ],
)
def test_where_it_cannot_hold_it_is_a_usage_error(sandboxed, arguments, cure):
    sandboxed.tests("def test_it(): pass")
    sandboxed.isolated(FRESH, *arguments).expect(4, cure)


def test_a_command_without_our_plugin_cannot_pass(sandboxed):
    sandboxed.command("run", FRESH, "--", "true").expect(4, "did not hold")
