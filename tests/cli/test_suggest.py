"""`suggest` prints settings with which a suite passes isolated, and grants nothing else."""

import socket
import subprocess
import sys
import tomllib

import pytest
from helpers.harness import COMMAND


def suggest(project, *arguments, **keywords):
    process = project.start(COMMAND, "suggest", *arguments, stderr=subprocess.PIPE, **keywords)
    block, errors = process.communicate(timeout=120)
    assert errors.startswith("pytest-isolate: suggest runs the suite once with open walls"), errors
    return process.returncode, block, errors


def test_a_project_passes_at_strict_with_the_block(strict, server):
    ports = [server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1] for _ in range(3)]
    strict.write(".env", "KEY=made-up")
    strict.write("slow.py", "import time; time.sleep(0.2)")
    for name in (".cache/app/model", ".cache/app/unread", ".cache/other/unread", ".state/app/count"):
        strict.write(f"../home/{name}", "1")
    strict.conftest("import dotenv; dotenv.load_dotenv()")
    strict.tests(f"""
        import pathlib, socket
        HOME = pathlib.Path.home()
        @pytest.fixture(scope="session")
        def service(): return socket.create_connection(("localhost", {ports[0]}))
        def test_variables():
            import slow
            assert os.environ["MODE"] and os.getenv("API_TOKEN") and os.environ["KEY"] and dict(os.environ)
        def test_cache(tmp_path):
            import slow
            assert (HOME / ".cache/app").is_dir() and (HOME / ".cache/app/model").read_text()
            (tmp_path / "own").write_text((HOME / ".state/app/count").read_text())
            (HOME / ".state/app/count").write_text("2")
        def test_service(service): pass
        def test_program(): subprocess.run(["bash", "-c", ": </dev/tcp/127.0.0.1/{ports[1]}"], check=True)
        def test_own_server():
            with socket.create_server(("127.0.0.1", 0)) as own:
                socket.create_connection(own.getsockname()).close()
    """)
    variables = dict.fromkeys(("MODE", "API_TOKEN", "UNREAD"), "made-up")
    status, block, errors = suggest(strict, "--", "-q", env=variables)
    assert status == 0 and "made-up" not in block + errors, errors
    assert tomllib.loads(block)["tool"]["pytest"]["ini_options"] == {
        "isolate": "auto",
        "isolate_env": ["API_TOKEN", "MODE"],
        "isolate_read": ["~/.cache/app/model", ".env"],
        "isolate_layer": ["~/.state/app"],
        "isolate_allow": sorted(f"localhost:{port}" for port in ports[:2]),
        "isolate_scope": "auto",
        "isolate_mem": "256M",
        "isolate_timeout": "60s",
    }, block
    block, _, withheld = block.partition("# isolate_accept")
    assert tomllib.loads("entries" + withheld.replace("\n# ", "\n"))["entries"] == [
        *("env:API_TOKEN", "env:MODE", "file:.env"),
        *sorted(f"network:localhost:{port}" for port in ports[:2]),
    ]
    comments = {line.split('"')[1]: line.partition("# ")[2] for line in block.splitlines()[2:] if '"' in line}
    assert all(comment.startswith("test_it.py") for comment in comments.values()), block
    assert {name for name, comment in comments.items() if "REVIEW" in comment} == {"API_TOKEN", ".env"}
    assert comments[f"localhost:{ports[0]}"].startswith("test_it.py::test_service")
    assert comments[f"localhost:{ports[1]}"] == "test_it.py::test_program"
    assert "# Worth importing in a conftest: slow." in block
    strict.isolated(env=variables).expect(1, failed=3, error=1, passed=1)
    (strict / "pytest.ini").unlink()
    strict.write("pyproject.toml", block)
    strict.pytest("--isolate=strict", env=variables).expect(0, "at level strict", passed=5)


def settings_in(block):
    return tomllib.loads(block)["tool"]["pytest"]["ini_options"]


def adopt(project, block):
    (project / "pytest.ini").unlink()
    project.write("pyproject.toml", block)


def test_every_way_of_asking_is_seen_and_clearing_away_is_not(walled):
    needed = ["access", "getsize", "listed.ini", "lstat", "path_stat", "stat"]
    for name in (*needed, "resolved/file", "stale.pid"):
        walled.write(f"../home/{name}", "[section]")
    walled.tests("""
        import configparser, pathlib
        HOME = pathlib.Path.home()
        def test_pop(): os.environ.pop("POPPED")
        def test_pop_default(): assert os.environ.pop("USED", None)
        def test_del(): del os.environ["DELETED"]
        def test_delenv(monkeypatch): monkeypatch.delenv("PATCHED")
        def test_clearing_away(monkeypatch):
            os.environ.pop("DROPPED", None)
            monkeypatch.delenv("OPTIONAL", raising=False)
            for name in [name for name in os.environ if name.startswith("CLOUD_")]:
                os.environ.pop(name)
            os.environ.clear()
            if (HOME / "stale.pid").exists():
                (HOME / "stale.pid").unlink()
        def test_files():
            assert os.access(HOME / "access", os.R_OK) and os.path.getsize(HOME / "getsize")
            os.stat(path=HOME / "stat"), os.lstat(HOME / "lstat"), (HOME / "path_stat").stat()
            assert configparser.ConfigParser().read(["absent.ini", HOME / "listed.ini"])
            (HOME / "resolved/file").resolve(), os.path.realpath(HOME / "resolved")
    """)
    names = ["DELETED", "PATCHED", "POPPED", "USED"]
    variables = dict.fromkeys((*names, "DROPPED", "OPTIONAL", "CLOUD_KEY"), "made-up")
    status, block, errors = suggest(walled, env=variables)
    assert status == 0, errors
    assert settings_in(block)["isolate_env"] == names
    assert settings_in(block)["isolate_read"] == [f"~/{name}" for name in needed]
    adopt(walled, block)
    walled.pytest(env=variables).expect(0, passed=6)


def test_a_variable_with_an_odd_name_is_granted_and_no_other(project):
    names = ["A B", "C,D", "E[1]", "F*", "G\udcff"]
    project.tests(f"def test_it(): assert all(os.environ[name] for name in {names!a})")
    variables = dict.fromkeys([*names, "E1", "FF"], "made-up")
    status, block, errors = suggest(project, env=variables)
    assert status == 0, errors
    adopt(project, block)
    project.tests("def test_others(): assert not {'E1', 'FF'} & {*os.environ}", "test_others.py")
    project.pytest(env=variables).expect(0, passed=2)


REWRITING = """
    import pathlib, tempfile
    HOME = pathlib.Path.home()
    def rewrite(cache, text):
        with tempfile.NamedTemporaryFile("w", dir=cache.parent, delete=False) as new:
            new.write(text)
        os.replace(new.name, cache)
"""
CACHES = """
    def test_rewritten(): rewrite(HOME / ".cache/app/data", (HOME / ".cache/app/data").read_text())
    def test_unread(): rewrite(HOME / ".cache/unread/data", "1")
    def test_made():
        (HOME / ".cache/made").mkdir(parents=True, exist_ok=True)
        rewrite(HOME / ".cache/made/data", (HOME / ".cache/made/data").read_text())
    def test_rotated():
        (HOME / ".cache/log/data").rename(HOME / ".cache/log/data.1")
        (HOME / ".cache/log/data").touch()
    def test_scratch(): tempfile.TemporaryFile(dir=HOME / ".cache/scratch").close()
    def test_own(tmp_path): rewrite(tmp_path / "data", "1"), tempfile.NamedTemporaryFile().close()
"""
FOLDERS = [f"~/.cache/{name}" for name in ("app", "log", "made", "scratch", "unread")]


def test_caches_that_are_replaced_get_a_layer(sandboxed):
    for folder in FOLDERS:
        sandboxed.write(f"../home/{folder[2:]}/data", "1")
    sandboxed.tests(REWRITING + CACHES)
    status, block, errors = suggest(sandboxed)
    assert status == 0 and "REVIEW" not in block, errors + block
    assert sorted(settings_in(block)["isolate_layer"]) == FOLDERS
    assert not {"isolate_read", "isolate_write"} & settings_in(block).keys()
    adopt(sandboxed, block)
    sandboxed.pytest().expect(0, passed=6)


@pytest.mark.parametrize("folder", ["~", "~/.cache"])
def test_a_layer_on_a_shared_folder_is_left_to_a_person(sandboxed, folder):
    sandboxed.write(f"../home{folder[1:]}/data", "1")
    test = (
        f"    def test_it(): cache = HOME / '.{folder[1:]}/data'; rewrite(cache, str(int(cache.read_text())))"
    )
    sandboxed.tests(REWRITING + test)
    status, block, errors = suggest(sandboxed)
    assert status == 0 and f'"{folder}",  # test_it.py::test_it; REVIEW: ' in block, errors + block
    adopt(sandboxed, block)
    sandboxed.pytest().expect(0, passed=1)


def test_without_namespaces_the_only_layer_is_the_projects_copy(locked_down):
    for name in (
        *(f"../home/{folder[2:]}/data" for folder in FOLDERS),
        "../home/.state/count",
        "../home/.rc",
    ):
        locked_down.write(name, "1")
    for name in ("appended", "replaced", "only_read"):
        locked_down.write(name, "1")
    more = """
    def test_in_place(): open(HOME / ".state/count", "a").close()
    def test_in_home(): rewrite(HOME / ".rc", (HOME / ".rc").read_text())
    def test_project():
        open("appended", "a").close(), rewrite(pathlib.Path("replaced"), open("only_read").read())
        open("passing", "w").close(), os.remove("passing")
        os.makedirs("out", exist_ok=True)
        for number in range(6):
            open(f"out/{number}", "w").close()
    """
    locked_down.tests(REWRITING + CACHES + more)
    status, block, errors = suggest(locked_down)
    assert status == 0 and settings_in(block)["isolate_layer"] == ["."], errors + block
    expected = [*FOLDERS, "~/.rc", "~/.state"]
    assert sorted(settings_in(block)["isolate_write"]) == expected
    assert block.count("REVIEW: this host has no layer") == len(expected)
    adopt(locked_down, block)
    locked_down.pytest().expect(0, passed=9)


@pytest.mark.parametrize(
    "change, is_needed",
    [("shutil.rmtree('build')", True), ("os.utime('build/old')", True), ("open('build/old', 'a')", False)],
)
def test_a_copy_is_suggested_for_what_would_be_refused(locked_down, change, is_needed):
    locked_down.write("build/old", "old")
    locked_down.tests(f"import shutil\ndef test_it(): {change}")
    assert ("--isolate-layer=." in suggest(locked_down)[1]) == is_needed


def test_an_internet_host_is_left_to_a_person(sandboxed):
    """In a network of its own, where the address is one of loopback's."""
    script = """
import socket, subprocess, sys
from pytest_isolate._linux import addresses, interfaces, namespaces
namespaces.enter_inner(private_network=True, private_cgroups=False)
interfaces.add_to_loopback(addresses.Internet.of("93.184.215.14", 0))
with socket.create_server(("93.184.215.14", 8443)):
    sys.exit(subprocess.call(sys.argv[1:]))
"""
    sandboxed.tests("def test_it(): __import__('socket').create_connection(('93.184.215.14', 8443)).close()")
    first = ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", script]
    status, block, errors = suggest(sandboxed, first=first)
    assert status == 0, errors
    assert '"93.184.215.14:8443",  # test_it.py::test_it; REVIEW: an internet host' in block


def test_no_block_is_printed_unless_tests_ran(project):
    assert suggest(project)[:2] == (5, "")
    project.command("suggest", "tests").expect(4, "go after --")
    project.command("suggest", "--", "--isolate=strict").expect(4, "leave out --isolate")
