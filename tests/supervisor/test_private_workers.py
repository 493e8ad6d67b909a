"""xdist workers that each have a sandbox of their own."""

import json
import shutil
import signal
import socket
import threading

import pytest
from helpers.harness import finish, run_cgroups, wait_for

PRIVATE = ("-p", "xdist", "-n2", "--isolate-workers=private")
# Each test holds its port and its files until the other worker has got as far, so a clash is certain.
FIXED_PLACES = """
import socket, glob, tempfile, shapes
@pytest.mark.parametrize("number", range(8))
def test_fixed(number, worker_id, tmp_path):
    names = ["fixed.txt", "/tmp/fixed.txt", "/dev/shm/fixed.txt", os.path.expanduser("~/fixed.txt")]
    with socket.socket() as server:
        try:
            server.bind(("127.0.0.1", 8321))
            for name in names: open(name, "x").close()
        finally:
            with open(f"meeting/{worker_id}", "a") as note: note.write(f"{os.getpid()} ")
            deadline = time.monotonic() + 60
            while len(glob.glob("meeting/gw*")) < 2 and time.monotonic() < deadline: time.sleep(0.01)
    for name in names: os.remove(name)
    open(f"left-by-{worker_id}", "w").close()
    assert getattr(shapes, f"shape_{number}")() == number
"""


def result(project):
    return json.loads((project / "result.json").read_text())


def fixed_places(project):
    project.tests(FIXED_PLACES)
    project.write("shapes.py", "".join(f"def shape_{n}():\n    return {n}\n" for n in range(8)))
    return "-p", "pytest_cov.plugin", "--cov=shapes", "--cov-fail-under=100"


def test_fixed_ports_and_files_clash_in_shared_workers(sandboxed):
    fixed_places(sandboxed)
    run = sandboxed.isolated("-p", "xdist", "-n2", "--isolate-write=meeting")
    run.expect(1, "Address already in use")


def test_fixed_ports_and_files_pass_in_private_workers(strict):
    covered = fixed_places(strict)
    run = strict.isolated(
        *PRIVATE,
        *covered,
        "--isolate-write=meeting",
        "--isolate-json=result.json",
        "--isolate-changes=../made",
    )
    run.expect(0, "Total coverage: 100.00%", "discarded changes to", "left-by-gw0", "left-by-gw1", passed=8)
    strict.command("gate", "r.xml", "--require", "strict").expect(0)
    assert result(strict)["status"] == "passed"
    assert len(result(strict)["tests"]) == 8
    assert result(strict)["refused_connections"] == []
    assert result(strict)["changed_files"] == ["left-by-gw0", "left-by-gw1"]
    assert sorted(path.name for path in (strict.base / "made").iterdir()) == ["left-by-gw0", "left-by-gw1"]
    assert [path.name for path in strict.path.glob(".coverage*")] == [".coverage"]
    assert all(one["changed_files"][0].startswith("left-by-gw") for one in result(strict)["tests"])
    first, second = (set(path.read_text().split()) for path in (strict / "meeting").iterdir())
    assert first.isdisjoint(second)
    assert not [*strict.path.glob("left-by-*"), *strict.leftovers()]


def test_under_run_the_tree_may_choose_them_and_they_see_what_came_before(sandboxed):
    covered = fixed_places(sandboxed)
    sandboxed.write("pytest.ini", "[pytest]\nisolate_workers = Private\n")
    sandboxed.write(".coveragerc", "[run]\ndata_file = elsewhere/data\n")
    sandboxed.write("stale/old.txt", "")
    sandboxed.write("removed.txt", "")
    sandboxed.conftest("""
        import tempfile
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                os.environ["MADE"] = tempfile.mkdtemp()
                return
            assert os.path.isdir(os.environ["MADE"]) and not os.path.exists("removed.txt")
            assert os.listdir("stale") == ["tool"] and os.readlink("link") == "stale/tool"
            assert subprocess.check_output("./link") == b"built\\n"
    """)
    build = "rm -r stale removed.txt; mkdir stale; printf '#!/bin/sh\\necho built' > stale/tool"
    build += "; chmod +x stale/tool; ln -s stale/tool link"
    script = f"{build}; pytest -p xdist -n2 {' '.join(covered)}"
    run = sandboxed.command("run", "--isolate-write=meeting", "--", "sh", "-c", script)
    run.expect(0, "Total coverage: 100.00%", passed=8)
    assert not sandboxed.leftovers()


def test_outputs_services_and_reruns(sandboxed, server):
    listener = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    listener.settimeout(120)
    port = listener.getsockname()[1]

    def greet_twice():
        for _ in range(2):
            with listener.accept()[0] as client:
                client.sendall(b"hello")

    threading.Thread(target=greet_twice, daemon=True).start()
    sandboxed.tests(f"""
        import logging, socket
        def test_outputs(worker_id, tmp_path, cache):
            (tmp_path / "made").write_text(worker_id)
            cache.set(f"by/{{worker_id}}", 1)
            logging.warning("logged by %s", worker_id)
            with open("lines.txt", "a") as lines: print(worker_id, file=lines)
            assert socket.create_connection(("127.0.0.1", {port})).recv(5) == b"hello"
        @pytest.mark.flaky(reruns=1)
        def test_flaky(request): assert request.node.execution_count == 2
    """)
    run = sandboxed.isolated(
        *PRIVATE,
        *("-p", "pytest_rerunfailures", "--dist=each", f"--isolate-allow={port}"),
        *("--basetemp=../base", "--log-file=run.log", "--isolate-write=lines.txt"),
    )
    run.expect(0, "several processes wrote", passed=4, rerun=2)
    for worker in ("gw0", "gw1"):
        assert (sandboxed.base / f"base/popen-{worker}/test_outputs0/made").read_text() == worker
        assert (sandboxed / f".pytest_cache/v/by/{worker}").exists()
        assert (sandboxed / "run.log").read_text().count(f"logged by {worker}") == 1
    assert sorted((sandboxed / "lines.txt").read_text().split()) == ["gw0", "gw1"]
    assert not sandboxed.leftovers()


def test_a_worker_that_dies_is_replaced_by_a_private_one(sandboxed):
    sandboxed.tests("""
        def test_crash(tmp_path):
            (tmp_path / "evidence").touch()
            open("of-the-dead", "w").close()
            os.abort()
        @pytest.mark.flaky(reruns=1)
        def test_crash_once():
            assert not os.path.exists("of-the-dead")
            if not os.listdir("seen"):
                os.mkdir("seen/it")
                time.sleep(1)  # the plugin does not wait until the controller knows of its reruns
                os.abort()
        def test_after(): pass
    """)
    run = sandboxed.isolated(
        *PRIVATE, "-n1", "-p", "pytest_rerunfailures", "--isolate-scope=session", "--isolate-write=seen"
    )
    run.expect(1, "SIGABRT", "of-the-dead", failed=1, passed=2, rerun=1)
    assert sandboxed.report.endings()["test_crash"] == "signal"
    assert [*sandboxed.temp.glob("pytest-of-*/pytest-0/popen-gw0/test_crash0/evidence")]
    assert not sandboxed.leftovers()


@pytest.mark.parametrize(
    ("flags", "held", "ending"),
    [
        (["--isolate-session-disk=30M"], "open('large', 'wb').write(b'x' * (20 << 20))", "disk"),
        (["--isolate-session-mem=500M", "-x"], "b'x' * (260 << 20)", "memory"),
        (["--isolate-session-mem=500M", "-x", "--isolate-cgroup=off"], "b'x' * (260 << 20)", "memory"),
    ],
    ids=["disk", "memory", "watchdog"],
)
def test_a_ceiling_is_over_all_workers_together(strict, flags, held, ending):
    strict.tests(f"""
        def test_hold(worker_id, cache):
            cache.set(f"by/{{worker_id}}", 1)
            open(f"meeting/{{worker_id}}", "w").close()
            while len(os.listdir("meeting")) < 2: time.sleep(0.01)
            held = {held}
            time.sleep(3)
    """)
    strict.isolated(*PRIVATE, "--dist=each", "--isolate-write=meeting", "--isolate-json=result.json", *flags)
    assert result(strict)["status"] == "ran_away"
    assert ending in [one.get("ending") for one in (result(strict), *result(strict)["tests"])]
    assert sorted(path.name for path in (strict / ".pytest_cache/v/by").iterdir()) == ["gw0", "gw1"]
    assert not strict.leftovers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_nothing_is_left_after_a_signal(strict, number):
    strict.tests("""
        def test_wait(worker_id):
            subprocess.Popen(["sleep", "60"], start_new_session=True)
            try:
                open(f"meeting/{worker_id}", "w").close()
                time.sleep(60)
            except KeyboardInterrupt:
                open(f"meeting/{worker_id}-interrupted", "w").close()
                raise
    """)
    process = strict.start_pytest("--isolate", *PRIVATE, "--dist=each", "--isolate-write=meeting")
    wait_for(lambda: len([*strict.path.glob("meeting/*")]) == 2)
    cgroups = {folder for one in strict.processes() for folder in run_cgroups(one.pid)}
    process.send_signal(number)
    assert finish(process).status == (2 if number == signal.SIGINT else -number)
    assert len([*strict.path.glob("meeting/*-interrupted")]) == (2 if number == signal.SIGINT else 0)
    assert cgroups
    wait_for(lambda: not strict.leftovers() and not any(folder.exists() for folder in cgroups))


def test_without_namespaces_it_is_a_usage_error(locked_down):
    locked_down.tests("def test_it(): pass")
    why = "--isolate-workers=private needs namespaces", "namespaces are unavailable"
    locked_down.isolated(*PRIVATE, "--isolate-json=result.json").expect(4, *why)
    assert result(locked_down)["status"] == "not_started"
    locked_down.command("run", "--", "pytest", *PRIVATE).expect(4, *why)
    locked_down.isolated("--isolate-workers=private").expect(0, passed=1)
    assert not locked_down.leftovers()


def test_without_walls_it_is_a_usage_error(project):
    project.tests("def test_it(): pass")
    project.pytest(*PRIVATE).expect(4, "pass --isolate")
    project.pytest(*PRIVATE, "--isolate=process").expect(4, "--isolate=process leaves these alone")
    project.isolated(env={"PYTEST_ISOLATE_WORKERS": "privat"}).expect(4, "PYTEST_ISOLATE_WORKERS", "private")


@pytest.mark.parametrize("before", ["", "same\n"], ids=["a new file", "the controller's file"])
def test_workers_that_append_the_same_lines_lose_none(sandboxed, before):
    sandboxed.conftest(f"""
        def pytest_configure(config):
            if {before!r} and not hasattr(config, "workerinput"):
                with open("lines.txt", "a") as lines: lines.write({before!r})
    """)
    sandboxed.tests("""
        def test_append():
            with open("lines.txt", "a") as lines: lines.write("same\\n")
    """)
    run = sandboxed.isolated(*PRIVATE, "--dist=each", "--isolate-write=lines.txt")
    run.expect(0, passed=2)
    assert (sandboxed / "lines.txt").read_text() == before + "same\n" * 2
    assert "several processes wrote" in run.output


def test_what_the_controller_writes_as_workers_start_is_kept_once(sandboxed):
    sandboxed.conftest("""
        import threading
        done = threading.Event()
        def count():
            with open("lines.txt", "ab", buffering=0) as lines:
                for number in range(200_000):
                    lines.write(b"%d\\n" % number)
                    if done.wait(0.0002): break
        counter = threading.Thread(target=count)
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): counter.start()
        def pytest_xdist_node_collection_finished():
            done.set()
            counter.join()
    """)
    sandboxed.tests("""
        def test_append(worker_id):
            if worker_id == "gw0":
                with open("lines.txt", "a") as lines: lines.write("worker\\n")
    """)
    sandboxed.isolated(*PRIVATE, "--dist=each", "--isolate-write=lines.txt").expect(0, passed=2)
    *counted, last = (sandboxed / "lines.txt").read_text().split()
    assert counted == [str(number) for number in range(len(counted))] and last == "worker"


def test_a_file_that_workers_replace_with_the_same_text_holds_it_once(sandboxed):
    sandboxed.write("out.json", '["of an earlier run"]')
    sandboxed.conftest("def pytest_addoption(parser): parser.addoption('--my-report')")
    sandboxed.tests("""
        def test_replace():
            with open("out.json", "w") as out: out.write("[1]")
    """)
    sandboxed.isolated(*PRIVATE, "--dist=each", "--my-report=out.json").expect(0, passed=2)
    assert (sandboxed / "out.json").read_text() == "[1]"


# The controller describes its files, and each worker has to find the same.
SAME_FILES = """
import json, pathlib, stat
def describe(path):
    status = os.lstat(path)
    facts = [stat.filemode(status.st_mode), status.st_mtime_ns]
    if os.access(path, os.R_OK) and not path.is_symlink():
        facts.append({name: os.getxattr(path, name).hex() for name in os.listxattr(path)})
        facts.append(path.read_text() if path.is_file() else None)
    return facts if stat.S_ISDIR(status.st_mode) else [*facts, status.st_nlink]
def describe_all():
    tops = map(pathlib.Path, ("tree", "/dev/shm"))
    return {str(path): describe(path) for top in tops for path in (top, *top.rglob("*"))}
def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        subprocess.run(["sh", "-e", "build.sh"], check=True)
        pathlib.Path("expected.json").write_text(json.dumps(describe_all()))
@pytest.fixture
def differences():
    expected, found = json.loads(pathlib.Path("expected.json").read_text()), describe_all()
    pairs = {path: (expected.get(path), found.get(path)) for path in {*expected, *found}}
    return [(path, *pair) for path, pair in pairs.items() if pair[0] != pair[1]]
"""


@pytest.mark.parametrize("has_mount", [False, True], ids=["one layer", "beside a mount"])
def test_a_worker_starts_with_the_files_as_the_controller_has_them(sandboxed, has_mount):
    if has_mount and not shutil.which("bwrap"):
        pytest.skip("needs bwrap")
    for name in ("script", "linked", "locked", "swapped", "removed", "old/file", "shut/file", "mount/file"):
        sandboxed.write(f"tree/{name}", "host")
    (sandboxed / "tree/shut").chmod(0o555)
    sandboxed.write(
        "build.sh",
        """
        cd tree
        chmod +x script; chmod 0 locked; chmod 750 old; ln linked also-linked; rm removed
        printf ours > new; touch -r swapped new; mv new swapped
        chmod 755 shut; touch shut/added; chmod 555 shut
        for top in "$PWD" /dev/shm; do
            cd "$top"
            mkdir read-only group closed; echo one > read-only/first; ln read-only/first group/second
            mkfifo -m 640 pipe; ln pipe same-pipe; ln -s pipe link; touch secret; chmod 0 secret
            python -c 'import os; os.setxattr("group/second", "user.note", b"x")' 2> /dev/null || true
            chmod 555 read-only; chmod 2770 group; chmod 0 closed
        done
        chmod 700 /dev/shm
        """,
    )
    sandboxed.conftest(SAME_FILES)
    sandboxed.tests("""
        def test_same(differences):
            assert not differences, "\\n".join(map(str, differences))
            for top in ("tree", "/dev/shm"):
                assert os.path.samefile(f"{top}/read-only/first", f"{top}/group/second")
            os.chmod("tree/locked", 0o600)
            assert open("tree/locked").read() == "host"
    """)
    mount = sandboxed / "tree/mount"
    first = ["bwrap", "--dev-bind", "/", "/", "--bind", mount, mount] if has_mount else []
    sandboxed.isolated(*PRIVATE, "--dist=each", "test_it.py", first=first).expect(0, passed=2)
    assert not sandboxed.leftovers()


def test_a_workers_kept_files_stay_linked_and_its_stand_ins_replace_nothing(sandboxed):
    sandboxed.conftest("""
        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                own = session.config.cache.mkdir("own")
                os.mkfifo(own / "pipe")
                (own / "locked").write_text("whole")
                (own / "locked").chmod(0)
        def pytest_terminal_summary(config):
            print("has its pipe:", (config.cache.mkdir("own") / "pipe").is_fifo())
    """)
    sandboxed.tests("""
        def test_link(tmp_path, cache):
            os.utime(cache.mkdir("own") / "pipe")
            (tmp_path / "inner").mkdir()
            (tmp_path / "first").write_text("once")
            os.link(tmp_path / "first", tmp_path / "inner/second")
    """)
    sandboxed.isolated(*PRIVATE, "-n1", "--basetemp=../base").expect(0, "has its pipe: True", passed=1)
    assert (sandboxed / ".pytest_cache/d/own/locked").stat().st_size == len("whole")
    kept = sandboxed.base / "base/popen-gw0/test_link0"
    assert (kept / "first").samefile(kept / "inner/second")
