import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("helpers")

from helpers.harness import LOCKED_DOWN, Project  # noqa: E402
from helpers.hosts import need  # noqa: E402
from helpers.quick import Quick  # noqa: E402
from helpers.servers import running_postgres, running_redis  # noqa: E402

import pytest_isolate  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.register_profile("fuzz", derandomize=False, max_examples=20_000, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption("--quick", action="store_true", help="leave out the tests that start a process")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(Quick())
    # nohup and a shell's & leave these ignored. The runs that we signal inherit that, but not a handler.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A test waits for a third of its time, on deadlines and on the kernel, so more workers than cores pay."""
    return (yield) + (0 if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else 2)


def pytest_collection_modifyitems(items):
    """A long test that started last would leave the other workers idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture
def project(tmp_path):
    """On whatever this host offers."""
    return Project(tmp_path)


@pytest.fixture
def sandboxed(project):
    need("filesystem", "overlay")
    return project


@pytest.fixture
def strict(sandboxed):
    for guarantee in ("memory", "pids"):
        need(guarantee, "cgroup")
    return sandboxed


@pytest.fixture
def with_cpu_cgroup(strict):
    need("cpu", "cgroup")
    return strict


@pytest.fixture
def locked_down(project):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap, to stand in for a locked-down container")
    need("processes", "landlock", LOCKED_DOWN)
    need("network", "seccomp", LOCKED_DOWN)
    project.prefix = LOCKED_DOWN
    return project


@pytest.fixture
def as_ordinary_user():
    """No cgroups and no privileges. For root, closed folders on the way to Python are opened in a namespace."""
    need("filesystem", "overlay")
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        if os.geteuid() == 0:
            if not (shutil.which("bwrap") and shutil.which("setpriv")):
                pytest.skip("needs bubblewrap and setpriv")
            needed = {Path(sys.base_prefix), Path(sys.prefix), Path(pytest_isolate.__file__).parent.parent}
            if "STANDALONE_PYTHON" in os.environ:
                needed.add(Path(os.environ["STANDALONE_PYTHON"]).resolve().parent.parent)
            closed = {above for path in needed for above in path.parents if not above.stat().st_mode & 1}
            project.prefix = ["bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL"]
            project.prefix += [word for path in sorted(closed) for word in ("--tmpfs", path)]
            for path in sorted(needed):
                project.prefix += [word for above in path.parents[-2::-1] for word in ("--dir", above)]
                project.prefix += ["--ro-bind", path, path]
            project.prefix += [
                "setpriv",
                "--reuid=65534",
                "--regid=65534",
                "--clear-groups",
                "--inh-caps=-all",
            ]
        yield project


@pytest.fixture(params=["sandboxed", "locked_down"])
def walled(request, project):
    """Behind each kind of wall in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def server():
    """Makes listeners on this machine, outside any sandbox."""
    made = []

    def listen(family, kind, address):
        listener = socket.socket(family, kind)
        listener.bind(address)
        listener.settimeout(0.05)
        if kind != socket.SOCK_DGRAM:
            listener.listen()
        made.append(listener)
        return listener

    yield listen
    for listener in made:
        listener.close()


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as running:
        yield running


@pytest.fixture(scope="module")
def redis_port():
    with running_redis() as port:
        yield port
