"""Telling a fault of the environment from one of the tree, once a job has failed without running a test.

The command is tried again where the tree under judgement has no say: on the base of a candidate, or else in
an empty folder. Only what happens there can make a job `not_started`.
"""

import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Callable, Iterator

from pytest_isolate._linux import host, libc, paths, processes
from pytest_isolate._model import options
from pytest_isolate._model.catalogue import PATH_LISTS, TRIAL_VARIABLE
from pytest_isolate._model.options import Policy, Setting
from pytest_isolate._supervisor.result import complaints
from pytest_isolate._supervisor.result.complaints import Complaint

_LONGEST_SECONDS = 300
_LEFT_OUT = (*options.OF_RESULT, "session-output")

# Runs the command with these settings in this folder, and keeps none of its outputs.
Execute = Callable[[list[Setting], str], object]


def confirms(
    complaint: Complaint,
    policy: Policy,
    tree: str,
    is_base: bool,
    execute: Execute,
    is_cancelled: Callable[[], bool],
) -> bool:
    """`is_base` says that a candidate was laid over the tree, so that the tree itself is the operator's."""
    if complaint.is_about_missing_tests():
        return False
    seconds = min(policy.ceilings.timeout_seconds or _LONGEST_SECONDS, _LONGEST_SECONDS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as made:
        empty, path = f"{os.path.realpath(made)}/empty", f"{made}/result.json"
        os.mkdir(empty)
        ours = {"json": path, "session-timeout": str(seconds), "env": f"{TRIAL_VARIABLE}=1"}
        for folder in [tree] * is_base + [empty] * (complaint.may_be_a_bug or not is_base):
            hidden = None if folder == tree else tree
            settings = [*_carried_over(policy, hidden)]
            settings += (Setting(name, text, "the trial", "/") for name, text in ours.items())
            _in_a_child(execute, settings, folder, is_cancelled)
            repeated = _complaint_in(path)
            if not (repeated and complaint.is_repeated_by(repeated)):
                return False
    return True


def _carried_over(policy: Policy, hidden: str | None) -> Iterator[Setting]:
    for setting in policy.settings:
        if setting.name in PATH_LISTS:
            (path,) = getattr(options.resolve([setting]), setting.name)
            if hidden and paths.is_within(os.path.realpath(path), hidden):
                continue
        if setting.name not in _LEFT_OUT:
            yield setting._replace(name="read") if setting.name == "write" else setting
    if hidden:
        yield Setting("hide", hidden, "the trial", "/")


def _in_a_child(
    execute: Execute, settings: list[Setting], folder: str, is_cancelled: Callable[[], bool]
) -> None:
    """A supervisor owns its process's signals, standard streams and working folder."""
    pid = processes.fork()
    if not pid:
        try:
            if host.is_linux():
                libc.set_parent_death_signal(signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            nowhere = os.open(os.devnull, os.O_RDWR)
            for stream in (0, 1, 2):
                os.dup2(nowhere, stream)
            execute(settings, folder)
        finally:
            processes.exit_now(0)

    def has_ended() -> bool:
        if is_cancelled():
            processes.send(pid, signal.SIGTERM)
        return processes.poll(pid) is not None

    if not processes.wait_until(has_ended, 2 * _LONGEST_SECONDS):
        processes.send(pid, signal.SIGKILL)
        processes.reap(pid)


def _complaint_in(path: str) -> Complaint | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        result = json.load(file)
        if result["status"] == "failed" and not result["tests"]:
            return complaints.find(result["output"], result["exit_code"])
    return None
