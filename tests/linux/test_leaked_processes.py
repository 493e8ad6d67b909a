"""What is said of a process that a test left running."""

import subprocess

import pytest

from pytest_isolate._linux import leaked_processes

SCRIPT = "read line"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("worker --database=postgresql://shop:made-up@db/shop", "... --database=..."),
        (
            "-pmade-up --requirepass made-up --pin 1234 -H Bearer TOKEN=made-up",
            "... --requirepass ... --pin ... -H ...",
        ),
        ("serve.py 8000 -m http.server 123456789", "... serve.py 8000 -m http.server ..."),
    ],
)
def test_no_argument_that_could_be_a_password_is_shown(tmp_path, arguments, shown):
    (tmp_path / "serve.py").touch()
    with subprocess.Popen(
        ["sh", "-c", SCRIPT, *arguments.split()], cwd=tmp_path, stdin=subprocess.PIPE
    ) as left:
        assert leaked_processes.commands_of(lambda: [left.pid], runner=0) == [f"sh -c {shown}"]


def test_nor_is_a_title_that_the_process_gave_itself():
    title = "worker: redis://:made-up@cache/0"
    with subprocess.Popen([title], executable="cat", stdin=subprocess.PIPE) as left:
        assert leaked_processes.commands_of(lambda: [left.pid], runner=0) == ["worker: ..."]


def test_a_daemon_that_one_listing_missed_is_found():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as left:
        listings = iter([[], [left.pid]])
        assert leaked_processes.commands_of(lambda: next(listings, []), runner=0) == ["cat"]
