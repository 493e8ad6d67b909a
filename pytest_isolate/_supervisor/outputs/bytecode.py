"""Compiling installed modules on the host, as nothing that is compiled in the sandbox is kept."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

from pytest_isolate._linux import paths

STARTED = time.time()
_BUDGET_SECONDS = 30


def is_installed(path: str) -> bool:
    if os.path.dirname(path).startswith(os.path.dirname(os.__file__)):
        return True
    return "/site-packages/" in path or "/dist-packages/" in path


def compile_installed(
    sources: Mapping[str, bool], writable: Sequence[str], rewrite: Callable[[str], None] | None
) -> None:
    """`sources` come from the sandbox, each saying whether pytest rewrites its asserts. None is executed."""
    if not sources or sys.dont_write_bytecode:
        return
    import py_compile

    roots = [os.path.realpath(entry) for entry in sys.path if is_installed(f"{entry}/module.py")]
    deadline = time.monotonic() + _BUDGET_SECONDS
    for source, rewritten in sources.items():
        if time.monotonic() > deadline:
            return
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            real = os.path.realpath(source)
            if not real.endswith(".py") or not paths.is_within_any(real, roots) or not os.path.isfile(real):
                continue
            if paths.is_within_any(real, writable) or not os.access(os.path.dirname(real), os.W_OK):
                continue
            if not rewritten:
                py_compile.compile(real, quiet=2)
            elif rewrite:
                rewrite(source)
