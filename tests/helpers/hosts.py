"""What this host offers, and poorer hosts, simulated by a plugin that takes features away before we look."""

import functools
import json
import subprocess

import pytest

from helpers.harness import COMMAND, ROOT

MACOS = {"PYTHONPATH": str(ROOT / "tests/helpers/macos")}  # variables, so that it reaches every process
WINDOWS = """
import os, sys
del os.fork
for name in ("fcntl", "resource", "termios", "pwd"):
    sys.modules[name] = None
"""
OLD_LANDLOCK = "from pytest_isolate._linux import libc\nlibc.landlock_abi = lambda: 2"
# As under Yama's ptrace_scope 2, where not even an ancestor may read a caller's memory.
NO_NOTIFICATION = """
from pytest_isolate._linux import host
read_or = host.read_or
host.read_or = lambda path, default: "2" if path.endswith("yama/ptrace_scope") else read_or(path, default)
"""
NO_LANDLOCK = """
from pytest_isolate._linux import libc
def absent(): raise OSError(38, "Function not implemented")
libc.landlock_abi = absent
"""
# Stock Ubuntu 24.04 allows the namespace, and then refuses everything in it.
NO_MOUNTS = """
from pytest_isolate._linux import libc
def refuse(*arguments): raise OSError(13, "mount: Permission denied")
libc.mount = refuse
"""


def on(project, host):
    project.write("simulated.py", host)
    project.environment["PYTEST_PLUGINS"] = "simulated,pytest_isolate._plugin"
    return project


@functools.cache
def offered(*prefix):
    done = subprocess.run([*prefix, COMMAND, "doctor", "--json"], capture_output=True, text=True, cwd="/")
    if prefix and done.stderr.startswith("bwrap:"):
        pytest.skip(f"needs a working bubblewrap ({done.stderr.strip()})")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["guarantees"]


def need(guarantee, mechanism, prefix=()):
    held = offered(*prefix)[guarantee]
    if not held["mechanism"].startswith(mechanism):
        pytest.skip(f"needs {guarantee} by {mechanism}: {held['reason']}")
