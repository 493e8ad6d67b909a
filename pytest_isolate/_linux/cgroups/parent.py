"""Making a run's cgroup in a cgroup v2 parent, and putting the parent back as it was."""

import contextlib
import fcntl
import functools
import json
import os
from collections.abc import Iterator

from pytest_isolate._linux import host, locked_folders, processes
from pytest_isolate._linux.cgroups import v2
from pytest_isolate._linux.cgroups.base import RUN_PREFIX, Tree
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.levels import RESOURCES

LEAF = "pytest-isolate-leaf"
# What the first run changed, kept on the parent because another run may be the last to leave.
_CHANGES = "user.pytest-isolate.changes"
_DELEGATE_REMEDY = (
    "sudo mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\\nDelegate=memory pids cpu\\n'"
    " | sudo tee /etc/systemd/system/user@.service.d/delegate.conf && sudo systemctl daemon-reload"
)


def open_tree(parent: str, may_move_processes: bool) -> Tree:
    """Raises OSError or Unavailable, with nothing changed, if `parent` will not do."""
    with _turn(parent):
        locked_folders.clear_abandoned(parent, RUN_PREFIX, lambda path: v2.CgroupV2.at(path).destroy())
        try:
            return _open_tree(parent, may_move_processes)
        except BaseException:
            _put_back(parent)
            raise


def _open_tree(parent: str, may_move_processes: bool) -> Tree:
    offered = v2.controllers_in(parent, "cgroup.controllers")
    if not {"memory", "pids"} & set(offered):
        raise Unavailable(f"the cgroup {parent} has no memory or pids controller", _DELEGATE_REMEDY)
    enabled = v2.controllers_in(parent, "cgroup.subtree_control")
    to_enable = [controller for controller in offered if controller not in enabled]
    notice = ""
    if to_enable:
        # Only the true root, which has no type, may have both processes and controllers.
        if os.path.exists(f"{parent}/cgroup.type") and _residents(parent):
            if not may_move_processes:
                raise Unavailable(
                    f"the cgroup {parent} holds processes, so it cannot hand controllers down",
                    "give --isolate-cgroup an empty cgroup, or leave it at auto",
                )
            others = len(set(_residents(parent)) - {os.getpid()})
            if others:
                notice = f"moved {others} other process(es) into {parent}/{LEAF} until the run ends"
            os.makedirs(f"{parent}/{LEAF}", exist_ok=True)
            _move_all(parent, f"{parent}/{LEAF}")
        with contextlib.suppress(OSError):
            changes = json.dumps([to_enable, _children(parent)]).encode()
            os.setxattr(parent, _CHANGES, changes, os.XATTR_CREATE)
        v2.switch(parent, "+", to_enable)
    folder, lock = locked_folders.claim(parent, RUN_PREFIX, 0o755)
    usable = [name for name in offered if name != "cpu" or os.path.exists(f"{folder}/cpu.max")]
    root = v2.CgroupV2.at(folder, usable)
    try:
        v2.switch(folder, "+", usable)
        root.prove()
    except BaseException:
        root.destroy()
        os.close(lock)
        raise
    missing = {
        name: Unavailable(f"the {name} controller is not delegated to {parent}", _DELEGATE_REMEDY)
        for name in RESOURCES
        if name not in usable
    }
    return Tree(root, missing, [lock], functools.partial(_leave, parent), notice)


@contextlib.contextmanager
def _turn(parent: str) -> Iterator[None]:
    """Concurrent runs rearrange a parent one at a time."""
    lock = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)

    def locked() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    try:
        if not processes.wait_until(locked, patience_seconds=30):
            raise Unavailable(f"another process keeps the cgroup {parent} locked")
        yield
    finally:
        os.close(lock)


def _residents(folder: str) -> list[int]:
    return [int(pid) for pid in host.read(f"{folder}/cgroup.procs").split()]


def _children(folder: str) -> list[str]:
    return [entry.name for entry in os.scandir(folder) if entry.is_dir()]


def _move_all(source: str, destination: str) -> None:
    def emptied() -> bool:
        for pid in filter(None, _residents(source)):
            with contextlib.suppress(ProcessLookupError):
                host.write(f"{destination}/cgroup.procs", pid)
        return not _residents(source)

    # A process may fork between the listing and its move.
    processes.wait_until(emptied, patience_seconds=2)


def _leave(parent: str) -> None:
    with contextlib.suppress(OSError, Unavailable), _turn(parent):
        _put_back(parent)


def _put_back(parent: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        children = _children(parent)
        try:
            enabled_by_us, children_then = json.loads(os.getxattr(parent, _CHANGES))
        except OSError:
            # Without extended attributes, the leaf alone shows that no controller was enabled before.
            enabled_by_us = v2.controllers_in(parent, "cgroup.subtree_control") if LEAF in children else []
            children_then = [LEAF]
        # A newer cgroup is another run's, or its owner's, and may rely on the controllers.
        if not set(children) <= set(children_then):
            return
        v2.switch(parent, "-", enabled_by_us)
        with contextlib.suppress(OSError):
            os.removexattr(parent, _CHANGES)
        if LEAF in children:
            _move_all(f"{parent}/{LEAF}", parent)
            os.rmdir(f"{parent}/{LEAF}")
