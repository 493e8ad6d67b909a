"""The script that a pool starts. Its interpreter may be old, and its environment may lack this package."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11) or sys.implementation.name != "cpython":
        sys.exit("a warm start needs CPython 3.11 or later")
    if not sys.flags.safe_path:
        del sys.path[0]
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("pytest_isolate", f"{package}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from pytest_isolate._warm import server

    server.main(int(sys.argv[1]))
