"""The sockets of this network namespace that wait for connections or datagrams."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pytest_isolate._linux import host
from pytest_isolate._linux.addresses import ANY_V4, ANY_V6, MAPPED, Internet
from pytest_isolate._linux.unpatched import os, socket

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_HEADER, _REQUEST = struct.Struct("=IHH8x"), struct.Struct("=BB2xI2s46x")
_ENTRY = struct.Struct("=4x2s2x16s44xI")
_TCP_LISTEN, _ALL_STATES = 10, 0xFFFFFFFF


class BoundSocket(NamedTuple):
    address: Internet
    inode: int


class SocketTable:
    """Where the sockets are looked up. After `pin`, that stays the network namespace of that moment."""

    def __init__(self) -> None:
        self._kernel: socket.socket | None = None
        self._files: dict[str, int] = {}

    def pin(self) -> list[int]:
        """Returns the descriptors that hold on to the namespace."""
        with contextlib.suppress(OSError):
            self._kernel = _connect_to_kernel()
        for name in ("tcp", "tcp6", "udp", "udp6"):
            with contextlib.suppress(OSError):
                self._files[name] = os.open(f"/proc/net/{name}", os.O_RDONLY)
        return [*self._files.values(), *([self._kernel.fileno()] if self._kernel else [])]

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()
        while self._files:
            os.close(self._files.popitem()[1])

    def netlink(self) -> contextlib.AbstractContextManager[socket.socket]:
        return (
            contextlib.nullcontext(self._kernel) if self._kernel else contextlib.closing(_connect_to_kernel())
        )

    def text(self, name: str) -> str:
        if name not in self._files:
            path = f"/proc/net/{name}"
            return host.read_or(path, "") if name.endswith("6") else host.read(path)
        os.lseek(self._files[name], 0, os.SEEK_SET)
        return b"".join(iter(lambda: os.read(self._files[name], 65536), b"")).decode()


_OWN = SocketTable()


def _connect_to_kernel() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def receivers(protocol: int, destination: Internet, table: SocketTable = _OWN) -> list[int]:
    """The inodes of the sockets that could get what is sent there."""
    entries = bound(protocol, destination.port, table)
    ips = (destination.ip, ANY_V4, ANY_V6) if destination.is_v4 else (destination.ip, ANY_V6)
    ranked = [[entry.inode for entry in entries if entry.address.ip == ip] for ip in ips]
    if protocol == socket.IPPROTO_TCP:
        return next(filter(None, ranked), [])
    # A closer match that is connected elsewhere leaves the datagram to the next.
    return [inode for inodes in ranked for inode in inodes]


def has_listener(destination: Internet) -> bool:
    """True only where that is certain: a listener on :: may or may not take IPv4."""
    ips = (destination.ip, ANY_V4 if destination.is_v4 else ANY_V6)
    return any(entry.address.ip in ips for entry in bound(socket.IPPROTO_TCP, destination.port))


def bound(protocol: int, port: int = 0, table: SocketTable = _OWN) -> list[BoundSocket]:
    """TCP listeners or UDP sockets, on one port or on all."""
    entries: list[BoundSocket] = []
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            entries += list(_from_netlink(table, family, protocol, port))
        except OSError:  # the kernel lacks sock_diag, which is many times faster
            entries += _from_proc(table, family, protocol)
    return [entry for entry in entries if port in (0, entry.address.port)]


def _from_netlink(table: SocketTable, family: int, protocol: int, port: int) -> Iterator[BoundSocket]:
    states = 1 << _TCP_LISTEN if protocol == socket.IPPROTO_TCP else _ALL_STATES
    request = _REQUEST.pack(family, protocol, states, port.to_bytes(2))
    with table.netlink() as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST) + request)
        while True:
            data, start = kernel.recv(65536), 0
            while start < len(data):
                length, kind, _ = _HEADER.unpack_from(data, start)
                if kind in (_DONE, _ERROR):
                    if code := -struct.unpack_from("i", data, start + _HEADER.size)[0]:
                        raise OSError(code, "sock_diag")
                    return
                own_port, ip, inode = _ENTRY.unpack_from(data, start + _HEADER.size)
                ip = MAPPED + ip[:4] if family == socket.AF_INET else ip
                yield BoundSocket(Internet(ip, int.from_bytes(own_port)), inode)
                start += (length + 3) & ~3


def _from_proc(table: SocketTable, family: int, protocol: int) -> Iterator[BoundSocket]:
    text = table.text(
        ("tcp" if protocol == socket.IPPROTO_TCP else "udp") + "6" * (family == socket.AF_INET6)
    )
    for row in map(str.split, text.splitlines()[1:]):
        if protocol != socket.IPPROTO_TCP or int(row[3], 16) == _TCP_LISTEN:
            digits, port = row[1].split(":")
            ip = b"".join(struct.pack("I", int(word, 16)) for word in re.findall(".{8}", digits))
            yield BoundSocket(Internet(MAPPED + ip if len(ip) == 4 else ip, int(port, 16)), int(row[9]))


def abstract_sockets(name: bytes) -> list[int]:
    """The inodes of the Unix sockets that have this abstract name."""
    shown = re.escape(os.fsdecode(name.replace(b"\0", b"@")))
    return [int(inode) for inode in re.findall(rf" (\d+) @{shown}\n", host.read("/proc/net/unix"))]
