"""The processes that a test, a wide fixture or an import has left running."""

import itertools
import re
import shlex
from collections.abc import Callable, Iterator

from pytest_isolate._linux import host, processes
from pytest_isolate._linux.unpatched import os

# One that was told to end, but not waited for, needs a moment.
_PATIENCE_SECONDS = 0.25
_MAX_COMMAND_CHARACTERS = 200
_SIGKILL_MASK = 1 << 8
# Python starts these once for a whole program, and they end with it.
_HELPERS = ("resource_tracker import main", "multiprocessing.forkserver import main")


def commands_of(find: Callable[[], list[int]], runner: int) -> list[str]:
    """Of those that stay. `runner` is the process that ran the test.

    `find` lists processes, or only those started since it was last called. Threads may be among them.
    """
    seen = {runner}

    def unseen() -> set[int]:
        # A listing takes time, so it misses both a launcher that ends during it and the daemon.
        pids = {*find()} - seen or {*find()} - seen
        seen.update(pids)
        return pids

    def have_gone() -> bool:
        # What has ended may have launched a daemon first.
        staying[:] = [*filter(_is_left, staying)] or unseen()
        return not staying

    staying = [*unseen()]
    if not staying or not processes.has_own_proc() or processes.wait_until(have_gone, _PATIENCE_SECONDS):
        return []
    return sorted(map(_command, filter(_is_left, {*staying, *unseen()})))


def _is_left(pid: int) -> bool:
    lines = (line.partition(":") for line in host.read_or(f"/proc/{pid}/status", "").splitlines())
    status = {name: value.strip() for name, _, value in lines}
    if status.get("Tgid") != str(pid) or (status["State"][0] in "ZX" and status["Threads"] == "1"):
        return False
    is_dying = (int(status.get("ShdPnd", "0"), 16) | int(status.get("SigPnd", "0"), 16)) & _SIGKILL_MASK
    command = host.read_or(f"/proc/{pid}/cmdline", "")
    # What a fork server starts has the same command as the server.
    is_helper = any(helper in command for helper in _HELPERS) and command != host.read_or(
        f"/proc/{status['PPid']}/cmdline", ""
    )
    return not is_dying and not is_helper


def _command(pid: int) -> str:
    command = host.read_or(f"/proc/{pid}/cmdline", "")
    if command == host.read_or("/proc/self/cmdline", ""):
        return "a fork of pytest"
    program, *arguments = command.rstrip("\0").split("\0")
    # A process that has set its title has all its words in the first.
    program, *words = [program] if os.path.exists(program) else program.split() or [""]
    name = "" if "=" in program or "://" in program else os.path.basename(program)
    shown = _harmless([*words, *arguments], f"/proc/{pid}/cwd")
    text = " ".join([name or host.read_or(f"/proc/{pid}/comm", ""), *shown])
    return text if len(text) <= _MAX_COMMAND_CHARACTERS else f"{text[:_MAX_COMMAND_CHARACTERS]}..."


def _harmless(arguments: list[str], folder: str) -> Iterator[str]:
    """A password can have any shape and place, so only what is known to be something else is shown."""
    last = ""
    for before, argument in itertools.pairwise(["", *arguments]):
        option, equals, _ = argument.partition("=")
        if re.fullmatch(r"-[A-Za-z]|--[a-z][a-z-]*", option):
            word = option + "=..." * bool(equals)
        elif (
            (re.fullmatch(r"\d{1,5}(\.\d+)?", argument) and not before.startswith("-"))
            or (before == "-m" and re.fullmatch(r"[a-z_.]+", argument))
            or (argument and os.path.isfile(os.path.join(folder, argument)))
        ):
            word = shlex.quote(argument)
        else:
            word = "..."
        if not word == last == "...":
            yield word
        last = word
