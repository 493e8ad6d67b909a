"""`--quick` leaves out every test that starts a process, and with that every sandbox."""

import sys

import pytest

STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}


class Quick:
    def __init__(self):
        self._is_in_test = False
        sys.addaudithook(self._skip_at_a_process)

    def pytest_collection_modifyitems(self, config, items):
        """A project is there to run commands in, so its tests need not even start."""
        config.hook.pytest_deselected(items=[item for item in items if "project" in item.fixturenames])
        items[:] = [item for item in items if "project" not in item.fixturenames]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self):
        self._is_in_test = True
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        self._is_in_test = False
        return (yield)

    def _skip_at_a_process(self, event, _):
        if self._is_in_test and event in STARTS_A_PROCESS:
            pytest.skip("starts a process, which --quick leaves out")
