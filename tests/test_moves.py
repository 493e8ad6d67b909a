"""With no scope named, a test that a fork cannot serve runs in the session."""

import pytest

POOL = """
    from concurrent.futures import ThreadPoolExecutor
    @pytest.fixture(scope="module")
    def pool():
        with ThreadPoolExecutor(1, "pool") as made:
            made.submit(int).result()
            time.sleep(0.1)
            yield made
    def note(text): print(text, file=open("out/events", "a"), flush=True)
"""


def scopes(project):
    return {name: case.isolation["scope"] for name, case in project.report.cases.items()}


def events(project):
    return (project / "out/events").read_text().split()


@pytest.mark.parametrize(
    "wait",
    [
        "pool.submit(int).result()",
        "import asyncio; loop = asyncio.new_event_loop(); loop.run_until_complete(loop.run_in_executor(pool, int))",
    ],
    ids=["lock", "event loop"],
)
def test_a_stalled_child_is_ended_and_later_tests_go_straight_to_the_session(walled, wait):
    walled.tests(
        POOL
        + f"""
    @pytest.mark.parametrize("name", ["one", "two"])
    def test_it(pool, name):
        note(name)
        {wait}
    def test_apart(): pass
    """
    )
    walled.isolated("--isolate-write=out", "-rP").expect(
        0,
        "2 tests ran in the session, as a fork loses the threads of the module fixture 'pool'",
        "first attempt",
        passed=3,
    )
    assert events(walled) == ["one", "one", "two"]
    assert list(scopes(walled).values()) == ["session", "session", "test"]
    assert len(set(walled.report.levels().values())) == 1


def test_a_child_that_waits_for_something_else_is_left_alone(project):
    project.tests(
        POOL
        + """
    import multiprocessing, threading
    def test_it(pool):
        subprocess.run(["sleep", "1.3"], capture_output=True)
        done = threading.Event()
        threading.Timer(1.3, done.set).start()
        done.wait()
    """
    )
    project.isolated().expect(0, "1 test ran without the threads of the module fixture 'pool'", passed=1)
    assert scopes(project) == {"test_it": "test"}


@pytest.mark.parametrize("flags", [[], ["-s"], ["-p", "xdist.plugin", "-n1"]])
def test_a_failure_is_tried_once_in_the_session(project, flags):
    project.tests(
        POOL + "    def test_it(pool): pool.submit(int).result(timeout=0.2)\n    def test_next(): pass"
    )
    project.isolated("-x", *flags).expect(0, "1 test ran in the session", passed=2)
    assert (project.report.outcomes()["test_it"], project.report.element.get("tests")) == ("passed", "2")


def test_what_is_never_tried_again(project):
    project.tests(
        POOL
        + """
    @pytest.mark.xfail
    def test_expected(pool): note("xfail"); assert False
    def test_crash(pool): note("crash"); os.abort()
    @pytest.mark.isolated
    def test_marked(pool): note("marked"); assert False
    @pytest.mark.parametrize("name", "abcd")
    def test_broken(pool, name): note(name); assert False
    """
    )
    project.isolated("--isolate-write=out").expect(1, failed=6, xfailed=1)
    assert events(project) == ["xfail", "crash", "marked", *"aabbccd"]


def test_a_suite_that_leaks_state_beside_a_server_thread_keeps_its_forks(project):
    project.tests("""
    import http.server, threading, urllib.request
    LEAKED = []
    @pytest.fixture(scope="session")
    def url():
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return "http://127.0.0.1:%d/pytest.ini" % server.server_port
    @pytest.mark.parametrize("turn", range(3))
    def test_it(url, turn):
        assert LEAKED == []
        LEAKED.append(urllib.request.urlopen(url).read())
    """)
    project.isolated().expect(0, passed=3)
    project.command("gate", "r.xml", "--scope", "test").expect(0, "gate passed")
    project.pytest().expect(1, passed=1, failed=2)


def test_a_moved_test_keeps_its_limits_and_its_deadline(strict):
    strict.conftest("def pytest_isolate_scope(item): return None if 'forked' in item.name else 'session'")
    strict.tests("""
    HELD = []
    @pytest.fixture(scope="module")
    def large(): return b"x" * (150 << 20)
    @pytest.mark.parametrize("turn", range(2))
    def test_modest(large, turn): HELD.append(b"x" * (70 << 20))
    def test_helper_is_killed(): subprocess.run([sys.executable, "-c", "b'x' * (300 << 20)"])
    def test_hangs(): time.sleep(60)
    def test_hog(): b"x" * (300 << 20)
    def test_forked(): pass
    """)
    strict.isolated("--isolate=strict", "--isolate-mem=100M", "--isolate-timeout=3").expect(
        1, passed=3, failed=3
    )
    assert list(strict.report.endings().values()) == [
        "completed",
        "completed",
        "memory",
        "timeout",
        "memory",
        "completed",
    ]
    assert set(strict.report.levels().values()) == {"strict"}


@pytest.mark.parametrize("junit", ["full", "suite"])
def test_the_hook_chooses_a_scope_and_the_gate_sees_it(project, junit):
    project.conftest(
        "def pytest_isolate_scope(item): return {'test_one': 'Module', 'test_marked': 'session'}.get(item.name)"
    )
    project.tests("def test_one(): pass\n@pytest.mark.isolated\ndef test_marked(): pass")
    project.isolated(f"--isolate-junit={junit}").expect(0, passed=2)
    assert junit == "suite" or scopes(project) == {"test_one": "module", "test_marked": "test"}
    project.command("gate", "r.xml", "--require=process", "--scope=test").expect(69, "scope module")
    project.command("gate", "r.xml", "--scope=module").expect(0)
    project.isolated(f"--isolate-junit={junit}", "--isolate-scope=test").expect(0)
    project.command("gate", "r.xml", "--scope=test").expect(0)


def test_a_scope_that_does_not_exist_is_named(project):
    project.conftest("def pytest_isolate_scope(): return 'sesion'")
    project.tests("def test_it(): pass")
    project.isolated().expect(1, "pytest_isolate_scope returned 'sesion'", "did you mean 'session'", error=1)
    project.command("gate", "r.xml", "--scope=tset").expect(4, "did you mean 'test'")
