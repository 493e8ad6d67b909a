"""`pytest_isolate.Pool`."""

import asyncio
import itertools
import json
import os
import signal
import sys
import textwrap
import threading
import time

import psutil
import pytest
from helpers import docs
from helpers.harness import ROOT, finish, run_cgroups, wait_for
from helpers.results import make_own_environment

import pytest_isolate
from pytest_isolate._api.warm_process import WarmProcess

PYTEST = [sys.executable, "-m", "pytest", "-q"]
# A new interpreter has no boot.py on its command line.
IS_WARM = "b'boot.py' in open('/proc/self/cmdline', 'rb').read()"
WAITS = {
    "files": {"test_it.py": "import time\ndef test_it(): open('out/ready', 'w'); time.sleep(60)"},
    "write": "out",
}


@pytest.fixture
def tree(sandboxed, monkeypatch):
    for name, value in sandboxed.environment.items():
        monkeypatch.setenv(name, value)
    return sandboxed


@pytest.fixture
def without_our_plugin(tree, monkeypatch):
    monkeypatch.delenv("PYTEST_PLUGINS", raising=False)


def saying(expression):
    """A job whose one test prints the value."""
    source = f"import json, os, sys\ndef test_it(): print('\\nSAID', json.dumps({expression}))"
    return {"files": {"test_it.py": source}, "arguments": ["-s"]}


def said(result):
    assert result.status == "passed", result.output
    return json.loads(result.output.partition("\nSAID ")[2].partition("\n")[0])


def warm_process():
    (only,) = [one for one in psutil.Process().children() if one.status() != psutil.STATUS_ZOMBIE]
    return only


SAME_VERDICTS = f"""
import sys, pytest_isolate
command = [sys.argv[1], "-m", "pytest", "-q"]
jobs = [
    {{}},
    {{"files": {{"src/calc.py": "def add(a, b): return a - b"}}}},
    {{"files": {{"src/calc.py": "import os; add = lambda a, b: os.abort()"}}}},
    {{"files": {{"src/calc.py": "def add(a, b) return"}}}},
    # It hides a module that the warm process has loaded.
    {{"files": {{"getpass.py": "getuser = None", "test_more.py": "import getpass\\ndef test_it(): assert not getpass.getuser"}}}},
]
def verdict(result):
    return result.status, result.exit_code, result.level, [(one.id, one.outcome, getattr(one, "ending", None)) for one in result.tests]
with pytest_isolate.Pool(command, jobs=2, env="PYTHONPATH=src") as pool:
    warm = dict(pool.map(jobs))
    probe = pool.run(files={{"test_it.py": "def test_it(): assert {IS_WARM}"}})
for index, job in enumerate(jobs):
    cold = pytest_isolate.run(command, env="PYTHONPATH=src", **job)
    assert verdict(warm[index]) == verdict(cold), (warm[index], cold)
print(probe.status, [warm[index].status for index in sorted(warm)])
"""


@pytest.mark.parametrize(("walls", "has_package"), [("sandboxed", True), ("locked_down", False)])
def test_warm_jobs_get_the_verdicts_of_cold_ones(request, walls, has_package):
    project = request.getfixturevalue(walls)
    project.write("src/calc.py", "def add(a, b): return a + b")
    project.tests("import calc\ndef test_add(): assert calc.add(1, 2) == 3")
    if not has_package:
        project.load_installed_plugins()
        project.tests(
            "def test_none_is_lent():\n assert not {'psutil', 'pytest_isolate'} & {*sys.modules}",
            "test_own.py",
        )
    before = project.snapshot()
    python = sys.executable if has_package else request.getfixturevalue("python_without_us")
    project.run(sys.executable, "-c", SAME_VERDICTS, python).expect(
        0, "passed ['passed', 'failed', 'failed', 'failed', 'passed']"
    )
    assert (project.snapshot(), project.leftovers()) == (before, [])


@pytest.fixture
def python_without_us(tmp_path_factory):
    return make_own_environment(tmp_path_factory.mktemp("environment"))


def test_jobs_share_no_seed_no_file_and_no_secret(tree, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "made-up-" + "secret")
    look = """[
        __import__("random").random(), sys.modules["numpy.random"].rand(), hash("text"),
        os.path.exists("mine") or open("mine", "w").close(),
        [one for one in __import__("gc").get_objects() if type(one) is dict and one.get("API_TOKEN")],
    ]"""
    with pytest_isolate.Pool(["pytest"], tree.path, preload=["numpy.random"]) as pool:
        first, second = (said(pool.run(**saying(look))) for _ in range(2))
        assert "API_TOKEN" not in warm_process().environ()
        asked = {**saying("os.environ['API_TOKEN']"), "env": "API_TOKEN"}
        assert said(pool.run(**asked)) == "made-up-secret"
    assert [one == other for one, other in zip(first[:3], second, strict=False)] == [False, False, True]
    assert first[3:] == second[3:] == [None, []]


def test_a_job_without_a_candidate_writes_to_no_shared_tree(locked_down):
    locked_down.tests(f"""
        def test_it():
            open("mine", "w").close()
            assert "mine" not in os.listdir({str(locked_down.path)!r})
    """)
    script = "import pytest_isolate\nwith pytest_isolate.Pool(['pytest']) as pool: print(pool.run().status)"
    locked_down.run(sys.executable, "-c", script).expect(0, "passed")


@pytest.mark.usefixtures("without_our_plugin")
def test_a_preload_may_hold_what_only_claims_to_be_a_module(tree):
    (tree.base / "library").mkdir()
    (tree.base / "library/lib.py").write_text(
        "import sys\nclass LikeCffi: __slots__, __class__ = (), type(sys)\nsys.modules['lib.c'] = LikeCffi()"
    )
    tree.tests("def test_it(): assert 'lib.c' in sys.modules")
    variables = {"PYTHONPATH": str(tree.base / "library")}
    with pytest_isolate.Pool(PYTEST, tree.path, preload="lib", env=variables) as pool:
        assert (pool.run().status, pool.cold_reason) == ("passed", None)


@pytest.mark.usefixtures("without_our_plugin")
def test_preloaded_modules_find_the_jobs_folder_and_path(tree, python_without_us):
    (tree.base / "library").mkdir()
    (tree.base / "library/lib.py").write_text("import pathlib; HERE = pathlib.Path.cwd()")
    tree.tests("import lib\ndef test_it(): assert lib.HERE.samefile('.')")
    command = [python_without_us, "-m", "pytest", "-p", "xdist.plugin", "-n1", "--max-worker-restart=0"]
    variables = {"PYTHONPATH": str(tree.base / "library")}
    with pytest_isolate.Pool(command, tree.path, preload=["lib", "xdist"], env=variables) as pool:
        for arguments in ([], ["-n0"]):
            result = pool.run(arguments=arguments)
            assert (result.status, pool.cold_reason) == ("passed", None), result.output


@pytest.mark.usefixtures("without_our_plugin")
def test_a_module_beside_the_tests_hides_one_that_only_the_warm_process_has(tree, python_without_us):
    script = python_without_us.with_name("pytest")
    script.write_text(f"#!{python_without_us}\nimport pytest\nraise SystemExit(pytest.console_main())")
    script.chmod(0o755)
    files = {
        "tests/resource.py": "OWN = 1",
        "tests/test_it.py": "from resource import OWN\ndef test_it(): pass",
    }
    with pytest_isolate.Pool([script], tree.path) as pool:
        assert (pool.run(files=files).status, pool.cold_reason) == ("passed", None)


@pytest.mark.usefixtures("without_our_plugin")
def test_an_environment_in_the_base_gains_no_byte_code(tree, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    python = make_own_environment(tree / ".venv")
    for packages in tree.path.glob(".venv/lib/*/site-packages"):
        (packages / "lib.py").touch()
    with pytest_isolate.Pool([python, "-m", "pytest"], tree.path, preload="lib") as pool:
        assert said(pool.run(**saying(f"[{IS_WARM}, sys.dont_write_bytecode]"))) == [True, False]
    assert not [*tree.path.glob(".venv/lib/*/site-packages/__pycache__")]


def test_byte_code_is_compiled_once_and_never_stands_for_a_candidates_file(tree):
    tree.write("calc.py", "VALUE = 1")
    tree.conftest(
        "COMPILED = sys.compiled = []\nsys.addaudithook(lambda event, given: event == 'compile' and COMPILED.append(os.path.basename(str(given[1]))))"
    )
    tree.tests("""
        if os.path.exists("replace"):
            before = os.stat("calc.py")
            with open("calc.py", "w") as file: file.write("VALUE = 2")
            os.utime("calc.py", ns=(before.st_atime_ns, before.st_mtime_ns))
        import calc, json
        def test_it(): print("\\nSAID", json.dumps([calc.VALUE, sorted({"calc.py", "test_it.py"} & {*sys.compiled})]))
    """)
    with pytest_isolate.Pool([*PYTEST, "-s"], tree.path, jobs=1) as pool:
        assert said(pool.run()) == [1, ["calc.py", "test_it.py"]]
        assert said(pool.run()) == [1, []]
        assert said(pool.run(files={"replace": ""})) == [2, ["calc.py"]]
        assert said(pool.run(files={"calc.py": "VALUE = 2"})) == [2, ["calc.py"]]
        tree.write("calc.py", "VALUE = 3")
        assert said(pool.run()) == [3, ["calc.py"]]


def test_it_outlives_its_warm_process_and_follows_the_environment(tree):
    library = tree.base / "library"
    library.mkdir()
    (library / "lib.py").write_text("VERSION = 1")
    (tree / "out").mkdir()
    version = saying(f"[sys.modules['lib'].VERSION, {IS_WARM}]")
    slow = "import os, time\ndef test_it():\n open('out/ready', 'w')\n while not os.path.exists('out/go'): time.sleep(0.01)"
    with pytest_isolate.Pool(
        PYTEST, tree.path, jobs=2, preload="lib", env={"PYTHONPATH": str(library)}
    ) as pool:
        assert said(pool.run(**version)) == [1, True]
        (library / "lib.py").write_text("VERSION = 22")
        assert said(pool.run(**version)) == [22, True]

        def kill():
            wait_for((tree / "out/ready").exists)
            warm_process().kill()
            time.sleep(0.2)
            (tree / "out/go").touch()

        killer = threading.Thread(target=kill)
        killer.start()
        assert pool.run(files={"test_it.py": slow}, write="out", timeout=60).status == "passed"
        killer.join()
        assert said(pool.run(**version)) == [22, True]
    assert (psutil.Process().children(), tree.leftovers()) == ([], [])


def test_what_a_job_wrote_to_the_environment_never_runs_outside_the_walls(tree):
    library, canary = tree.base / "library", tree.home / "canary"
    library.mkdir()
    (library / "lib.py").write_text("")
    plants = (
        f"def test_it(): open({str(library / 'lib.py')!r}, 'w').write({f'open({str(canary)!r}, chr(119))'!r})"
    )
    with pytest_isolate.Pool(PYTEST, tree.path, preload="lib", env={"PYTHONPATH": str(library)}) as pool:
        assert pool.run(files={"test_it.py": plants}, write=library).status == "passed"
        assert (said(pool.run(**saying(IS_WARM))), canary.exists()) == (False, False)
    with pytest_isolate.Pool(PYTEST, tree.path, preload="lib", env={"PYTHONPATH": str(library)}):
        assert canary.exists()  # the control


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import own", "own is a module of the tree"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
            "thread",
        ),
        (
            "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.sleep, 9)",
            "thread",
        ),
        ("import socket; held = socket.socket()", "opens a file"),
        ("raise RuntimeError('broken')", "broken"),
    ],
)
def test_a_preload_that_jobs_could_not_use_is_refused_by_name(tree, source, words):
    tree.write("own.py", f"open({str(tree.home / 'canary')!r}, 'w')")
    (tree.base / "lib.py").write_text(f"import sys; sys.path.append({str(tree.path)!r})\n{source}")
    with pytest.raises(ValueError, match=f"cannot preload lib: .*{words}"):
        pytest_isolate.Pool(PYTEST, tree.path, preload=["lib"], env={"PYTHONPATH": str(tree.base)})
    assert (psutil.Process().children(), (tree.home / "canary").exists()) == ([], False)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"jobs": 0}, ValueError), ({"preload": ["a b"]}, ValueError), ({"sesion_mem": 1}, TypeError)],
)
def test_bad_arguments_raise(options, error):
    with pytest.raises(error):
        pytest_isolate.Pool(PYTEST, **options)


def test_map_takes_an_endless_iterable_and_any_command(tree):
    taken = itertools.count()
    with pytest_isolate.Pool(["sh", "-c"], tree.path, jobs=2) as pool:
        assert "neither" in pool.cold_reason
        results = pool.map({"arguments": [f"exit {number}"]} for number in taken)
        assert all(index == result.exit_code for index, result in itertools.islice(results, 5))
        assert next(taken) <= 7
    with pytest.raises(RuntimeError, match="closed"):
        pool.run()


def test_the_default_ceilings_are_shared_out(strict, tree):
    hog = "import time\ndef test_it(): kept = b'x' * (300 << 20)"
    jobs = psutil.virtual_memory().total // (200 << 20)
    with pytest_isolate.Pool(PYTEST, tree.path, jobs=jobs) as pool:
        assert pool.run(files={"test_it.py": hog}).status == "ran_away"
        assert pool.run(files={"test_it.py": hog}, session_mem="1G").status == "passed"


def test_cancelling_interrupting_and_closing_leave_nothing(tree):
    ready = tree / "out/ready"

    def when_ready(action):
        def wait():
            wait_for(ready.exists)
            ready.unlink()
            action()

        threading.Thread(target=wait).start()

    async def cancel(pool):
        running, waiting = (asyncio.create_task(pool.run_async(**WAITS)) for _ in range(2))
        await asyncio.to_thread(wait_for, ready.exists)
        ready.unlink()
        for task in (waiting, running):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    descriptors = psutil.Process().num_fds()
    with pytest_isolate.Pool(PYTEST, tree.path, jobs=1) as pool:
        asyncio.run(cancel(pool))
        assert tree.leftovers() == []
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        when_ready(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
        with pytest.raises(KeyboardInterrupt):
            pool.run(**WAITS)
        signal.signal(signal.SIGUSR1, previous)
        assert tree.leftovers() == []
        when_ready(pool.close)
        assert pool.run(**WAITS).status == "cancelled"
    assert (tree.leftovers(), psutil.Process().children(), psutil.Process().num_fds()) == (
        [],
        [],
        descriptors,
    )


def test_a_second_close_waits_for_the_first(tree, monkeypatch):
    has_begun, close = threading.Event(), WarmProcess.close
    monkeypatch.setattr(WarmProcess, "close", lambda self: (has_begun.set(), time.sleep(0.3), close(self)))
    with pytest_isolate.Pool(PYTEST, tree.path) as pool:
        (first := threading.Thread(target=pool.close)).start()
        has_begun.wait()
    left = psutil.Process().children()
    first.join()
    assert left == []


def test_it_ends_with_its_caller_even_if_that_has_forked(walled):
    script = f"""
        import os, threading, time, pytest_isolate
        pool = pytest_isolate.Pool({PYTEST!r})
        threading.Thread(target=lambda: pool.run(**{WAITS!r})).start()
        while not os.path.exists("out/ready"): time.sleep(0.01)
        if not os.fork():
            os.chdir("/"); os.close(1); os.close(2); open({str(walled / "forked")!r}, "w"); time.sleep(20); os._exit(0)
        time.sleep(60)
    """
    process = walled.start(sys.executable, "-c", textwrap.dedent(script))
    wait_for((walled / "forked").exists)
    cgroups = {folder for one in walled.processes() for folder in run_cgroups(one.pid)}
    (caller,) = [one for one in walled.processes() if one.cmdline()[:2] == [sys.executable, "-c"]]
    warm, fork = sorted(caller.children(), key=lambda one: "-c" in one.cmdline())
    caller.kill()
    finish(process)
    wait_for(lambda: not walled.leftovers() and not any(map(os.path.exists, cgroups)), seconds=10)
    assert fork.is_running()
    assert not warm.is_running() or warm.status() == psutil.STATUS_ZOMBIE
    fork.kill()


def write_calculator(project):
    project.write("calc.py", "def add(a, b):\n    return a + b\n\ndef unused():\n    return 0\n")
    project.tests("import calc\ndef test_add(): assert calc.add(1, 2) == 3")


def test_the_mutation_tester(sandboxed):
    write_calculator(sandboxed)
    sandboxed.run(sys.executable, ROOT / "examples/mutate.py", "calc.py", "--", "test_it.py").expect(
        0, "] 4/4", "calc.py:5: no test noticed: return None", "2 of 4 mutants were caught"
    )


def test_the_guide_with_two_dask_workers(sandboxed):
    write_calculator(sandboxed)
    alone, on_cluster = docs.write_files(sandboxed, "docs/how-to/pool.md")
    sandboxed.run(sys.executable, alone).expect(0, "0 passed", "1 failed")
    cluster = f"""
        import os, subprocess, sys, distributed
        with distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as local:
            subprocess.run([sys.executable, {on_cluster!r}, local.scheduler_address, os.getcwd()], check=True)
            print(local.get_client().run(lambda dask_worker: dask_worker.plugins["scoring"].pool.cold_reason).values())
    """
    sandboxed.run(sys.executable, "-c", textwrap.dedent(cluster)).expect(
        0, "['passed', 'failed', 'failed', 'failed']", "[None, None]"
    )
    wait_for(lambda: not sandboxed.leftovers())


def test_a_job_outlives_a_warm_process_that_another_thread_has_just_closed(tree, monkeypatch):
    start, closed = WarmProcess.start_supervisor, []

    def start_too_late(warm, *descriptors):
        if not closed:
            closed.append(warm)
            warm.close()
        start(warm, *descriptors)

    monkeypatch.setattr(WarmProcess, "start_supervisor", start_too_late)
    with pytest_isolate.Pool(PYTEST, tree.path) as pool:
        result = pool.run(files={"test_it.py": f"def test_it(): assert {IS_WARM}"})
    assert closed and result.status == "passed", result.reason
