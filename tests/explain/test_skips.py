"""A skip that may be for want of what a wall withheld is an error. Any other stays a skip."""

import re
import shlex
import socket

import pytest

SECRET = "made-up-secret"
VARIABLES = """
    IN_TEST NARROW WIDE AT_TOP IN_STRING IN_HELPER IN_CONFTEST BY_HOOK WHOLE_FILE UNITTEST PARAMETERS XFAIL
    UNRELATED LIBRARYS DEFAULT CONFIGURED IN_COPY
"""
FILES = {
    "conftest.py": """
        import dotenv
        dotenv.load_dotenv()
        LEVEL, URL = os.getenv("UNRELATED"), os.getenv("IN_CONFTEST")
        @pytest.fixture
        def narrow(): return os.getenv("NARROW")
        @pytest.fixture(scope="session")
        def wide(): return os.getenv("WIDE")
        @pytest.fixture
        def url(): return URL or pytest.skip("no URL")
        @pytest.fixture
        def passed_on(): return URL
        @pytest.fixture(scope="session")
        def lines(): return open(".env").readlines()
        @pytest.fixture
        def first_line(lines): return lines[:1]
        @pytest.fixture
        def values(): return dotenv.dotenv_values()
        @pytest.fixture
        def factory():
            def make(): return URL
            return make
        @pytest.fixture
        def faked(monkeypatch):
            monkeypatch.setenv("IN_CONFTEST", "fake")
            return {"IN_DOTENV": False}
        @pytest.fixture
        def parsed(tmp_path): return dotenv.dotenv_values(tmp_path / "absent")
        nameless = pytest.fixture(name="nameless")(lambda: None)
        @pytest.fixture
        def long_sum(): return 0 SUM
        def pytest_addoption(parser):
            default = os.getenv("DEFAULT")
            parser.addoption("--db-url", default=default)
            parser.addoption("--slow", action="store_true")
            parser.addoption("--live", action="store_true")
        def pytest_configure(config):
            config.option.live |= "CONFIGURED" in os.environ
    """,
    "hooked/conftest.py": """
        def pytest_configure(config): config.is_slow = os.getenv("BY_HOOK")
        def pytest_collection_modifyitems(config, items):
            for item in items:
                if "slow" in item.name and not config.is_slow:
                    item.add_marker(pytest.mark.skip)
    """,
    "hooked/test_hooked.py": "def test_walled_slow(): pass",
    "helpers.py": """
        import socket
        def is_up(): return not socket.socket().connect_ex(("127.0.0.1", PORT))
        needs_it = pytest.mark.skipif(not os.getenv("IN_HELPER"), reason="off")
    """,
    "settings.py": "LEVEL = os.getenv('UNRELATED')\nIS_SLOW = os.getenv('NOWHERE')",
    "probed.py": "import helpers; IS_UP = helpers.is_up()",
    "test_a_first_importer.py": """
        import helpers, probed
        def test_first(wide): pass
    """,
    "test_it.py": """
        import helpers, pathlib, unittest
        from probed import IS_UP
        def test_walled_in_test(): os.getenv("IN_TEST") or pytest.skip()
        def test_walled_narrow(narrow): narrow or pytest.skip()
        def test_walled_wide(wide): wide or pytest.skip()
        def test_walled_conftest(url): pass
        @pytest.mark.skipif("'IN_STRING' not in os.environ")
        def test_walled_string(): pass
        @helpers.needs_it
        def test_walled_helper(): pass
        @pytest.mark.skipif(not os.getenv("IN_DOTENV"), reason="no key")
        def test_walled_dotenv(): pass
        def test_walled_service(): helpers.is_up() or pytest.skip()
        @pytest.mark.skipif(not IS_UP, reason="down")
        def test_walled_probed(): pass
        @pytest.mark.skipif(not (pathlib.Path.home() / ".cache" / "model").exists(), reason="no model")
        def test_walled_home(): pass
        class TestUnit(unittest.TestCase):
            def test_walled_unittest(self): os.getenv("UNITTEST") or self.skipTest("off")
    """,
    "test_top.py": """
        IS_ON = os.getenv("AT_TOP")
        @pytest.mark.skipif(not IS_ON, reason="off")
        class TestAll:
            def test_walled_top(self): pass
        @pytest.mark.skip(reason="to do")
        def test_plain_mark(): pass
        @pytest.mark.skipif(sys.version_info < (9,) or os.name == "nt", reason="old")
        def test_plain_platform(): pass
        def test_plain_call(): pytest.skip("to do")
        def test_plain_import(narrow): narrow, pytest.importorskip("not_installed")
        @pytest.mark.xfail
        def test_plain_xfail(): assert os.getenv("IN_TEST") and False
    """,
    "test_autouse.py": """
        import unittest
        @pytest.fixture(autouse=True)
        def level(): os.getenv("UNRELATED")
        class TestUnit(unittest.TestCase):
            @unittest.skipUnless(os.getenv("NOWHERE"), "the host lacks it too")
            def test_plain_decorated(self): pass
            def test_plain_method(self): self.skipTest("to do")
        def test_plain_option(request): request.config.getoption("--slow") or pytest.skip()
        def test_plain_late(tmp_path):
            tmp_path.exists()
            if sys.platform != "win32": pytest.skip()
    """,
    "test_fixtures.py": """
        def test_walled_passed_on(passed_on): passed_on or pytest.skip()
        def test_walled_first_line(first_line): first_line or pytest.skip()
        def test_walled_values(values): values or pytest.skip()
        def test_walled_factory(factory): factory() or pytest.skip()
        def test_walled_by_name(request): request.getfixturevalue("passed_on") or pytest.skip()
        def test_plain_faked(faked): any(faked.values()) or pytest.skip()
        def test_plain_parsed(parsed): parsed or pytest.skip()
        def test_plain_nameless(nameless): nameless or pytest.skip()
        def test_plain_long_sum(long_sum): long_sum or pytest.skip()
        class TestOverridden:
            @pytest.fixture
            def passed_on(self): return None
            def test_plain_overridden(self, passed_on): passed_on or pytest.skip()
        @pytest.mark.usefixtures("passed_on")
        def test_plain_local(tmp_path):
            passed_on = os.listdir(tmp_path)
            passed_on or pytest.skip()
        def test_plain_named_in_a_string(passed_on, tmp_path): os.listdir(tmp_path) or pytest.skip("passed_on")
    """,
    "test_copy.py": """
        def test_walled_copy():
            variables = os.environ.copy()
            if not variables.get("IN_COPY"): pytest.skip()
    """,
    "test_options.py": """
        def test_walled_default(request): request.config.getoption("db_url") or pytest.skip()
        def test_walled_configured(pytestconfig): pytestconfig.option.live or pytest.skip()
    """,
    "test_parameters.py": """
        @pytest.mark.parametrize("one", os.getenv("PARAMETERS", "").split())
        def test_walled_parameters(one): pass
    """,
    "test_xfail.py": """
        @pytest.mark.xfail(not os.getenv("XFAIL"), reason="off")
        def test_walled_xfail(): assert os.getenv("XFAIL")
    """,
    "test_walled_file.py": """
        if not os.getenv("WHOLE_FILE"): pytest.skip(allow_module_level=True)
        def test_in_file(): pass
    """,
    "test_unrelated.py": """
        import pathlib, settings, socket, webbrowser
        webbrowser.register_standard_browsers()
        @pytest.mark.skipif(not os.getenv("NOWHERE"), reason="the host lacks it too")
        def test_plain_unset(wide): pass
        @pytest.mark.skipif(not settings.IS_SLOW, reason="another line of that module asked")
        def test_plain_helper(): pass
        def test_plain_closed(): socket.socket().connect_ex(("127.0.0.1", 1)) and pytest.skip()
        def test_plain_home(): (pathlib.Path.home() / "absent").exists() or pytest.skip()
    """,
}


def flags_in(text, *options):
    hints = "\n".join(re.findall(r"pytest-isolate: (.*)", text)).replace(",", "")
    return sorted({word for word in shlex.split(hints) if word.startswith(options)})


@pytest.fixture
def suite(request, server):
    project = request.getfixturevalue(request.param)
    port = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
    for name, text in FILES.items():
        project.tests(text.replace("PORT", str(port)).replace("SUM", "+ 0" * 400), name)
    project.write(".env", f"export IN_DOTENV={SECRET}")
    project.write("../home/.cache/model", SECRET)
    project.environment |= dict.fromkeys((*VARIABLES.split(), "BROWSER"), SECRET)
    return project


@pytest.mark.parametrize(
    ("suite", "arguments"),
    [("sandboxed", ""), ("sandboxed", "-pxdist -n2 --isolate-scope=test"), ("locked_down", "-s")],
    indirect=["suite"],
)
def test_only_a_skip_behind_a_wall_is_an_error_and_either_cure_works(suite, arguments):
    run = suite.isolated(*arguments.split()).expect(1)
    outcomes = {name.partition("[")[0]: outcome for name, outcome in suite.report.outcomes().items()}
    assert {name for name in outcomes if outcomes[name] in ("failure", "error")} == {
        name for name in outcomes if "walled" in name
    }, run.output
    assert sum("walled" in name for name in outcomes) == 24 and SECRET not in run.output
    assert "pytest-isolate why" not in run.output
    assert {outcomes[name] for name in outcomes if "plain" in name} == {"skipped"}
    if not arguments:
        granting = flags_in(run.output, "--isolate-env", "--isolate-read", "--isolate-allow")
        suite.isolated(*granting).expect(0, passed=25, skipped=19, xfailed=1)
        accepted = suite.isolated(*flags_in(run.output, "--isolate-accept"), "--isolate-accept=env:UNR*")
        accepted.expect(0, passed=1, skipped=42, xfailed=2)
        assert "--isolate-" not in accepted.output


def test_a_skip_for_want_of_a_hidden_folders_files_is_an_error(sandboxed):
    sandboxed.run("git", "init", "-q").expect(0)
    sandboxed.write(".gitignore", "generated/\nunused/")
    for name in ("shared/generated/a.json", "shared/unused/a.json", "shared/notes", "service/pytest.ini"):
        sandboxed.write(name, "")
    source = """
        import pathlib, subprocess
        MADE = pathlib.Path(__file__).parents[1] / "shared" / "generated"
        @pytest.mark.parametrize("path", [*MADE.glob("*.json")])
        def test_walled_listed(path): pass
        def test_plain_git(): subprocess.run(["git", "status"], check=True), pytest.skip()
    """
    sandboxed.tests(source, "service/test_listed.py")
    source = """
        @pytest.mark.skipif(not os.path.exists("../shared/generated/a.json"), reason="not built")
        def test_walled_named(): pass
        def test_plain_absent(): os.path.exists("../shared/generated/b.json") or pytest.skip()
    """
    sandboxed.tests(source, "service/test_named.py")
    start = ("sh", "-c", 'cd service && exec "$@"', "-")
    run = sandboxed.isolated(first=start).expect(1, error=2, skipped=2)
    assert "unused" not in run.output
    sandboxed.isolated(*flags_in(run.output, "--isolate-read"), first=start).expect(0, passed=2, skipped=2)


@pytest.mark.parametrize("flags", [["--isolate"], []])
def test_a_failure_gets_no_hint_for_what_is_accepted(sandboxed, flags):
    sandboxed.tests("@pytest.mark.isolated\ndef test_it(): assert os.getenv('KEY') or os.getenv('MODE')")
    run = sandboxed.pytest(*flags, "--isolate-accept=env:KEY", env={"KEY": SECRET, "MODE": SECRET})
    assert "--isolate-env=KEY" not in run.expect(1, "--isolate-env=MODE", failed=1).output


def test_an_entry_holds_only_in_its_node_and_run_leaves_skips_alone(sandboxed):
    sandboxed.tests("""
        def test_one(): os.getenv("KEY") or pytest.skip("no key")
        def test_two(): os.getenv("KEY") or pytest.skip("no key")
        def test_passes(): pass
    """)
    sandboxed.environment["KEY"] = SECRET
    sandboxed.write("../temp/list", "env:KEY in test_it.py::test_one")
    run = sandboxed.isolated("-pxdist", "-n1", "--isolate-accept", f"@{sandboxed.temp}/list")
    run.expect(1, "test_two - Skipped behind a wall: no key", failed=1, passed=1, skipped=1)
    sandboxed.command("run", "--", "pytest").expect(0, passed=1, skipped=2)
