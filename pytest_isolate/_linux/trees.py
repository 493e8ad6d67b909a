"""Copying trees of files between open folders. No symlink of either side is followed."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_isolate._linux import locked_folders

MAX_DEPTH = 64
PASSAGE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_CHUNK_BYTES = 2**20
_FICLONE = 0x40049409


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class CopiedEntry(NamedTuple):
    """`name` in the folder `source` is to become `path`, which lies in the folder `destination`."""

    source: int
    name: str
    status: os.stat_result
    destination: int
    path: str

    @property
    def new_name(self) -> str:
        return os.path.basename(self.path)


class TreeCopier:
    """Copies folders, regular files and symlinks over what is there, and keeps holes and hard links.

    Paths start at the folder `root`, or at /. A subclass says what is left out and what has to make way.
    """

    max_depth = MAX_DEPTH
    unlocks_source = False  # changes modes that shut us out, so only for a stopped sandbox's own files
    ignored_errors: tuple[type[OSError], ...] = ()

    def __init__(self, root: int | None = None) -> None:
        self._root = root
        self._first_copies: dict[tuple[int, ...], str] = {}

    def copy(self, source: int, name: str, destination: int, path: str, depth: int = 0) -> None:
        entry = CopiedEntry(source, name, os.lstat(name, dir_fd=source), destination, path)
        if not self.wants(path, entry.status):
            return
        if not stat.S_ISDIR(entry.status.st_mode):
            self.copy_file(entry)
            return
        if depth >= self.max_depth:
            raise OSError(errno.ELOOP, f"it is nested more than {self.max_depth} folders deep")
        with closing(self.open_original(entry)) as original, closing(self.open_copy(entry, original)) as copy:
            self.copy_entries(original, copy, path, depth + 1)

    def copy_entries(self, source: int, destination: int, path: str, depth: int = 0) -> None:
        """One entry that cannot be copied does not cost the others."""
        failure = None
        for name in os.listdir(source):
            try:
                self.copy(source, name, destination, os.path.join(path, name), depth)
            except self.ignored_errors:
                continue
            except OSError as error:
                failure = error
        if failure:
            raise failure

    def wants(self, path: str, status: os.stat_result) -> bool:
        return True

    def open_original(self, folder: CopiedEntry) -> int:
        if self.unlocks_source:
            return locked_folders.open_folder(folder.name, folder.source)
        return os.open(folder.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder.source)

    def open_copy(self, folder: CopiedEntry, original: int) -> int:
        return enter(folder.destination, folder.new_name, folder.status.st_mode)

    def copy_file(self, entry: CopiedEntry) -> None:
        """Of anything but a folder."""
        if self.link_to_first_copy(entry):
            return
        source, name, status, destination, _ = entry
        if stat.S_ISLNK(status.st_mode):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(entry.new_name, dir_fd=destination)
            os.symlink(os.readlink(name, dir_fd=source), entry.new_name, dir_fd=destination)
            copy_times(status, destination, entry.new_name)
        elif stat.S_ISREG(status.st_mode):
            if self.unlocks_source and not status.st_mode & stat.S_IRUSR:
                os.chmod(name, 0o600, dir_fd=source)
            with closing(
                os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=source)
            ) as original:
                replace(
                    destination,
                    entry.new_name,
                    status.st_mode & 0o777,
                    lambda copy: copy_data(original, copy),
                )
        else:
            return
        self.note_copy(entry)

    def note_copy(self, entry: CopiedEntry) -> None:
        if entry.status.st_nlink > 1:
            self._first_copies.setdefault(_identity(entry.status), entry.path)

    def link_to_first_copy(self, entry: CopiedEntry) -> bool:
        """The disk ceiling counts a file once, so its other names must cost no more."""
        first = self._first_copies.get(_identity(entry.status), entry.path)
        if first == entry.path:
            return False
        # This fails on another filesystem, or one without links.
        with contextlib.suppress(OSError), closing(open_parent(self._root, first)) as folder:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(entry.new_name, dir_fd=entry.destination)
            first, destination = os.path.basename(first), entry.destination
            os.link(first, entry.new_name, src_dir_fd=folder, dst_dir_fd=destination, follow_symlinks=False)
            return True
        return False


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """With the time, as a sandbox that runs on may use an inode's number again."""
    return status.st_dev, status.st_ino, status.st_mtime_ns


def status_of(folder: int, name: str) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


def enter(parent: int, name: str, mode: int) -> int:
    if status_of(parent, name) is None:
        os.mkdir(name, mode & 0o1777 | 0o700, dir_fd=parent)
    return os.open(name, PASSAGE, dir_fd=parent)


def open_parent(root: int | None, path: str, create: bool = False) -> int:
    folder = os.open("/", PASSAGE) if root is None else os.dup(root)
    for name in filter(None, os.path.dirname(path).split("/")):
        with closing(folder):
            folder = enter(folder, name, 0o777) if create else os.open(name, PASSAGE, dir_fd=folder)
    return folder


def remove(folder: int, name: str) -> None:
    if present := status_of(folder, name):
        if stat.S_ISDIR(present.st_mode):
            locked_folders.remove_tree(name, folder)
        else:
            os.unlink(name, dir_fd=folder)


def copy_times(status: os.stat_result, folder: int, name: str) -> None:
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=folder, follow_symlinks=False)


def replace(folder: int, name: str, mode: int, fill: Callable[[int], None]) -> None:
    """By rename, so that a link at the destination is replaced and not written through."""
    draft = f".pytest-isolate-{os.urandom(6).hex()}"
    try:
        with closing(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)) as descriptor:
            fill(descriptor)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        # A file that is mounted into a container, or the one writable file in its folder.
        if error.errno not in (errno.EBUSY, errno.EACCES, errno.EROFS):
            raise
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with closing(os.open(name, flags, mode, dir_fd=folder)) as descriptor:
            fill(descriptor)


def copy_data(original: int, copy: int) -> None:
    """By reflink where the file system has them. Holes stay holes, so a sparse file costs no more."""
    status = os.fstat(original)
    try:
        fcntl.ioctl(copy, _FICLONE, original)
    except OSError:
        _copy_bytes(original, copy, status.st_size)
    with contextlib.suppress(PermissionError):  # only its owner may
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_bytes(original: int, copy: int, size: int) -> None:
    position = 0
    while position < size:
        try:
            position = os.lseek(original, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(original, position, os.SEEK_HOLE)
        while position < end:
            chunk = os.pread(original, min(_CHUNK_BYTES, end - position), position)
            # Nothing is read from a file that has shrunk meanwhile.
            position = position + os.pwrite(copy, chunk, position) if chunk else end
    os.ftruncate(copy, size)
