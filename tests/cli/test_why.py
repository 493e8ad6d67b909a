"""`pytest-isolate why`, with real trials. Its choice of trials is tested in test_why_search.py."""

import re
import shlex
import signal

import pytest
from helpers.harness import COMMAND, finish, wait_for


def why(project, *arguments, **keywords):
    return project.command("why", *arguments, **keywords)


def shown(project, run):
    """Runs the command that it printed."""
    return project.run(*shlex.split(run.output.splitlines()[-1]))


def test_it_names_the_polluter_and_what_it_changed_and_leaves_nothing(walled):
    walled.write("pytest.ini", "[pytest]\nisolate_env = GIVEN=1\nisolate_write = out\nfilterwarnings = error")
    walled.tests(
        """
        import tempfile, threading
        def test_fails(): assert False
        def test_polluter(cache):
            cache.set("some/key", 1)
            open("out/written", "w").close()
            open("state.txt", "w").close()
            open(tempfile.gettempdir() + "/app.lock", "w").close()
            os.environ["MODE\\x1b[2J"] = "x"
            threading.Thread(target=time.sleep, args=(60,), name="poller", daemon=True).start()
            import helper
            os.chdir("sub")
        """,
        "test_a.py",
    )
    walled.tests(
        """
        def test_other(): pass
        def test_target(request):
            assert os.environ["GIVEN"] == "1"
            assert not (request.config.rootpath / "state.txt").exists()
        """,
        "test_b.py",
    )
    for name in ("helper.py", "sub/kept", ".pytest_cache/v/cache/lastfailed", "old.xml", "result.json"):
        walled.write(name, "{}")
    before = walled.snapshot()
    run = why(
        walled, "test_b.py::test_target", "--", "-x", "--junitxml=old.xml", "--isolate-json=result.json"
    )
    run.expect(
        0,
        "test_b.py::test_target is broken by\n  test_a.py::test_polluter\n",
        "changed a file: out/written, state.txt\n",
        "left a temp file: app.lock\n",
        "changed an environment variable: MODE\\x1b[2J\n",
        "changed the working folder: sub\n",
        "left a thread running: poller\n",
        "imported: helper\n",
    )
    assert walled.snapshot() == before
    assert [path.read_text() for path in (walled / ".pytest_cache").rglob("*") if path.is_file()] == ["{}"]
    assert not [*walled.temp.iterdir(), *walled.leftovers()]
    shown(walled, run).expect(1, "FAILED test_b.py::test_target", passed=1, failed=1)


def test_it_follows_the_order_that_a_hook_makes_to_the_test_that_is_needed(sandboxed):
    sandboxed.conftest(
        """
        def pytest_addoption(parser): parser.addoption("--backwards", action="store_true")
        def pytest_collection_modifyitems(config, items):
            if config.option.backwards: items.reverse()
        """
    )
    sandboxed.tests(
        """
        SEEN = {}
        def test_target(): SEEN["key"]
        @pytest.mark.parametrize("key", ["a", "key", "b c"])
        def test_fills(key): SEEN[key] = open("made", "w").close()
        """
    )
    sandboxed.write("pytest.ini", "[pytest]\nisolate_files = fresh\nisolate_fail_on = files")
    run = why(
        sandboxed, "./test_it.py::test_target@db", "--", "--backwards", "-p", "xdist.plugin", "-n2", "."
    )
    run.expect(0, "needs\n  test_it.py::test_fills[key]\n", "Alone, the test fails: KeyError: 'key'")
    shown(sandboxed, run).expect(0, passed=2)


def test_it_follows_a_random_seed(sandboxed):
    sandboxed.tests(
        """
        SEEN = set()
        @pytest.mark.parametrize("number", range(6))
        def test_it(number):
            SEEN.add(number)
            assert len(SEEN) == 1
        """
    )
    shuffled = ["-p", "pytest_randomly", "--randomly-seed=7"]
    order = re.findall(r"test_it.py::\S+", sandboxed.pytest(*shuffled, "--collect-only", "-q").output)
    assert order != sorted(order)
    run = why(sandboxed, order[1], "--", *shuffled).expect(0, f"is broken by\n  {order[0]}\n")
    shown(sandboxed, run).expect(1, f"FAILED {order[1]}", passed=1, failed=1)


def test_an_import_can_be_the_culprit_of_a_crash(sandboxed):
    sandboxed.tests("def test_target(): 'MODE' in os.environ and os._exit(1)", "a/test_a.py")
    sandboxed.tests("os.environ['MODE'] = 'x'", "z/conftest.py")
    sandboxed.tests("def test_later(): pass", "z/test_z.py")
    run = why(sandboxed, "a/test_a.py::test_target", "--", "a", "z")
    run.expect(0, "is broken by\n  importing z/test_z.py\n    changed an environment variable: MODE\n")
    shown(sandboxed, run).expect(1, "FAILED a/test_a.py::test_target", failed=1, deselected=1)


def test_it_says_why_there_is_no_culprit(sandboxed):
    sandboxed.tests(
        """
        def test_passes(request):
            with open(os.environ["LOG"], "a") as log: print(request.config.option.randomly_seed, file=log)
        def test_fails(): assert 1 == 2
        def test_sets(): os.environ["KEY"] = "x"
        def test_two_errors(): int(os.environ["KEY"])
        def test_flaky():
            with open(os.environ["LOG"], "a") as log: assert log.write("x") and log.tell() % 3
        """
    )
    (log := sandboxed.base / "log").touch()
    opened = ["--", f"--isolate-write={log}", f"--isolate-env=LOG={log}"]
    run = why(sandboxed, "test_it.py::test_passes", *opened, "-p", "pytest_randomly", "-k", "passes")
    run.expect(1, "test_passes passes both ways", f"not undone between trials: {log}")
    seeds = log.read_text().split()
    assert seeds[1:] and len(set(seeds)) == 1, "all trials have the seed that the first one drew"
    why(sandboxed, "test_it.py::test_fails").expect(1, "test_fails fails alone and in order: assert 1 == 2")
    run = why(sandboxed, "test_it.py::test_two_errors")
    run.expect(1, "and in order: KeyError", "In order, the error is: ValueError")
    log.write_text("")
    why(sandboxed, "test_it.py::test_flaky", *opened).expect(1, "test_flaky is flaky by itself")


@pytest.mark.parametrize("flag", ["--lf", "--ff", "--sw"])
def test_the_failed_run_does_not_change_the_order(walled, flag):
    walled.write("pytest.ini", f"[pytest]\naddopts = {flag}")
    walled.tests("SEEN = []\ndef test_polluter(): SEEN.append(1)\ndef test_target(): assert not SEEN")
    assert "1 failed" in walled.pytest().output
    run = why(walled, "test_it.py::test_target").expect(0, "is broken by\n  test_it.py::test_polluter\n")
    assert "1 failed, 1 passed" in shown(walled, run).output


@pytest.mark.parametrize("scope", ["module", "session"])
def test_a_wide_teardown_counts_only_against_the_test_that_has_it_in_order(sandboxed, scope):
    sandboxed.conftest(
        f"""
        @pytest.fixture(scope="{scope}", autouse=True)
        def seen():
            yield (seen := [])
            assert seen
        """
    )
    sandboxed.tests("def test_polluter(seen): seen.append(1)\ndef test_target(seen): assert not seen")
    with (sandboxed / ("test_it.py" if scope == "module" else "test_z.py")).open("a") as file:
        file.write("\ndef test_last(): pass\n")
    why(sandboxed, "test_it.py::test_target").expect(0, "is broken by\n  test_it.py::test_polluter\n")
    last = f"{file.name}::test_last"
    why(sandboxed, last).expect(0, "needs\n  test_it.py::test_polluter\n")


def test_an_id_that_changes_is_not_taken_for_flakiness(sandboxed):
    sandboxed.tests(
        """
        SEEN = []
        @pytest.mark.parametrize("now", [time.time()])
        def test_polluter(now): SEEN.append(now)
        def test_target(): assert not SEEN
        """
    )
    why(sandboxed, "test_it.py::test_target").expect(1, "no trial could repeat test_it.py::test_polluter[")


def test_mistakes_are_usage_errors(sandboxed):
    sandboxed.tests("@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n): open('ran', 'w').close()")
    why(sandboxed, "test_it.py::test_it", "-x").expect(4, "pytest's arguments after --")
    why(sandboxed, "test_it.py::test_it").expect(4, "is 2 tests; name one, such as test_it.py::test_it[1]")
    why(sandboxed, "test_it.py::test_it[3]").expect(4, "is not among the 2 tests", "did you mean")
    why(sandboxed, "test_it.py::test_it[1]", "--", "--no-such").expect(4, "unrecognized arguments: --no-such")
    why(sandboxed, "test_it.py::test_it[1]", env={"PYTEST_PLUGINS": ""}).expect(4, "why needs the plugin")
    assert not (sandboxed / "ran").exists()


def test_an_interrupt_ends_its_trials(sandboxed):
    sandboxed.tests("def test_it(): subprocess.run(['sleep', '60'])")
    process = sandboxed.start(COMMAND, "why", "test_it.py::test_it")
    wait_for(lambda: any(one.name() == "sleep" for one in sandboxed.processes()))
    process.send_signal(signal.SIGINT)
    finish(process).expect(2)
    assert not sandboxed.leftovers()
