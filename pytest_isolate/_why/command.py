"""Starting the pytest from which trials are forked, once it has read its config and loaded its plugins."""

import os
import sys
from collections.abc import Sequence

import pytest

import pytest_isolate
from pytest_isolate._model.catalogue import SUPERVISOR_VARIABLE
from pytest_isolate._model.errors import BadValue


def execute(nodeid: str, arguments: list[str]) -> int:
    if SUPERVISOR_VARIABLE in os.environ:
        raise BadValue("why builds a sandbox for each trial; run it outside this one")
    # pytest warns of a plugin's package that was imported before it could rewrite the asserts.
    pytest_isolate.__doc__ = f"{pytest_isolate.__doc__}\nPYTEST_DONT_REWRITE"
    sys.argv = ["pytest", *arguments]
    return int(pytest.main([*arguments], plugins=[_Why(nodeid, arguments)]))


class _Why:
    __name__ = __name__  # by which our plugin finds this one

    def __init__(self, nodeid: str, typed: Sequence[str]) -> None:
        self._nodeid, self._typed = nodeid, typed
        self._is_in_sandbox = False
        # A plugin that the project holds is imported outside the sandbox.
        self._wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True

    def take_over(self, config: pytest.Config, arguments: list[str]) -> int | None:
        """Returns our exit status, or None in each trial's session."""
        with pytest_isolate._unrewritten():
            from pytest_isolate import _configuration
            from pytest_isolate._plugin import startup
            from pytest_isolate._why import explanation, trials

            _warm_up(str(config.rootpath))
        startup._refuse_misfits()
        _configuration.give_back_path(config, arguments)
        sys.dont_write_bytecode = self._wrote_no_bytecode
        each = trials.Trials(config, arguments, self._target(config))
        status = None
        try:
            status = explanation.explain(each, self._typed)
        except trials.InSandbox:
            self._is_in_sandbox = True
        finally:
            if not self._is_in_sandbox:
                each.close(is_cut_short=status is None)
        return status

    def _target(self, config: pytest.Config) -> str:
        """Its path may start at the working folder or, as in a report, at the rootdir."""
        path, separator, name = self._nodeid.strip().partition("::")
        if os.path.exists(path):
            path = os.path.relpath(os.path.abspath(path), config.rootpath)
        return os.path.normpath(path) + separator + name

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        if not self._is_in_sandbox:
            raise pytest.UsageError("pytest-isolate: why needs the plugin; add -- -p pytest_isolate._plugin")


def _warm_up(project: str) -> None:
    """Do once what each trial's supervisor would do."""
    from pytest_isolate._protocol import codec
    from pytest_isolate._sandbox import environment, tool_variables
    from pytest_isolate._warm import imports, rehearsal
    from pytest_isolate._why import messages

    no_tree = imports.Tree(os.devnull)
    imports.load_pytest(no_tree)
    imports.load_supervisor(no_tree, ())
    rehearsal.rehearse_supervisor(project, dict(os.environ))
    environment.is_allowed("", tool_variables.names())  # which compiles patterns
    codec.prepare(vars(messages).values())
