"""Inside a job's walls: running its pytest in the interpreter that we have, as a new one would."""

import contextlib
import os
import signal
import site
import sys
import tempfile
from collections.abc import Collection, Sequence
from typing import NoReturn

from pytest_isolate._linux import descriptors, processes
from pytest_isolate._warm import imports
from pytest_isolate._warm.bytecode_cache import BytecodeCache
from pytest_isolate._warm.fingerprint import Fingerprint

_START_UP_MODULES = frozenset({"sitecustomize", "usercustomize"})
_USUAL_IMPORT_ROOTS = (".", "src", "tests", "test")


class WarmStart:
    """`own_path` is sys.path as it is without PYTHONPATH. `borrowed` are the modules that must go."""

    def __init__(
        self,
        tree: imports.Tree,
        script: str | None,
        own_path: Sequence[str],
        borrowed: Collection[str],
        fingerprint: Fingerprint,
    ) -> None:
        # These two need pytest.
        from pytest_isolate._child import shutdown
        from pytest_isolate._child.after_fork import process_exit

        self._garbage, self._process_exit = shutdown.Garbage, process_exit
        self._script, self._own_path, self._fingerprint = script, own_path, fingerprint
        self._borrowed = {
            name: one for name, one in sys.modules.items() if name.partition(".")[0] in borrowed
        }
        self._loaded = {name for name in sys.modules if "." not in name} - {"__main__", *borrowed}
        self._loaded -= set(sys.builtin_module_names)
        self._folders_read = set(sys.path)
        self._folders_in_tree = {
            # From the working folder, which may be a copy of the tree.
            folder: os.path.relpath(os.path.realpath(folder), tree.top)
            for folder in own_path
            if tree.holds(folder)
        }
        self.bytecode = BytecodeCache(tree.top)

    def become(self, program: Sequence[str], notes: int) -> None:
        """Returns only if a new interpreter would load something else than this one has."""
        first = os.path.dirname(os.path.realpath(self._script)) if self._script else os.getcwd()
        given = os.environ.get("PYTHONPATH")
        added = list(dict.fromkeys(map(os.path.abspath, given.split(os.pathsep) if given else ())))
        ahead = added if sys.flags.safe_path else [first, *added]
        names = set().union(*(_importable_in(one) for one in ahead if one not in self._folders_read))
        if names & self._loaded - _START_UP_MODULES or not self._fingerprint.holds_in_tree():
            return
        # We have loaded more than a new pytest, which would take a `resource.py` from beside the tests.
        for found in map(_importable_in, _USUAL_IMPORT_ROOTS):
            if "__init__" not in found and found & self._loaded:
                return
        # An editable install's folders come last on the path, unless its .pth file moves them.
        in_tree = set().union(*map(_importable_in, self._folders_in_tree.values()))
        if in_tree & (self._loaded | _START_UP_MODULES):
            return
        self._forget_the_supervisor(notes)
        sys.path[:] = [*added, *(folder for folder in self._own_path if folder not in added)]
        if names & _START_UP_MODULES:
            sys.modules.pop("sitecustomize", None)
            site.execsitecustomize()
            if site.ENABLE_USER_SITE:
                site.execusercustomize()
        sys.path[:0] = [] if sys.flags.safe_path else [first]
        # xdist starts its workers with the path that it saw as it was imported.
        getattr(sys.modules.get("xdist.plugin"), "_sys_path", [])[:] = sys.path
        self.bytecode.serve_imports(notes)
        self._run_to_exit(program)

    def _forget_the_supervisor(self, notes: int) -> None:
        """What exec would have done."""
        descriptors.disconnect(
            [one for one in descriptors.listing() - {notes} if not os.get_inheritable(one)]
        )
        for name in self._borrowed:
            del sys.modules[name]
        for folder in self._folders_in_tree:
            sys.path_importer_cache.pop(folder, None)
        tempfile.tempdir = None
        sys.dont_write_bytecode = os.environ.get("PYTHONDONTWRITEBYTECODE", "") not in ("", "0")
        # Python seeds `random` anew in each fork by itself.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def _run_to_exit(self, program: Sequence[str]) -> NoReturn:
        """The frames beneath us are the supervisor's, so nothing may unwind into them."""
        import runpy

        status, garbage = 1, self._garbage()
        try:
            try:
                if self._script:
                    sys.argv[:] = [self._script, *program[1:]]
                    sys.orig_argv[1:] = sys.argv
                    runpy.run_path(self._script, run_name="__main__")
                else:
                    sys.argv[:], sys.orig_argv[1:] = program[2:], program[1:]
                    runpy.run_module("pytest", run_name="__main__", alter_sys=True)
                status = 0
            except BaseException as error:
                status = _status_for(error)
            self._process_exit.end_session()
            garbage.close_files()
        finally:
            with contextlib.suppress(BaseException):
                processes.flush_streams()
            processes.end_with(signal.SIGINT if status < 0 else status << 8)


def _status_for(error: BaseException) -> int:
    """As Python exits for it, or -1 where Python ends itself with SIGINT."""
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
        return -1 if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) & 0xFF
    print(error.code, file=sys.stderr)
    return 1


def _importable_in(folder: str) -> set[str]:
    """A folder without an __init__ never hides a module that is further down the path."""
    found = set()
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            name, _, ending = entry.partition(".")
            if ending.rpartition(".")[2] in ("py", "pyc", "so") or (not ending and _is_package(folder, name)):
                found.add(name)
    return found


def _is_package(folder: str, name: str) -> bool:
    if name not in sys.modules and name not in _START_UP_MODULES:
        return False  # nobody asks, so it is not worth a listing
    with contextlib.suppress(OSError):
        return any(entry.startswith("__init__.") for entry in os.listdir(f"{folder}/{name}"))
    return False
