"""What an emulated kernel such as gVisor does differently, played on Linux."""

import json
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
    host = "host.read = lambda path: '1 (a) ' + '0 ' * 50 if path == '/proc/self/stat' else read(path)\n"
    project.tests("def test_it(): assert b'made-up' not in open('/proc/self/environ', 'rb').read()")
    secret = {"TOKEN": "made-up"}
    project.run(sys.executable, "-c", PRELUDE + host + PYTEST, env=secret).expect(0, passed=1)
    project.pytest(env=secret).expect(1, failed=1)
