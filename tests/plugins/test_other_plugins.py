"""Other plugins, the real ones."""

import json
import sys

import pytest

SHAPES = "def kind(sides):\n    if sides == 3:\n        return 'triangle'\n    return 'other'\n"
SHAPE_TESTS = "import shapes\ndef test_three(): shapes.kind(3)\ndef test_five(): shapes.kind(5)\n"
XDIST = ("-p", "xdist.plugin")


class TestCoverage:
    @pytest.fixture(autouse=True)
    def shapes(self, project):
        project.write("shapes.py", SHAPES)
        project.tests(SHAPE_TESTS)

    @pytest.mark.parametrize(
        "flags",
        [[], ["--cov-branch"], [*XDIST, "-n2"], ["--isolate-scope=module"], ["--isolate-scope=session"]],
    )
    def test_pytest_cov(self, walled, flags):
        walled.isolated(
            "-p", "pytest_cov.plugin", "--cov=shapes", "--cov-report=json:new/cov.json", *flags
        ).expect(0, passed=2)
        assert json.loads((walled / "new/cov.json").read_text())["totals"]["percent_covered"] == 100
        walled.run(sys.executable, "-m", "coverage", "report", "--fail-under=100").expect(0)

    def test_with_the_marker_alone(self, project):
        project.tests(SHAPE_TESTS + "pytestmark = pytest.mark.isolated")
        project.pytest("-p", "pytest_cov.plugin", "--cov=shapes", "--cov-fail-under=100").expect(0, passed=2)

    def test_contexts_and_configured_destinations(self, sandboxed):
        sandboxed.write(
            ".coveragerc", "[run]\ndata_file = data/cov\n[json]\noutput = out.json\nshow_contexts = true"
        )
        sandboxed.isolated(
            "-p", "pytest_cov.plugin", "--cov=shapes", "--cov-context=test", "--cov-report=json"
        ).expect(0)
        contexts = json.loads((sandboxed / "out.json").read_text())["files"]["shapes.py"]["contexts"]
        assert contexts["3"] == ["test_it.py::test_three|run"]
        assert (sandboxed / "data/cov").exists()

    @pytest.mark.parametrize("mode", [[], ["--branch"], ["-p"]])
    def test_coverage_run(self, walled, mode):
        coverage = (sys.executable, "-m", "coverage")
        walled.run(*coverage, "run", *mode, "--include=shapes.py", "-m", "pytest", "--isolate").expect(
            0, passed=2
        )
        if mode == ["-p"]:
            walled.run(*coverage, "combine").expect(0)
        walled.run(*coverage, "report", "--fail-under=100").expect(0, "shapes.py")


class TestXdist:
    def test_each_test_has_its_own_cgroup_and_no_worker_is_lost(self, strict):
        strict.tests("""
        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            assert "MADE_UP" not in os.environ
            subprocess.run(["cat", "/proc/self/cgroup"])
        def test_dies(): os.abort()
        @pytest.mark.isolated(mem="64M")
        def test_hog(): b"x" * (200 << 20)
        """)
        run = strict.isolated(
            *XDIST, "-n2", "--isolate=strict", "-Werror", "-rP", env={"MADE_UP": "x"}
        ).expect(1, failed=2, passed=6)
        assert "node down" not in run.output
        assert len({line.rpartition("/")[2] for line in run.output.splitlines() if "/child-" in line}) == 6
        assert set(strict.report.levels().values()) == {"strict"}
        assert strict.report.endings()["test_hog"] == "memory"
        assert strict.leftovers() == []

    @pytest.mark.parametrize("scope", ["test", "module", "session"])
    def test_workers_join_behind_any_walls(self, walled, scope):
        walled.tests("@pytest.mark.parametrize('n', range(6))\ndef test_it(n, tmp_path): pass")
        walled.isolated(*XDIST, "-n2", "--isolate=sandbox", f"--isolate-scope={scope}").expect(
            0, "6 tests at level", passed=6
        )

    def test_the_marker_alone(self, sandboxed):
        sandboxed.tests("def test_plain(): pass\n@pytest.mark.isolated\ndef test_dies(): os.abort()")
        sandboxed.pytest(*XDIST, "-n1", "--junitxml=r.xml").expect(
            1, "1 unmarked at none", failed=1, passed=1
        )
        assert sandboxed.report.suite["level"] == sandboxed.report.levels()["test_plain"] == "none"
        assert sandboxed.report.levels()["test_dies"] != "none"

    def test_a_worker_that_hangs_at_import_ends_the_run(self, project):
        project.tests("time.sleep(60)")
        project.isolated(*XDIST, "-n2", "--isolate-timeout=2").expect(2, "importing test_it.py")
        assert project.leftovers() == []


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout(project, method):
    project.tests("def test_slow(): time.sleep(30)\ndef test_next(): pass")
    project.isolated("-p", "pytest_timeout", "--timeout=1", f"--timeout-method={method}").expect(
        1, "Timeout", failed=1, passed=1
    )


@pytest.mark.parametrize("failure", ["assert False", "os.abort()"])
def test_rerunfailures(project, failure):
    project.tests(f"""
    SEEN = []
    def test_flaky(tmp_path_factory):
        SEEN.append(1)
        flag = tmp_path_factory.getbasetemp() / "tried"
        if not flag.exists():
            flag.touch()
            {failure}
    def test_hopeless(): {failure}
    def test_still_isolated(): assert SEEN == []
    """)
    project.isolated("-p", "pytest_rerunfailures", "--reruns=1").expect(1, passed=2, failed=1, rerun=2)


def test_asyncio_with_a_session_loop(sandboxed):
    sandboxed.tests("""
    import asyncio, pytest_asyncio
    @pytest_asyncio.fixture(scope="session", loop_scope="session")
    async def address():
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as server:
            yield server.sockets[0].getsockname()
    @pytest.mark.asyncio(loop_scope="session")
    @pytest.mark.parametrize("n", range(2))
    async def test_it(address, n):
        reader, writer = await asyncio.open_connection(*address)
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()
    @pytest.mark.asyncio
    async def test_own_loop(): await asyncio.sleep(0)
    """)
    sandboxed.isolated(
        "-p", "pytest_asyncio.plugin", "-o", "asyncio_default_fixture_loop_scope=function"
    ).expect(0, passed=3)


def test_django_builds_its_database_once(sandboxed):
    sandboxed.write(
        "settings.py",
        """
    INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "TEST": {"NAME": "test.db"}}}
    """,
    )
    sandboxed.tests("""
    from django.contrib.auth.models import Group
    @pytest.fixture(scope="session")
    def django_db_setup(django_db_setup): open("events", "a").write("built")
    @pytest.mark.django_db
    @pytest.mark.parametrize("n", range(3))
    def test_it(n):
        Group.objects.create(name="one")
        assert Group.objects.count() == 1
    """)
    events = sandboxed.write("events", "")
    sandboxed.isolated("-p", "pytest_django.plugin", "--ds=settings", "--isolate-write=events").expect(
        0, passed=3
    )
    assert events.read_text() == "built"


def test_mock_and_hypothesis_with_every_installed_plugin_loaded(walled):
    walled.load_installed_plugins()
    walled.tests("""
    from hypothesis import given, settings, strategies as st
    def test_mock(mocker):
        mocker.patch("os.getcwd", return_value="here")
        assert os.getcwd() == "here"
    @settings(deadline=None)
    @given(st.integers(0, 1000))
    def test_shrinks(n): assert n < 50
    """)
    walled.isolated("--hypothesis-show-statistics").expect(1, "n=50", "Stopped because")
    assert any(path.is_file() for path in (walled / ".hypothesis/examples").rglob("*"))


class TestNeighbours:
    """Stand-ins with the real modules' names: these cannot be installed beside the others."""

    def test_pytest_forked_does_not_fork_again(self, project):
        project.write(
            "pytest_forked.py",
            """
        import pytest
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_protocol(): raise SystemError("forked again")
        """,
        )
        project.tests("def test_it(): pass")
        project.isolated("-p", "pytest_forked").expect(0, passed=1)

    @pytest.mark.parametrize("flags", [[], ["--isolate"]])
    def test_pytest_isolated_is_refused(self, project, flags):
        project.write("pytest_isolated/__init__.py", "")
        project.write("pytest_isolated/plugin.py", "")
        project.tests("@pytest.mark.isolated\ndef test_it(): pass")
        project.pytest("-p", "pytest_isolated.plugin", *flags).expect(4, "pytest-isolated is active too")


def test_a_rerun_tries_a_failed_wide_fixture_again_for_later_tests_too(project):
    project.tests("""
    @pytest.fixture(scope="module")
    def unsteady(tmp_path_factory):
        flag = tmp_path_factory.getbasetemp() / "tried"
        was_tried = flag.exists()
        flag.touch()
        assert was_tried
    @pytest.mark.flaky(reruns=1)
    def test_first(unsteady): pass
    def test_second(unsteady): pass
    """)
    project.isolated("-p", "pytest_rerunfailures").expect(0, passed=2, rerun=1)


@pytest.mark.parametrize(
    ("flags", "reruns"),
    [
        (["--rerun-exclude-path=test_it.py"], 0),
        (["--max-suite-reruns=3"], 3),
        (["-o", "only_rerun=KeyError"], 2),
        (["-o", "only_rerun=SIGABRT"], 4),
        (["--rerun-except=SIGABRT"], 2),
    ],
)
def test_a_crash_obeys_the_filters_of_rerunfailures(project, flags, reruns):
    project.tests(
        "def test_raises(): {}['key']\ndef test_dies(): os.abort()\ndef test_dies_too(): os.abort()"
    )
    run = project.isolated("-p", "pytest_rerunfailures", "--reruns=2", *flags).expect(1)
    assert run.counts == {"failed": 3} | ({"rerun": reruns} if reruns else {})
