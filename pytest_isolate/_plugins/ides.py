"""The debuggers and test panels of IDEs."""

import contextlib
import os
import stat
import sys
import traceback

import pytest

from pytest_isolate._model.options import Policy

# As read by python_files/vscode_pytest/__init__.py in microsoft/vscode-python.
_PIPE_VARIABLE = "TEST_RUN_PIPE"
_PANEL_VARIABLES = (_PIPE_VARIABLE, "COVERAGE_ENABLED")


def is_debugged() -> bool:
    """debugpy and PyCharm are both built on pydevd, which has a global debugger only once it is at work."""
    pydevd = sys.modules.get("_pydevd_bundle.pydevd_constants")
    if getattr(getattr(pydevd, "GlobalDebuggerHolder", None), "global_dbg", None) is not None:
        return True
    # pdb and its kind stop tracing when they have no breakpoint, but the program still runs beneath them.
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in traceback.walk_stack(sys._getframe()))


def with_test_panel(config: pytest.Config, policy: Policy) -> Policy:
    """Lets VS Code's adapter reach the pipe that it reports to. PyCharm's needs only standard output."""
    pipe = os.environ.get(_PIPE_VARIABLE, "") if "vscode_pytest" in sys.modules else ""
    try:
        kind = stat.S_IFMT(os.stat(pipe).st_mode)
    except OSError:
        return policy
    if kind not in (stat.S_IFIFO, stat.S_IFSOCK):
        return policy
    with contextlib.suppress(OSError):
        # The panel stops reading when the last writer goes, which a child or a crashed session would be.
        writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        config.add_cleanup(lambda: os.close(writer))
    return policy._replace(env=policy.env + _PANEL_VARIABLES, write=(*policy.write, os.path.abspath(pipe)))
