"""One more line on a failure that isolation is likely to have caused."""

import re
import tempfile

import pytest

from pytest_isolate._compat import pytest_private
from pytest_isolate._linux import paths
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model.display import printable
from pytest_isolate._protocol.control_client import Surroundings

_SEARCHED_CHARACTERS = 20_000
_MAX_THREADS_NAMED = 5
_UNREACHABLE = re.compile(
    "Network is unreachable|Connection refused|Connect call failed|Temporary failure in name resolution"
    "|Name or service not known|Cannot assign requested address"
)
_REFUSED_PATH = re.compile(
    r"(Read-only file system|Permission denied|No such file or directory|Device or resource busy"
    r"|Invalid cross-device link|Value too large for defined data type): (?:\w+\()?'([^'\n]{1,4096})'"
)


def add(report: pytest.TestReport, surroundings: Surroundings, lost_threads: list[str]) -> None:
    text = str(report.longrepr)
    text = (
        text
        if len(text) < 2 * _SEARCHED_CHARACTERS
        else text[:_SEARCHED_CHARACTERS] + text[-_SEARCHED_CHARACTERS:]
    )
    cause = _variable(text, surroundings) or _network(text, surroundings) or _file(text, surroundings)
    for line in filter(None, (cause, _threads(lost_threads))):
        pytest_private.append_to_failure(report, printable(f"pytest-isolate: {line}"))


def _threads(names: list[str]) -> str | None:
    if not names:
        return None
    listed = ", ".join(names[:_MAX_THREADS_NAMED]) + (", ..." if len(names) > _MAX_THREADS_NAMED else "")
    return (
        f"a fork keeps no threads, so this test ran without {listed}. If it needs them, pass "
        "--isolate-scope=session (or =module, if a module's fixture starts them)."
    )


def _variable(text: str, surroundings: Surroundings) -> str | None:
    quoted = re.findall(r"""['"$](\w{2,})\b""", text) + re.findall(r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b", text)
    hidden = set(surroundings.hidden_variables)
    name = next((word for word in quoted if word in hidden), None)
    return name and f"the variable {name} is hidden from tests; allow it with --isolate-env={name}"


def _network(text: str, surroundings: Surroundings) -> str | None:
    mechanism = surroundings.achieved.mechanisms["network"].name
    grant = "allow the host's network with --isolate-network=host"
    if mechanism == "namespace" and _UNREACHABLE.search(text):
        return f"tests reach only their own loopback; {grant}"
    if mechanism == "seccomp" and (
        _UNREACHABLE.search(text) or ("not permitted" in text and "socket" in text)
    ):
        return f"without namespaces, seccomp refuses all network sockets, even on loopback; {grant}"
    return None


def _file(text: str, surroundings: Surroundings) -> str | None:
    mechanism = surroundings.achieved.mechanisms["filesystem"].name
    if mechanism == "none":
        return None
    for error, name in reversed(_REFUSED_PATH.findall(text)):
        if hint := _path_hint(error, os.path.abspath(name), surroundings, mechanism):
            return hint
    for path in surroundings.hidden_paths:
        if re.search(rf"""['"/]{re.escape(os.path.basename(path))}['"]""", text) and not os.path.isdir(path):
            return f"{path} is hidden from tests; show it with --isolate-read={path}"
    if mechanism == "landlock" and "Permission denied" in text and "SemLock" in text:
        return "without namespaces, the shared /dev/shm is closed; open it with --isolate-write=/dev/shm"
    return None


def _path_hint(error: str, path: str, surroundings: Surroundings, mechanism: str) -> str | None:
    if paths.is_within_any(path, surroundings.hidden_paths):
        return f"{path} is hidden from tests; show it with --isolate-read={path}"
    if error != "No such file or directory" and paths.is_within_any(path, surroundings.protected_paths):
        return (
            f"{path} is protected from writes by --isolate-protect, which covers .git and the pytest config"
        )
    if error == "Invalid cross-device link":
        return f"the throwaway layer cannot rename {path}; use shutil.move, or --isolate-write on its parent"
    if error.startswith("Value too large"):
        return f"the layer cannot copy {path}, which has another group; chgrp it, or use --isolate-write"
    if error == "Read-only file system":
        return f"{path} is read-only for tests; allow writes with --isolate-write={path}"
    if mechanism == "landlock" and error == "Permission denied":
        return (
            "without namespaces the project is read-only, and /tmp and the home folder are closed; "
            f"allow this with --isolate-write={path} or --isolate-read={path}"
        )
    private = (*surroundings.homes, "/run", "/tmp", "/var/tmp", "/dev")
    is_ours = paths.is_within(path, os.getcwd()) or path.startswith(f"{tempfile.gettempdir()}/pytest-of-")
    if error == "No such file or directory" and paths.is_within_any(path, private) and not is_ours:
        return f"tests get an empty home and temp folder; if the host has {path}, pass --isolate-read={path}"
    return None
