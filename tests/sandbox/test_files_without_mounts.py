"""Where there are no mounts, tests add to the host's own folders, and what they add is removed."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers.harness import ROOT, finish, wait_for
from helpers.hosts import NO_MOUNTS, NO_NOTIFICATION, on

from pytest_isolate._linux import libc
from pytest_isolate._sandbox.broker.files import edits
from pytest_isolate._sandbox.files.made_files import Made, MadeFilesJournal

WAIT = """
def wait():
    open("out/ready", "w").close()
    while not os.path.exists("out/go"): time.sleep(0.01)
"""
WAITING = ["--isolate", "--isolate-write=out", "--isolate-timeout=60"]


@pytest.fixture
def container(locked_down):
    """With a /tmp and a /dev/shm of its own, which we can look into."""
    mounts = []
    for name, place in (("tmp", "/tmp"), ("shm", "/dev/shm")):
        (locked_down.base / name).mkdir()
        mounts += ["--bind", locked_down.base / name, place]
    for kept in (locked_down.base, Path(sys.prefix), ROOT):
        mounts += ["--bind", kept, kept] if kept.is_relative_to("/tmp") else []
    locked_down.prefix = [*locked_down.prefix, *map(str, mounts)]
    locked_down.run("true").expect(0)
    locked_down.write(".env", "made-up secret")
    locked_down.write(".git/HEAD", "ref")
    return locked_down


def everything(project):
    """Each entry, with all that can change about a file."""
    found = {}
    for path in project.base.rglob("*"):
        is_saved_aside = "/pytest-saved-of-" in str(path)
        if not is_saved_aside and not {".pytest_cache", "r.xml", "out"} & set(
            path.relative_to(project.base).parts
        ):
            status = path.lstat()
            changed = None if path.is_dir() else (status.st_ctime_ns, status.st_size)
            found[str(path.relative_to(project.base))] = status.st_mode, changed
    return found


USES = """
import pathlib, shutil, socket, sqlite3, stat, tempfile, threading
@pytest.fixture(params=[".", "data", "/tmp", "/dev/shm"])
def new(request): return pathlib.Path(request.param, request.node.originalname)

def test_files(new):
    os.umask(0o027)
    new.write_text("one")
    assert stat.S_IMODE(new.stat().st_mode) == 0o640
    with new.open("a") as file: file.write(" two")
    with pytest.raises(FileExistsError): new.open("x")
    os.truncate(new, 5), new.chmod(0o600), os.utime(new, ns=(1, 2_000_000_003)), os.chown(new, -1, os.getgid())
    assert (new.stat().st_mtime_ns, stat.S_IMODE(new.stat().st_mode), new.read_text()) == (2_000_000_003, 0o600, "one t")
    os.link(new, f"{new}.link"), os.symlink(f"{new.name}.later", f"{new}.symlink")
    pathlib.Path(f"{new}.symlink").write_text("through")
    os.replace(f"{new}.later", new)
    assert (new.read_text(), open(f"{new}.link").read()) == ("through", "one t")
    with tempfile.TemporaryFile(dir=new.parent, buffering=0) as file:
        file.write(b"nameless")
        assert open(f"/proc/self/fd/{file.fileno()}").read() == "nameless"

def test_folders(new, tmp_path):
    shutil.copytree("data/tree", new / "a/b")
    os.rename(new, moved := f"{new}.moved")
    assert open(f"{moved}/a/b/leaf").read() == "old"
    shutil.copytree(moved, tmp_path / "copy"), shutil.move(tmp_path / "copy", new)
    shutil.rmtree(f"{moved}/a"), shutil.move(moved, tmp_path / "back")
    with pytest.raises(OSError, match="not empty"): new.rmdir()
    (new / "a").chmod(0)

def test_sqlite(new):
    with sqlite3.connect(new) as database:
        database.executescript("pragma journal_mode=wal; create table t(a); insert into t values (1);")
    assert sqlite3.connect(new).execute("select a from t").fetchall() == [(1,)]

def test_sockets_and_pipes(new):
    with socket.create_server(str(new), family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as client:
        new.chmod(0o600), client.connect(str(new))
    os.mkfifo(pipe := pathlib.Path(f"{new}.pipe"))
    threading.Thread(target=pipe.write_text, args=["sent"]).start()
    assert pipe.read_text() == "sent"

def test_subprocesses(new):
    script = f"mkdir {new} && cd {new} && echo 'print(1)' > a && cp -p a b && touch b && mv b c.py && rm a && python c.py"
    assert subprocess.check_output(script, shell=True) == b"1\\n"

def test_multiprocessing():
    import multiprocessing.shared_memory
    with multiprocessing.get_context("spawn").Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
    block = multiprocessing.shared_memory.SharedMemory(create=True, size=9)
    block.buf[0] = 1
"""


def test_tests_use_the_project_and_the_shared_temp_folders_and_nothing_stays(container):
    container.write("data/tree/leaf", "old")
    container.tests(USES)
    before = everything(container)
    container.isolated("--isolate=sandbox").expect(0, "discarded changes to", "data/test_files", passed=21)
    assert everything(container) == before


CHANGES = {
    "write": "open(path, 'w').write('new')",
    "update": "open(path, 'r+').write('new')",
    "append_anew": "os.open(path, os.O_WRONLY | os.O_APPEND | os.O_TRUNC)",
    "empty": "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "truncate": "os.truncate(path, 1)",
    "remove": "os.remove(real)",
    "rename": "os.rename(real, real + '.aside')",
    "replace": "open(real + '.new', 'w').close(); os.replace(real + '.new', real)",
    "link": "os.link(real, real + '.alias')",
    "chmod": "os.chmod(path, 0o777)",
    "by_handle": "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o777)",
    "fchmod": "os.fchmod(os.open(path, os.O_RDONLY), 0o777)",
    "chown": "os.chown(path, -1, os.getgid())",
    "utime": "os.utime(path, (1, 1))",
    "xattr": "os.setxattr(path, 'user.note', b'x')",
    "folder": "folder = os.path.dirname(real); os.rename(folder, folder + '.aside')",
}


@pytest.mark.parametrize(
    "landlock",
    ["", "from pytest_isolate._linux import libc\nlibc.landlock_abi = lambda: 2"],
    ids=["new", "old"],
)
def test_what_was_there_before_never_changes(container, landlock):
    places = {"project": "project/data", "git": "project/.git", "tmp": "tmp/theirs", "shm": "shm/theirs"}
    for folder in places.values():
        for change in CHANGES:
            for way in ("direct", "symlink"):
                container.write(f"../{folder}/{change}-{way}/file", "old")
    on(container, landlock).tests(f"""
    @pytest.mark.parametrize("way", ["direct", "symlink"])
    @pytest.mark.parametrize("folder", ["data", ".git", "/tmp/theirs", "/dev/shm/theirs"])
    @pytest.mark.parametrize("change", {list(CHANGES)})
    def test_it(change, folder, way, tmp_path):
        path = os.path.abspath(f"{{folder}}/{{change}}-{{way}}/file")
        real = path
        if way == "symlink":
            os.symlink(path, path := str(tmp_path / "link"))
        try: exec({CHANGES}[change])
        except OSError: pytest.xfail("refused")
    """)
    container.environment["PYTHONDONTWRITEBYTECODE"] = "1"  # for the simulation, which loads on the host
    before, count = everything(container), len(CHANGES) * len(places) * 2
    container.isolated("--isolate-scope=session", "--isolate-accept=file:*", "--tb=no").expect(
        0, xfailed=count
    )
    assert everything(container) == before
    control = container.pytest("--tb=no", "-k", "not xattr").expect(0)
    assert control.counts["passed"] == count - 2 * len(places)


def test_an_old_file_that_is_appended_to_gets_a_copy(container):
    for name in ("logs/app.log", "sealed", "../tmp/theirs"):
        container.write(name, "old\n")
    (container / "sealed").chmod(0o444)
    container.tests("""
    import logging
    logging.getLogger("app").addHandler(logging.FileHandler("logs/app.log"))
    def test_logs():
        logging.getLogger("app").warning("one")
        subprocess.run("echo two >> logs/app.log", shell=True, check=True)
        assert open("logs/app.log").read().split() == ["old", "one", "two"]
    @pytest.mark.parametrize("name", ["sealed", ".git/HEAD", ".env", "pytest.ini", "/tmp/theirs"])
    def test_closed(name):
        with pytest.raises(PermissionError): open(name, "a")
    """)
    before = everything(container)
    container.isolated().expect(0, "discarded changes to 1 file: logs/app.log", passed=6)
    assert container.report.cases["test_logs"].isolation["changed_files"] == '["logs/app.log"]'
    assert everything(container) == before


def test_hidden_files_stay_hidden_through_links_that_a_test_makes(container):
    container.write("../tmp/token", "made-up secret")
    container.write("../home/notes", "made-up secret")
    container.tests(f"""
    @pytest.mark.parametrize("link", [os.symlink, os.link, os.rename])
    @pytest.mark.parametrize("secret", [".env", "/tmp/token", {str(container.home / "notes")!r}])
    def test_it(secret, link):
        alias = f"{{os.path.dirname(secret).replace({str(container.home)!r}, '.') or '.'}}/{{link.__name__}}{{len(secret)}}-{{os.getpid()}}"
        try:
            link(os.path.abspath(secret), alias)
            assert "made-up" in open(alias).read()
        except (OSError, AssertionError): pytest.xfail("hidden")
    """)
    for flags in ([], ["--isolate-write=."]):
        container.isolated(*flags, "--isolate-accept=file:*").expect(0, xfailed=9)
    container.pytest().expect(0, passed=9)


def test_what_a_person_makes_or_edits_meanwhile_is_left(container):
    container.write("edited", "old")
    container.tests(
        WAIT
        + """
def test_it():
    os.mkdir("folder")
    for name in ("folder/ours", "replaced", "/tmp/replaced", "removed"): open(name, "w").close()
    os.remove("removed")
    wait()
    assert open("edited").read() == "theirs"
    for attempt in (lambda: os.remove("replaced"), lambda: os.rename("folder", os.environ["TMPDIR"] + "/taken")):
        with pytest.raises(PermissionError): attempt()
"""
    )
    process = container.start_pytest(*WAITING, "--isolate-accept=file:replaced")
    wait_for((container / "out/ready").exists)
    theirs = ["edited", "replaced", "../tmp/replaced", "removed", "folder/theirs", "new", "../shm/new"]
    for name in theirs:
        (container / name).unlink(missing_ok=True)
        container.write(name, "theirs")
    (container / "out/go").touch()
    finish(process).expect(0, passed=1)
    assert [(container / name).read_text() for name in theirs] == ["theirs"] * len(theirs)
    assert os.listdir(container / "folder") == ["theirs"]


@pytest.mark.parametrize("end", ["passes", "is killed"])
def test_a_file_that_a_test_made_is_left_once_a_person_has_edited_it(container, end):
    edited = ["closed", "moved-in", "/tmp/closed", *["held"] * (end == "passes")]
    container.tests(
        WAIT
        + """
def test_it(tmp_path):
    for name in ("closed", "/tmp/closed", "ours", tmp_path / "draft"): open(name, "w").close()
    os.rename(tmp_path / "draft", "moved-in")
    with open("ours", "a") as first, open("ours", "a"): first.write("more")
    os.utime("ours", (1, 1)), os.truncate("ours", 2)
    with open(tmp_path / "draft", "w") as draft: os.rename(draft.name, "ours-moved"), draft.write("late")
    with open("held", "w"), open("ours-held", "w", buffering=1) as ours:
        ours.write("line\\n"), wait()
    with pytest.raises(PermissionError): os.remove("closed")
"""
    )
    process = container.start_pytest(*WAITING, "--isolate-accept=file:closed")
    wait_for((container / "out/ready").exists)
    theirs = [container / name.replace("/tmp", "../tmp") for name in edited]
    for path in theirs:
        path.write_text("theirs")
    if end == "passes":
        (container / "out/go").touch()
        finish(process).expect(0, "edited from outside the run", passed=1)
    else:
        next(one for one in container.processes() if one.ppid() == process.pid).kill()
        finish(process)
        wait_for(lambda: not container.processes())
    assert [path.read_text() for path in theirs] == ["theirs"] * len(theirs)
    assert not [*container.path.glob("ours*")]


def test_a_tests_own_quick_writes_are_never_taken_for_a_persons_edit(container):
    container.tests("""
    def test_it(tmp_path):
        for turn in range(200):
            with open("one", "w"), open("two", "w"), open("one", "a"), open("two", "a"): pass
            with open(tmp_path / "draft", "w") as first, open(first.name, "a") as second:
                os.rename(first.name, "moved")
                first.close(), os.listdir(), second.write("late")
            for name in ("one", "two", "moved"): os.remove(name)
    """)
    before = everything(container)
    container.isolated().expect(0, passed=1)
    assert everything(container) == before


def test_an_edit_is_noticed_although_the_lease_was_asked_for_before_the_last_close_was_over(tmp_path):
    broker, path = mock.Mock(), tmp_path / "moved-in"
    (tmp_path / "journal").touch()
    journal = MadeFilesJournal(str(tmp_path / "journal"))
    watcher = edits.Edits(broker, journal)
    with path.open("w"):
        journal.note(Made(str(path), identity := libc.file_status(str(path)).identity))
        watcher.watch(str(path), identity)
    queue, take_events = broker.when_readable.call_args.args
    with mock.patch.object(edits, "_has_writer", return_value=True):
        take_events()
    watcher.look_again()
    assert journal.owns(str(path), libc.file_status(str(path)))
    path.write_text("theirs"), take_events(), os.close(queue)
    (line,) = journal.remove_all([], is_kept=lambda _: False)
    assert "edited from outside" in line and path.read_text() == "theirs"


def test_a_test_keeps_a_file_that_it_writes_through_a_mapping_on_overlayfs(locked_down, as_root):
    locked_down.tests("""
    import ctypes, mmap
    def test_it():
        libc, file = ctypes.CDLL(None), os.open("mapped", os.O_CREAT | os.O_RDWR)
        libc.mmap.restype = ctypes.c_void_p
        os.ftruncate(file, 1)
        address = libc.mmap(None, 1, mmap.PROT_WRITE, mmap.MAP_SHARED, file, ctypes.c_long(0))
        os.close(file), time.sleep(0.2)
        ctypes.memset(address, 1, 1)
        os.remove("mapped")
    """)
    layers = "lowerdir=project,upperdir=upper,workdir=work"
    script = (
        f'cd .. && mkdir upper work && mount -t overlay none -o {layers} project && cd project && exec "$@"'
    )
    locked_down.prefix = ["unshare", "--mount", "sh", "-c", script, "sh", *locked_down.prefix]
    locked_down.isolated().expect(0, "landlock", passed=1)


def test_a_socket_goes_although_a_rename_onto_it_failed(container):
    container.tests("""
    import socket
    def test_it():
        socket.socket(socket.AF_UNIX).bind("s"), os.mkdir("folder")
        with pytest.raises(NotADirectoryError): os.rename("folder", "s")
    """)
    before = everything(container)
    container.isolated().expect(0, passed=1)
    assert everything(container) == before


def test_the_removal_follows_no_symlink_of_a_tests(container):
    container.tests(
        WAIT
        + """
import socket
def test_it():
    os.mkdir("folder"), socket.socket(socket.AF_UNIX).bind("folder/s")
    os.rename("folder", "aside")
    os.symlink("theirs", "folder")
    wait()
"""
    )
    (container / "theirs").mkdir()
    process = container.start_pytest(*WAITING)
    wait_for((container / "out/ready").exists)
    os.mknod(container / "theirs/s", stat.S_IFSOCK | 0o600)
    (container / "out/go").touch()
    finish(process).expect(0, passed=1)
    assert (container / "theirs/s").exists() and not (container / "aside").exists()


@pytest.mark.parametrize("way", ["marker", "workers", "run"])
def test_each_way_of_isolating_lets_tests_add_files_and_keeps_coverage(container, way):
    container.write("lib.py", "def here(): return 1\nif __name__ == '__main__':\n    here()\n")
    container.tests("""
    import lib
    @pytest.mark.isolated
    @pytest.mark.parametrize("name", ["one", "/tmp/two"])
    def test_it(name):
        open(name, "x").close()
        subprocess.run([sys.executable, "-m", "coverage", "run", "-p", "lib.py"], env={}, check=True)
    """)
    container.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    before, flags = everything(container), ["-p", "pytest_cov.plugin", "--cov=lib", "--cov-report="]
    if way == "run":
        run = container.command("run", "--", "pytest", *flags, env={"COVERAGE_FILE": ".coverage"})
    else:
        run = container.pytest(*flags, *["--isolate", "-p", "xdist.plugin", "-n2"] * (way == "workers"))
    run.expect(0, "discarded changes to 1 file: one", passed=2)
    container.run(
        "sh", "-c", "coverage combine -a; coverage report --include=lib.py --fail-under=100"
    ).expect(0)
    added = {name for name in everything(container).keys() - before.keys() if "pytest-of-" not in name}
    assert added == {"project/.coverage"}


def test_a_folder_that_two_runs_use_goes_with_the_last(container):
    container.tests("""
    def test_it():
        name = os.environ["NAME"]
        os.makedirs("build", exist_ok=True), open(f"build/{name}", "w").close(), open(f"out/{name}", "w").close()
        while not os.path.exists(f"out/go-{name}"): time.sleep(0.01)
        assert os.listdir("build").count(name)
    """)
    before, runs = everything(container), {}
    for name in ("first", "second"):
        runs[name] = container.start_pytest(*WAITING, f"--isolate-env=NAME={name}")
        wait_for((container / "out" / name).exists)
    for name, process in runs.items():
        (container / f"out/go-{name}").touch()
        finish(process).expect(0, passed=1)
    assert everything(container) == before


@pytest.mark.parametrize("killed", ["pytest", "every process"])
def test_nothing_stays_after_sigkill(container, killed):
    container.tests("""
    def test_quick(): pass
    def test_busy():
        for number in range(20_000):
            for folder in (".", "/tmp", "/dev/shm"):
                os.mkdir(f"{folder}/{number}"), open(f"{folder}/{number}/file", "w").close()
                os.rename(f"{folder}/{number}", f"{folder}/moved{number}")
            if number == 20: open("out/ready", "w").close()
    """)
    before = everything(container)
    process = container.start_pytest(*WAITING, "-k", "busy")
    wait_for((container / "out/ready").exists)
    pythons = [one for one in container.processes() if one.name().startswith("python")]
    victims = pythons if killed == "every process" else [one for one in pythons if one.ppid() == process.pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            victim.send_signal(number)
    finish(process)
    wait_for(lambda: not container.processes())
    if killed == "every process":
        assert (container / "moved0/file").exists()
        container.isolated("-k", "quick").expect(0)
    assert everything(container) == before


def test_the_whole_of_a_git_checkout_can_be_made_writable(container):
    for name in ("changed", "removed", "src/old"):
        container.write(name, "old")
    container.tests("""
    import shutil
    def test_it():
        open("changed", "w").write("new"), os.chmod("changed", 0o755), os.remove("removed")
        shutil.rmtree("src"), os.mkdir("src"), open("src/draft", "w").write("new"), os.rename("src/draft", "made")
        assert (open("made").read(), open(".env").read()) == ("new", "")
        for name in (".git/HEAD", ".git/new", ".env", "pytest.ini"):
            with pytest.raises(PermissionError): open(name, "a")
            with pytest.raises(OSError): os.chmod(name, 0o777)
            with pytest.raises(OSError): os.replace("made", name)
    """)
    assert "discarded" not in container.isolated("--isolate-write=.").expect(0, passed=1).output
    assert [(container / name).read_text() for name in ("changed", "made")] == ["new", "new"]
    assert not (container / "removed").exists() and os.listdir(container / "src") == []


def test_paths_in_the_home_folder_mean_the_same_behind_each_wall(walled):
    for name in (".cache/x/model", ".cache/y/other", "state/old"):
        walled.write(f"../home/{name}", "old")
    walled.tests("""
    from pathlib import Path
    def test_it():
        assert (Path.home() / ".cache/x/model").read_text() == "old"
        assert os.listdir(Path.home() / ".cache") == ["x"]
        with pytest.raises(OSError): (Path.home() / ".cache/x/model").write_text("new")
        for name in (".cache/scribble", "note", "state/new"): (Path.home() / name).write_text("new")
    """)
    run = walled.isolated("--isolate-read=~/.cache/x", "--isolate-write=~/state")
    run.expect(0, f"changes to 1 file: {walled.home}/note", passed=1)  # a cache is not worth a line
    changed = walled.report.cases["test_it"].isolation["changed_files"]
    assert changed == '["~/.cache/scribble", "~/note"]' and not (walled.home / "note").exists()
    assert (walled.home / "state/new").exists() and not (walled.home / ".cache/scribble").exists()


def test_a_socket_fits_in_the_temp_folder(container):
    del container.environment["TMPDIR"]
    container.tests("""
    import socket, tempfile
    def test_it(): socket.socket(socket.AF_UNIX).bind(tempfile.gettempdir() + "/" + "s" * 90)
    """)
    container.isolated().expect(0, passed=1)


def test_a_test_cannot_leave_a_journal_for_another_run_to_follow(container):
    container.tests("""
    def test_it():
        os.mkdir("/tmp/plain")
        with pytest.raises(PermissionError): os.mkdir("/tmp/pytest-isolate-scratch-1")
        with pytest.raises(PermissionError): os.rename("/tmp/plain", "/tmp/pytest-isolate-scratch-0")
    """)
    container.isolated().expect(0, passed=1)


def test_the_broker_is_confined_too(container):
    on(
        container,
        """
        from pytest_isolate._sandbox.broker.files import entries
        answer = entries.Entries.answer
        def misled(self, call):
            if call.name.startswith("mkdir") and "please" in call.read_path(call.arguments[call.name != "mkdir"]):
                open(call.read_path(call.arguments[call.name != "mkdir"]), "w").close()
                return 0
            return answer(self, call)
        entries.Entries.answer = misled
        """,
    )
    container.prefix += ["--tmpfs", "/mnt"]
    container.tests("""
    def test_it():
        os.mkdir("/dev/shm/please")
        assert os.path.isfile("/dev/shm/please")
        with pytest.raises(PermissionError): os.mkdir("/mnt/please")
    """)
    container.isolated().expect(0, passed=1)
    container.run("touch", "/mnt/please").expect(0)


def test_root_can_add_to_a_project_that_another_user_owns(sandboxed, as_root):
    on(sandboxed, NO_MOUNTS).write("data/old", "old")
    sandboxed.tests("""
    def test_it():
        open("data/new", "w").close(), os.rename("data/new", "moved"), os.mkdir("folder"), os.rmdir("folder")
        with pytest.raises(PermissionError): os.remove("data/old")
        assert "CapPrm:\\t0000000000000000" in open("/proc/self/status").read()
    """)
    subprocess.run(["chown", "-R", "12345:12345", sandboxed.path], check=True)
    sandboxed.isolated().expect(0, "landlock", passed=1)
    assert not (sandboxed / "moved").exists()


def test_each_refusal_has_a_true_hint(container):
    for name in ("data.txt", "../tmp/theirs"):
        container.write(name, "old")
    container.tests("""
    def test_old(): open("data.txt", "w")
    def test_onto_old(): open("draft", "w").close(); os.replace("draft", "data.txt")
    def test_theirs(): open("/tmp/theirs")
    def test_program():
        with open("/tmp/program", "w") as file: file.write("#!/bin/sh")
        os.chmod("/tmp/program", 0o755), subprocess.run("/tmp/program")
    def test_process(): open(f"/proc/{os.environ['OUTSIDE']}/environ")
    def test_own_mode(): os.mkdir("sealed", 0o500); open("sealed/file", "w")
    """)
    container.isolated(f"--isolate-env=OUTSIDE={os.getpid()}").expect(1, failed=6)
    hints = {
        name: case.text.partition("pytest-isolate: ")[2] for name, case in container.report.cases.items()
    }
    assert f"--isolate-write={container / 'data.txt'}" in hints["test_old"]
    assert f"--isolate-write={container / 'data.txt'}" in hints["test_onto_old"]
    assert "--isolate-read=/tmp/theirs" in hints["test_theirs"]
    assert "put it in tmp_path" in hints["test_program"]
    assert "a process outside" in hints["test_process"] and "--isolate" not in hints["test_process"]
    assert hints["test_own_mode"] == ""
    cures = ["--isolate-write=data.txt", "--isolate-read=/tmp/theirs"]
    container.isolated(*cures, "-k", "old or theirs").expect(0, passed=3, deselected=3)


def test_without_notification_the_header_and_the_hint_say_what_fails(container):
    on(container, NO_NOTIFICATION).tests("def test_it(): open('scribble', 'w')")
    container.isolated().expect(1, "ptrace_scope is 2, so the project is read-only", "--isolate-write=")


def test_the_first_landlock_is_named_for_refusing_a_rename(container):
    on(container, "from pytest_isolate._linux import libc\nlibc.landlock_abi = lambda: 1").tests("""
    def test_it(tmp_path):
        (tmp_path / "a").touch(), (tmp_path / "b").mkdir()
        (tmp_path / "a").rename(tmp_path / "b/a")
    """)
    run = container.isolated().expect(1, failed=1)
    assert "pytest-isolate: before Linux 5.19" in run.output and "layer" not in run.output
