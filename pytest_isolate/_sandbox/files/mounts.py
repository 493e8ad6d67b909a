"""Carrying out a layout in a mount namespace of our own."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Container, Iterable

from pytest_isolate._linux import host, libc, paths
from pytest_isolate._sandbox.files import scratch
from pytest_isolate._sandbox.files.layout import OURS, Access, Layout
from pytest_isolate._sandbox.files.overlay_storage import LayerStorage

CONTROL_FOLDER = "/dev/pytest-isolate"  # where the supervisor's socket appears
MAX_COPIED_BYTES = 512 * 2**20
_SAFE = libc.MOUNT_ATTR_NOSUID | libc.MOUNT_ATTR_NODEV
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}


class View:
    """The mounts of one sandbox. Whatever is written to a place lands in its store."""

    def __init__(self, layout: Layout, scratch: str, storage: LayerStorage) -> None:
        self.storage = storage
        self.layout = layout
        self.scratch = scratch
        self.places = dict(layout.places)
        self._links = layout.links | _DEVICE_LINKS
        self._copies: dict[str, int] = {}
        points = {mount.point for mount in host.mounts()}
        for place, access in layout.places.items():
            if access is Access.LAYER:
                self._split_around_mounts(place, points)
        self.too_large = self._leave_out_largest_copies()
        self.copied_bytes = sum(self._copies.values())
        self._numbers = {place: str(number) for number, place in enumerate(sorted(self.places))}

    def _split_around_mounts(self, folder: str, points: set[str]) -> None:
        if not any(point != folder and paths.is_within(point, folder) for point in points):
            return
        self.places[folder] = Access.SPLIT
        for entry in os.scandir(folder):
            if entry.is_symlink():
                self._links[entry.path] = os.readlink(entry.path)
            elif entry.path in self.places or _is_scratch(entry.name):
                continue
            elif entry.is_dir():
                self.places[entry.path] = Access.LAYER if os.access(entry.path, os.X_OK) else Access.READ
                if self.places[entry.path] is Access.LAYER:
                    self._split_around_mounts(entry.path, points)
            elif entry.is_file() and os.access(entry, os.R_OK):
                self._copies[entry.path] = entry.stat().st_size
            else:
                self.places[entry.path] = Access.READ

    def _leave_out_largest_copies(self) -> list[str]:
        by_size = sorted(self._copies, key=self._copies.__getitem__)
        totals = itertools.accumulate(self._copies[path] for path in by_size)
        left_out = [path for path, total in zip(by_size, totals, strict=True) if total > MAX_COPIED_BYTES]
        for path in left_out:
            del self._copies[path]
            self.places[path] = Access.READ
        return left_out

    def access(self, path: str) -> Access:
        return self.places[paths.nearest(path, self.places) or "/"]

    def store(self, path: str) -> tuple[str, str] | None:
        """The storage and the path within it where writes to `path` land, unless they go to the host."""
        place = paths.nearest(path, self.places) or "/"
        access = self.places[place]
        if access in (Access.READ, Access.WRITE):
            return None
        storage = {Access.LAYER: "layers", Access.MEMORY: "memory"}.get(access, "folders")
        return storage, os.path.normpath(f"{self._numbers[place]}/{path.removeprefix(place)}")

    def made(self, path: str, stored: os.DirEntry[str]) -> bool:
        """Whether something in a store is only part of the view, rather than a test's write."""
        if path in self._copies:
            with contextlib.suppress(OSError):
                return os.stat(path).st_mtime_ns == stored.stat(follow_symlinks=False).st_mtime_ns
        if path in self.layout.home_files:
            return stored.stat(follow_symlinks=False).st_mtime_ns == 0
        return path in self.places or (path in self._links and stored.is_symlink())

    def copied_into(self, folder: str) -> list[str]:
        """The files and symlinks that a split folder starts with. Removing one leaves no record."""
        return [path for path in (*self._copies, *self._links) if os.path.dirname(path) == folder]

    def _stored(self, path: str) -> str:
        return os.path.join(self.scratch, *self.store(path) or ())

    def build(
        self, carried: Iterable[str], folders: Iterable[str], control_folder: str | None, own_network: bool
    ) -> dict[str, int]:
        """Returns a descriptor for each storage, which outlives the namespace.

        `carried` paths start with the host's content, and `folders` exist, even in a private place.
        """
        here = os.getcwd()
        for storage in ("layers", "memory", "folders", "masks", "stage"):
            os.makedirs(f"{self.scratch}/{storage}", exist_ok=True)
        libc.mount("tmpfs", f"{self.scratch}/memory", libc.MS_NOSUID | libc.MS_NODEV)
        # Every source is taken before the first mount covers any of them.
        trees = self._overlays()
        for place in sorted(self.places.keys() - trees.keys() - {"/"}):
            with contextlib.suppress(FileNotFoundError):  # a host file that has just gone
                trees[place] = self._tree(place)
        control_tree = libc.clone_mounts(control_folder) if control_folder else None
        for path in (*self._copies, *(path for path in carried if self.access(path) in OURS)):
            self._carry(path)
        for path, text in self.layout.home_files.items():
            if not os.path.lexists(self._stored(path)):  # a private worker starts with the controller's
                _write(self._stored(path), text, 0o644)
                os.utime(self._stored(path), ns=(0, 0))
        # Mounts of their own stay writable, so that the supervisor can open a folder that a test has locked.
        storages = {
            name: libc.clone_mounts(f"{self.scratch}/{name}") for name in ("layers", "memory", "folders")
        }
        kinds = {place: os.path.isdir(f"/proc/self/fd/{tree}") for place, tree in trees.items()}

        # The clones keep these alive, and /proc/mounts should not list what tests cannot see.
        for storage in ("layers", "layers", "memory"):
            with contextlib.suppress(OSError):
                libc.unmount(f"{self.scratch}/{storage}")
        if own_network:
            _show_own_interfaces(f"{self.scratch}/stage")
        covered = [
            mount.point
            for mount in host.mounts()
            if self.access(mount.point) in (Access.PRIVATE, Access.MEMORY) and mount.point != "/dev/pts"
        ]
        covered = list(filter(os.path.isdir, covered))

        libc.restrict_mounts("/", libc.MOUNT_ATTR_RDONLY | _SAFE)
        for place in sorted(trees):
            try:
                self._attach(trees[place], place, kinds[place])
            except (FileNotFoundError, PermissionError):
                # What has gone, or is out of our own reach, needs no hiding.
                if self.places[place] is not Access.HIDE:
                    raise
        if control_tree is not None:
            libc.restrict_mounts(control_tree, libc.MOUNT_ATTR_RDONLY)
            self._attach(control_tree, CONTROL_FOLDER, is_folder=True)
        for folder in (here, *folders):
            if self.access(folder) in OURS:
                os.makedirs(folder, exist_ok=True)
        self._add_links()
        _add_stand_ins(covered)
        for place, tree in trees.items():
            if self.places[place] is Access.HIDE:
                libc.restrict_mounts(tree, libc.MOUNT_ATTR_RDONLY, recursive=False)
            os.close(tree)
        _mount_kernel_filesystems(terminals="/dev/pts" not in self.places and self.access("/dev") in OURS)
        # The working folder still is the host's.
        os.chdir(here)
        return storages

    def _overlays(self) -> dict[str, int]:
        layered = [place for place, access in self.places.items() if access is Access.LAYER]
        if self.storage.folder:
            elsewhere = libc.clone_mounts(self.storage.folder)
            libc.attach_mounts(elsewhere, f"{self.scratch}/layers")
            os.close(elsewhere)
        if not self.storage.in_memory:
            with contextlib.suppress(OSError):  # overlayfs refuses some file systems, such as NFS
                return {place: self._overlay(place) for place in layered}
        libc.mount("tmpfs", f"{self.scratch}/layers", libc.MS_NOSUID | libc.MS_NODEV)
        trees = {}
        for place in layered:
            try:
                trees[place] = self._overlay(place)
            except OSError:
                if place == self.layout.project:
                    raise
                trees[place] = _clone(place, libc.MOUNT_ATTR_RDONLY | _SAFE)
        return trees

    def _overlay(self, place: str) -> int:
        upper, stage = self._stored(place), f"{self.scratch}/stage"
        os.mkdir(upper)
        os.mkdir(f"{upper}.work")
        status = os.stat(place)
        os.chmod(upper, status.st_mode & 0o7777 | (0 if status.st_uid == os.geteuid() else 0o700))
        is_ours = status.st_uid == os.geteuid() and (os.geteuid() == 0 or status.st_gid == os.getegid())
        if place == self.layout.project and not is_ours:
            _mirror_folders(place, upper, self.places)
        # By descriptor, as commas and colons in a path would be read as syntax.
        lower, top, work = (os.open(folder, os.O_PATH) for folder in (place, upper, f"{upper}.work"))
        try:
            # Without `volatile`, unmounting syncs the whole disk.
            own = "/proc/self/fd"
            options = f"lowerdir={own}/{lower},upperdir={own}/{top},workdir={own}/{work},userxattr,volatile"
            libc.mount("overlay", stage, libc.MS_NOSUID | libc.MS_NODEV, options)
        except OSError as error:
            raise OSError(error.errno, f"overlay {error.strerror}", place) from None
        finally:
            for descriptor in (lower, top, work):
                os.close(descriptor)
        tree = libc.clone_mounts(stage)
        libc.unmount(stage)
        return tree

    def _tree(self, place: str) -> int:
        access = self.places[place]
        safe = libc.MOUNT_ATTR_NOSUID if paths.is_within(place, "/dev") else _SAFE
        if access is Access.READ:
            return _clone(place, libc.MOUNT_ATTR_RDONLY | safe)
        if access is Access.WRITE:
            return _clone(place, safe)
        if access is Access.HIDE and not os.path.isdir(place):
            # One file for each, so that inotify can tell which was opened.
            mask = f"{self.scratch}/masks/{self._numbers[place]}"
            _write(mask, self.layout.stand_ins.get(place, ""), 0o444)
            return _clone(mask, _SAFE)
        os.mkdir(self._stored(place))
        with contextlib.suppress(FileNotFoundError):
            os.chmod(self._stored(place), os.stat(place).st_mode & 0o1777 | 0o700)
        return _clone(self._stored(place), _SAFE)

    def _carry(self, path: str) -> None:
        destination = self._stored(path)
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            if os.path.isdir(path):
                shutil.copytree(
                    path,
                    destination,
                    symlinks=True,
                    ignore=shutil.ignore_patterns(f"{scratch.PREFIX}*"),
                    dirs_exist_ok=True,
                )
            else:
                shutil.copy2(path, destination)

    def _attach(self, tree: int, target: str, is_folder: bool) -> None:
        if self.access(os.path.dirname(target)) in (*OURS, Access.SPLIT) and not os.path.lexists(target):
            os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
            if not is_folder:
                os.close(os.open(target, os.O_CREAT | os.O_RDONLY, 0o444))
        libc.attach_mounts(tree, target)

    def _add_links(self) -> None:
        for link, content in self._links.items():
            if self.access(link) in (*OURS, Access.SPLIT) and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(content, link)


def _is_scratch(name: str) -> bool:
    """Where the temp folder lies in what we copy or mirror, a layer would be fed its own content."""
    return name.startswith(scratch.PREFIX)


def _write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))


def _clone(source: str, attributes: int) -> int:
    tree = libc.clone_mounts(source)
    libc.restrict_mounts(tree, attributes)
    return tree


def _mirror_folders(lower: str, upper: str, places: Container[str]) -> None:
    """A folder of another owner or group cannot be copied up and added to. One of our own on top can."""
    for folder, names, _ in os.walk(lower):
        names[:] = [
            name
            for name in names
            if name not in (".git", "node_modules", "site-packages")
            and not _is_scratch(name)
            and f"{folder}/{name}" not in places
        ]
        for name in names:
            if not os.path.islink(f"{folder}/{name}"):
                os.mkdir(os.path.join(upper, os.path.relpath(folder, lower), name))


def _show_own_interfaces(stage: str) -> None:
    """A sysfs lists the interfaces of the network in which it was mounted. The rest stays the host's."""
    try:
        libc.mount("sysfs", stage, libc.MS_RDONLY | libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOEXEC)
    except OSError:
        return  # refused where a container masks a part of /sys
    for part in ("class/net", "devices/virtual/net"):
        with contextlib.suppress(OSError):
            tree = libc.clone_mounts(f"{stage}/{part}")
            try:
                libc.attach_mounts(tree, f"/sys/{part}")
            finally:
                os.close(tree)
    libc.unmount(stage)


def _add_stand_ins(points: Iterable[str]) -> None:
    """The kernel lists a mount of the host's that we have covered, and programs expect to find it."""
    for point in points:
        with contextlib.suppress(OSError):
            os.makedirs(point)


def _mount_kernel_filesystems(terminals: bool) -> None:
    flags = libc.MS_NOSUID | libc.MS_NOEXEC
    if terminals:
        os.mkdir("/dev/pts")
        libc.mount("devpts", "/dev/pts", flags, "newinstance,ptmxmode=0666,mode=0620")
    libc.mount("proc", "/proc", flags | libc.MS_NODEV)
    # These belong to the whole host, and their owner needs no capability to write or chmod them.
    if os.stat("/proc/sys").st_uid == os.geteuid():
        libc.restrict_mounts("/proc", libc.MOUNT_ATTR_RDONLY, recursive=False)
        for entry in os.scandir("/proc"):
            if not entry.name.isdigit() and not entry.is_symlink():
                libc.bind_to_itself(entry.path)
        libc.mount(None, "/proc", libc.MS_REMOUNT | libc.MS_BIND | flags | libc.MS_NODEV)
