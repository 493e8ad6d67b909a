"""Run by `sitecustomize` in each Python that a command starts, so it imports next to nothing."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow the start of every subprocess
if TYPE_CHECKING:
    from typing import Any

SUPERVISOR_VARIABLE = "_PYTEST_ISOLATE_SUPERVISOR"


def await_unittest() -> None:
    if SUPERVISOR_VARIABLE not in os.environ:
        return  # a test has started this Python
    root = os.getcwd()

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: object, **__: object) -> None:
            if name == "unittest.main":  # which the package imports after unittest.suite
                sys.meta_path = [one for one in sys.meta_path if one is not finder]
                _report_outermost_suite(root)

    finder = Finder()
    if "unittest.suite" in sys.modules:
        _report_outermost_suite(root)
    else:
        sys.meta_path.insert(0, finder)


def _report_outermost_suite(root: str) -> None:
    """Every runner, Django's too, calls its suite with its result."""
    suite_class = sys.modules["unittest.suite"].BaseTestSuite
    original = suite_class.__call__

    def call(suite: Any, result: Any, *arguments: Any, **keywords: Any) -> Any:
        path = os.environ.pop(SUPERVISOR_VARIABLE, None)
        if path is None:
            return original(suite, result, *arguments, **keywords)
        from . import unittest_results

        suite_class.__call__ = original
        try:
            with unittest_results.reporting(path, root, suite, result):
                return original(suite, result, *arguments, **keywords)
        finally:
            suite_class.__call__, os.environ[SUPERVISOR_VARIABLE] = call, path

    suite_class.__call__ = call
