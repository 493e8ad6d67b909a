"""A child starts with nothing of the session's that is pending, locked or stale."""

import tempfile

import pytest


def test_a_child_sees_what_a_fixtures_thread_did_and_no_other_holds_its_sockets(project):
    project.tests("""
    import socket, threading
    SERVED = []
    @pytest.fixture(scope="session")
    def address():
        listener = socket.create_server(("127.0.0.1", 0))
        def serve():
            while True:
                with listener.accept()[0] as client:
                    SERVED.append(client.recv(1))
                    time.sleep(0.01)
        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()
    @pytest.mark.parametrize("turn", range(20))
    def test_it(address, turn):
        assert len(SERVED) == turn
        with socket.create_connection(address, timeout=10) as client:
            client.sendall(b"x")
            assert client.recv(1) == b""
    """)
    project.isolated("--isolate-scope=test").expect(0, passed=20)


@pytest.mark.parametrize("flags", [["--isolate"], []])
def test_a_lock_that_a_thread_holds_on_a_stream_is_free_in_the_child(project, flags):
    project.tests("""
    import io, logging, threading
    SESSION, writing, done = os.getpid(), threading.Event(), threading.Event()
    class Slow(io.RawIOBase):
        def writable(self): return True
        def write(self, data):
            if os.getpid() == SESSION:
                writing.set()
                done.wait(60)
            else: assert b"session" not in bytes(data)
            return len(data)
    handler = logging.StreamHandler(io.TextIOWrapper(io.BufferedWriter(Slow())))
    @pytest.fixture(scope="module")
    def busy():
        threading.Thread(target=lambda: print("session", file=handler.stream, flush=True)).start()
        writing.wait()
        yield
        done.set()
    @pytest.mark.isolated(timeout=10, scope="test")
    def test_it(busy): print("child", file=handler.stream, flush=True)
    """)
    project.pytest(*flags).expect(0, passed=1)


def test_an_exception_that_pytest_has_queued_is_reported_once(project):
    project.tests("""
    import threading
    @pytest.fixture(scope="module")
    def leaky(): open(__file__)
    @pytest.fixture(scope="class")
    def dying():
        yield
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    def test_leaks(leaky): pass
    class TestGroup:
        def test_dies_late(self, dying): pass
    @pytest.mark.parametrize("turn", range(4))
    def test_innocent(turn): pass
    """)
    project.pytest("-Werror", "--junitxml=r.xml").expect(1, passed=5, error=2)
    plain = project.report.outcomes()
    project.isolated("-Werror").expect(1, passed=5, error=2)
    assert project.report.outcomes() == plain


def test_an_armed_faulthandler_stops_no_child_and_still_fires(project):
    project.conftest("""
    import faulthandler
    def pytest_configure(): faulthandler.dump_traceback_later(600)
    def pytest_sessionfinish():
        print("waiting")
        time.sleep(2)
    @pytest.fixture(scope="session")
    def impatient(): faulthandler.dump_traceback_later(1.5, file=os.dup(LOG))
    LOG = os.open("log", os.O_WRONLY)
    """)
    log = project.write("log", "")
    project.tests("def test_fails(): assert 1 == 2\ndef test_arms(impatient): pass")
    project.isolated("--isolate-timeout=20", "--isolate-write=log").expect(
        1, "assert 1 == 2", failed=1, passed=1
    )
    assert project.report.endings()["test_fails"] == "completed"
    assert "Timeout" in log.read_text()


@pytest.mark.parametrize("scope", ["test", "session"])
def test_the_collector_sees_every_object(project, scope):
    project.tests("""
    import gc, weakref
    class Node: pass
    HELD = [Node()]
    HELD[0].itself = HELD[0]
    def test_it():
        assert gc.get_freeze_count() == 0
        assert any(referrer is HELD for referrer in gc.get_referrers(HELD[0]))
        reference = weakref.ref(HELD.pop())
        gc.collect()
        assert reference() is None
    """)
    project.isolated(f"--isolate-scope={scope}").expect(0, passed=1)


def test_an_interrupt_in_a_fork_handler_ends_the_run(project):
    project.tests("""
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
    os.register_at_fork(after_in_parent=interrupt)
    def test_one(): pass
    def test_two(): pass
    """)
    assert "passed" not in project.isolated().expect(2, "KeyboardInterrupt").output


def test_the_session_ends_as_python_does(project):
    project.tests("""
    import atexit, threading
    from concurrent.futures import ProcessPoolExecutor
    POOL = ProcessPoolExecutor(1)
    POOL.submit(int).result()
    atexit.register(print, "then atexit")
    def linger():
        threading.main_thread().join()
        print("first the thread", end=", ")
    threading.Thread(target=linger).start()
    def test_it(): pass
    """)
    project.isolated("--isolate-session-timeout=60").expect(0, "first the thread, then atexit", passed=1)


def test_a_child_starts_and_ends_as_a_process_should(project):
    project.tests("""
    import logging.handlers, multiprocessing, weakref
    logger = logging.getLogger("app")
    logger.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("out/log")))
    logger.warning("import")
    class Held: pass
    HELD = [Held()]
    weakref.finalize(HELD[0], logger.warning, "session's finalizer")
    def in_pool():
        with multiprocessing.get_context("forkserver").Pool(1) as pool: return pool.map(abs, [-1])
    @pytest.fixture(scope="session")
    def queue():
        assert in_pool() == [1]
        made = multiprocessing.Queue()
        made.put("fixture")
        assert made.get() == "fixture"
        return made
    @pytest.mark.parametrize("name", ["one", "two"])
    def test_it(queue, name):
        assert in_pool() == [1]
        queue.put(name)
        assert queue.get(timeout=10) == name
        logger.warning(name)
        HELD.append(Held())
        weakref.finalize(HELD[-1], logger.warning, f"{name}'s finalizer")
    """)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # for the fork server's socket
        run = project.isolated("--isolate-write=out", "--isolate-scope=test", env={"TMPDIR": short})
    run.expect(0, passed=2)
    expected = ["import", "one", "one's finalizer", "two", "two's finalizer", "session's finalizer"]
    assert (project / "out/log").read_text().splitlines() == expected


def test_what_a_test_prints_does_not_count_against_its_memory(strict):
    strict.tests("""
    @pytest.mark.isolated(mem="48M")
    def test_it():
        for _ in range(200): print("é" * 50_000)
    """)
    assert strict.isolated("-rP").expect(0, passed=1).output.count("é") == 200 * 50_000


def test_a_lock_that_a_mapping_holds_is_free_for_the_next_test(project):
    project.tests("""
    import fcntl, functools, mmap
    @functools.cache
    def store():
        file = open("/tmp/store", "a+b")  # a mapping does not hold a file of the layer open
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(4096)
        return mmap.mmap(file.fileno(), 4096), b"slow to free" * 2**23
    @pytest.mark.parametrize("turn", range(12))
    def test_it(turn): store()
    """)
    project.isolated().expect(0, passed=12)


def test_a_child_sees_what_a_signal_handler_did_in_the_session(project):
    project.tests("""
    HANDLED = []
    def handle(*_):
        HANDLED.append(True)
        open(f"handled-{len(HANDLED)}", "w").close()
    signal.signal(signal.SIGUSR1, handle)
    @pytest.mark.parametrize("turn", range(12))
    def test_it(turn):
        assert len(HANDLED) == turn
        os.kill(os.getppid(), signal.SIGUSR1)
        while not os.path.exists(f"handled-{turn + 1}"): time.sleep(0.01)
    """)
    project.isolated("--isolate-scope=test").expect(0, passed=12)
