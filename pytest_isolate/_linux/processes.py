"""Forking, and ending process trees where there is no cgroup to list them."""

import _signal  # type: ignore[import-not-found]
import contextlib
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import NoReturn

from pytest_isolate._linux import host
from pytest_isolate._linux.unpatched import os, time

PATIENCE_SECONDS = 10.0
# The kernel has not enforced RLIMIT_LOCKS since 2.4, but it is inherited and can be read from outside.
_TAG_LIMIT = 10

exit_now = os._exit
_replaced: dict[int, int] = {}


def fork() -> int:
    flush_streams()
    with warnings.catch_warnings():
        # Python warns of threads here. We name them ourselves, on a test that fails.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def identity() -> int:
    """Our pid, or that of the process whose place we have taken."""
    pid = os.getpid()
    return _replaced.get(pid, pid)


def take_place_of(earlier: int) -> None:
    _replaced[os.getpid()] = earlier


def block_all_signals() -> Callable[[], object]:
    """Returns what puts the mask back. The `signal` module takes a millisecond to make enums of them all."""
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, _signal.valid_signals())
    return lambda: _signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def signal_handlers() -> list[Callable[..., object]]:
    """Those that are written in Python."""
    handlers = map(_signal.getsignal, _signal.valid_signals())
    return [one for one in handlers if callable(one) and one is not signal.default_int_handler]


def descriptor_limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31, 2**20)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()


def send(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative, that may already be gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def exists(pid: int) -> bool:
    """A zombie does. Signal 0 would tell too, but may have to wait for the broker."""
    try:
        os.getpgid(pid)
    except OSError:
        return False
    return True


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return not has_own_proc() or bool(_living([pid]))


def thread_ids() -> set[int]:
    """This process's, as the kernel counts them where it can."""
    if host.is_linux():
        return set(map(int, os.listdir("/proc/self/task")))
    return {thread.native_id for thread in threading.enumerate() if thread.native_id}


def reap(pid: int) -> None:
    # The project may ignore SIGCHLD, or wait for any child itself.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def poll(pid: int) -> tuple[int | None, resource.struct_rusage | None] | None:
    """The wait status and the account of a child that has ended, unless the project has taken them."""
    try:
        reaped, status, account = os.wait4(pid, os.WNOHANG)
    except ChildProcessError:
        return None, None
    return (status, account) if reaped else None


def end_with(wait_status: int) -> NoReturn:
    """End this process as another one ended."""
    if os.WIFSIGNALED(wait_status):
        number = os.WTERMSIG(wait_status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # as for SIGKILL
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    exit_now(os.WEXITSTATUS(wait_status))


def wait_until(condition: Callable[[], object], patience_seconds: float = PATIENCE_SECONDS) -> bool:
    deadline = time.monotonic() + patience_seconds
    pause = 0.0002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True


def kill_until_gone(survivors: Callable[[], Iterable[int]]) -> bool:
    """Returns False if some process outlasts our patience, as one stuck in the kernel can."""

    def none_left() -> bool:
        pids = list(survivors())
        for pid in pids:
            send(pid, signal.SIGKILL)
        return not pids

    return wait_until(none_left)


def new_tag() -> int:
    """A number by which we know a process's descendants, even those that detach themselves."""
    ceiling = resource.getrlimit(_TAG_LIMIT)[1] if host.is_linux() else resource.RLIM_INFINITY
    # No tag can be set under a low ceiling, and two that were equal would join their trees.
    ceiling = ceiling if 2**32 < ceiling < 2**62 else 2**62
    return ceiling - 1 - int.from_bytes(os.urandom(8)) % (ceiling // 2)


def set_tag(tag: int, pid: int = 0) -> None:
    """Where the host refuses, as gVisor does, a tree is known by parents and process groups alone."""
    if host.is_linux():
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, _TAG_LIMIT, (tag, resource.prlimit(pid, _TAG_LIMIT)[1]))


def tag_of(pid: int) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return resource.prlimit(pid, _TAG_LIMIT)[0] if host.is_linux() else None
    return None


def group_of(pid: int) -> tuple[str, int | None]:
    """Its cgroups and its tag, which a daemon keeps when it detaches itself."""
    return host.read_or(f"/proc/{pid}/cgroup", ""), tag_of(pid)


def tagged_tree(leader: int, tag: int) -> list[int]:
    """The living processes that have `tag`, or are in the group of `leader`."""
    import psutil

    members = [] if host.is_linux() else descendants(leader)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid and (tag_of(pid) == tag or os.getpgid(pid) == leader):
                members.append(pid)
    return _living(members)


def has_own_proc() -> bool:
    """A /proc that belongs to another pid namespace lists other processes under our numbers."""
    with contextlib.suppress(OSError):
        return host.is_linux() and os.readlink("/proc/self") == str(os.getpid())
    return False


def children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []  # which spares the usual run an import, and a walk through /proc
    except AttributeError:  # macOS before Python 3.13
        pass
    return descendants(os.getpid())


def descendants(ancestor: int) -> list[int]:
    import psutil

    if host.is_linux() and not has_own_proc():
        return []
    try:
        return _living(process.pid for process in psutil.Process(ancestor).children(recursive=True))
    except psutil.Error:
        return []


def _living(pids: Iterable[int]) -> list[int]:
    import psutil

    living = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            # A process whose first thread has ended shows as a zombie while the others run on.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(pid)
    return living
