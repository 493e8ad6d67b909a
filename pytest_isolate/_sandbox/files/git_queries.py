"""What we ask git on the host. It must run no program that a repository's config names."""

import contextlib
import functools
import shutil
import signal

from pytest_isolate._linux import paths
from pytest_isolate._linux.unpatched import os, select

_PATIENCE_MILLISECONDS = 30_000
# `ls-files` and `config` apply no filter and write nothing. What is left to them is a pager, a file system
# monitor, and the fetch that a partial clone makes for a sparse index.
_FLAGS = ("--no-pager", "--literal-pathspecs", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
_VARIABLES = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}
_PASSED_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "PATH", "LD_LIBRARY_PATH")
_PERSONAL_KEYS = ("user.name", "user.email", "init.defaultbranch", "safe.directory")


def tracked(top: str, candidates: tuple[str, ...]) -> set[str]:
    """The files at or beneath these that git tracks."""
    names = [os.path.relpath(path, top) for path in candidates]
    if (listed := _files(top, "--", *names)) is not None:
        return set(listed)
    # Slim images have no git. In gitformat-index(5), up to version 3, a path follows its length.
    index = b""
    with contextlib.suppress(OSError):
        if os.path.isfile(f"{top}/.git/index"):
            with open(f"{top}/.git/index", "rb") as file:
                index = file.read()
    entries = (len(name).to_bytes(2, "big") + name + b"\0" for name in map(os.fsencode, names))
    return {path for path, entry in zip(candidates, entries, strict=True) if entry in index}


def ignored(top: str) -> list[str] | None:
    """A folder stands for all that is in it. None if git cannot tell."""
    return _files(top, "--others", "--directory", "--exclude-standard", "--ignored")


def untracked(top: str) -> list[str] | None:
    return _files(top, "--others", "--directory", "--exclude-standard")


def personal_config(project: str) -> str:
    """A config file that says who the user is, and little else."""
    variables = os.environ
    shared = variables.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = (
        variables.get("GIT_CONFIG_GLOBAL", ""),
        os.path.expanduser("~/.gitconfig"),
        f"{shared}/git/config",
    )
    if not any(map(os.path.isfile, files)):
        return ""
    fields = _ask(project, "config", "--list", "--show-scope", "-z") or []
    text = ""
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = entry.partition("\n")
        if scope == "global" and key in _PERSONAL_KEYS:
            section, name = key.split(".")
            escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
            text += f'[{section}]\n\t{name} = "{escaped}"\n'
    return text


def forget() -> None:
    """With the marker alone each test has a sandbox, so answers are kept until the next run begins."""
    _ask.cache_clear()


def _files(top: str, *arguments: str) -> list[str] | None:
    # Naming the folders overrides core.worktree, and serves a checkout that another user owns.
    names = _ask(top, f"--git-dir={top}/.git", f"--work-tree={top}", "ls-files", "-z", *arguments)
    return None if names is None else [os.path.normpath(f"{top}/{name}") for name in names]


@functools.cache
def _ask(folder: str, *arguments: str) -> list[str] | None:
    """Not through `subprocess`, which a wide fixture may have faked."""
    outside = [one for one in os.get_exec_path() if os.path.isabs(one) and not paths.is_within(one, folder)]
    if not (git := shutil.which("git", path=os.pathsep.join(outside))):
        return None
    variables = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ} | _VARIABLES
    reader, writer = os.pipe()
    try:
        try:
            streams = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 2)]
            actions = [(os.POSIX_SPAWN_DUP2, writer, 1), *streams]
            command = [git, "-C", folder, *_FLAGS, *arguments]
            pid = os.posix_spawn(git, command, variables, file_actions=actions)
        finally:
            os.close(writer)
        output = _read_to_end(reader)
        if output is None:
            os.kill(pid, signal.SIGKILL)
        has_failed = os.waitpid(pid, 0)[1]
    except OSError:
        return None
    finally:
        os.close(reader)
    return None if has_failed or output is None else os.fsdecode(output).split("\0")[:-1]


def _read_to_end(descriptor: int) -> bytes | None:
    poller, chunks = select.poll(), []
    poller.register(descriptor, select.POLLIN)
    while poller.poll(_PATIENCE_MILLISECONDS):
        chunks.append(os.read(descriptor, 2**20))
        if not chunks[-1]:
            return b"".join(chunks)
    return None
