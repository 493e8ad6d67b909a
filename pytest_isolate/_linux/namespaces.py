"""User, pid, mount, IPC, cgroup and network namespaces."""

import contextlib
import errno
import fcntl
import re
import struct

from pytest_isolate._linux import host, interfaces, libc, outer_filter
from pytest_isolate._linux.unpatched import os, socket
from pytest_isolate._model.errors import Unavailable

_SIOCSIFFLAGS, _IFF_UP_AND_RUNNING = 0x8914, 0x41
_CAP_SYS_ADMIN = 21
_OLDEST_KERNEL = (5, 12)  # for mount_setattr
_CONTAINER_REMEDY = (
    "in a container, allow them: docker run --security-opt seccomp=unconfined"
    " --security-opt apparmor=unconfined --security-opt systempaths=unconfined ..."
)


def enter_outer() -> None:
    """The caller's next child becomes pid 1. Needs a process with one thread."""
    outer_filter.require(*outer_filter.NAMESPACE_CALLS)
    try:
        libc.unshare(libc.CLONE_NEWUSER | libc.CLONE_NEWPID)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        # "No space left on device" would send people to look at their disks.
        raise Unavailable("this host or container allows no more of them", _CONTAINER_REMEDY) from None


def enter_outer_beside(pid: int) -> None:
    """The same, but in the user namespace of `pid`, whose ids are mapped already."""
    namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    libc.join_namespace(namespace, libc.CLONE_NEWUSER)
    os.close(namespace)
    libc.unshare(libc.CLONE_NEWPID)


def set_next_pid(pid: int) -> None:
    """Where the kernel allows it, in a pid namespace of our own."""
    with contextlib.suppress(OSError):
        host.write("/proc/sys/kernel/ns_last_pid", pid - 1)


def map_ids(pid: int) -> None:
    """From outside, give `pid`'s user namespace the ids that we have."""
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        target = f"/proc/{pid}/{kind}_map"
        if os.geteuid() == 0:
            # Overlayfs cannot copy up a file whose owner is not mapped.
            ranges = (line.split() for line in host.read(f"/proc/self/{kind}_map").splitlines())
            with contextlib.suppress(PermissionError):
                host.write(target, "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
                continue
        if kind == "gid":
            host.write(f"/proc/{pid}/setgroups", "deny")
        host.write(target, f"{own} {own} 1")


def enter_inner(private_network: bool, private_cgroups: bool) -> None:
    flags = libc.CLONE_NEWNS | libc.CLONE_NEWIPC
    flags |= libc.CLONE_NEWNET if private_network else 0
    flags |= libc.CLONE_NEWCGROUP if private_cgroups else 0
    libc.unshare(flags)
    libc.mount(None, "/", libc.MS_REC | libc.MS_PRIVATE)
    # With a cgroup namespace of its own, a test could mount its cgroup afresh and raise its limits.
    host.write("/proc/sys/user/max_cgroup_namespaces", 0)
    if private_network:
        with contextlib.closing(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP_AND_RUNNING))
        interfaces.look_configured()


def identity(kind: str) -> int:
    return os.stat(f"/proc/self/ns/{kind}").st_ino


def remedy_for(error: OSError) -> str:
    """What would let the step that raised `error` succeed."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        return "use Linux {}.{} or newer".format(*_OLDEST_KERNEL)
    if str(error.filename).endswith("id_map"):
        return "run outside any other sandbox, and as a user other than root or with CAP_SETFCAP"
    if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSPC):
        return _CONTAINER_REMEDY
    if error.errno == errno.EINVAL and error.filename:  # a mount, as unshare takes no path
        return "keep the project and TMPDIR on a file system that overlayfs accepts, such as ext4 or XFS"
    return "use a Linux kernel that has user, mount, pid and network namespaces"


def diagnose(failure: Unavailable) -> Unavailable:
    """Name the setting behind a refused set-up, where there is one."""
    for setting, blocking, allowing in (
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "15000"),
    ):
        # The kernel.* settings exempt a capability, which root in a container lacks.
        applies = setting.startswith("user.") or not int(_own_status("CapEff"), 16) >> _CAP_SYS_ADMIN & 1
        if applies and host.read_or("/proc/sys/" + setting.replace(".", "/"), "") == blocking:
            remedy = f"sudo sysctl -w {setting}={allowing}"
            if _own_status("Seccomp") != "0":
                remedy += f"  # on the host; and {_CONTAINER_REMEDY}"
            return Unavailable(f"namespaces are unavailable, as {setting} is {blocking}", remedy)
    return Unavailable(f"namespaces are unavailable: {failure.reason}", failure.remedy or _CONTAINER_REMEDY)


def _own_status(field: str) -> str:
    found = re.search(rf"^{field}:\s*(\w+)", host.read_or("/proc/self/status", ""), re.MULTILINE)
    return found[1] if found else "0"
