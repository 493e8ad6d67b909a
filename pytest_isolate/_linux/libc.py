"""Every call that needs ctypes. Each raises OSError naming the call and its path."""

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 0x1, 0x2, 0x4, 0x8
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NODEV = 0x1, 0x2, 0x4

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MNT_DETACH = 0x1, 0x4, 0x2
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_CAPBSET_DROP = 1, 4, 22, 24
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CAPABILITY_VERSION_3, _OVERRIDE_FILE_PERMISSIONS = 0x20080522, 1 << 1
_STATX_BASIC, _STATX_BIRTH = 0x7FF, 0x800
_STATX = struct.Struct("=I12xI8xH2xQQQ24xqI4xqI4xqI4x8xQ")
_MFD_CLOEXEC, _SECCOMP_MODE_FILTER = 1, 2

# Older C libraries have no wrappers for these. Architectures share the numbers from 424 up.
_SYSCALLS = {
    "open_tree": 428,
    "move_mount": 429,
    "process_madvise": 440,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
# musl has no wrappers for these, and their numbers differ. A 32-bit Python has yet others.
if struct.calcsize("P") == 8:
    _SYSCALLS |= {
        "x86_64": {"renameat2": 316, "seccomp": 317, "statx": 332},
        "aarch64": {"renameat2": 276, "seccomp": 277, "statx": 291},
    }.get(os.uname().machine if hasattr(os, "uname") else "", {})

_libc = ctypes.CDLL(None, use_errno=True)
FORBIDDEN: set[str] = set()  # calls for which a filter is known to kill us, so they fail instead


def _call(name: str, *arguments: int | str | bytes | None) -> int:
    if name in FORBIDDEN:
        raise OSError(errno.EPERM, f"{name}: a system call filter forbids it")
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if value is not None else None
        for value in arguments
    ]
    if name in _SYSCALLS:
        result: int = _libc.syscall(ctypes.c_long(_SYSCALLS[name]), *converted)
    else:
        result = getattr(_libc, name)(*converted)
    if result < 0:
        code = ctypes.get_errno()
        paths = [value for value in arguments if isinstance(value, str) and value.startswith("/")]
        raise OSError(code, f"{name}: {os.strerror(code)}", *paths[-1:])
    return result


def call_without_effect(name: str) -> int | None:
    """Returns the error number. As flags, a descriptor or an address, -1 is refused."""
    try:
        _call(name, -1, 0, 0, 0, 0)
    except (OSError, AttributeError) as error:
        return getattr(error, "errno", errno.ENOSYS)
    return None


def unshare(flags: int) -> None:
    _call("unshare", flags)


def join_namespace(descriptor: int, kind: int) -> None:
    _call("setns", descriptor, kind)


def mount(kind: str | None, target: str, flags: int = 0, options: str = "") -> None:
    _call("mount", kind, target, kind, flags, os.fsencode(options) or None)


def bind_to_itself(path: str) -> None:
    """The new mount starts with the restrictions of the one that holds `path`."""
    _call("mount", path, path, None, MS_BIND, None)


def unmount(target: str) -> None:
    _call("umount2", target, _MNT_DETACH)


def clone_mounts(source: str) -> int:
    """A detached copy of `source` and the mounts beneath it. A symlink stands for itself."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE | _AT_SYMLINK_NOFOLLOW
    return _call("open_tree", _AT_FDCWD, source, flags)


def attach_mounts(tree: int, target: str) -> None:
    _call("move_mount", tree, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)


def restrict_mounts(tree: int | str, attributes: int, recursive: bool = True) -> None:
    request = struct.pack("=4Q", attributes, 0, 0, 0)
    flags = _AT_RECURSIVE if recursive else 0
    where = (tree, "", flags | _AT_EMPTY_PATH) if isinstance(tree, int) else (_AT_FDCWD, tree, flags)
    _call("mount_setattr", *where, request, len(request))


def landlock_abi() -> int:
    return _call("landlock_create_ruleset", None, 0, 1)


def landlock_ruleset(file_rights: int, scopes: int) -> int:
    # Kernels that know fewer fields accept the longer structure as long as the rest is zero.
    request = struct.pack("=3Q", file_rights, 0, scopes)
    return _call("landlock_create_ruleset", request, len(request), 0)


def landlock_grant(ruleset: int, beneath: int, rights: int) -> None:
    _call("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, beneath), 0)


def landlock_enforce(ruleset: int) -> None:
    _call("landlock_restrict_self", ruleset, 0)


def memory_file(name: str) -> int:
    """conda's builds of Python, among others, lack os.memfd_create."""
    return _call("memfd_create", name, _MFD_CLOEXEC)


def inotify_queue(flags: int) -> int:
    return _call("inotify_init1", flags)


def inotify_watch(queue: int, path: str, events: int) -> int:
    return _call("inotify_add_watch", queue, path, events)


def load_filter(seccomp_number: int, operation: int, flags: int, program: bytes) -> int:
    instructions = ctypes.create_string_buffer(program)
    request = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return _call("syscall", seccomp_number, operation, flags, request)


@contextlib.contextmanager
def finding_libraries(files: Mapping[str, str]) -> Iterator[None]:
    """Have find_library answer from `files`. It starts a process to search, and on Alpine finds nothing."""
    import ctypes.util

    search = ctypes.util.find_library
    ctypes.util.find_library = files.get  # type: ignore[assignment]
    try:
        yield
    finally:
        ctypes.util.find_library = search


Identity = tuple[int, int, int]  # device, inode, and the time of birth where the file system keeps one


class FileStatus(NamedTuple):
    identity: Identity
    mode: int
    links: int
    size: int
    stored_bytes: int
    changed_ns: int
    modified_ns: int

    @property
    def version(self) -> tuple[int, int]:
        return self.modified_ns, self.size


def file_status(path: str, folder: int = _AT_FDCWD) -> FileStatus:
    """As lstat, or for an empty path fstat. An inode's number is soon reused, but not with its birth time."""
    answer = ctypes.create_string_buffer(256)
    flags = _AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH
    _call("statx", folder, path, flags, _STATX_BASIC | _STATX_BIRTH, ctypes.addressof(answer))
    known, links, mode, inode, size, blocks, *times, device = _STATX.unpack_from(answer)
    born_ns, changed_ns, modified_ns = (times[at] * 10**9 + times[at + 1] for at in (0, 2, 4))
    identity = device, inode, born_ns if known & _STATX_BIRTH else 0
    return FileStatus(identity, mode, links, size, blocks * 512, changed_ns, modified_ns)


def rename(old: str, new: str, flags: int) -> None:
    _call("renameat2", _AT_FDCWD, old, _AT_FDCWD, new, flags)


def _prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def set_parent_death_signal(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def forbid_inspection() -> None:
    """Close this process's memory and descriptors to others of the same user."""
    _prctl(_PR_SET_DUMPABLE, 0)


def adopt_orphans() -> None:
    """Where the host refuses, as QEMU's user emulation does, they go to its init."""
    with contextlib.suppress(OSError):
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def takes_filters() -> bool:
    """A kernel that does gets as far as missing the filter that we leave out."""
    try:
        _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER)
    except OSError as error:
        return error.errno != errno.EINVAL
    return True


def forbid_new_privileges() -> None:
    """The kernel takes a seccomp filter only after this."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def drop_privileges(keep_file_override: bool = False) -> None:
    """Give up every capability, and every way of regaining one through exec.

    With `keep_file_override`, `overriding_file_permissions` goes on working if it does now.
    """
    forbid_new_privileges()
    for capability in range(64):
        try:
            _prctl(_PR_CAPBSET_DROP, capability)
        except OSError as error:
            # EINVAL: past the last one. EPERM: we are unprivileged, and no_new_privs keeps us so.
            if error.errno not in (errno.EINVAL, errno.EPERM):
                raise
            break
    if keep_file_override:
        with contextlib.suppress(PermissionError):
            return _set_capabilities(0, _OVERRIDE_FILE_PERMISSIONS)
    # A filter may forbid the call, which a process with no capability can do without.
    return _set_capabilities(0, 0) if has_capabilities() else None


def has_capabilities() -> bool:
    sets = ctypes.create_string_buffer(24)
    _call("capget", struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), ctypes.addressof(sets))
    return any(sets.raw)


def _set_capabilities(effective: int, permitted: int) -> None:
    _call("capset", struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), struct.pack("=2I16x", effective, permitted))


@contextlib.contextmanager
def overriding_file_permissions() -> Iterator[None]:
    """For the calling thread. It changes nothing where the capability is not to be had."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PermissionError):
            _set_capabilities(_OVERRIDE_FILE_PERMISSIONS, _OVERRIDE_FILE_PERMISSIONS)
            stack.callback(_set_capabilities, 0, _OVERRIDE_FILE_PERMISSIONS)
        yield


def clear_environment() -> None:
    _call("clearenv")


def write_to_process(pid: int, address: int, data: bytes) -> None:
    """Unlike /proc/PID/mem, this respects read-only pages."""
    source = ctypes.create_string_buffer(data)
    ours, theirs = (struct.pack("PN", start, len(data)) for start in (ctypes.addressof(source), address))
    _call("process_vm_writev", pid, ours, 1, theirs, 1, 0)


def zero_memory(start: int, end: int) -> None:
    ctypes.memset(start, 0, end - start)
