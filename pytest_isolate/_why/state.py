"""What a test finds as it starts, as far as that shows outside the heap, and how two trials differ in it."""

import contextlib
import re
import sys
import threading
from collections.abc import Container, Iterable, Sequence
from itertools import islice

from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.touched import Record

State = dict[str, dict[str, str]]
_SHOWN, _MOST_TEMP_FOLDERS = 5, 1000
_PHRASES = {
    "file": "changed a file:",
    "temp": "left a temp file:",
    "variable": "changed an environment variable:",
    "folder": "changed the working folder:",
    "thread": "left a thread running:",
    "process": "left a process running:",
}


def read(records: Iterable[Record], root: str, temp_folder: str, tests: Container[str]) -> State:
    """`tests` are the test files and their folders. No name may hold what differs between sandboxes."""
    state: State = {kind: {} for kind in (*_PHRASES, "module")}
    for record in records:
        state["file"] |= dict.fromkeys(record.touched.files, record.owner)
        state["process"] |= dict.fromkeys(record.touched.processes, record.owner)
    for folder, folders, names in islice(os.walk(temp_folder), _MOST_TEMP_FOLDERS):
        folders[:] = [name for name in folders if not f"{root}/".startswith(f"{folder}/{name}/")]
        folders[:] = [name for name in folders if not name.startswith("pytest-of-")]
        for path in (f"{folder}/{name}" for name in (*folders, *names)):
            with contextlib.suppress(OSError):
                state["temp"][path.removeprefix(f"{temp_folder}/")] = str(os.lstat(path).st_size)
    state["variable"] = {str(name): str(value) for name, value in os.environ.items()}
    try:
        state["folder"][os.getcwd().removeprefix(f"{root}/").replace(temp_folder, "$TMPDIR")] = ""
    except OSError:
        state["folder"]["one that was then removed"] = ""
    state["folder"] = {re.sub(r"pytest-of-[^/]*/pytest-\d+", "...", name): "" for name in state["folder"]}
    for thread in threading.enumerate():
        name = re.sub(r"^Thread-\d+ \((.*)\)$", r"\1", thread.name)
        state["thread"][name] = state["thread"].get(name, "") + "+"
    for name, module in [*sys.modules.items()]:
        # A module of another type may be lazy, and load itself when it is looked at.
        file = vars(module).get("__file__") if type(module) is type(sys) else ""
        if str(file).removesuffix("/__init__.py") not in tests:
            state["module"][str(name)] = ""
    return state


def differences(with_culprits: Sequence[State], without: Sequence[State]) -> list[str]:
    """Only what is alike in all trials without the culprits, and otherwise in all with them."""

    def changed(kind: str) -> list[str]:
        before, after = ([state.get(kind, {}) for state in states] for states in (without, with_culprits))
        names = {name for values in (*before, *after) for name in values}
        return sorted(
            name
            for name in names
            if len(usual := {values.get(name) for values in before}) == 1
            and usual.isdisjoint(values.get(name) for values in after)
            and (kind in ("file", "variable") or name in after[0])
        )

    if not (with_culprits and without):
        return []
    lines = [f"{phrase} {_listed(names)}" for kind, phrase in _PHRASES.items() if (names := changed(kind))]
    # Packages say more than their parts do, or the standard library.
    modules = [name for name in changed("module") if name.partition(".")[0] not in sys.stdlib_module_names]
    modules = [name for name in modules if "." not in name] or modules
    imports = [f"imported: {_listed(modules)}"] * bool(modules)
    return (lines or ["changed nothing that shows outside Python's memory"]) + imports


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
