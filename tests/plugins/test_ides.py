"""Test panels and debuggers work with isolation in the config."""

import json
import os
import select
import socket
import sys

import pytest
from helpers.harness import PATIENCE_SECONDS, finish

# Like VS Code's, it reads the variable after our hook has run, and opens the pipe when it first has news.
ADAPTER = """
    import functools, os
    def pytest_load_initial_conftests():
        global PIPE
        PIPE = os.environ["TEST_RUN_PIPE"]
    @functools.cache
    def writer():
        return open(PIPE, "w", buffering=1)
    def pytest_exception_interact(node):
        print("raised", node.name, file=writer())
    def pytest_report_teststatus(report):
        if report.when == "call":
            print(report.outcome, report.head_line, file=writer())
    def pytest_sessionfinish(session):
        print("collected", len(session.items), file=writer())
"""


def through_panel(project, *arguments):
    """The run, and what came before the first end of file, at which the panel stops reading."""
    pipe = project.temp / "python-test-results"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        process = project.start_pytest("-p", "vscode_pytest", *arguments, env={"TEST_RUN_PIPE": str(pipe)})
        select.select([reader], [], [], PATIENCE_SECONDS)
        os.set_blocking(reader.fileno(), True)
        lines = reader.read().decode().splitlines()
        pipe.unlink()
        return finish(process), set(lines)


def test_vs_codes_panel_gets_discovery_and_results_past_a_crash(walled):
    walled.write("pytest.ini", "[pytest]\nisolate = auto\n")
    walled.write("vscode_pytest.py", ADAPTER)
    walled.tests("""
        def test_first(): pass
        def test_crashes(): os.abort()
        def test_last(): pass
    """)
    run, lines = through_panel(walled, "--collect-only")
    assert (run.status, lines) == (0, {"collected 3"})
    run, lines = through_panel(walled)
    run.expect(1, passed=2, failed=1)
    assert lines >= {"passed test_first", "failed test_crashes", "passed test_last"}


def test_the_panel_outlasts_a_marked_tests_child(walled):
    walled.write("vscode_pytest.py", ADAPTER)
    walled.tests("@pytest.mark.isolated\ndef test_fails(): assert False\ndef test_last(): pass")
    run, lines = through_panel(walled)
    run.expect(1, passed=1, failed=1)
    assert lines >= {"raised test_fails", "failed test_fails", "passed test_last"}


def test_an_import_or_a_variable_opens_nothing(sandboxed):
    notes = sandboxed.home / "notes"
    notes.write_text("made-up")
    sandboxed.write("vscode_pytest.py", "import debugpy, debugpy.server, pdb")
    sandboxed.tests(f"def test_it(): assert not os.path.exists('{notes}')")
    sandboxed.isolated("-p", "vscode_pytest", env={"TEST_RUN_PIPE": str(notes)}).expect(0, passed=1)


class DebugClient:
    """The editor's side of the Debug Adapter Protocol."""

    def __init__(self, connection):
        connection.settimeout(PATIENCE_SECONDS)
        self.stream, self.serial = connection.makefile("rwb"), 0

    def send(self, command, **arguments):
        self.serial += 1
        body = json.dumps({"seq": self.serial, "type": "request", "command": command, "arguments": arguments})
        self.stream.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self.stream.flush()

    def wait_for(self, name):
        while True:
            length = int(self.stream.readline().split()[1])
            self.stream.readline()
            message = json.loads(self.stream.read(length))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")


@pytest.mark.parametrize("config", ["isolate = auto", ""], ids=["config", "marker"])
def test_debugpy_stops_at_a_breakpoint(project, server, config):
    project.write("pytest.ini", f"[pytest]\n{config}\n")
    file = project.tests("@pytest.mark.isolated\ndef test_it():\n    answer = 6 * 7\n    assert answer")
    listener = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    listener.settimeout(PATIENCE_SECONDS)
    debugpy = ("-m", "debugpy", "--connect", f"127.0.0.1:{listener.getsockname()[1]}", "--wait-for-client")
    process = project.start(sys.executable, *debugpy, "-m", "pytest", "-q", "--junitxml=r.xml")
    with listener.accept()[0] as connection:
        client = DebugClient(connection)
        client.send("initialize", adapterID="test")
        client.send("attach")
        client.send("setBreakpoints", source={"path": str(file)}, breakpoints=[{"line": 5}])
        client.send("configurationDone")
        thread = client.wait_for("stopped")["threadId"]
        client.send("stackTrace", threadId=thread)
        client.send(
            "evaluate", expression="answer", frameId=client.wait_for("stackTrace")["stackFrames"][0]["id"]
        )
        assert client.wait_for("evaluate")["result"] == "42"
        client.send("continue", threadId=thread)
        finish(process).expect(0, "isolation: none", "a debugger started pytest", passed=1)
        client.stream.close()
    assert project.report.suite["level"] == "none"


def test_a_debugger_lifts_no_requirement_and_nothing_under_run(sandboxed):
    sandboxed.tests("def test_it(): assert 'MADE_UP' not in os.environ")
    sandboxed.environment["MADE_UP"] = "1"
    pdb = (sys.executable, "-m", "pdb", "-c", "continue", "-m", "pytest")
    assert sandboxed.run(*pdb, "--isolate").counts == {"failed": 1}
    refused = sandboxed.run(*pdb, "--isolate=sandbox")
    assert refused.counts == {} and "cannot isolate as required" in refused.output
    sandboxed.command("run", "--", *pdb, "--isolate").expect(0, passed=1)
