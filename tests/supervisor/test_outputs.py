"""What is kept, what is discarded, and what the project looks like from inside."""

import json
import os
import re
import subprocess
import sys

import pytest
from helpers.harness import Report, finish, wait_for
from helpers.hosts import on


def test_writes_look_real_are_discarded_and_are_named(sandboxed):
    sandboxed.write("data/old.txt", "old")
    sandboxed.write("data/doomed.txt", "old")
    sandboxed.tests("""
    def test_writes():
        open("data/old.txt", "w").write("new")
        os.remove("data/doomed.txt")
        open(os.path.expanduser("~/notes"), "w").close()
    def test_sees_them(): assert open("data/old.txt").read() == "new"
    """)
    before = sandboxed.snapshot()
    sandboxed.isolated().expect(
        0, "discarded changes to 3 files", "data/old.txt", "data/doomed.txt", "--isolate-write", passed=2
    )
    assert sandboxed.snapshot() == before


def test_write_paths_reach_the_host_but_byte_code_does_not(walled):
    walled.write("src/helper.py", "")
    walled.tests("""
    def test_it():
        import src.helper
        for name in ("src/new", "made/here/new", "single.txt", os.environ["AWAY"] + "/new"): open(name, "w").write("x")
    """)
    away = walled.base / "away"
    paths = [f"--isolate-write={path}" for path in ("src", "made/here", "single.txt", away)]
    walled.isolated(*paths, f"--isolate-env=AWAY={away}").expect(0, passed=1)
    for path in (walled / "src/new", walled / "made/here/new", walled / "single.txt", away / "new"):
        assert path.read_text() == "x"
    assert list(walled.path.rglob("*.pyc")) == []


@pytest.mark.parametrize("where", ["project/new/deep", "home/reports", "temp", "elsewhere/new"])
def test_outputs_are_kept_wherever_they_are_asked_for(walled, where):
    folder = walled.base / where
    walled.tests("""
    import logging
    def test_it(tmp_path, cache):
        (tmp_path / "kept").write_text("x")
        logging.warning("noted")
        cache.set("runs", cache.get("runs", 0) + 1)
    """)
    flags = [
        f"--junitxml={folder}/r.xml",
        f"--basetemp={folder}/bt",
        f"--log-file={folder}/log",
        "-o",
        f"cache_dir={folder}/cache",
    ]
    for _ in range(2):
        assert "discarded" not in walled.isolated(*flags).expect(0, f"{folder}/r.xml", passed=1).output
    assert Report(folder / "r.xml").outcomes() == {"test_it": "passed"}
    assert [path.parent.name for path in folder.glob("bt/*/kept")] == ["test_it0"]
    assert "noted" in (folder / "log").read_text()
    assert (folder / "cache/v/runs").read_text() == "2"


def test_a_report_that_a_conftest_option_names_is_kept(walled):
    walled.conftest("""
    def pytest_addoption(parser): parser.addoption("--timing-report")
    def pytest_sessionfinish(session): open(session.config.getoption("timing_report"), "w").write("x")
    """)
    walled.tests("def test_it(): pass")
    walled.isolated("--timing-report=times.json").expect(0)
    assert (walled / "times.json").read_text() == "x"


@pytest.mark.parametrize("flags", [[], ["--isolate-write=out"]])
@pytest.mark.parametrize(
    "sabotage",
    [
        "os.makedirs('out/deep/r.xml/full')",
        "os.mkdir('out/deep'); os.symlink(CANARY, 'out/deep/r.xml')",
        "os.symlink(os.path.dirname(CANARY), 'out/deep')",
        "os.mkdir('out/deep'); os.mkfifo('out/deep/r.xml')",
        "os.mkdir('out/deep', 0)",
    ],
)
def test_nothing_left_at_the_destination_loses_or_diverts_the_report(sandboxed, flags, sabotage):
    canary = sandboxed.home / "r.xml"
    canary.write_text("untouched")
    (sandboxed / "out").mkdir()
    sandboxed.tests(
        f"CANARY = {str(canary)!r}\ndef test_it():\n    import shutil; shutil.rmtree('out/deep', ignore_errors=True)\n    {sabotage}"
    )
    sandboxed.isolated("--junitxml=out/deep/r.xml", *flags).expect(0, passed=1)
    assert Report(sandboxed / "out/deep/r.xml").outcomes() == {"test_it": "passed"}
    assert canary.read_text() == "untouched"


def test_symlinks_byte_code_and_holes_are_not_copied_out(sandboxed):
    secret = sandboxed.home / "key"
    secret.write_text("made-up secret")
    sandboxed.tests(f"""
    def test_it(tmp_path):
        (tmp_path / "link").symlink_to({str(secret)!r})
        (tmp_path / "planted.pyc").write_text("x")
        with open(tmp_path / "sparse", "wb") as file:
            file.seek(1 << 32)
            file.write(b"end")
        os.symlink({str(secret.parent)!r}, ".hypothesis")
    """)
    sandboxed.isolated("--basetemp=bt").expect(0, passed=1)
    assert os.listdir(sandboxed / "bt/test_it0") == ["sparse"]
    status = (sandboxed / "bt/test_it0/sparse").stat()
    assert status.st_size == 2**32 + 3 > status.st_blocks * 512 * 1000
    assert not os.path.lexists(sandboxed / ".hypothesis")


def test_scratch_is_removed_whatever_a_test_leaves_in_it(sandboxed):
    sandboxed.tests("""
    def test_it():
        os.chdir("/var/tmp")
        for _ in range(3000):
            os.mkdir("deeper"), os.chdir("deeper")
        os.mkdir("sealed"), open("sealed/file", "w").close(), os.chmod("sealed", 0)
        os.chdir("/")
    """)
    sandboxed.isolated().expect(0, passed=1)
    assert sandboxed.leftovers() == []


@pytest.mark.parametrize("destination", [".", "pytest.ini/r.xml", ".git/r.xml"])
def test_a_report_that_cannot_be_written_is_refused_before_the_run(project, destination):
    (project / ".git").mkdir()
    project.isolated(f"--junitxml={destination}").expect(4)
    assert project.leftovers() == []


def test_the_report_can_go_to_standard_output(project):
    project.tests("def test_it(): pass")
    assert project.isolated("--junitxml=/dev/stdout").expect(0).output.count("<testsuite ") == 1


def test_a_project_with_odd_characters_behind_a_symlink(sandboxed):
    real = sandboxed.base / "a, b: c\\d é"
    sandboxed.path.rename(real)
    sandboxed.path.symlink_to(real)
    sandboxed.tests("def test_it(): open('scribble', 'w').close()")
    sandboxed.isolated("--isolate=sandbox", f"--rootdir={sandboxed.path}", sandboxed.path).expect(
        0, "overlay", passed=1
    )


def test_a_project_with_a_mount_beneath_it(sandboxed, as_root):
    (sandboxed / "data/volume").mkdir(parents=True)
    for name, size in (("data/large", 2 * 2**20), ("huge", 2**30)):
        os.truncate(sandboxed.write(name, ""), size)
    sandboxed.tests("""
    def test_it():
        assert open("data/volume/file").read() == "mounted\\n"
        for name in ("top", "data/inner", "data/volume/file", "data/large"): open(name, "w").close()
        with pytest.raises(OSError, match="Read-only"): open("huge", "w")
    """)
    script = "mount -t tmpfs none data/volume && echo mounted > data/volume/file && pytest --isolate && cat data/volume/file"
    sandboxed.run("unshare", "--mount", "sh", "-c", script).expect(
        0, "overlay", "changes to 4 files", "\nmounted", f"512 MiB of them: {sandboxed / 'huge'}", passed=1
    )
    assert (sandboxed / "data/large").stat().st_size == 2 * 2**20


def test_removing_a_file_beside_a_mount_is_a_change(sandboxed, as_root):
    (sandboxed / "volume").mkdir()
    sandboxed.write("removed", "old"), sandboxed.write("renamed", "old")
    (sandboxed / "link").symlink_to("pytest.ini")
    (sandboxed / "other link").symlink_to("pytest.ini")
    flags = "--isolate-json=../result.json --isolate-changes=../changes"
    script = (
        f"mount -t tmpfs none volume && pytest-isolate run {flags} -- sh -c 'rm removed link; mv renamed new'"
    )
    assert "could not" not in sandboxed.run("unshare", "--mount", "sh", "-c", script).expect(0).output
    result = json.loads((sandboxed.base / "result.json").read_text())
    assert result["changed_files"] == ["link", "new", "removed", "renamed"]
    assert os.listdir(sandboxed.base / "changes") == ["new"]


def test_a_temp_folder_that_cannot_carry_an_overlay(sandboxed, as_root):
    sandboxed.tests("def test_it(): open('scribble', 'w').close()")
    script = (
        f"cd {sandboxed.base} && mkdir l u w && mount -t overlay none -o lowerdir=l,upperdir=u,workdir=w temp"
        " && cd project && pytest --isolate"
    )
    sandboxed.run("unshare", "--mount", "sh", "-c", script).expect(0, "overlay", "scribble", passed=1)
    assert (sandboxed / ".pytest_cache").exists()


def test_root_can_add_to_a_project_that_another_user_owns(sandboxed, as_root):
    sandboxed.write("data/shared.txt", "old").chmod(0o666)
    sandboxed.tests("def test_it(): open('data/new', 'w').close(); open('data/shared.txt', 'a').write('x')")
    subprocess.run(["chown", "-R", "12345:12345", sandboxed.path], check=True)
    sandboxed.isolated().expect(0, passed=1)


def test_the_home_folder_as_the_project_keeps_its_credentials_hidden(walled):
    walled.environment["HOME"] = str(walled.path)
    walled.write(".ssh/key", "made-up secret")
    walled.tests("def test_it():\n    with pytest.raises(OSError): open('.ssh/key')")
    walled.isolated().expect(0, passed=1)


def test_running_from_the_home_folder_shows_only_what_can_be_imported(walled):
    (walled.home / "diary").write_text("made-up secret")
    (walled.home / "helper.py").write_text("")
    walled.tests(
        f"import helper\ndef test_it():\n    with pytest.raises(OSError): open({str(walled.home / 'diary')!r})"
    )
    walled.pytest("--isolate", walled.path, cwd=walled.home).expect(0, passed=1)


def test_installed_modules_get_byte_code_from_the_supervisor(walled):
    packages = walled.base / "site-packages"
    packages.mkdir()
    for name in ("at_import", "lazily", "rewritten", "unused"):
        (packages / f"{name}.py").write_text("assert True")
    walled.conftest("pytest.register_assert_rewrite('rewritten')")
    walled.tests("import at_import, rewritten\ndef test_it(): import lazily")
    walled.isolated(env={"PYTHONPATH": str(packages)}).expect(0, passed=1)
    tag = sys.implementation.cache_tag
    expected = {
        f"at_import.{tag}.pyc",
        f"lazily.{tag}.pyc",
        f"rewritten.{tag}-pytest-{pytest.__version__}.pyc",
    }
    assert set(os.listdir(packages / "__pycache__")) == expected
    assert list(walled.path.rglob("*.pyc")) == []


@pytest.mark.parametrize("basetemp", ["project/out", "temp"])
def test_a_base_temp_folder_that_is_a_mount_point(walled, basetemp):
    walled.tests("def test_it(tmp_path): (tmp_path / 'kept').write_text('x')")
    walled.isolated("--isolate-write=out", f"--basetemp={walled.base / basetemp}").expect(0, passed=1)
    assert (walled.base / basetemp / "test_it0/kept").exists()


def test_a_base_temp_folder_that_no_test_uses_is_left_alone(walled):
    precious = walled.write("bt/precious", "")
    walled.tests("def test_it(): pass")
    walled.isolated("--basetemp=bt").expect(0, passed=1)
    assert precious.exists()


def test_root_reaches_a_project_beneath_another_users_closed_folder(sandboxed, as_root):
    sandboxed.tests("def test_it(): pass")
    os.chown(sandboxed.base, 12345, 12345)
    sandboxed.base.chmod(0o750)
    sandboxed.isolated(f"--isolate-read={sandboxed.base.parent}").expect(0, passed=1)


def test_the_temp_home_and_working_folders_may_be_symlinks(walled):
    walled.tests("""
    import tempfile
    def test_it(tmp_path):
        tempfile.TemporaryFile().close()
        for name in ("TMPDIR", "HOME"): open(os.environ[name] + "/new", "x").close()
        assert os.path.samefile(os.environ["PWD"], ".")
    """)
    links = {"TMPDIR": "temp", "HOME": "home", "PWD": "project"}
    (walled.base / "links").mkdir()
    (walled.base / "links/up").symlink_to("..")
    for name, target in links.items():
        (walled.base / name).symlink_to(f"links/up/{target}")
    walled.isolated(env={name: str(walled.base / name) for name in links}).expect(0, passed=1)
    assert [*walled.home.iterdir(), *walled.temp.iterdir()] == []


@pytest.mark.parametrize(
    ("temp", "cache"), [("project/zz", ".pytest_cache"), ("project", ".pytest_cache"), ("temp", "../temp")]
)
def test_our_own_layer_is_never_mirrored_or_copied(sandboxed, as_root, temp, cache):
    for name in (*range(20), "zz"):
        (sandboxed / str(name)).mkdir()
    sandboxed.tests("""
    def test_it():
        open("7/new", "w").close()
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
    """)
    os.chown(sandboxed.path, 12345, 12345)
    sandboxed.path.chmod(0o777)
    flags = [
        "--isolate",
        "--isolate-write=out",
        "--isolate-timeout=30",
        "-o",
        f"cache_dir={(sandboxed / cache).resolve()}",
    ]
    process = sandboxed.start_pytest(*flags, env={"TMPDIR": str(sandboxed.base / temp)})
    wait_for(lambda: (sandboxed / "out/ready").exists() or process.poll() is not None)
    folders = [folder for folder, _, _ in os.walk(sandboxed.base)]
    (sandboxed / "out/go").touch()
    finish(process).expect(0, "overlay", passed=1)
    assert max(folder.count("pytest-isolate-scratch") for folder in folders) == 1


@pytest.mark.parametrize(("cache", "is_first_run"), [(".pytest_cache", True), ("../temp/cache", False)])
def test_overlapping_runs_keep_each_others_coverage_and_cache_entries(walled, cache, is_first_run):
    walled.write("lib.py", "def slow():\n    return 1\ndef quick():\n    return 2\n")
    walled.tests("""
    import lib
    def test_before(cache): cache.set("quick", "old")
    def test_slow(cache):
        lib.slow(), cache.set("slow", "new"), cache.set("both", "earlier")
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
    def test_quick(cache): lib.quick(), cache.set("quick", "new"), cache.set("both", "later")
    """)
    flags = [
        "--isolate",
        "--isolate-write=out",
        "--isolate-timeout=60",
        "-o",
        f"cache_dir={(walled / cache).resolve()}",
    ]
    flags += ["-p", "pytest_cov.plugin", "--cov=lib", "--cov-append", "--cov-report="]
    if not is_first_run:
        walled.pytest(*flags, "-k", "before").expect(0)
    slow = walled.start_pytest(*flags, "-k", "slow")
    wait_for((walled / "out/ready").exists)
    walled.pytest(*flags, "-k", "quick").expect(0)
    (walled / "out/go").touch()
    finish(slow).expect(0, "holds the data of both")
    entries = {
        path.name: json.loads(path.read_text()) for path in (walled / cache).glob("v/*") if path.is_file()
    }
    assert entries == {"slow": "new", "quick": "new", "both": "later"}
    walled.run(sys.executable, "-m", "coverage", "report", "--fail-under=100").expect(0)
    assert [path.name for path in walled.path.glob(".coverage*")] == [".coverage"]


LOGGING = """
import logging
def test_slow():
    open("out/ready", "w").close()
    while not os.path.exists("out/go"): time.sleep(0.01)
    logging.warning("slow")
def test_quick(): logging.warning("quick")
"""
LOG_FLAGS = ("--isolate", "--isolate-write=out", "--isolate-timeout=60", "--log-file-format=%(message)s")


@pytest.mark.parametrize(("name", "before"), [("log", ""), ("log", "old\n"), ("../home/log", "old\n")])
def test_overlapping_runs_append_to_one_log(sandboxed, name, before):
    sandboxed.tests(LOGGING)
    log = sandboxed.write(name, before) if before else sandboxed / name
    flags = [*LOG_FLAGS, f"--log-file={name}", "--log-file-mode=a"]
    slow = sandboxed.start_pytest(*flags, "-k", "slow")
    wait_for((sandboxed / "out/ready").exists)
    sandboxed.pytest(*flags, "-k", "quick").expect(0)
    (sandboxed / "out/go").touch()
    finish(slow).expect(0, "this run's lines follow")
    assert log.read_text() == f"{before}quick\nslow\n"


def test_a_run_that_logs_nothing_leaves_the_log_that_another_has_open(locked_down):
    locked_down.tests("""
    import logging
    @pytest.mark.parametrize("name", ["silent", "talking"])
    def test_it(name):
        open(f"out/{name}", "w").close()
        while os.path.exists(f"out/{name}"): time.sleep(0.01)
        if name == "talking": logging.warning(name)
    """)
    runs = {}
    for name in ("silent", "talking"):
        runs[name] = locked_down.start_pytest(*LOG_FLAGS, "--log-file=log", "--log-file-mode=a", "-k", name)
        wait_for((locked_down / "out" / name).exists)
    for name, run in runs.items():
        (locked_down / "out" / name).unlink()
        finish(run).expect(0, passed=1, deselected=1)
    assert (locked_down / "log").read_text() == "talking\n"


def test_a_log_is_replaced_unless_it_is_appended_to(walled):
    walled.tests(LOGGING)
    log = walled.write("log", "a longer, older line\n")
    walled.command("run", "--", "pytest", "-o", "log_file=log", LOG_FLAGS[-1], "-k", "quick").expect(0)
    assert log.read_text() == "quick\n"


# ramfs has no extended attributes, as tmpfs had none before Linux 6.6.
OLD_TMPFS = """
from pytest_isolate._linux import libc
from pytest_isolate._sandbox.files import overlay_storage as layer_storage
mount = libc.mount
libc.mount = lambda kind, *rest: mount("ramfs" if kind == "tmpfs" else kind, *rest)
layer_storage.tmpfs_takes_attributes = lambda: False
layer_storage._OTHER_TEMP_FOLDERS = {}
"""


@pytest.mark.parametrize("other_folder", ["tmpfs", "disk", None])
def test_a_temp_folder_without_extended_attributes(sandboxed, as_root, other_folder):
    disk = sandboxed.base / "disk"
    disk.mkdir()
    if other_folder != "tmpfs":
        on(sandboxed, OLD_TMPFS.format([str(disk)] if other_folder else []))
    sandboxed.write("data/deep/old", "")
    sandboxed.tests("import shutil\ndef test_it(): shutil.rmtree('data'); os.mkdir('data')")
    run = sandboxed.run(
        "unshare", "--mount", "sh", "-c", 'mount -t ramfs none "$TMPDIR" && python -m pytest --isolate'
    )
    if other_folder:
        assert "EIO" not in run.expect(0, "overlay", passed=1).output
    else:
        run.expect(1, "Input/output error", "fails with EIO unless TMPDIR", "1 failed")
    assert list(disk.iterdir()) == []


def test_a_read_only_tree_names_a_lost_report_but_not_a_lost_cache(sandboxed, as_root):
    sandboxed.tests("def test_it(): pass")
    script = "mount --bind -o ro . . && cd $PWD && pytest-isolate run -- pytest --log-file=log"
    run = sandboxed.run("unshare", "--mount", "sh", "-c", script).expect(0, passed=1)
    assert re.findall(r"could not keep all of (.*):", run.output) == [str(sandboxed / "log")]


def test_changes_are_copied_out_of_a_folder_that_a_test_has_locked(walled):
    if not walled.prefix and os.geteuid() == 0:
        walled.prefix = ["unshare", "--map-user=1000", "--map-group=1000"]  # no mode keeps root out
    script = "mkdir -p a/b && echo new > a/b/c && chmod 0 a/b/c a/b"
    walled.command("run", f"--isolate-changes={walled.base}/changes", "--", "sh", "-c", script).expect(0)
    for locked in ("a/b", "a/b/c"):
        (walled.base / "changes" / locked).chmod(0o700)
    assert (walled.base / "changes/a/b/c").read_text() == "new\n"
    assert not (walled / "a").exists()


def test_the_disk_ceiling_counts_a_folder_that_a_test_has_locked(walled):
    if not walled.prefix and os.geteuid() == 0:
        walled.prefix = ["unshare", "--map-user=1000", "--map-group=1000"]
    script = "mkdir a && exec 3> a/big && chmod 0 a && head -c 3M /dev/zero >&3"
    walled.command("run", "--isolate-session-disk=1M", "--", "sh", "-c", script).expect(2, "disk ceiling")
