"""Facts about the host, as the kernel lists them."""

import functools
import re
import sys
from typing import NamedTuple

from pytest_isolate._linux.unpatched import os


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: list[str]


def is_linux() -> bool:
    return sys.platform == "linux"


def read(path: str) -> str:
    """The whole of a kernel file. This skips Python's file objects, as it runs several times per test."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := os.read(descriptor, 16384):
            chunks.append(chunk)
        return os.fsdecode(b"".join(chunks))
    finally:
        os.close(descriptor)


def read_or(path: str, default: str) -> str:
    try:
        return read(path).strip()
    except OSError:
        return default


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def mounts() -> list[Mount]:
    return [*_parse_mounts(read_or("/proc/self/mountinfo", ""))]


@functools.lru_cache(maxsize=1)
def _parse_mounts(listing: str) -> tuple[Mount, ...]:
    def unescape(field: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field

    found = []
    for line in filter(None, listing.split("\n")):
        place, _, filesystem = line.partition(" - ")
        root, point = place.split(" ")[3:5]
        kind, _, options = filesystem.split(" ")[:3]
        found.append(Mount(unescape(root), unescape(point), kind, options.split(",")))
    return tuple(found)


def socket_paths() -> set[str]:
    """Where the Unix sockets of this network namespace are bound."""
    rows = (line.split(None, 7) for line in read_or("/proc/net/unix", "").split("\n"))
    paths = (row[7] for row in rows if len(row) == 8)
    # A path through a descriptor meant something only to the process that bound it.
    return {path for path in paths if path.startswith("/") and not path.startswith("/proc/self/")}


def has_swap() -> bool:
    return "\n" in read_or("/proc/swaps", "")


def physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def explain(error: OSError) -> str:
    return f"{error.strerror} ({error.filename})" if error.filename else str(error.strerror or error)
