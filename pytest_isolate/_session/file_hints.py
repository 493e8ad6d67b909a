"""Why isolation refused a file, and the option that allows it."""

import errno
import re
import tempfile

from pytest_isolate._linux import paths
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.files import NO_MOVES, NO_NEW_FILES
from pytest_isolate._protocol.control_client import Surroundings

_REFUSED_PATH = re.compile(
    r"(Read-only file system|Permission denied|No such file or directory|Device or resource busy"
    r"|Invalid cross-device link|Value too large for defined data type): (?:\w+\()?'([^'\n]{1,4096})'"
    r"(?: -> '([^'\n]{1,4096})')?"
)


def find(text: str, surroundings: Surroundings) -> str | None:
    held = surroundings.achieved.mechanisms["filesystem"]
    if held.name == "none":
        return None
    for error, *names in reversed(_REFUSED_PATH.findall(text)):
        for name in filter(None, names):
            if hint := _path_hint(error, os.path.abspath(name), surroundings):
                return hint
    for path in surroundings.hidden_paths:
        if re.search(rf"""['"/]{re.escape(os.path.basename(path))}['"]""", text) and not os.path.isdir(path):
            return f"{path} is hidden from tests; show it with --isolate-read={path}"
    if NO_NEW_FILES in held.reason and "Permission denied" in text and "SemLock" in text:
        return "on this host the shared /dev/shm is closed; open it with --isolate-write=/dev/shm"
    if held.name == "landlock" and "attempt to write a readonly database" in text:
        return (
            "without namespaces, tests cannot change a database that was there before the run; "
            "copy it to tmp_path, or allow that with --isolate-write on its folder"
        )
    return None


def _path_hint(error: str, path: str, surroundings: Surroundings) -> str | None:
    held = surroundings.achieved.mechanisms["filesystem"]
    if paths.is_within_any(path, surroundings.hidden_paths):
        return f"{path} is hidden from tests; show it with --isolate-read={path}"
    if error != "No such file or directory" and paths.is_within_any(path, surroundings.protected_paths):
        return (
            f"{path} is protected from writes by --isolate-protect, which covers .git and the pytest config"
        )
    if error == "Invalid cross-device link":
        if NO_MOVES in held.reason:
            return f"{NO_MOVES}; use shutil.move or shutil.copy, or a newer kernel"
        if held.name == "overlay" and os.path.isdir(path) and paths.is_within(path, os.getcwd()):
            return f"the layer cannot rename {path}; use shutil.move, or --isolate-write on its parent"
        return f"isolation keeps {path} and its destination apart; use shutil.move or shutil.copy"
    if error.startswith("Value too large"):
        return f"the layer cannot copy {path}, which has another group; chgrp it, or use --isolate-write"
    if error == "Read-only file system":
        return f"{path} is read-only for tests; allow writes with --isolate-write={path}"
    if held.name == "landlock" and error == "Permission denied":
        if re.match(r"/proc/\d+/", os.path.realpath(path)):
            return "tests cannot look into a process outside the sandbox, or write to one's files in /proc"
        if NO_NEW_FILES not in held.reason:
            return _refused_by_broker(os.path.realpath(path))
        return (
            "on this host the project is read-only, and /tmp and the home folder are closed; "
            f"allow this with --isolate-write={path} or --isolate-read={path}"
        )
    private = (*surroundings.homes, "/run", "/tmp", "/var/tmp", "/dev")
    if held.name == "landlock":
        # There, a file is missing only from the folder that stands in for the home folder.
        stand_in = os.environ.get("HOME", "")
        if not (surroundings.homes and stand_in and paths.is_within(path, stand_in)):
            return None
        path = surroundings.homes[0] + path.removeprefix(stand_in)
    is_ours = paths.is_within(path, os.getcwd()) or path.startswith(f"{tempfile.gettempdir()}/pytest-of-")
    if error == "No such file or directory" and paths.is_within_any(path, private) and not is_ours:
        return f"tests get an empty home and temp folder; if the host has {path}, pass --isolate-read={path}"
    return None


def _refused_by_broker(path: str) -> str | None:
    """access() knows nothing of Landlock, so it tells whether the file's own mode is to blame."""
    if not os.path.exists(path):
        if os.access(os.path.dirname(path), os.W_OK) and not _takes_new_files(os.path.dirname(path)):
            return f"{path} is read-only for tests; allow writes with --isolate-write={path}"
    elif not _is_refused_changes(path):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return (
                f"without namespaces, tests cannot run {path}: a new program must not lie in /tmp itself or "
                "beside a hidden file such as .env; put it in tmp_path"
            )
    elif os.access(path, os.R_OK) and not _can_read(path):
        return f"{path} is closed to tests; allow it with --isolate-read={path} or --isolate-write={path}"
    elif os.access(path, os.W_OK) or os.access(os.path.dirname(path), os.W_OK):
        return (
            f"without namespaces, tests cannot change {path}, as they did not make it; "
            f"allow that with --isolate-write={path}"
        )
    return None


def _is_refused_changes(path: str) -> bool:
    """The broker checks its rules first, and the kernel then refuses an empty name with another error."""
    try:
        os.removexattr(path, "")
    except OSError as error:
        return error.errno == errno.EACCES
    return False


def _takes_new_files(folder: str) -> bool:
    """The broker says that it has no nameless files only where it would make a named one."""
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError as error:
        return error.errno == errno.EOPNOTSUPP
    return True


def _can_read(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
