"""What real projects need works without an option, and unhides no secret."""

import getpass
import json
import re
import sys
from pathlib import Path

import pytest

GIT = ("git", "-c", "user.name=Someone", "-c", "user.email=someone@example.com")


def install_tool(project, folder):
    """As pipx does it: a virtual environment in the home folder, and a link to its script."""
    venv = project.home / ".local/share/pipx/venvs/tool"
    project.run(sys.executable, "-m", "venv", "--without-pip", venv).expect(0)
    (next(venv.glob("lib/*/site-packages")) / "tool.py").write_text("print('the tool ran')")
    (venv / ".env").write_text("made-up")
    script, key = venv / "bin/tool", project.home / ".ssh/key"
    key.parent.mkdir()
    for path, text in ((script, f"#!{venv}/bin/python\nimport tool"), (key, "made-up")):
        path.write_text(text)
        path.chmod(0o700)
    (project.home / "notes").write_text("made-up")
    folder.mkdir(parents=True, exist_ok=True)
    for target in (script, key, project.home / "notes"):
        (folder / target.name).symlink_to(target)
    project.environment["PATH"] += f":{folder}"
    return [venv / ".env", key, project.home / "notes"]


def test_variables_tools_and_localhost(walled):
    secrets = install_tool(walled, walled.home / ".local/bin")
    walled.tests(f"""
        import socket
        def test_variables():
            assert {{"OMP_NUM_THREADS", "POLARS_MAX_THREADS", "GITHUB_SHA", "CI_JOB_ID"}} <= set(os.environ)
            assert not {{"GITHUB_TOKEN", "CI_JOB_TOKEN", "CI_REPOSITORY_URL"}} & set(os.environ)
        def test_tool():
            assert subprocess.check_output(["tool"]) == b"the tool ran\\n"
        def test_secrets():
            assert not subprocess.run(["cat", *{list(map(str, secrets))}], capture_output=True).stdout
        def test_localhost():
            assert socket.getaddrinfo("localhost", 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
        def test_interfaces():
            assert set(os.listdir("/sys/class/net")) == {{name for _, name in socket.if_nameindex()}}
            assert open("/sys/class/net/lo/mtu").read()
        def test_mounts():
            points = [line.split()[1] for line in open("/proc/mounts")]
            assert not [point for point in points if "\\\\" not in point and not os.path.exists(point)]
    """)
    names = (
        "OMP_NUM_THREADS POLARS_MAX_THREADS GITHUB_SHA CI_JOB_ID GITHUB_TOKEN CI_JOB_TOKEN CI_REPOSITORY_URL"
    )
    walled.isolated(env=dict.fromkeys(names.split(), "1")).expect(0, passed=6)


def test_run_follows_no_link_or_gitdir_in_the_tree(walled):
    install_tool(walled, walled / "bin")
    walled.run(*GIT, "init", "-q", walled.home / "other").expect(0)
    walled.write(".git", f"gitdir: {walled.home}/other/.git\n")
    script = f"tool; cat {walled.home}/other/.git/HEAD"
    walled.run("sh", "-c", script).expect(0, "the tool ran", "ref:")
    output = walled.command("run", "--", "sh", "-c", script).expect(1).output
    assert "the tool ran" not in output and "ref:" not in output


def in_a_test(project, *command):
    project.tests(f"def test_it(): assert not subprocess.call({[*map(str, command)]})", "in_a_test.py")
    return project.isolated("-s", "in_a_test.py")


@pytest.mark.parametrize("in_worktree", [False, True])
def test_git_works_from_a_sub_package(walled, in_worktree):
    top = walled.home / "repository"
    walled.path = top / "packages/one"
    walled.write("pytest.ini", "[pytest]\n")
    (top / ".gitignore").write_text(".env\n*.xml\n__pycache__\n")
    walled.tests("""
        def test_git():
            assert subprocess.check_output(["git", "log", "--format=%s"]) == b"First\\n"
            assert not subprocess.check_output(["git", "status", "--short", "."])
            assert subprocess.call(["git", "tag", "made-by-a-test"])
            assert not subprocess.run(["cat", "../../.env"], capture_output=True).stdout
    """)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        walled.run(*GIT, *arguments, cwd=top).expect(0)
    if in_worktree:
        walled.run(*GIT, "worktree", "add", "../second", cwd=top).expect(0)
        walled.path = walled.home / "second/packages/one"
    (walled.path / "../../.env").write_text("made-up")
    walled.isolated().expect(0, passed=1)
    walled.run(*GIT, "remote", "add", "origin", "https://me:made-up@example.com/x").expect(0)
    assert "ref:" not in walled.command("run", "--", "cat", top / ".git/HEAD").output
    run = in_a_test(walled, "cat", top / ".git/HEAD", top / ".git/config")
    assert "ref:" in run.output and "made-up" not in run.output


def test_only_what_git_needs_is_shown_of_its_folder(walled):
    top, library = walled.home / "repository", walled.home / "library"
    walled.path = top / "packages/one"
    walled.write("pytest.ini", "[pytest]\n")
    library.mkdir()
    for folder in (library, top):
        for arguments in (["init", "-q"], ["commit", "-qm", "First", "--allow-empty"]):
            walled.run(*GIT, *arguments, cwd=folder).expect(0)
    for arguments in (
        ["-c", "protocol.file.allow=always", "submodule", "add", library, "vendor/library"],
        ["add", "."],
        ["commit", "-qm", "Second"],
        ["tag", "-am", "One", "v1"],
        ["gc", "-q"],
        ["update-index", "--split-index"],
        ["config", "include.path", "identity"],
    ):
        walled.run(*GIT, *arguments).expect(0)
    walled.write("../../.git/identity", "[user]\nname = Included\n")
    names = "credentials private.inc hooks/pre-push info/notes logs/HEAD FETCH_HEAD worktrees/other/key"
    names += " modules/packages/one/vendor/library/credentials"
    secrets = [walled.write(f"../../.git/{name}", "[mail]\nlogin = made-up\n") for name in names.split()]
    secrets.append(top / ".git/REVERT_HEAD")
    secrets[-1].symlink_to(secrets[0])
    git = "git describe --dirty=; git config user.name; git status -suno .; git -C vendor/library log --format=%s"
    in_a_test(walled, "sh", "-ec", git).expect(0, "v1\nIncluded\n", "First\n")

    walled.run(*GIT, "config", "--add", "include.path", "private.inc").expect(0)
    assert walled.run("cat", *secrets).output.count("made-up") == len(secrets)
    assert "made-up" not in in_a_test(walled, "cat", *secrets).expect(1).output
    walled.command("run", f"--isolate-read={secrets[0]}", "--", "cat", secrets[0]).expect(0, "made-up")


def test_outputs_of_plugins_are_kept(walled):
    """The conftest uses each file as the plugin that has the flag does."""
    walled.conftest("""
        import json, pathlib, sqlite3
        def pytest_addoption(parser):
            for flag in ("--html", "--memray-bin-path", "--own-report", "--unused-report"):
                parser.addoption(flag)
            for flag in ("--store-durations", "--testmon"):
                parser.addoption(flag, action="store_true")
        def pytest_sessionfinish():
            for name in ("out/assets/test_0_0.txt", "dumps/one.bin", "own.txt"):
                os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
                pathlib.Path(name).write_text("kept")
            durations = pathlib.Path(".test_durations")
            durations.write_text(json.dumps(json.loads(durations.read_text()) + 1 if durations.exists() else 1))
            database = sqlite3.connect(".testmondata")
            database.executescript("pragma journal_mode=wal; create table if not exists runs(n); insert into runs values(1)")
            print("runs:", database.execute("select count(*) from runs").fetchone()[0])
            if json.loads(durations.read_text()) == 2:
                database.close()
            sys.modules["unclosed"] = database
    """)
    walled.tests("def test_it(): pass")
    flags = "--html=out/r.html --memray-bin-path=dumps --own-report=own.txt --unused-report=no.txt"
    for runs in (1, 2):
        run = walled.isolated(*flags.split(), "--store-durations", "--testmon")
        run.expect(0, f"runs: {runs}", "kept own.txt, as --own-report")
        assert json.loads((walled / ".test_durations").read_text()) == runs
    assert "no.txt" not in run.output and "discarded" not in run.output
    assert not (walled / ".testmondata-wal").exists()
    assert {(walled / name).read_text() for name in ("out/assets/test_0_0.txt", "dumps/one.bin")} == {"kept"}


def test_the_projects_own_assets_are_not_an_output(walled):
    logo = walled.write("assets/logo.svg", "original")
    walled.conftest("def pytest_addoption(parser): parser.addoption('--html')")
    walled.tests("def test_it(): open('assets/logo.svg', 'w').close()")
    walled.isolated("--html=r.html")
    assert logo.read_text() == "original"


def test_a_failed_tests_tmp_path_is_where_pytest_printed_it(walled):
    walled.tests("""
        def test_fails(tmp_path):
            (tmp_path / "evidence").write_text(str(tmp_path))
            assert False
        def test_passes(tmp_path): pass
    """)

    def printed(run):
        return Path(re.search(r"tmp_path = PosixPath\('(.*)'\)", run.expect(1).output)[1])

    walled.isolated("-k", "passes").expect(0)
    assert not printed(walled.command("run", "--", "pytest", "-vv")).exists()
    assert not list(walled.temp.iterdir())
    folders = [printed(walled.isolated("-vv", "-o", "tmp_path_retention_count=2")) for _ in range(3)]
    assert [folder.exists() for folder in folders] == [False, True, True]
    assert all((folder / "evidence").read_text() == str(folder) for folder in folders[1:])
    assert not walled.leftovers()


def test_a_project_in_an_old_base_temp_folder_is_not_cleaned_away(sandboxed):
    root = sandboxed.temp / f"pytest-of-{getpass.getuser()}"
    (root / "pytest-9").mkdir(parents=True)
    sandboxed.path = root / "pytest-0/project"
    kept = sandboxed.write("out/kept", "kept")
    sandboxed.tests("def test_it(tmp_path): pass")
    sandboxed.isolated("--isolate-write=out").expect(0, passed=1)
    assert kept.exists()
