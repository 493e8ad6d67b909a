"""`pytest-isolate doctor`: build a real sandbox, and show what held."""

import json
import os
import shutil
import textwrap

from pytest_isolate._model import display, levels, options
from pytest_isolate._model.errors import EXIT_NOT_ISOLATED
from pytest_isolate._model.levels import GUARANTEES, Achieved, Requirement
from pytest_isolate._model.options import Policy, Setting

_PROMISES = {
    "environment": "only allowed variables can be read",
    "network": "no host and no socket of the host's can be reached",
    "filesystem": "only declared outputs change; secrets are hidden",
    "processes": "none outlives its test or signals one outside",
    "memory": "capped for the whole process tree",
    "pids": "capped for the whole process tree",
    "cpu": "capped for the whole process tree",
}
_RLIMIT_PROMISES = {
    "memory": "capped for each process on its own",
    "pids": "capped for the user, not for the tree",
    "cpu": "total seconds capped, not the share",
}
_WATCHDOG_PROMISE = "counted for the whole process tree, which is killed past it"
_LANDLOCK_GAP = (
    "Without a layer, tests cannot write to, chmod or remove a file that was there before the run. "
    "What they add lies in the real folders until the run ends."
)


def try_a_sandbox(policy: Policy) -> Achieved:
    if not levels.can_fork():
        return levels.WITHOUT_FORK
    from pytest_isolate._sandbox.files.layout import Needs
    from pytest_isolate._supervisor.supervisor import Job, Supervisor

    supervisor = Supervisor(policy, Job(Needs(os.getcwd()), kept=(), joinable=False))
    # It is never released, so nothing runs in it.
    supervisor.start()
    try:
        return supervisor.achieved
    finally:
        supervisor.close()


def examine(settings: list[Setting], required: Requirement, as_json: bool) -> int:
    achieved = try_a_sandbox(options.resolve(settings))
    print(_as_json(achieved) if as_json else _as_screen(achieved))
    if short := required.unmet(achieved):
        display.say(f"{required} is required, but this host falls short on {', '.join(short)}")
        return EXIT_NOT_ISOLATED
    return 0


def _as_json(achieved: Achieved) -> str:
    guarantees = {
        guarantee: {"mechanism": held.name, "reason": held.reason or None, "remedy": held.remedy or None}
        for guarantee, held in achieved.mechanisms.items()
    }
    return json.dumps({"level": achieved.level.value, "guarantees": guarantees}, indent=2)


def _as_screen(achieved: Achieved) -> str:
    lines = [f"level: {achieved.level}", ""]
    causes: dict[tuple[str, str], list[str]] = {}
    for guarantee in GUARANTEES:
        held = achieved.mechanisms[guarantee]
        promise = {
            "none": "NOT HELD",
            "watchdog": _WATCHDOG_PROMISE,
            "rlimit": _RLIMIT_PROMISES.get(guarantee),
        }.get(held.name, _PROMISES[guarantee])
        lines.append(f"  {guarantee:<12} {held.name:<10} {promise}")
        if held.reason:
            causes.setdefault((held.reason, held.remedy), []).append(guarantee)
    width = min(shutil.get_terminal_size().columns, 100)
    for (reason, remedy), guarantees in causes.items():
        text = display.printable(f"{', '.join(guarantees)}: {reason}")
        lines += [
            "",
            *textwrap.wrap(
                text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            ),
        ]
        # Left whole, so that it can be pasted.
        lines += [f"  remedy: {display.printable(remedy)}"] if remedy else []
    files = achieved.mechanisms["filesystem"]
    if files.name == "landlock" and "new_files" not in files.losses:
        lines += ["", *textwrap.wrap(_LANDLOCK_GAP, width)]
    return "\n".join(lines)
