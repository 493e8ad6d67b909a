"""Why isolation refused a file, and the option that allows it."""

import errno
import re
import shlex
from collections.abc import Mapping, Sequence

from pytest_isolate._explain.lookups.hidden import SEMAPHORE, UNNAMED, FileError
from pytest_isolate._explain.refused_changes import not_their_own
from pytest_isolate._linux import paths
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.files import NO_MOVES
from pytest_isolate._protocol.control_client import SandboxFacts
from pytest_isolate._protocol.touch_log import RefusedChange

_REFUSALS = (errno.EROFS, errno.EACCES, errno.EBUSY, errno.EXDEV, errno.EOVERFLOW)
_MOST_TRIED = 20


def find(
    errors: list[FileError], sandbox_facts: SandboxFacts, changes: Sequence[RefusedChange]
) -> str | None:
    """`changes` are those that the broker is known to have refused."""
    logged = {one.path: one for one in changes}
    if UNNAMED in errors:
        errors = [*errors, *(UNNAMED._replace(path=path) for path in reversed(logged))]
    if sandbox_facts.achieved.mechanisms["filesystem"].name == "none":
        return None
    refused = (one for one in errors if one.code in _REFUSALS and _is_path(one.path))
    return next(filter(None, (_hint(*one, sandbox_facts, errors, logged) for one in refused)), None)


def _is_path(text: str) -> bool:
    try:
        return text.startswith("/") and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def of_subprocess(refused: list[RefusedChange], sandbox_facts: SandboxFacts) -> str | None:
    """The last is the likeliest to be the one that it gave up on."""
    latest = [FileError(errno.EACCES, one.path) for one in refused[::-1][:_MOST_TRIED]]
    hint = find(latest, sandbox_facts, refused)
    return hint and f"a subprocess was refused: {hint}"


def _hint(
    code: int,
    path: str,
    sandbox_facts: SandboxFacts,
    errors: list[FileError],
    logged: Mapping[str, RefusedChange],
) -> str | None:
    held, path = sandbox_facts.achieved.mechanisms["filesystem"], path.removeprefix(sandbox_facts.copy_root)
    if path == SEMAPHORE:
        is_closed = "new_files" in held.losses
        return "on this host /dev/shm is closed; open it with --isolate-write=/dev/shm" if is_closed else None
    is_mounted_file = code == errno.EBUSY and held.name != "landlock" and not os.path.isdir(path)
    if is_mounted_file and path in sandbox_facts.hidden_paths:
        return f"{path} is hidden, so it cannot be replaced; show it with --isolate-read={shlex.quote(path)}"
    if paths.is_within_any(path, sandbox_facts.hidden_paths):
        return f"{path} is hidden from tests; allow changes to it with {_write_flag(path)}"
    if paths.is_within_any(path, sandbox_facts.protected_paths):
        return (
            f"{path} is protected from writes by --isolate-protect, which covers .git and the pytest config"
        )
    if is_mounted_file:
        option = "layer" if FileError(errno.EROFS, path) in errors else "write"
        return (
            f"{path} was granted on its own, so it cannot be replaced or removed; if tests make it anew, "
            f"do not grant it, and otherwise open all of its folder with "
            f"--isolate-{option}={shlex.quote(os.path.dirname(path))}"
        )
    if code == errno.EXDEV:
        if "moves" in held.losses:
            return f"{NO_MOVES}; use shutil.move or shutil.copy, or a newer kernel"
        if held.name == "overlay" and os.path.isdir(path) and paths.is_within(path, os.getcwd()):
            return f"the layer cannot rename {path}; use shutil.move, or {_write_flag(os.path.dirname(path))}"
        wants_copy = (
            held.name == "landlock" and not sandbox_facts.copy_root and paths.is_within(path, os.getcwd())
        )
        cure = "shutil.move or shutil.copy" + ", or --isolate-layer=." * wants_copy
        return f"isolation keeps {path} and its destination apart; use {cure}"
    if code == errno.EOVERFLOW:
        return f"the layer cannot copy {path}, which has another group; chgrp it, or use {_write_flag(path)}"
    if code == errno.EROFS:
        return _read_only(path)
    if held.name != "landlock" or code != errno.EACCES:
        return None
    if re.match(r"/proc/\d+/", os.path.realpath(path)):
        return "tests cannot look into a process outside the sandbox, or write to one's files in /proc"
    if "new_files" in held.losses:
        return (
            f"on this host the project is read-only, and /tmp is closed; allow this with {_write_flag(path)}"
        )
    return _refused_by_broker(os.path.realpath(path), logged)


def _write_flag(path: str) -> str:
    """The option would make a folder of a missing path, so it names the nearest one that exists."""
    existing = next(place for place in (path, *paths.ancestors(path)) if os.path.exists(place))
    return f"--isolate-write={shlex.quote(path if existing == '/' else existing)}"


def _read_only(path: str) -> str:
    if os.path.dirname(path) == "/" and not os.path.exists(path):
        return f"/ is read-only for tests; create {path} first, and pass {_write_flag(path)}"
    return f"{path} is read-only for tests; allow writes with {_write_flag(path)}"


def _refused_by_broker(path: str, logged: Mapping[str, RefusedChange]) -> str | None:
    """access() knows nothing of Landlock, so it tells whether the file's own mode is to blame."""
    if not os.path.exists(path):
        if os.access(os.path.dirname(path), os.W_OK) and not _takes_new_files(os.path.dirname(path)):
            return _read_only(path)
    elif path not in logged and not _is_refused_changes(path):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return (
                f"without namespaces, tests cannot run {path}: a new program must not lie in /tmp itself or "
                "beside a hidden file such as .env; put it in tmp_path"
            )
    elif os.access(path, os.R_OK) and not _can_read(path):
        return f"{path} is closed to tests; allow it with {_write_flag(path)}"
    elif os.access(path, os.W_OK) or os.access(os.path.dirname(path), os.W_OK):
        return not_their_own(logged.get(path) or RefusedChange(0, path, 0))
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
