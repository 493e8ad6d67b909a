"""What isolation kept from the project is named, with an option that grants it."""

import re
import shlex
import socket

import pytest
from helpers.hosts import NO_LANDLOCK, on

SECRET = "made-up-secret"


def hints_in(text):
    return re.findall(r"pytest-isolate: (.*)", text)


def flags_in(lines):
    return sorted({word for line in lines for word in shlex.split(line) if word.startswith("--isolate-")})


def summary_of(run):
    return [line for line in run.output.splitlines() if re.match("isolation: .*hidden", line)]


def test_following_each_hint_ends_its_failure(walled):
    walled.write(".env", SECRET)
    walled.write("sub/.env.local", SECRET)
    for name in ("my settings", "logs/old", "linked", "checked", "present", "listed.ini", "single.ini"):
        walled.write(f"../home/{name}", f"[{SECRET}]")
    outside = walled.base / "outside"
    for name in ("new", "made"):
        (outside / name).mkdir(parents=True)
    walled.tests(f"""
        import configparser, pathlib
        HOME, OUTSIDE = pathlib.Path.home(), {str(outside)!r}
        def test_index(): os.environ["FIRST"]
        def test_getenv(): assert os.getenv("SECOND")
        def test_shell(): subprocess.run('test -n "$THIRD"', shell=True, check=True)
        def test_delenv(monkeypatch): monkeypatch.delenv("FOURTH")
        def test_pop(): os.environ.pop("SIXTH")
        def test_pop_default(): assert os.environ.pop("SEVENTH", None)
        def test_access(): assert os.access(HOME / "checked", os.R_OK)
        def test_lexists(): assert os.path.lexists(HOME / "present")
        def test_list(): assert configparser.ConfigParser().read(["absent.ini", HOME / "listed.ini"])
        def test_single(): assert configparser.ConfigParser().read(HOME / "single.ini")
        def test_dotenv(): assert open(".env").read()
        def test_program(): assert subprocess.check_output(["cat", "sub/.env.local"])
        def test_home(): open(HOME / "my settings")
        def test_exists(): assert (HOME / "linked").exists()
        def test_log(): open(HOME / "logs/new", "w")
        def test_new(): open(OUTSIDE + "/new/file", "w")
        def test_mkdir(): os.mkdir(OUTSIDE + "/made/folder")
        @pytest.fixture(scope="module")
        def wide(): return os.environ["FIFTH"]
        def test_fixture(wide): pass
    """)
    variables = dict.fromkeys(("FIRST", "SECOND", "THIRD", "FOURTH", "FIFTH", "SIXTH", "SEVENTH"), SECRET)
    run = walled.isolated(f"--isolate-read={outside}", env=variables).expect(1, failed=17, error=1)
    assert SECRET not in run.output
    hints = {name: hints_in(case.text.partition("\n")[2]) for name, case in walled.report.cases.items()}
    assert not {name: lines for name, lines in hints.items() if len(lines) != 1}
    flags = flags_in(line for lines in hints.values() for line in lines)
    assert len(flags) == len(hints)
    run = walled.isolated(f"--isolate-read={outside}", *flags, env=variables).expect(0, passed=18)
    assert not summary_of(run)


REWRITING = """
    import pathlib, tempfile
    def test_it():
        cache = pathlib.Path({path!r}).expanduser()
        count = int(cache.read_text() if cache.exists() else 0)
        with tempfile.NamedTemporaryFile("w", dir=cache.parent, delete=False) as new:
            new.write(str(count + 1))
        os.replace(new.name, cache)
        assert count
"""


@pytest.mark.parametrize(
    ("path", "granted", "cure"),
    [
        ("~/.cache/app/count", "read", "layer"),
        ("~/.cache/app/count", "write", "write"),
        ("~/.cache/app/count", "", "write"),
        ("~/count", "read", "layer"),
        ("data/count", "write", "write"),
    ],
)
def test_one_hint_lets_a_file_be_replaced(sandboxed, path, granted, cure):
    file = sandboxed.write(path.replace("~", str(sandboxed.home)), "1")
    sandboxed.tests(REWRITING.format(path=path))
    given = [f"--isolate-{granted}={file}"] * bool(granted)
    flags = flags_in(hints_in(sandboxed.isolated(*given).expect(1, failed=1).output))
    assert flags == [f"--isolate-{cure}={file.parent}"]
    sandboxed.isolated(*given, *flags).expect(0, passed=1)
    assert file.read_text() == ("2" if cure == "write" else "1")


def test_a_file_that_is_granted_for_reading_stays_read_only_in_a_writable_folder(sandboxed):
    file = sandboxed.write(sandboxed.home / "app/key", SECRET)
    sandboxed.tests(f"def test_it(): open({str(file)!r}, 'w').write('changed')")
    writable = f"--isolate-write={file.parent}"
    sandboxed.isolated(writable, f"--isolate-read={file}").expect(1, failed=1)
    assert file.read_text() == SECRET
    sandboxed.isolated(writable).expect(0, passed=1)
    assert file.read_text() == "changed"


def test_one_hint_lets_a_hidden_or_read_only_file_go(sandboxed):
    sandboxed.write(".env", SECRET)
    old = sandboxed.write(sandboxed.base / "outside/old", "")
    sandboxed.tests(f"""
        def test_replace(): open("new", "w").close(); os.replace("new", ".env")
        def test_remove(): os.remove({str(old)!r})
    """)
    given = f"--isolate-read={old.parent}"
    flags = flags_in(hints_in(sandboxed.isolated(given).expect(1, failed=2).output))
    assert flags == [f"--isolate-read={sandboxed / '.env'}", f"--isolate-write={old.parent}"]
    sandboxed.isolated(given, *flags).expect(0, passed=2)


def test_only_what_is_read_only_is_called_so(sandboxed, server):
    file, stale = sandboxed.write(sandboxed.temp / "one", ""), sandboxed.temp / "s"
    folder = sandboxed.write(sandboxed.base / "outside/old", "").parent
    server(socket.AF_UNIX, socket.SOCK_STREAM, str(stale))
    sandboxed.tests(f"""
        def test_file(): open({str(file)!r}, "w").write("remove()")
        def test_socket(): os.remove({str(stale)!r})
        def test_link(): open("new", "w").close(); os.symlink(os.path.abspath("new"), {str(folder / "new")!r})
    """)
    sandboxed.isolated(*(f"--isolate-read={path}" for path in (file, stale, folder))).expect(1, failed=3)
    hints = {name: hints_in(case.text)[0] for name, case in sandboxed.report.cases.items()}
    assert hints["test_file"].startswith(f"{file} is read-only")
    assert "if tests make it anew, do not grant it" in hints["test_socket"]
    assert hints["test_link"].startswith(f"{folder} is read-only")


@pytest.mark.parametrize("mode", ["process", "auto"])
def test_a_file_that_nothing_hides_is_not_called_hidden(locked_down, mode):
    on(locked_down, NO_LANDLOCK)
    locked_down.write(".env", SECRET)
    locked_down.tests("""
        def test_reads(): assert open(".env").read(); os.remove(".env"); open(".env")
        def test_skips(): os.path.exists(os.path.expanduser("~/absent")) or pytest.skip()
    """)
    assert "hidden" not in locked_down.pytest(f"--isolate={mode}").expect(1, failed=1, skipped=1).output


def test_a_protected_file_is_named(walled):
    walled.tests("def test_it(): open('pytest.ini', 'a')")
    walled.isolated().expect(1, "pytest.ini is protected from writes by --isolate-protect")


@pytest.mark.parametrize("name", ["conftest.py", "test_first.py"])
def test_a_file_that_fails_to_load_gets_a_hint_that_works(walled, name):
    walled.write(".env", SECRET)
    walled.tests("url = os.getenv('URL'); assert open('.env').read() and url", name)
    walled.tests("def test_it(): pass")
    run = walled.isolated(env={"URL": SECRET})
    assert run.status in (2, 4) and SECRET not in run.output
    flags = flags_in(hints_in(run.output))
    assert flags == ["--isolate-env=URL", f"--isolate-read={walled / '.env'}"], run.output
    walled.isolated(*flags, env={"URL": SECRET}).expect(0, passed=1)


def test_an_ordinary_failure_gets_no_hint(walled):
    walled.tests("""
        def test_one(): assert "MADE_UP" == ".env"
        def test_two(tmp_path): open(tmp_path / "absent")
        def test_three(): open("absent")
        def test_four(): open(os.path.expanduser("~/absent"))
        def test_five(monkeypatch): monkeypatch.delenv("MADE_UP", raising=False); os.environ["MADE_UP"]
        def test_six(): os.environ.pop("MADE_UP", None); os.environ.pop("MADE_UP")
    """)
    walled.write(".env", SECRET)
    run = walled.isolated(env={"MADE_UP": "x"}).expect(1, failed=6)
    assert not hints_in(run.output) and not summary_of(run)


ASKING = """
    import dotenv, pathlib, pydantic_settings, urllib.request, webbrowser
    pytestmark = pytest.mark.isolated
    class Settings(pydantic_settings.BaseSettings):
        model_config = {"env_prefix": "app_"}
        port: int = 0
    def test_libraries(monkeypatch):
        dotenv.load_dotenv(), Settings(), os.path.expandvars("$EXPANDED")
        urllib.request.getproxies(), dict(os.environ), monkeypatch.setenv("REPLACED", "1")
        pathlib.Path("~/.cache/model").expanduser().exists(), os.path.exists(os.path.expanduser("~/absent"))
        webbrowser.register_standard_browsers()
    def test_skips():
        if "DATABASE_URL" not in os.environ:
            pytest.skip()
"""


@pytest.mark.parametrize(
    "arguments",
    ["--isolate", "--isolate --isolate-scope=session", "--isolate --isolate-scope=module -n1", "", "-n1"],
)
def test_the_summary_names_what_the_project_asked_for_and_no_probe(sandboxed, arguments):
    sandboxed.write(".env", f"KEY={SECRET}")
    sandboxed.write("../home/.cache/model", SECRET)
    sandboxed.tests(ASKING)
    sandboxed.tests("os.getenv('AT_IMPORT') or pytest.skip(allow_module_level=True)", "test_other.py")
    asked = ["APP_PORT", "DATABASE_URL", "EXPANDED", *["AT_IMPORT"] * ("--isolate" in arguments)]
    variables = dict.fromkeys((*asked, "BROWSER", "REPLACED", "UNREAD", "http_proxy"), "912345")
    run = sandboxed.pytest("-pxdist", *arguments.split(), env=variables)
    run.expect(1, passed=1, failed=1, error=1) if "--isolate" in arguments else run.expect(
        0, skipped=2, passed=1
    )
    assert "912345" not in run.output
    expected = [*(f"--isolate-env={name}" for name in asked), f"--isolate-read={sandboxed / '.env'}"]
    assert flags_in(summary_of(run)) == sorted(expected)


def test_under_run_the_tree_does_not_learn_what_the_host_has(sandboxed):
    sandboxed.write("../home/there", SECRET)
    sandboxed.tests("""
        @pytest.mark.parametrize("name", ["there", "absent"])
        def test_it(name): open(os.path.expanduser(f"~/{name}"))
    """)
    run = sandboxed.command("run", "--", "pytest").expect(1, failed=2)
    assert run.output.count("if the host has") == 2 and not summary_of(run)


@pytest.mark.parametrize("command", [("pytest", "--isolate"), ("pytest-isolate", "suggest")])
def test_watching_does_not_show_in_a_test(walled, command):
    walled.tests("""
        import copy, genericpath, inspect, pathlib, pickle
        from unittest import mock
        def test_it():
            assert type(os.environ) is os._Environ and type(os.environ.copy()) is dict
            assert copy.deepcopy(os.environ) == os.environ and "ABSENT" not in os.environ
            assert ("MADE_UP" in os.environ) == ("_PYTEST_ISOLATE_SURVEY" in os.environ)
            os.environb[b"SHARED"] = b"1"
            assert os.environ["SHARED"] == "1"
            assert pickle.loads(pickle.dumps(os.path.exists)) is os.path.exists is genericpath.exists
            assert list(inspect.signature(os.path.exists).parameters) == ["path"]
            with mock.patch("os.stat", side_effect=OSError) as stat, mock.patch("os.getcwd") as getcwd:
                assert not os.path.exists(".env")
            assert (stat.call_count, getcwd.call_count) == (1, 0)
        @pytest.mark.parametrize("name", ["access", "stat", "lstat"])
        def test_built_in(name):
            function, original = getattr(os, name), getattr(__import__("posix"), name)
            assert inspect.isbuiltin(function) and (name == "lstat" or function in os.supports_dir_fd)
            for show in (repr, inspect.signature, inspect.getdoc, inspect.getmodule):
                assert show(function) == show(original)
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            assert type("Holder", (), {"held": function})().held is function
            with pytest.raises(TypeError) as raised:
                function()
            assert raised.tb.tb_next is None
            with mock.patch(f"os.{name}", autospec=True):
                getattr(os, name)(*["path", 0][: 1 + (name == "access")])
    """)
    walled.run(*command, env={"MADE_UP": "x"}).expect(0, passed=4)


@pytest.mark.parametrize("scope", ["test", "session"])
def test_a_change_that_a_subprocess_was_refused_is_named(locked_down, scope):
    for name in ("a/written", "b/touched", "c/removed", "d/moved", "e/spared"):
        locked_down.write(name, "before")
    locked_down.tests("""
        def run(command): subprocess.run(command, shell=True, check=True)
        def test_write(): run("echo other > a/written")
        def test_times(): run("touch b")
        def test_remove(): run("rm c/removed")
        def test_move(): run("mv d/moved d/elsewhere")
    """)
    other_causes = """
        import contextlib
        def test_reads(): subprocess.run("cat e/spared; false", shell=True, check=True)
        def test_moves_in(): subprocess.run("touch new; mv new e; false", shell=True, check=True)
        def test_copes():
            with contextlib.suppress(OSError): open("pytest.ini", "w").close()
            assert False
    """
    locked_down.tests(other_causes, "test_other_causes.py")
    scoped = f"--isolate-scope={scope}"
    locked_down.isolated(scoped).expect(1, failed=7)
    hints = {name: hints_in(case.text) for name, case in locked_down.report.cases.items()}
    assert not hints.pop("test_reads") + hints.pop("test_moves_in") + hints.pop("test_copes")
    assert [len(lines) for lines in hints.values()] == [1] * 4
    assert all(lines[0].startswith("a subprocess was refused") for lines in hints.values())
    flags = flags_in(line for lines in hints.values() for line in lines)
    flags.remove("--isolate-layer=.")  # the other cure, which test_refused_changes.py follows
    locked_down.isolated(scoped, *flags).expect(1, passed=4, failed=3)


def test_a_refused_change_is_named_with_the_marker_alone(locked_down):
    script = locked_down.write("run.sh", "before")
    script.chmod(0o755)
    database = locked_down.write("old.db", "")
    locked_down.tests("""
        pytestmark = pytest.mark.isolated
        def test_own(): open("run.sh", "w")
        def test_sqlite(): __import__("sqlite3").connect("old.db").execute("create table t (a)")
        def test_subprocess(): subprocess.run("echo other > run.sh", shell=True, check=True)
    """)
    locked_down.pytest("--junitxml=r.xml").expect(1, failed=3)
    for name, case in locked_down.report.cases.items():
        assert f"tests cannot change {database if name == 'test_sqlite' else script}" in case.text
    assert script.read_text() == "before"


def test_a_forged_refusal_does_not_end_the_run(locked_down):
    locked_down.tests("""
        import gc
        from pytest_isolate._linux import owner_tags
        from pytest_isolate._protocol.touch_log import RefusedChange, TouchLog
        def test_forges():
            log = next(one for one in gc.get_objects() if type(one) is TouchLog)
            for path in (os.path.abspath("data"), "/" + chr(0xD800), "/" + chr(0), "relative"):
                log.append(RefusedChange(owner_tags.owner_in(owner_tags.tag_of()), path, 1))
            assert False
        def test_next(): pass
    """)
    data = locked_down.write("data", "before")
    locked_down.isolated().expect(1, f"tests cannot change {data}", failed=1, passed=1)
