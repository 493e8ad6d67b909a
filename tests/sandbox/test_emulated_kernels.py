"""Hosts that change what system calls do: gVisor, played on Linux, QEMU, and filters that kill."""

import json
import platform
import shutil
import sys

import pytest

PYTEST = "import pytest; sys.exit(pytest.main(['--isolate', '--junitxml=r.xml']))"
DOCTOR = "from pytest_isolate._cli.main import main; sys.argv[1:] = ['doctor', '--json']; main()"
PRELUDE = """
import sys
from pytest_isolate._linux import host
from pytest_isolate._linux.cgroups import enforcement
read, write = host.read, host.write
"""


@pytest.mark.parametrize(
    ("ignored", "reason"),
    [
        (("limit_in_bytes", "memory.max"), "memory limit but does not enforce it"),
        (("pids.max",), "limit of tasks but does not enforce it"),
        ((), None),
    ],
)
def test_a_limit_that_is_accepted_but_not_enforced_is_not_reported_as_held(strict, ignored, reason):
    host = (
        "enforcement._looks_like_linux = lambda root: False\n"
        f"host.write = lambda path, value: path.endswith({ignored}) or write(path, value)\n"
    )
    answer = json.loads(strict.run(sys.executable, "-c", PRELUDE + host + DOCTOR).expect(0).output)
    assert answer["level"] == ("sandbox" if reason else "strict")
    if reason:
        assert answer["guarantees"]["memory"]["mechanism"] == "watchdog"
        assert reason in answer["guarantees"]["memory"]["reason"]


def test_variables_are_wiped_where_the_kernel_does_not_say_where_they_are(project):
    host = "host.read = lambda path: '1 (a) ' + '0 ' * 50 if path.endswith('self/stat') else read(path)\n"
    project.tests("def test_it(): assert b'made-up' not in open('/proc/self/environ', 'rb').read()")
    secret = {"TOKEN": "made-up"}
    project.run(sys.executable, "-c", PRELUDE + host + PYTEST, env=secret).expect(0, passed=1)
    project.pytest(env=secret).expect(1, failed=1)


def test_user_emulation_falls_back_and_still_hides_variables(project):
    if not (emulator := shutil.which(f"qemu-{platform.machine()}")):
        pytest.skip("needs qemu-user")
    project.tests("""
    import socket
    def test_hidden(): assert b"made-up" not in open("/proc/self/environ", "rb").read()
    def test_loopback(): socket.create_server(("127.0.0.1", 0)).close()
    def test_dies(): os._exit(3)
    """)
    run = project.isolated(first=[emulator], env={"TOKEN": "made-up"}).expect(1, passed=2, failed=1)
    assert "cannot use loopback" not in run.output
    assert (project.report.suite["level"], project.report.endings()["test_dies"]) == ("process", "exit")


KILLING_FILTER = """
import os, sys
from pytest_isolate._linux import seccomp
library = seccomp._binding()
rules = library.SyscallFilter(library.ALLOW)
for call in sys.argv[1].split():
    rules.add_rule(library.KILL_PROCESS, call)
rules.load()
os.execvp(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("host", "calls", "filesystem", "network"),
    [
        ("sandboxed", "mount_setattr", "landlock", "seccomp"),
        ("sandboxed", "seccomp landlock_create_ruleset", "overlay", "namespace"),
        ("sandboxed", "mount seccomp landlock_create_ruleset", "none", "none"),
        ("as_root", "capset", "none", "none"),
        ("locked_down", "capset", "landlock", "seccomp"),
    ],
)
def test_a_filter_that_kills_costs_only_what_it_forbids(
    request, locked_down, host, calls, filesystem, network
):
    request.getfixturevalue(host)
    project = locked_down
    project.prefix = [*project.prefix * (host == "locked_down"), sys.executable, "-c", KILLING_FILTER, calls]
    project.tests("def test_it(tmp_path): (tmp_path / 'made').touch()")
    run = project.isolated().expect(0, passed=1)
    suite = project.report.suite
    assert (suite["filesystem"], suite["network"]) == (filesystem, network)
    if filesystem != "overlay":
        assert f"SystemCallFilter= forbids {calls.split()[0]}" in suite["filesystem.reason"]
        assert "SystemCallFilter=" in run.output
    assert project.leftovers() == []
