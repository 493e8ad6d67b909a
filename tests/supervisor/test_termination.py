"""SIGTERM leaves a suite that handles it the time to tear down."""

import pytest
from helpers.harness import finish, wait_for

SUITE = """
    @pytest.fixture(scope={scope!r})
    def resource():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield
        time.sleep(2)
        open("out/cleaned", "w").close()
    @pytest.mark.isolated
    def test_waits(resource):
        open("out/ready", "w").close()
        time.sleep(60)
    def test_next(): open("out/went-on", "w").close()
"""


def terminated(project, scope, *command):
    project.tests(SUITE.format(scope=scope))
    process = project.start(*command, env={"PYTEST_ISOLATE_WRITE": "out"})
    wait_for((project / "out/ready").exists)
    (first,) = [
        one
        for one in project.processes()
        if one.name() != "bwrap" and process.pid in (one.pid, one.ppid() * bool(project.prefix))
    ]
    first.terminate()
    return finish(process), {path.name for path in (project / "out").iterdir()}


@pytest.mark.parametrize("scope", ["function", "session"])
def test_teardown_finishes_in_a_child_and_in_the_session(walled, scope):
    run, files = terminated(walled, scope, "pytest", "--isolate", "--junitxml=r.xml")
    run.expect(2)
    assert files == {"ready", "cleaned"}
    assert walled.report.suite["ending"] == "signal" and walled.report.outcomes()["test_waits"] != "passed"


def test_with_the_marker_alone(sandboxed):
    assert terminated(sandboxed, "function", "pytest")[1] == {"ready", "cleaned"}


def test_unread_code_cannot_put_it_off(sandboxed):
    sandboxed.conftest("time.sleep = lambda _, sleep=time.sleep: sleep(60)")
    run, files = terminated(sandboxed, "function", "pytest-isolate", "run", "--", "pytest")
    assert (run.status, files) == (143, {"ready"})
