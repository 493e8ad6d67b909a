"""With no options, `run` and the Python call are safe for code that nobody has read."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers.harness import COMMAND
from helpers.hosts import NO_LANDLOCK, NO_MOUNTS
from helpers.results import read_result

from pytest_isolate._cli import run_defaults
from pytest_isolate._linux import process_usage
from pytest_isolate._model import options
from pytest_isolate._sandbox.files import environments

CALL = """
import json, sys, pytest_isolate
result = pytest_isolate.run(**json.loads(sys.argv[1]))
print(json.dumps([result.status, result.reason, result.output]))
"""


def call(project, command, folder=None, **keywords):
    """The status, the reason and the output, for a caller that works in `folder`."""
    arguments = json.dumps({"command": command, "cwd": str(project.path)} | keywords)
    script = f'cd {folder or project.base} && exec "$@"'
    run = project.run("sh", "-c", script, "-", sys.executable, "-c", CALL, arguments).expect(0)
    return json.loads(run.output)


@pytest.mark.parametrize("top", ["/opt", "/usr/src"])
def test_only_the_system_the_environment_the_tree_and_named_paths_are_read(walled, top):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap, to show a temp folder elsewhere")
    closed = [
        "daemon/.env",
        "daemon/answer.txt",
        "daemon/.git/HEAD",
        "daemon/trees/2/answer.py",
        "else/answer",
    ]
    closed.append("library/.env")
    opened = ["daemon/trees/1/own", "daemon/helper.py", "named/file", "library/shared.py", "env/data"]
    for name in (*closed, *opened):
        walled.write(name, f"<{name}>")
    walled.write("env/pyvenv.cfg", "")
    walled.write("env/bin/activate", "")
    walled.write("env/lib/python3.0/site-packages/editable.pth", f"{top}/library\n")
    plain = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
    walled.prefix = [*(walled.prefix or plain), "--bind", str(walled.path), top]
    walled.environment["PYTHONPATH"] = f"{top}/daemon"
    command = ["sh", "-c", f". {top}/env/bin/activate; cat /etc/passwd; for f; do cat {top}/$f; done; true"]
    command += ["-", *closed, *opened]
    status, _, output = call(walled, command, f"{top}/daemon", cwd="trees/1", read=f"{top}/named")
    assert (status, "root:" in output) == ("passed", True), output
    assert [name for name in (*closed, *opened) if f"<{name}>" in output] == opened
    walled.run(*command).expect(0, *(f"<{name}>" for name in closed))


def test_a_host_without_walls_runs_nothing(project):
    canary = project.home / "canary"
    canary.touch()
    project.write("../host/sitecustomize.py", NO_LANDLOCK + NO_MOUNTS)
    project.environment["PYTHONPATH"] = str(project.base / "host")
    status, reason, _ = call(project, ["rm", str(canary)])
    assert (status, canary.exists()) == ("not_isolated", True)
    assert "Landlock is unavailable" in reason and 'require="none"' in reason
    assert (call(project, ["rm", str(canary)], require="none")[0], canary.exists()) == ("passed", False)


@pytest.mark.parametrize(
    ("given", "required"),
    [
        ({}, "sandbox"),
        ({"mode": "strict"}, "strict"),
        ({"mode": "process"}, "process"),
        ({"require": "none"}, "none"),
        ({"network": "host"}, "environment,filesystem,processes"),
        ({"env": "*"}, "network,filesystem,processes"),
    ],
)
def test_what_is_required(tmp_path, given, required):
    settings = (options.Setting(name, text, name, "/") for name, text in ({"mode": "auto"} | given).items())
    policy = run_defaults.applied_to(options.resolve(settings), str(tmp_path), is_result_wanted=True)
    assert str(policy.required) == required


def test_only_named_outputs_are_kept(walled):
    walled.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    walled.tests("""
    def test_it():
        for name in (".hypothesis", "htmlcov", ".pytest_cache"):
            os.makedirs(name, exist_ok=True), open(f"{name}/note", "w").close()
    """)
    command = ["pytest", "-p", "pytest_cov.plugin", "--cov=.", "--cov-report=xml", "--junitxml=r.xml"]
    assert "discarded" not in walled.command("run", "--", *command).expect(0, passed=1).output
    assert sorted(os.listdir(walled.path)) == ["coverage.xml", "pytest.ini", "r.xml", "test_it.py"]
    # What an ordinary run has left in the tree can be written to, and stays as it was.
    walled.run(*command).expect(0, passed=1)
    kept = {path: path.stat().st_mtime_ns for path in walled.path.glob(".*/**/*")}
    walled.command("run", "--", *command).expect(0, passed=1)
    assert kept and kept == {path: path.stat().st_mtime_ns for path in walled.path.glob(".*/**/*")}


def test_an_output_that_is_written_in_place_counts_against_the_ceiling(walled):
    script = "mkdir -p htmlcov; head -c 3M /dev/zero > htmlcov/big"
    run = walled.command("run", "--isolate-session-disk=1M", "--", "sh", "-c", script, "--cov-report=html")
    run.expect(2, "disk ceiling")


def test_the_default_ceiling_on_output(project):
    command = ["head", "-c", str(run_defaults.OUTPUT_BYTES + 1), "/dev/zero"]
    project.run(COMMAND, "run", "--isolate-json=../r.json", "--", *command, stdout=subprocess.DEVNULL)
    result = read_result(project.base / "r.json")
    assert (result["status"], result["ending"]) == ("ran_away", "output")


def test_a_family_is_found_without_listing_the_hosts_processes(monkeypatch):
    if not os.path.exists("/proc/thread-self/children"):
        pytest.skip("needs a kernel with CONFIG_PROC_CHILDREN")
    monkeypatch.setattr("psutil.pids", None), monkeypatch.setattr("psutil.Process", None)
    script = "sh -c 'echo $$; exec cat'; true"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        grandchild = int(shell.stdout.readline())
        assert process_usage.family(shell.pid) == [grandchild]
        assert {shell.pid, grandchild} <= set(process_usage.family(os.getpid()))


def test_no_file_of_the_tree_names_what_can_be_read(project):
    for environment in (".venv", "../outside"):
        project.write(f"{environment}/pyvenv.cfg", "")
        project.write(f"{environment}/lib/python3.0/site-packages/a.pth", f"/named/by/{environment[-4:]}\n")
        project.write(f"{environment}/bin/tool", f"#!/run/by/{environment[-4:]}\n").chmod(0o755)

    def needed(environment):
        found = environments.needed_paths(["tool"], {"PATH": f"{environment}/bin"}, str(project.path))
        return {path for path in found if "/by/" in path}

    assert needed(project / ".venv") == set()
    assert needed(project.base / "outside") == {"/named/by/side", "/run/by/side"}


def test_a_candidate_that_drops_the_operators_flag_has_failed(walled):
    walled.conftest("def pytest_addoption(parser): parser.addoption('--slow', action='store_true')")
    status, reason, _ = call(walled, ["pytest", "--slow"], files={"conftest.py": None})
    assert (status, "unrecognized arguments: --slow" in reason) == ("failed", True)
