"""Finding a place for this run's cgroups."""

import contextlib
import os
import re
from typing import NamedTuple

from pytest_isolate._linux import host, paths, processes
from pytest_isolate._linux.cgroups import parent, systemd, v1
from pytest_isolate._linux.cgroups.base import Tree
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.results import MIN_CORES, Limits

UNIFIED = ""  # how /proc/self/cgroup names the v2 hierarchy
_CONTAINER_REMEDY = (
    "make /sys/fs/cgroup writable: docker run --cgroupns=private --security-opt writable-cgroups=true ..."
)


class CgroupPosition(NamedTuple):
    """Our cgroup's folder in one hierarchy, and where that hierarchy is mounted."""

    folder: str
    top: str

    def lineage(self) -> list[str]:
        folders = (self.folder, *paths.ancestors(self.folder))
        return [folder for folder in folders if paths.is_within(folder, self.top)]


def positions(
    membership: str | None = None, mounts: list[host.Mount] | None = None
) -> dict[str, CgroupPosition]:
    """By controller name. The arguments default to what the kernel says of this process."""
    membership = host.read_or("/proc/self/cgroup", "") if membership is None else membership
    mounts = host.mounts() if mounts is None else mounts
    found = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            for mount in mounts:
                carries = mount.kind == "cgroup" and controller in mount.options
                if (carries if controller else mount.kind == "cgroup2") and paths.is_within(path, mount.root):
                    folder = os.path.normpath(os.path.join(mount.point, os.path.relpath(path, mount.root)))
                    found[controller] = CgroupPosition(folder, mount.point)
    return found


def inherited_limits(found: dict[str, CgroupPosition]) -> Limits:
    """The tightest limits on our own cgroup and its ancestors."""

    def tightest(controller: str, file: str) -> float | None:
        lineage = found[controller].lineage() if controller in found else []
        readings = (host.read_or(f"{folder}/{file}", "max").split() for folder in lineage)
        # cpu.max is a quota and a period; the others are one number.
        values = [int(first) / int(rest[0] if rest else 1) for first, *rest in readings if first != "max"]
        return min((value for value in values if 0 < value < 2**62), default=None)

    memory = tightest("memory", "memory.limit_in_bytes") or tightest(UNIFIED, "memory.max")
    pids, cores = tightest(UNIFIED, "pids.max"), tightest(UNIFIED, "cpu.max")
    return Limits(
        int(memory) if memory else None, int(pids) if pids else None, cores and max(cores, MIN_CORES)
    )


def open_tree(configured: str, found: dict[str, CgroupPosition]) -> Tree:
    """`configured` is the value of --isolate-cgroup."""
    if configured == "off":
        raise Unavailable("--isolate-cgroup=off turns cgroups off", "leave --isolate-cgroup at auto")
    if not host.is_linux():
        raise Unavailable("only Linux has cgroups", "run on Linux")
    if configured != "auto":
        return _open_configured(configured, found)
    if "memory" in found:
        return v1.open_tree({controller: position.folder for controller, position in found.items()})
    if UNIFIED not in found:
        raise Unavailable("no cgroup hierarchy is mounted", "sudo mount -t cgroup2 none /sys/fs/cgroup")
    return _open_unified(found)


def _open_configured(path: str, found: dict[str, CgroupPosition]) -> Tree:
    remedy = "give --isolate-cgroup a cgroup that is delegated to you, or leave it at auto"
    folder = os.path.realpath(path)
    try:
        if os.path.exists(f"{folder}/cgroup.controllers"):
            return parent.open_tree(folder, may_move_processes=False)
        if "memory" not in found or not os.path.exists(f"{folder}/memory.limit_in_bytes"):
            raise Unavailable("it is not a cgroup folder")
        # The other v1 hierarchies use the same path where they have it, and our own cgroup otherwise.
        relative = os.path.relpath(folder, found["memory"].top)
        twins = {name: os.path.normpath(f"{position.top}/{relative}") for name, position in found.items()}
        return v1.open_tree(
            {name: twin if os.path.isdir(twin) else found[name].folder for name, twin in twins.items()}
        )
    except (OSError, Unavailable) as error:
        raise Unavailable(f"cannot use --isolate-cgroup={path}: {_why(error)}", remedy) from None


def _why(error: OSError | Unavailable) -> str:
    return host.explain(error) if isinstance(error, OSError) else error.reason


def _open_unified(found: dict[str, CgroupPosition]) -> Tree:
    position = found[UNIFIED]
    try:
        return _open_in_own_unit(position)
    except (OSError, Unavailable) as error:
        failure = error
    if not systemd.is_running():
        raise Unavailable(f"cannot use our own cgroup: {_why(failure)}", _CONTAINER_REMEDY)
    try:
        return _open_in_new_scope(position, inherited_limits(found))
    except (OSError, Unavailable) as error:
        remedy = getattr(error, "remedy", "") or _systemd_remedy(position)
        raise Unavailable(f"{_why(failure)}, and {_why(error)}", remedy) from None


def unit_folder(position: CgroupPosition) -> str | None:
    """The innermost systemd unit around us. Above it, nothing is ours to change."""
    return next((folder for folder in position.lineage() if folder.endswith((".service", ".scope"))), None)


def is_user_unit(folder: str) -> bool:
    return re.search(r"/user@\d+\.service/", folder) is not None


def is_delegated(folder: str) -> bool:
    name = os.path.basename(folder)
    if name.startswith("user@") or not os.access(folder, os.W_OK):
        return False
    # The system manager marks delegation on the folder. The user manager must be asked.
    for attribute in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, attribute) == b"1"
    if not is_user_unit(folder) and os.geteuid() != 0:
        return os.stat(folder).st_uid == os.geteuid()
    return systemd.is_delegated(name, is_user_unit(folder))


def _open_in_own_unit(position: CgroupPosition) -> Tree:
    own = position.folder.removesuffix(f"/{parent.LEAF}")
    unit = unit_folder(position)
    if unit is not None and not is_delegated(unit):
        raise Unavailable(f"{os.path.basename(unit)} is not delegated")
    # The root of a container's cgroup namespace has a type, and the host's true root has none.
    boundary = unit or (position.top if os.path.exists(f"{position.top}/cgroup.type") else own)
    if unit is None and boundary == own == position.top and systemd.is_running():
        raise Unavailable("our cgroup is the root, which belongs to systemd")
    # Staying beneath our own cgroup keeps its limits. Failing that, go beside it, up to the boundary.
    candidates = CgroupPosition(own, boundary).lineage()
    for folder in candidates[:-1]:
        with contextlib.suppress(OSError, Unavailable):
            if "memory" in host.read(f"{folder}/cgroup.controllers").split():
                return parent.open_tree(folder, may_move_processes=folder == own)
    return parent.open_tree(boundary, may_move_processes=True)


def _open_in_new_scope(position: CgroupPosition, limits: Limits) -> Tree:
    unit = unit_folder(position)
    user = os.geteuid() != 0
    # A unit can only be bound to one of the same manager.
    same_manager = (
        unit is not None and is_user_unit(unit) == user and "/user@" not in unit[unit.rindex("/") :]
    )
    name = f"pytest-isolate-{os.getpid()}-{os.urandom(3).hex()}.scope"
    bound_to = os.path.basename(unit) if unit and same_manager else None
    with contextlib.ExitStack() as undo:
        if bound_to and bound_to.endswith(".scope"):
            undo.callback(os.close, _leave_a_placeholder())
        systemd.start_scope(name, user, bound_to, limits)
        undo.pop_all()
    if not processes.wait_until(lambda: positions()[UNIFIED].folder.endswith(name)):
        raise Unavailable(f"systemd did not move us into {name}")
    scope = positions()[UNIFIED].folder
    # The user manager hands the controllers down a moment after the move.
    processes.wait_until(lambda: "memory" in host.read(f"{scope}/cgroup.controllers"), patience_seconds=1)
    return parent.open_tree(scope, may_move_processes=True)


def _leave_a_placeholder() -> int:
    """A scope ends when its last process leaves, and would stop the one that is bound to it.

    So a shell waits there, as nobody's child, until the returned descriptor closes with our exit.
    """
    import subprocess

    waiting, holding = os.pipe()
    try:
        subprocess.run(
            ["/bin/sh", "-c", "exec 3<&0; read nothing <&3 &"],
            stdin=waiting,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={},
            start_new_session=True,
            check=False,
        )
    finally:
        os.close(waiting)
    return holding


def _systemd_remedy(position: CgroupPosition) -> str:
    import pwd

    unit = unit_folder(position) or ""
    name = os.path.basename(unit)
    if name.endswith(".service") and not is_user_unit(unit) and os.geteuid() == 0:
        return f"add Delegate=yes under [Service] with: sudo systemctl edit {name}"
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        user = str(os.geteuid())
    alternative = f"  # or set Delegate=yes in {name}" if name.endswith(".service") else ""
    return f"sudo loginctl enable-linger {user}{alternative}"
