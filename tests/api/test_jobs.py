"""`pytest_isolate.run` and `run_async`."""

import asyncio
import dataclasses
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers.harness import finish, run_cgroups, wait_for
from helpers.results import read_result

import pytest_isolate
from pytest_isolate._api.arguments import Options
from pytest_isolate._model.catalogue import OPTIONS

WAITS = ["sh", "-c", "touch out/ready; sleep 60"]


@pytest.fixture
def tree(project, monkeypatch):
    for name, value in project.environment.items():
        monkeypatch.setenv(name, value)
    return project


def test_every_flag_is_a_typed_keyword():
    assert {name.replace("_", "-") for name in Options.__annotations__} == {*OPTIONS, "fresh-files", "input"}


def test_a_result_has_the_jsons_keys_and_the_output(tree):
    tree.tests("def test_it(): print('x' * 100_000, os.environ['MODE']); assert False")
    for name in ("json.py", "pytest_isolate.py"):
        tree.write(name, f"open({str(tree.home / 'escaped')!r}, 'w')")
    result = pytest_isolate.run(
        ["pytest", "-s"], cwd=tree.path, env={"MODE": "two words"}, session_timeout=60, json="../result.json"
    )
    (test,) = result.tests
    assert (result.status, result.exit_code, test.id, test.outcome) == (
        "failed",
        1,
        "test_it.py::test_it",
        "failed",
    )
    assert (test.level, result.ending, result.usage.wall_seconds > 0) == (result.level, "completed", True)
    assert (len(result.output), "x two words" in result.output) == (64 * 1024, True)
    assert not (tree.home / "escaped").exists()
    assert result.to_dict() == read_result(tree.base / "result.json")
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.status = "passed"


def test_jobs_in_threads_change_nothing_in_the_caller(tree):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        return (
            os.getcwd(),
            dict(os.environ),
            handlers,
            psutil.Process().num_fds(),
            psutil.Process().children(),
        )

    def job(number):
        return pytest_isolate.run(["sh", "-c", f"echo {number}; exit {number}"], tree.path)

    before = state()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(job, range(3)))
    assert [(one.exit_code, one.output) for one in results] == [(0, "0\n"), (1, "1\n"), (2, "2\n")]
    assert pytest_isolate.run(["true"], tree / "missing").status == "not_started"
    assert state() == before


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ("pytest -q", {}, TypeError, "must be a list"),
        ([], {}, ValueError, "must name a program"),
        (["true"], {"sesion_mem": "1G"}, TypeError, "did you mean 'session_mem'"),
        (["true"], {"mem": 256}, ValueError, "'256' for the argument mem"),
        (["true"], {"timeout": [1]}, TypeError, "timeout takes"),
    ],
)
def test_a_bad_argument_raises(command, options, error, words):
    with pytest.raises(error, match=words):
        pytest_isolate.run(command, **options)


def test_a_cancelled_task_leaves_nothing(tree):
    async def cancel():
        task = asyncio.create_task(pytest_isolate.run_async(WAITS, tree.path, write="out"))
        await asyncio.to_thread(wait_for, (tree / "out/ready").exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return tree.leftovers()

    assert asyncio.run(cancel()) == []


def test_jobs_die_with_their_caller_even_if_it_has_forked(walled):
    script = f"""
import os, threading, time, pytest_isolate
threading.Thread(target=lambda: pytest_isolate.run({WAITS!r}, write="out")).start()
while not os.path.exists("out/ready"): time.sleep(0.01)
if not os.fork():
    os.chdir("/"); os.close(1); os.close(2); open({str(walled / "forked")!r}, "w"); time.sleep(4); os._exit(0)
time.sleep(60)
"""
    process = walled.start(sys.executable, "-c", script)
    wait_for((walled / "forked").exists)
    cgroups = {folder for one in walled.processes() for folder in run_cgroups(one.pid)}
    (caller,) = [one for one in walled.processes() if one.cmdline()[:2] == [sys.executable, "-c"]]
    caller.kill()
    wait_for(lambda: not walled.leftovers() and not any(folder.exists() for folder in cgroups), seconds=2)
    finish(process)
