"""Widely used plugins give the same results, summaries and files with the bare flag as without it."""

import json
import re
import shutil

import pytest

PLUGINS = """
    pytest_dependency pytest_bdd.plugin allure_pytest.plugin flaky.flaky_pytest_plugin anyio.pytest_plugin
    pytest_httpserver.pytest_plugin pytest_socket pytest_randomly pytest_benchmark.plugin syrupy
    inline_snapshot.pytest_plugin
"""
SUITE = """
    import random, socket, urllib.request
    import anyio, numpy.random
    from flaky import flaky
    from pytest_bdd import given, scenarios, then

    @pytest.mark.dependency()
    def test_base(): pass
    @pytest.mark.dependency(depends=["test_base"])
    def test_runs_and_fails(): assert False
    @pytest.mark.dependency(depends=["test_runs_and_fails"])
    def test_skipped(): pass

    tries = []
    @flaky(max_runs=3)
    def test_flaky():
        tries.append(1)
        assert len(tries) == 2

    scenarios("it.feature")
    @given("a number", target_fixture="number")
    def _(): return 1
    @then("it is even")
    def _(number): assert number % 2 == 0

    @pytest.mark.parametrize("text", "ab")
    def test_httpserver(httpserver, text):
        httpserver.expect_request("/").respond_with_data(text)
        assert urllib.request.urlopen(httpserver.url_for("/")).read().decode() == text

    @pytest.fixture(scope="module")
    def anyio_backend(): return "asyncio"
    @pytest.fixture(scope="module")
    async def doubler(anyio_backend):
        ask, questions = anyio.create_memory_object_stream(1)
        tell, answers = anyio.create_memory_object_stream(1)
        async def serve():
            async for number in questions: await tell.send(2 * number)
        async with anyio.create_task_group() as group:
            group.start_soon(serve)
            yield ask, answers
            group.cancel_scope.cancel()
    @pytest.mark.anyio
    @pytest.mark.parametrize("number", [1, 2])
    async def test_anyio(doubler, number):
        await doubler[0].send(number)
        assert await doubler[1].receive() == 2 * number

    @pytest.fixture(scope="module")
    def opens_a_socket(): socket.socket().close()
    @pytest.mark.disable_socket
    def test_socket_blocked(opens_a_socket): pass
    def test_socket_open(): socket.socket().close()

    @pytest.fixture(scope="module")
    def drawn(): return random.random(), numpy.random.rand()
    @pytest.mark.parametrize("again", range(2))
    def test_draws(drawn, again): pytest.skip(f"drew {drawn} {random.random()} {numpy.random.rand()}")
"""
XDIST = ["-p", "xdist", "-n1"]  # these tests depend on each other, so a second worker would get none


def loading(names=PLUGINS):
    return [word for name in names.split() for word in ("-p", name)]


def observe(project, *flags):
    """All that a run leaves which does not depend on the time."""
    shutil.rmtree(project / "allure", ignore_errors=True)
    (project / "cucumber.json").write_text("[]")
    run = project.pytest(
        *loading(), "-p", "no:cacheprovider", "--randomly-seed=1", "--randomly-dont-reorganize", "-rs", *flags
    )
    allure = [json.loads(path.read_text()) for path in project.path.glob("allure/*-result.json")]
    features = json.loads((project / "cucumber.json").read_text())
    steps = [step for feature in features for scenario in feature["elements"] for step in scenario["steps"]]
    return {
        "counts": (run.status, run.counts),
        "outcomes": project.report.outcomes(),
        "draws": sorted(re.findall(r"drew \(.*", run.output)),
        "flaky": re.findall(r"^test_flaky (?:passed|failed).*", run.output, re.M),
        "cucumber": [(step["name"], step["result"]["status"]) for step in steps],
        "allure": sorted((result["name"], result["status"]) for result in allure),
    }


@pytest.mark.parametrize("flags", [[], XDIST, ["--alluredir=allure"]], ids=["alone", "xdist", "allure"])
def test_the_same_as_without_isolation(sandboxed, flags):
    sandboxed.tests(SUITE)
    sandboxed.write("it.feature", "Feature: It\n Scenario: Parity\n  Given a number\n  Then it is even\n")
    flags = [*flags, "--junitxml=r.xml", "--cucumberjson=cucumber.json"]
    plain = observe(sandboxed, *flags)
    assert len(plain["outcomes"]) == 13 and len(plain["draws"]) == 2 and plain["flaky"]
    assert plain["outcomes"]["test_socket_blocked"] == "error"
    assert bool(plain["allure"]) == ("--alluredir=allure" in flags)
    assert plain["cucumber"] or "-n1" in flags
    assert observe(sandboxed, *flags, "--isolate") == plain
    if not plain["allure"]:
        forked = [name for name, case in sandboxed.report.cases.items() if case.isolation["scope"] == "test"]
        assert forked == ["test_socket_open"]


def test_the_summary_is_quiet_about_plugins_that_lose_nothing(sandboxed):
    sandboxed.tests("""
    @pytest.fixture(scope="module")
    def wide(): pass
    def test_passes(wide): pass
    def test_fails(wide): assert False
    """)
    run = sandboxed.isolated(*loading()).expect(1, passed=1, failed=1)
    assert not re.findall(r"^isolation: \d+ tests? (?!at level).*", run.output, re.M)


def test_a_saved_benchmark_is_kept_and_gates_the_next_run(walled):
    walled.tests("def test_it(benchmark): benchmark.pedantic(time.sleep, [float(os.environ['SECONDS'])])")
    flags = loading("pytest_benchmark.plugin")
    walled.isolated(*flags, "--isolate-env=SECONDS=0", "--benchmark-save=base").expect(
        0, "benchmark: 1 tests"
    )
    gate = ["--benchmark-compare", "--benchmark-compare-fail=mean:0.2"]
    run = walled.isolated(*flags, *gate, "--isolate-env=SECONDS=0.5")
    assert run.status != 0 and "Performance has regressed" in run.output
    walled.isolated(*flags, *gate, "--isolate-env=SECONDS=0.5", "--isolate-scope=test").expect(
        0, "had to be forked, so pytest-benchmark does not know its results"
    )


def test_a_plugin_is_named_if_another_of_its_objects_reports_what_is_lost(project):
    project.conftest("""
    GATHERED = []
    def pytest_runtest_call(): GATHERED.append(object())
    class Reporter:
        def pytest_terminal_summary(self): print(len(GATHERED))
    def pytest_configure(config): config.pluginmanager.register(Reporter())
    """)
    project.tests("def test_it(): pass")
    project.isolated("--isolate-scope=test").expect(0, "what the hooks of conftest.py gather is lost")


def test_state_in_a_context_variable_reaches_the_session(project):
    project.conftest("""
    import contextvars
    NAMES = contextvars.ContextVar("names")
    NAMES.set([])
    def pytest_runtest_call(item): NAMES.get().append(item.name)
    def pytest_terminal_summary(): print("gathered", *NAMES.get())
    """)
    project.tests("def test_a(): pass\ndef test_b(): pass")
    project.isolated().expect(0, "gathered test_a test_b")


def test_numpy_draws_differ_between_tests_and_follow_the_seed(project):
    project.tests("""
    import numpy.random
    numpy.random.seed(1)
    @pytest.mark.parametrize("again", range(3))
    def test_it(again): pytest.skip(f"drew {numpy.random.rand()}")
    """)
    plain, first, second = (
        re.findall(r"drew \S+", project.pytest("-rs", *flags).output) for flags in ([], *[["--isolate"]] * 2)
    )
    assert len(set(first)) == 3 and first == second and first[0] == plain[0]


def test_each_test_finds_a_fixtures_file_where_the_fixture_left_it(project):
    project.write("data", "".join(f"{number}\n" for number in range(10_000)))
    project.tests("""
    @pytest.fixture(scope="module")
    def data():
        with open("data") as file:
            file.readline()
            yield file
    @pytest.fixture(scope="module")
    def log():
        with open("out/log", "w") as file:
            file.write("start ")
            yield file
            file.write("end")
    @pytest.mark.parametrize("name", ["one", "two"])
    def test_it(data, log, name):
        assert [*map(int, data)] == [*range(1, 10_000)]
        log.write(f"{name} ")
    """)
    project.isolated("--isolate-write=out", "--isolate-scope=test").expect(0, passed=2)
    assert (project / "out/log").read_text() == "start one two end"
