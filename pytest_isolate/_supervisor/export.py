"""Moving files from the sandbox to the host. Neither side's symlinks are followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_isolate._linux import locked_folders, paths
from pytest_isolate._sandbox.files import version

MAX_DEPTH = 64
_CHUNK_BYTES = 2**20
_PASSAGE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_stored_folder(storage: int, relative: str) -> int:
    folder = os.dup(storage)
    for name in filter(None, relative.split("/")):
        with closing(folder):
            folder = locked_folders.open_folder(name, folder)
    return folder


def is_bytecode(name: str) -> bool:
    return name == "__pycache__" or name.endswith((".pyc", ".pyo"))


def is_deletion(status: os.stat_result) -> bool:
    """How overlayfs records that a file of the lower layer is gone."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


class Start(NamedTuple):
    """When the run began, and the version of each file that it was given a copy of."""

    time_ns: int
    originals: Mapping[str, tuple[int, int]]


class Exporter:
    """`writable` folders were open to the sandbox, so it may have left anything in them.

    With `start`, the destination is shared with other runs, and what they have written since is left.
    """

    def __init__(self, protected: Sequence[str], writable: Sequence[str], start: Start | None = None) -> None:
        self._protected = protected
        self._writable = writable
        self._start = start
        self._first_copies: dict[tuple[int, int], str] = {}

    def write(self, path: str, content: bytes) -> None:
        """Put a file at `path`, whatever a test has left there."""

        def fill(descriptor: int) -> None:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(content)

        with closing(self._open_host_folder(os.path.dirname(path))) as folder:
            if os.path.isdir(path) and not os.path.islink(path):
                self._delete(folder, path)
            _replace(folder, os.path.basename(path), 0o666, fill)

    def copy(
        self, source: int, name: str, path: str, deletions: bool, afresh: bool = False, depth: int = 0
    ) -> None:
        """Copy `name` in the folder `source` to `path`. With `deletions`, what the run removed goes too."""
        if is_bytecode(name) or paths.is_within_any(path, self._protected):
            return
        status = os.stat(name, dir_fd=source, follow_symlinks=False)
        if is_deletion(status):
            if deletions and os.path.lexists(path):
                with closing(self._open_host_folder(os.path.dirname(path))) as folder:
                    self._delete(folder, path)
        elif stat.S_ISREG(status.st_mode):
            if self._is_outdated(status, path):
                return
            if not status.st_mode & 0o400:
                os.chmod(name, 0o600, dir_fd=source)
            with (
                closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=source)) as original,
                closing(self._open_host_folder(os.path.dirname(path))) as folder,
            ):
                if not self._link_to_first_copy(status, folder, path):
                    mode = status.st_mode & 0o777
                    _replace(folder, os.path.basename(path), mode, lambda copy: copy_data(original, copy))
                    if status.st_nlink > 1:
                        self._first_copies[status.st_dev, status.st_ino] = path
        elif stat.S_ISDIR(status.st_mode):
            if depth >= MAX_DEPTH:
                raise OSError(errno.ELOOP, f"it is nested more than {MAX_DEPTH} folders deep")
            with closing(locked_folders.open_folder(name, source)) as inner:
                if deletions and (afresh or replaces_lower(inner)) and os.path.lexists(path):
                    with closing(self._open_host_folder(os.path.dirname(path))) as folder:
                        self._delete(folder, path)
                os.close(self._open_host_folder(path, mode=status.st_mode & 0o777 | 0o700))
                self._copy_entries(inner, path, deletions, depth + 1)

    def _link_to_first_copy(self, stored: os.stat_result, folder: int, path: str) -> bool:
        """The disk ceiling counts a file once, so its other names must cost the host no more."""
        first = self._first_copies.get((stored.st_dev, stored.st_ino))
        if first is None or first == path:
            return False
        name = os.path.basename(path)
        with contextlib.suppress(OSError):  # another filesystem, or one without links
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.link(first, name, dst_dir_fd=folder, follow_symlinks=False)
            return True
        return False

    def _is_outdated(self, stored: os.stat_result, path: str) -> bool:
        if self._start is None:
            return False
        if self._start.originals.get(path) == version(stored):
            return True
        with contextlib.suppress(OSError):
            on_host = os.lstat(path)
            return on_host.st_ctime_ns > self._start.time_ns and on_host.st_mtime_ns > stored.st_mtime_ns
        return False

    def _copy_entries(self, source: int, path: str, deletions: bool, depth: int) -> None:
        """One entry that cannot be copied does not cost the others."""
        failure = None
        for name in os.listdir(source):
            try:
                self.copy(source, name, f"{path}/{name}", deletions, depth=depth)
            except OSError as error:
                failure = error
        if failure:
            raise failure

    def _delete(self, folder: int, path: str) -> None:
        if any(paths.is_within(protected, path) for protected in self._protected):
            return
        name = os.path.basename(path)
        if self._start:
            _delete_older(folder, name, self._start.time_ns, MAX_DEPTH)
        elif stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
            locked_folders.remove_tree(name, folder)
        else:
            os.unlink(name, dir_fd=folder)

    def _open_host_folder(self, path: str, mode: int = 0o777) -> int:
        folder, reached = os.open("/", _PASSAGE), ""
        for name in filter(None, path.split("/")):
            reached += f"/{name}"
            with closing(folder):
                folder = self._step_into(folder, reached, mode if reached == path else 0o777)
        return folder

    def _step_into(self, parent: int, path: str, mode: int) -> int:
        name = os.path.basename(path)
        exposed = paths.is_within_any(path, self._writable)
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if exposed and not stat.S_ISDIR(status.st_mode) and path not in self._protected:
                os.unlink(name, dir_fd=parent)
                raise FileNotFoundError
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=parent)
        return locked_folders.open_folder(name, parent) if exposed else os.open(name, _PASSAGE, dir_fd=parent)


def _delete_older(parent: int, name: str, time_ns: int, depth_left: int) -> None:
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if not stat.S_ISDIR(status.st_mode):
        if status.st_ctime_ns <= time_ns:
            os.unlink(name, dir_fd=parent)
    elif depth_left:
        with closing(locked_folders.open_folder(name, parent)) as folder:
            for inner in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    _delete_older(folder, inner, time_ns, depth_left - 1)
            if not os.listdir(folder):
                os.rmdir(name, dir_fd=parent)


def replaces_lower(folder: int) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def _replace(folder: int, name: str, mode: int, fill: Callable[[int], None]) -> None:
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
    """Holes stay holes, so a sparse file costs the host no more than it cost the sandbox."""
    status = os.fstat(original)
    size, position = status.st_size, 0
    while position < size:
        try:
            position = os.lseek(original, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(original, position, os.SEEK_HOLE)
        while position < end:
            position += os.pwrite(
                copy, os.pread(original, min(_CHUNK_BYTES, end - position), position), position
            )
    os.ftruncate(copy, size)
    with contextlib.suppress(PermissionError):  # only its owner may
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
