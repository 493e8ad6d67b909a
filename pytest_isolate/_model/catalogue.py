"""The options' names and help. It imports nothing new, as every pytest run loads it."""

import re
from pathlib import Path

# The flag, ini key and variable of each are derived from its name. Values: (metavar, help).
OPTIONS = {
    "mode": ("MODE", "run tests in a sandbox: auto (the default when bare), process, sandbox, strict or off"),
    "require": ("X", "exit 69 below this level, or without these guarantees; none never refuses"),
    "scope": ("SCOPE", "what shares a process: auto (default), test, class, module or session"),
    "workers": ("KIND", "shared (default), or private: a layer, temp folders and loopback per xdist worker"),
    "files": ("KIND", "shared (default), or fresh: undo what each child wrote before the next one starts"),
    "mem": ("SIZE", "memory that each child may add, such as 256M"),
    "pids": ("N", "processes and threads that each child may have"),
    "cpu": ("CORES", "cores that each child may use, such as 0.5"),
    "timeout": ("TIME", "deadline per test, imported file and wide fixture (default: 300s; 0 is none)"),
    "cpu-time": ("TIME", "CPU time that each test may use, however busy the host is"),
    "session-mem": ("SIZE", "memory ceiling over everything (default: four fifths of what we may use)"),
    "session-pids": ("N", "task ceiling over everything (default: 4096)"),
    "session-cpu": ("CORES", "CPU ceiling over everything"),
    "session-timeout": ("TIME", "deadline for the whole run"),
    "session-disk": ("SIZE", "ceiling on what the run's throwaway files take"),
    "session-output": ("SIZE", "ceiling on what the run prints"),
    "env": ("NAME[=VALUE]", "also allow this variable or glob, or set it; repeatable"),
    "network": ("KIND", "private (default: own loopback only) or host"),
    "allow": ("ENDPOINT", "open one service to tests: 5432, db:5432, a URL or a Unix socket; repeatable"),
    "write": ("PATH", "writes here go straight to the host; repeatable"),
    "layer": ("PATH", "writes to this folder are allowed and thrown away, as in the project; repeatable"),
    "protect": ("PATH", "writes here are refused, even under --isolate-write; repeatable"),
    "hide": ("PATH", "make this unreadable; repeatable"),
    "read": ("PATH", "undo a default hiding; repeatable"),
    "cgroup": ("PARENT", "auto (default), off, or the path of a delegated cgroup"),
    "junit": ("KIND", "full (default), or suite to leave out per-test properties"),
    "json": ("PATH", "write the result of the run here, however it ends"),
    "expect": ("NODEID", "these tests must run and pass; @FILE holds one a line; repeatable"),
    "judge": ("TESTS", "which tests decide the status: all (default), or only the expected"),
    "fail-on": (
        "KINDS",
        "fail whatever touches any of these: files, network, processes; or none; repeatable",
    ),
    "accept": ("ENTRY", "KIND:GLOB[ in NODEID] is not printed and fails nothing; or @FILE; repeatable"),
    "patch": ("FILE", "under run: lay this unified diff over the project, which does not change"),
    "trusted": ("GLOB", "under run: this, and all that steers pytest, comes from the base; repeatable"),
    "changes": ("FOLDER", "copy the project files that the run made or changed here"),
}
PATH_LISTS = ("write", "layer", "protect", "hide", "read")
LISTS = ("env", "allow", "expect", "fail-on", "accept", "trusted", *PATH_LISTS)
WITH_FILES = ("expect", "accept")  # these take @FILE, as pytest itself does

# Holds the socket through which a pytest inside a sandbox joins its supervisor.
SUPERVISOR_VARIABLE = "_PYTEST_ISOLATE_SUPERVISOR"
WORKERS_SOCKET = "workers"  # beside it, for starting private workers
# Set where a command is tried only to see whether pytest accepts it.
TRIAL_VARIABLE = "_PYTEST_ISOLATE_TRIAL"
# Holds the number of a descriptor that is connected to a server on the controller's loopback.
CONNECTION_VARIABLE = "_PYTEST_ISOLATE_CONNECTION"
# Raised when a controller and a remote worker of different releases could no longer work together.
WORKER_PROTOCOL = "1"


def flag(name: str) -> str:
    return "--isolate" if name == "mode" else f"--isolate-{name}"


def ini_key(name: str) -> str:
    return flag(name)[2:].replace("-", "_")


def variable(name: str) -> str:
    return f"PYTEST_{ini_key(name).upper()}"


def respelt_ini_keys(file: Path | None, overrides: list[str]) -> dict[str, str]:
    """Our keys that are written in another case or with dashes, each with the name of its option."""
    content = file.read_text(encoding="utf-8", errors="replace") if file and file.is_file() else ""
    text = "\n".join([content, *overrides])
    names = {ini_key(name): name for name in OPTIONS}
    written = re.findall(r"""(?i)(?<![\w-])isolate[\w-]*(?=["']?\s*[=:])""", text)
    usual = {key: key.lower().replace("-", "_") for key in written if key not in names}
    return {key: names[usual_key] for key, usual_key in usual.items() if usual_key in names}
