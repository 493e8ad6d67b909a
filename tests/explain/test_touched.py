"""Each changed file, refused connection and leaked process is put down to whoever caused it."""

import json
import os
import re
import shlex
import socket
import sys

import pytest
from helpers.docs import blocks, write_files
from helpers.hosts import NO_NOTIFICATION, on

XDIST = ("-p", "xdist.plugin", "-n2")
LISTS = ("changed_files", "refused_connections", "leaked_processes")
# A network with nothing but loopback, so that no packet could leave even if the walls failed.
NO_NETWORK = [
    *("unshare", "--net", sys.executable, "-c"),
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))\n"
    "os.execvp(sys.argv[1], sys.argv[1:])",
]


@pytest.fixture
def port(server):
    return server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]


def detaching(seconds):
    """A command that leaves `sleep` running. A shell's & could return before that has its name."""
    code = f"import subprocess; subprocess.Popen(['sleep', '{seconds}'], stdout=-3, stderr=-3, start_new_session=True)"
    return [sys.executable, "-Sc", code]


def touched(project):
    """By the JUnit report, for the tests that touched anything."""
    found = {
        name: {kind: json.loads(case.isolation[kind]) for kind in LISTS if kind in case.isolation}
        for name, case in project.report.cases.items()
    }
    return {name: lists for name, lists in found.items() if lists}


def section(run):
    """Without the run's closing lines, which follow it."""
    text = run.output.partition("= what tests touched =")[2]
    lines = [line for line in text.splitlines()[1:] if not line.startswith("pytest-isolate: ")]
    return [line for line in lines if re.search(" (changed|was refused|left running) |in all; -v", line)]


def flags_in(text):
    return sorted(
        {flag for line in re.findall("to open that, pass (.*)", text) for flag in shlex.split(line)}
    )


@pytest.mark.parametrize(
    ("host", "flags"),
    [
        ("sandboxed", []),
        ("sandboxed", ["--isolate-scope=module"]),
        ("sandboxed", ["--isolate-scope=session"]),
        ("sandboxed", [*XDIST, "--isolate-workers=private"]),
        ("locked_down", []),
        ("locked_down", ["--isolate-scope=session", *XDIST]),
    ],
    ids=str,
)
def test_each_deed_is_put_down_to_whoever_did_it(request, host, flags, port):
    project = request.getfixturevalue(host)
    project.write("old.txt", "old")
    (project / "kept").mkdir()
    project.tests(f"""
    import contextlib, ctypes, multiprocessing, shutil, socket, sqlite3, tempfile
    open("by-import", "w").close()

    @pytest.fixture(scope="module")
    def helper():
        process = subprocess.Popen(["sh", "-c", "while read name; do : > $name; echo; done"], stdin=-1, stdout=-1)
        socket.socket().connect_ex(("127.0.0.1", {port}))
        yield process
        open("by-teardown", "w").close()
        process.communicate()

    def test_uses_a_fixture(helper):
        os.write(helper.stdin.fileno(), b"by-helper\\n")
        os.read(helper.stdout.fileno(), 1)

    def test_writes():
        os.makedirs("draft/inner")
        open("draft/inner/a", "w").close()
        os.rename("draft", "out")
        subprocess.run("echo > by-shell", shell=True)
        sqlite3.connect("by-c.db").execute("create table t (a)")
        open(os.path.expanduser("~/.made-up-rc"), "w").close()

    @pytest.mark.parametrize("turn", range(4))
    def test_writes_the_same_file(turn):
        with open("same", "w") as file: file.write("same")

    def test_swallows_a_refusal():
        subprocess.run([sys.executable, "-Sc", "import socket; socket.socket().connect_ex(('127.0.0.1', {port}))"])

    def test_leaks(): subprocess.run({detaching(20)})

    def test_is_tidy(tmp_path):
        (tmp_path / "a").write_text("a")
        tempfile.mkstemp()
        open("kept/a", "w").close()
        os.makedirs("passing/__pycache__")
        open("passing/a", "w").close()
        shutil.rmtree("passing")
        with contextlib.suppress(OSError): open("old.txt", "r+").close()
        with contextlib.suppress(OSError): os.unlink("absent")
        with socket.socket() as own:
            own.bind(("127.0.0.1", 0))
            assert socket.socket().connect_ex(own.getsockname())
            own.listen()
            socket.create_connection(own.getsockname())
        subprocess.Popen(["sleep", "20"]).terminate()
        multiprocessing.get_context("spawn").Lock()
    """)
    flags = [
        *flags,
        *["--isolate-accept=file:old.txt"] * (host == "locked_down"),
    ]  # it cannot be opened there
    run = project.isolated(*flags, "-v", "--isolate-write=kept", "--isolate-json=r.json").expect(0, passed=9)
    expected = {
        "test_writes": {"changed_files": ["by-c.db", "by-shell", "out/inner/a", "~/.made-up-rc"]},
        **{f"test_writes_the_same_file[{turn}]": {"changed_files": ["same"]} for turn in range(4)},
        "test_swallows_a_refusal": {"refused_connections": [f"127.0.0.1:{port}"]},
        "test_leaks": {"leaked_processes": ["sleep 20"]},
    }
    # The layer shows when a file changed, and not which process changed it.
    by_helper = {"changed_files": ["by-helper"]} if host == "sandboxed" else {}
    expected |= {"test_uses_a_fixture": by_helper} if by_helper else {}
    assert touched(project) == expected
    result = json.loads((project / "r.json").read_text())
    in_json = {
        test["id"].partition("::")[2]: {kind: test[kind] for kind in LISTS if kind in test}
        for test in result["tests"]
    }
    assert in_json == expected | {"test_is_tidy": {}, "test_uses_a_fixture": by_helper}
    assert result["refused_connections"] == [f"127.0.0.1:{port}"]
    assert {line for line in section(run) if not re.match("test_it.py::test_(writes|uses)", line)} == {
        "importing test_it.py changed by-import",
        f"the module fixture 'helper' changed {'by-helper, ' * (not by_helper)}by-teardown",
        f"the module fixture 'helper' was refused 127.0.0.1:{port}",
        f"test_it.py::test_swallows_a_refusal was refused 127.0.0.1:{port}",
        "test_it.py::test_leaks left running sleep 20",
    }


def test_a_change_in_a_shared_layer_is_the_runs(sandboxed):
    sandboxed.write(".env", "made-up")
    sandboxed.tests("""
    def test_one(): open("one", "w").close()
    def test_two(): open("two", "w").close()
    def test_reads(): assert open(".env").read()
    """)
    run = sandboxed.isolated(*XDIST).expect(1, passed=2, failed=1)
    assert section(run) == ["the run changed one, two"] and not touched(sandboxed)
    assert f"--isolate-read={sandboxed / '.env'}" in sandboxed.report.cases["test_reads"].text


@pytest.mark.parametrize(
    ("ending", "counts"),
    [
        ('assert open(".env").read()', {"failed": 1}),
        ('if not open(".env").read(): pytest.skip("no settings")', {"failed": 1}),
        ('if not settings(): pytest.skip("no settings")', {"failed": 1}),
    ],
)
def test_a_mask_is_named_although_another_worker_began_a_test_meanwhile(sandboxed, ending, counts):
    sandboxed.write(".env", "made-up")
    turns = """
    def tell(name): os.mkdir(name)
    def hear(name):
        while not os.path.exists(name): time.sleep(0.01)
    """
    sandboxed.write("config.py", 'def settings(): return open(".env").read()')
    sandboxed.tests(f"""{turns}
    from config import settings
    def test_reads():
        tell("began"), hear("other began"), time.sleep(0.1)
        {ending}
    def test_after(): tell("ended")
    """)
    sandboxed.tests(
        f"""{turns}
    def test_before(): hear("began")
    def test_meanwhile(): tell("other began"), hear("ended")
    """,
        "test_other.py",
    )
    sandboxed.isolated(*XDIST, "--dist=loadfile", "--isolate-timeout=60").expect(1, passed=3, **counts)
    assert f"--isolate-read={sandboxed / '.env'}" in sandboxed.report.cases["test_reads"].text


# Each new watch is refused, as at the limit on watches.
NO_WATCHES = """
import errno
from pytest_isolate._linux import inotify
def refuse(*_): raise OSError(errno.ENOSPC, "no watch to spare")
inotify.watch = refuse
"""


@pytest.mark.parametrize("flags", [[], ["-p", "no_watches"]], ids=["events", "walks"])
def test_what_the_layer_shows_of_folders_and_of_lost_events(sandboxed, flags):
    sandboxed.write("no_watches.py", NO_WATCHES)
    for name in ("gone/a", "gone/deep/b", "anew/a", "anew/b", "linked/a", "deep/er/old", "elsewhere/c"):
        sandboxed.write(name, "old")
    sandboxed.tests("""
    import shutil
    from pathlib import Path
    def test_removes(): shutil.rmtree("gone")
    def test_makes_anew(): shutil.rmtree("anew"); os.mkdir("anew"); Path("anew/a").write_text("newer")
    def test_links(): shutil.rmtree("linked"); os.symlink("elsewhere", "linked")
    def test_edits(): Path("deep/er/old").write_text("newer")
    def test_appends(): open("deep/er/old", "ab", 0).write(b"more")
    def test_makes(): os.makedirs("new/inner"); Path("new/inner/a").touch()
    def test_moves(): os.rename("new", "moved")
    def test_writes_in_the_moved(): Path("moved/inner/b").touch()
    def test_locks(): os.chmod("moved", 0)
    def test_floods():
        for _ in range(min(int(open("/proc/sys/fs/inotify/max_queued_events").read()), 10**5) // 2 + 1):
            os.symlink("nowhere", "passing"); os.unlink("passing")
        Path("deep/last").touch()
    def test_holds_no_folder():
        assert not [one for one in os.listdir("/proc/self/fd") if os.path.isdir(f"/proc/self/fd/{one}")]
    """)
    run = sandboxed.isolated("--isolate-scope=session", *flags, env={"PYTHONPATH": str(sandboxed.path)})
    run.expect(0, passed=11)
    assert {name: lists["changed_files"] for name, lists in touched(sandboxed).items()} == {
        "test_removes": ["gone/a", "gone/deep/b"],
        "test_makes_anew": ["anew/a", "anew/b"],
        "test_links": ["linked", "linked/a"],
        "test_edits": ["deep/er/old"],
        "test_appends": ["deep/er/old"],
        "test_makes": ["new/inner/a"],
        "test_moves": ["moved/inner/a", "new/inner/a"],
        "test_writes_in_the_moved": ["moved/inner/b"],
        "test_floods": ["deep/last"],
    }


@pytest.mark.parametrize("scope", ["auto", "test", "module"])
def test_a_process_that_a_wide_fixture_never_ends(walled, scope):
    walled.tests("""
    @pytest.fixture(scope="module")
    def careless():
        subprocess.Popen(["sleep", "20"])
        subprocess.Popen(["sleep", "21"], start_new_session=True)
    def test_one(careless): pass
    @pytest.mark.isolated(mem="500M")
    def test_two(careless): pass
    """)
    run = walled.isolated(f"--isolate-scope={scope}", "--isolate-fail-on=processes").expect(1, passed=2)
    assert section(run) == ["the module fixture 'careless' left running sleep 20, sleep 21"]


@pytest.mark.parametrize(
    "flags", [[], ["--isolate-scope=session"], XDIST, [*XDIST, "--isolate-workers=private"]], ids=str
)
def test_a_process_that_an_import_never_ends(sandboxed, flags):
    sandboxed.conftest("""
    subprocess.Popen(["sleep", "21"], stdout=-3, stderr=-3)
    tidy = subprocess.Popen(["sleep", "22"])
    def pytest_sessionfinish(): tidy.kill()
    """)
    sandboxed.tests(f"""
    subprocess.run({detaching(23)})
    subprocess.run(["true"])
    def test_one(): pass
    def test_two(): pass
    """)
    run = sandboxed.isolated(*flags, "--isolate-fail-on=processes").expect(1, passed=2)
    # Each worker has imported them too.
    assert {re.sub(r"(, sleep 2[13])+$", "", line) for line in section(run)} == {
        "importing conftest.py left running sleep 21",
        "importing test_it.py left running sleep 23",
    }


@pytest.mark.parametrize("scope", ["test", "session"])
def test_a_later_change_is_not_put_down_to_who_only_opened_the_file(sandboxed, scope):
    for name in ("opened", "imported", "both", "late"):
        sandboxed.write(name, "old")
    sandboxed.tests("""
    from pathlib import Path
    open("imported", "r+").close()

    @pytest.fixture(scope="session")
    def maker(): Path("fresh").write_text("new")

    @pytest.fixture(scope="session")
    def wide(maker):
        for name in ("opened", "late", "fresh"): open(name, "r+").close()
        for name in ("both", "lock", "passing"): Path(name).write_text("fixture")
        os.unlink("lock")
        yield
        open("opened", "r+").close()
        os.unlink("passing")
        Path("late").write_text("teardown")

    def test_writes(wide):
        for name in ("fresh", "opened", "imported", "both", "late", "lock", "passing"):
            Path(name).write_text("by the test")
    def test_last(wide): pass
    """)
    assert section(sandboxed.isolated(f"--isolate-scope={scope}", "-v").expect(0, passed=2)) == [
        "the session fixture 'maker' changed fresh",
        "the session fixture 'wide' changed both, late",
        "test_it.py::test_writes changed both, fresh, imported, late, lock, opened, passing",
    ]


def test_the_marker_alone(walled, port):
    walled.tests(f"""
    import socket
    pytestmark = pytest.mark.isolated
    def test_touches():
        open("new", "w").close()
        socket.socket().connect_ex(("127.0.0.1", {port}))
        subprocess.Popen(["sleep", "20"])
    def test_is_tidy():
        open("passing", "w").close()
        os.unlink("passing")
    def test_dies():
        open("last-words", "w").close()
        os.abort()
    """)
    walled.pytest("--junitxml=r.xml", "--isolate-fail-on=processes").expect(
        1, "test_it.py::test_touches changed new", failed=2, passed=1
    )
    assert touched(walled) == {
        "test_dies": {"changed_files": ["last-words"]},
        "test_touches": dict(zip(LISTS, (["new"], [f"127.0.0.1:{port}"], ["sleep 20"]), strict=True)),
    }


def test_changes_to_files_that_exist_and_tests_that_end_the_session(sandboxed):
    for name in ("edited", "removed", "moved", "locked", "target"):
        sandboxed.write(name, "old")
    sandboxed.tests("""
    def test_changes(tmp_path):
        with open("edited", "a") as file: file.write("more")
        os.unlink("removed")
        os.rename("moved", "arrived")
        os.chmod("locked", 0o400)
        (tmp_path / "link").symlink_to(os.path.abspath("target"))
        (tmp_path / "link").write_text("through a link")
    def test_dies():
        open("last-words", "w").close()
        os.abort()
    def test_after(): pass
    """)
    run = sandboxed.isolated("--isolate-scope=session").expect(1, passed=2, failed=1)
    assert touched(sandboxed) == {
        "test_changes": {"changed_files": ["arrived", "edited", "locked", "moved", "removed", "target"]},
        "test_dies": {"changed_files": ["last-words"]},
    }
    assert section(run) == [
        "test_it.py::test_changes changed arrived, edited, locked and 3 more, 6 in all",
        "test_it.py::test_dies changed last-words",
    ]


def test_every_way_to_change_a_mode_or_make_a_node_counts(sandboxed):
    for name in ("by-descriptor", "by-flags", "by-empty-path", "same"):
        sandboxed.write(name, "old").chmod(0o644)
    os.mkfifo(sandboxed / "old-pipe")
    sandboxed.tests("""
    import ctypes, errno, platform, stat
    libc = ctypes.CDLL(None, use_errno=True)
    def fchmodat2(folder, name, flags):
        if libc.syscall(452, folder, name, 0o600, flags):
            assert ctypes.get_errno() == errno.ENOSYS  # before Linux 6.6
            os.chmod(name or f"/proc/self/fd/{folder}", 0o600)
    def test_fchmod(): os.fchmod(os.open("by-descriptor", os.O_RDONLY), 0o600)
    def test_fchmodat2(): fchmodat2(-100, b"by-flags", 0x100)
    def test_empty_path(): fchmodat2(os.open("by-empty-path", os.O_PATH), b"", 0x1000)
    def test_mknodat(): os.mkfifo("pipe", dir_fd=os.open(".", os.O_RDONLY))
    def test_mknod():
        if platform.machine() == "x86_64": assert not libc.syscall(133, b"node", stat.S_IFREG | 0o600, 0)
        else: os.mknod("node")
    def test_removes_a_pipe(): os.unlink("old-pipe")
    def test_is_tidy(tmp_path):
        os.fchmod(os.open("same", os.O_RDONLY), 0o644)
        os.fchmod(os.open(".", os.O_RDONLY), 0o700)
        os.fchmod(os.pipe()[0], 0o600)
        os.write(os.open("pipe", os.O_RDWR), b"passing through")
        os.mkfifo(tmp_path / "pipe")
        os.mkfifo("passing")
        os.unlink("passing")
    """)
    sandboxed.isolated("--isolate-fail-on=files").expect(1, failed=6, passed=1)
    assert {name: lists["changed_files"] for name, lists in touched(sandboxed).items()} == {
        "test_fchmod": ["by-descriptor"],
        "test_fchmodat2": ["by-flags"],
        "test_empty_path": ["by-empty-path"],
        "test_mknodat": ["pipe"],
        "test_mknod": ["node"],
        "test_removes_a_pipe": ["old-pipe"],
    }


def test_long_lists_are_capped_names_stay_text_and_a_clean_suite_gets_no_section(sandboxed):
    odd = 'a\x1b[2J\n<&>"\udcff'
    sandboxed.tests(f"""
    @pytest.mark.parametrize("turn", range(15))
    def test_same(turn): open("same", "w").close()
    def test_many():
        for number in range(250): open(f"{{number:03}}", "w").close()
    def test_odd(): open({odd!r}, "w").close()
    def test_clean(): pass
    """)
    run = sandboxed.isolated("--isolate-json=r.json").expect(0, passed=18)
    assert section(run)[-3:] == [
        "test_it.py::test_many changed 000, 001, 002 and 247 more, 250 in all",
        'test_it.py::test_odd changed a\\x1b[2J\\n<&>"\\udcff',
        "and 7 more, 17 in all; -v names them",
    ]
    assert touched(sandboxed)["test_many"]["changed_files"][99:] == ["099", "... and 150 more, 250 in all"]
    assert touched(sandboxed)["test_odd"] == {"changed_files": [odd]}
    assert json.loads((sandboxed / "r.json").read_text())["tests"][-2]["changed_files"] == [odd]
    assert len(section(sandboxed.isolated("-v").expect(0, "099 and 150 more, 250 in all"))) == 17
    assert "touched" not in sandboxed.isolated("-k", "clean").expect(0).output.replace(
        str(sandboxed.base), ""
    ).replace(sys.prefix, "")


@pytest.mark.parametrize("flags", [[], ["--isolate-scope=session"], ["-s", *XDIST]], ids=str)
def test_fail_on(sandboxed, port, flags):
    sandboxed.write("pytest.ini", "[pytest]\nisolate_fail_on = files, Network\n")
    sandboxed.tests(f"""
    import socket
    @pytest.fixture(scope="session")
    def wide(): open("by-fixture", "w").close()
    @pytest.fixture
    def narrow():
        yield
        open("in-teardown", "w").close()
    def test_wide(wide): pass
    def test_narrow(narrow): pass
    def test_connects(): socket.socket().connect_ex(("127.0.0.1", {port}))
    def test_leaks(): subprocess.Popen(["sleep", "20"])
    @pytest.mark.xfail
    def test_xfail(): open("xfail", "w").close(); assert False
    def test_fails(): open("fails", "w").close(); assert 1 == 2
    """)
    sandboxed.isolated(*flags).expect(1, "'wide' changed by-fixture, which", passed=2, failed=4)
    cases = sandboxed.report.cases
    assert cases["the session fixture 'wide'"].outcome == "error"
    assert "the test changed in-teardown, which --isolate-fail-on=files forbids" in cases["test_narrow"].text
    assert f"was refused 127.0.0.1:{port}, which --isolate-fail-on=network" in cases["test_connects"].text
    assert "assert 1 == 2" in cases["test_fails"].text and "changed fails, which" in cases["test_fails"].text
    assert set(sandboxed.report.endings().values()) == {"completed", None}
    if not flags:
        sandboxed.isolated("-k", "wide or narrow", "--isolate-fail-on=none").expect(0, "changed in-teardown")


@pytest.mark.parametrize("flags", [[], ["--isolate-scope=session"], ["-s", *XDIST]], ids=str)
def test_a_failure_for_touching_gets_no_hint_about_what_was_hidden(sandboxed, flags):
    sandboxed.tests("""
    os.getenv("AT_IMPORT")
    def test_writes(): open("one", "w").close()
    def test_asks_and_writes(): open(os.getenv("IN_TEST", "two"), "w").close()
    def test_fails_too(): open("three", "w").close(); assert os.getenv("NEEDED")
    """)
    hidden = dict.fromkeys(("AT_IMPORT", "IN_TEST", "NEEDED"), "made-up")
    run = sandboxed.isolated(*flags, "--isolate-fail-on=files", env=hidden).expect(1, failed=3)
    hinted = [name for name, case in sandboxed.report.cases.items() if "--isolate-env" in case.text]
    assert hinted == ["test_fails_too"]
    run.expect(1, "--isolate-env=AT_IMPORT", "--isolate-env=IN_TEST")  # in the summary


def test_a_tree_cannot_loosen_fail_on_and_a_host_that_cannot_watch_says_so(sandboxed):
    sandboxed.write("pytest.ini", "[pytest]\nisolate_fail_on = network\naddopts = --isolate=off\n")
    sandboxed.tests("def test_it(): open('new', 'w').close()")
    sandboxed.command("run", "--isolate-fail-on=files", "--", "pytest", "--isolate-fail-on=none").expect(
        1, "Side effect", failed=1
    )
    sandboxed.pytest("--isolate", "--isolate-fail-on=file").expect(4, "files, network, processes")
    on(sandboxed, NO_NOTIFICATION)
    sandboxed.isolated("-q", env={"PYTEST_ISOLATE_FAIL_ON": "files"}).expect(
        0, "1 test could not be held to --isolate-fail-on=network,files: seccomp notification"
    )


def test_with_xdist_only_run_itself_can_put_a_change_down_to_its_test(sandboxed):
    sandboxed.tests("def test_it(): open('new', 'w').close()")
    flag, inner = "--isolate-fail-on=files", ("--", "pytest", *XDIST)
    sandboxed.command("run", *inner, flag).expect(1, "the run changed new, which", passed=1)
    sandboxed.command("run", flag, *inner, flag).expect(1, "Side effect", failed=1)


def test_lookups_and_outside_addresses(walled, as_root):
    walled.tests("""
    import socket
    def test_by_python():
        with pytest.raises(socket.gaierror): socket.create_connection(("api.example.invalid", 443))
    def test_by_a_program(): assert subprocess.run(["getent", "hosts", "other.invalid"]).returncode
    def test_address(): socket.create_connection(("192.0.2.1", 5432))
    def test_datagram(): socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("192.0.2.1", 8125))
    def test_name(): socket.create_connection(("db.invalid", 5432))
    def test_own_names(): socket.getfqdn(), socket.getfqdn("127.0.0.2"), socket.getaddrinfo("localhost", 80)
    """)
    walled.isolated(first=NO_NETWORK).expect(1, passed=3, failed=3)
    assert {name: lists["refused_connections"] for name, lists in touched(walled).items()} == {
        "test_by_python": ["api.example.invalid:443"],
        "test_by_a_program": ["other.invalid"],
        "test_address": ["192.0.2.1:5432"],
        "test_datagram": ["192.0.2.1:8125 (UDP)"],
        "test_name": ["db.invalid:5432"],
    }
    cases = walled.report.cases
    assert flags_in(cases["test_name"].text) == ["--isolate-allow=db.invalid:5432"]
    assert "only --isolate-network=host opens UDP" in cases["test_datagram"].text


def test_each_hint_opens_what_was_refused(walled, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(4)]
    # As many clients do, this hides the error that a pattern could have found.
    need = (
        "import socket\ndef need(port): assert not socket.socket().connect_ex(('127.0.0.1', port)), 'down'\n"
    )
    walled.conftest(f"{need}need({ports[0]})")
    walled.tests(f"{need}need({ports[1]})\ndef test_collected(): pass", "test_import.py")
    walled.tests(
        f"{need}@pytest.fixture(scope='session')\ndef db(): need({ports[2]})\n"
        f"def test_one(db): pass\ndef test_two(db): pass\ndef test_own(): need({ports[3]})"
    )
    flags = []
    for status, count in ((4, 1), (2, 1), (1, 2)):
        hinted = flags_in(walled.isolated(*flags).expect(status).output)
        assert len(hinted) == count
        flags += hinted
    assert flags_in(walled.report.cases["test_two"].text) == [f"--isolate-allow=127.0.0.1:{ports[2]}"]
    assert not section(walled.isolated(*flags).expect(0, passed=4))


def test_a_refusal_is_not_blamed_on_a_thread(sandboxed, port):
    sandboxed.tests(f"""
    import socket, threading
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    def test_refused(): socket.create_connection(("127.0.0.1", {port}))
    """)
    sandboxed.isolated("--isolate-scope=test").expect(1, failed=1)
    refused = sandboxed.report.cases["test_refused"]
    assert "the sandbox refused" in refused.text and "keeps no threads" not in refused.text


def test_with_namespaces_no_function_for_files_or_imports_is_replaced(sandboxed):
    sandboxed.conftest("""
    import importlib._bootstrap, pathlib, posix
    def replaced():
        found = [name for name, own in vars(posix).items() if type(own) is type(len) and getattr(os, name, own) is not own]
        watched = (os.path.exists, os.path.isdir, pathlib.Path.exists, importlib._bootstrap._ModuleLockManager.__enter__)
        return found + [one for one in watched if "pytest_isolate/" in one.__code__.co_filename]
    """)
    sandboxed.tests("""
    import conftest
    def test_it():
        signal.signal(signal.SIGALRM, lambda *_: None)
        assert not conftest.replaced()
    """)
    sandboxed.isolated("-v").expect(0, passed=1)


@pytest.mark.parametrize("flags", [[], ["--isolate-fail-on=files", *XDIST]], ids=["layer", "notification"])
def test_signals_do_not_fail_the_calls_that_are_watched(sandboxed, flags):
    sandboxed.tests("""
    import pickle, socket
    def test_under_a_timer(tmp_path):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        with socket.create_server(("127.0.0.1", 0)) as server:
            for _ in range(150):
                (tmp_path / "a").write_text("a")
                (tmp_path / "a").rename(tmp_path / "b").unlink()
                with socket.create_connection(server.getsockname()) as client:
                    client.getpeername()
                server.accept()[0].close()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert pickle.loads(pickle.dumps(os.unlink)) in os.supports_dir_fd
    """)
    sandboxed.isolated(*flags).expect(0, passed=1)


def test_the_pages_example(sandboxed, as_root):
    write_files(sandboxed, "docs/touched.md")
    run = sandboxed.isolated(first=NO_NETWORK).expect(0)
    assert section(run) == blocks("docs/touched.md", "text")[0].splitlines()[1:]


SWITCHED_OFF = """
    import socket
    def test_clean(): open("old", "a").close()
    def test_touches():
        open("new", "w").close(), subprocess.Popen(["sleep", "20"])
        socket.socket().connect_ex(("127.0.0.1", {port}))
"""


def test_run_enforces_fail_on_from_outside(walled, port):
    walled.tests(SWITCHED_OFF.format(port=port))
    walled.write("old", "only opened")
    walled.load_installed_plugins()
    walled.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    walled.write("pytest.ini", "[pytest]\naddopts = -p no:isolate")

    def run(*flags, selected="test"):
        ours = ("--isolate-fail-on=files,network,processes", "--isolate-json=../r.json", *flags)
        return walled.command("run", *ours, "--", "pytest", "--junitxml=r.xml", "-k", selected)

    offence = f"the run changed new and was refused 127.0.0.1:{port} and left running sleep 20, which"
    run("--isolate-accept=file:new in test_it.py").expect(1, offence, passed=2)
    assert walled.report.outcomes()["the run"] == "error"
    walled.write("../accepted", walled.command("baseline", "../r.json").output)
    run("--isolate-accept=@../accepted").expect(0, passed=2)
    run(selected="clean").expect(0, passed=1, deselected=1)


def test_under_run_a_tree_cannot_add_an_entry_and_the_operators_hold_in_their_node(sandboxed):
    sandboxed.tests("def test_one(): open('one', 'w').close()\ndef test_two(): open('two', 'w').close()")
    ours = ("run", "--isolate-fail-on=files", "--isolate-accept=file:* in test_it.py::test_one")
    sandboxed.command(*ours, "--", "pytest", "--isolate-accept=file:two").expect(1, failed=1, passed=1)
    sandboxed.command(*ours, "--", "pytest", "-kone").expect(0, passed=1, deselected=1)


def test_a_green_run_adds_two_lines_whatever_libraries_cache(strict):
    strict.write("old", "only opened")
    strict.tests("""
        def test_it():
            open("old", "a").close()
            for folder in map(os.path.expanduser, ("~/.cache/matplotlib", "~/.config/matplotlib")):
                os.makedirs(folder), open(f"{folder}/fontlist.json", "w").close()
    """)
    plain, isolated = (
        strict.pytest(*flags).expect(0).output for flags in ([], ["--isolate", "--isolate-fail-on=files"])
    )
    assert len(isolated.splitlines()) == len(plain.splitlines()) + 2, isolated


@pytest.mark.parametrize("host", ["strict", "locked_down"])
def test_a_leak_is_not_taken_for_a_child_that_has_gone(request, host):
    """The session is held until the child has been reaped, so the leak is the only task that it counts."""
    project = request.getfixturevalue(host)
    project.write(
        "resume.py",
        """
        import os, signal, sys, time
        child, session = map(int, sys.stdin.read().split())
        deadline = time.monotonic() + 20
        while os.path.exists(f"/proc/{child}") and time.monotonic() < deadline: time.sleep(0.01)
        os.kill(session, signal.SIGCONT)
        time.sleep(20)
        """,
    )
    project.tests("""
    SESSION = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def test_leaks():
        left = subprocess.Popen([sys.executable, "-S", "resume.py"], stdin=-1, start_new_session=True)
        with left.stdin: left.stdin.write(f"{os.getpid()} {SESSION}".encode())
        os.kill(SESSION, signal.SIGSTOP)
    """)
    project.isolated("--isolate-scope=test", "--isolate-fail-on=processes").expect(1, "resume.py")
    assert list(touched(project)["test_leaks"]) == ["leaked_processes"]


@pytest.mark.parametrize("scope", ["test", "session"])
def test_a_daemon_whose_launcher_ends_just_after_the_test(sandboxed, scope):
    sandboxed.tests("""
    def test_leaks(): subprocess.Popen(["sh", "-c", "sleep 0.1; sleep 20 &"])
    def test_leaves_nothing(): pass
    """)
    sandboxed.isolated(f"--isolate-scope={scope}", "--isolate-fail-on=processes").expect(
        1, failed=1, passed=1
    )
    assert list(touched(sandboxed)) == ["test_leaks"]


def test_a_daemon_whose_launcher_ends_just_after_the_command(sandboxed):
    launch = "(sleep 0.1; sleep 20 &) > /dev/null 2>&1 &"
    sandboxed.command("run", "--isolate-fail-on=processes", "--", "sh", "-c", launch).expect(
        1, "left running"
    )


def test_workers_that_run_the_same_test_answer_for_themselves(walled):
    """The first ends while the other, and its process, still run."""
    walled.tests("""
    def wait_for(name):
        deadline = time.monotonic() + 60
        while not os.path.exists(name):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    @pytest.fixture(scope="module")
    def server():
        with subprocess.Popen(["sleep", "90"], start_new_session=True) as process:
            yield
            process.kill()

    def test_serves(server):
        if os.environ["PYTEST_XDIST_WORKER"] == "gw0":
            wait_for("kept/started")
        else:
            open("kept/started", "w").close()
            wait_for("kept/torn-down")
    """)
    walled.tests('def test_later(): open("kept/torn-down", "w").close()', "test_later.py")
    (walled / "kept").mkdir()
    flags = "--dist=each", "--isolate-write=kept", "--isolate-fail-on=processes"
    walled.isolated(*XDIST, *flags).expect(0, passed=4)
