"""Socket addresses as system calls take them. Every IP address is 16 bytes, IPv4 in its mapped form."""

from __future__ import annotations

import errno
import stat
import struct
from typing import TYPE_CHECKING, NamedTuple

from pytest_isolate._linux.unpatched import os, socket

if TYPE_CHECKING:
    from pytest_isolate._linux.notifications import Call

MAPPED = bytes(10) + b"\xff\xff"
ANY_V4, ANY_V6 = MAPPED + bytes(4), bytes(16)
LOOPBACK_V4, LOOPBACK_V6 = MAPPED + bytes([127, 0, 0, 1]), bytes(15) + b"\1"
_MAX_ADDRESS_BYTES, _MAX_VECTOR = 128, 1024


class Internet(NamedTuple):
    ip: bytes
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Internet:
        if ":" in host:
            return cls(socket.inet_pton(socket.AF_INET6, host.partition("%")[0]), port)
        return cls(MAPPED + socket.inet_pton(socket.AF_INET, host), port)

    @property
    def is_v4(self) -> bool:
        return self.ip.startswith(MAPPED)

    @property
    def family(self) -> int:
        return socket.AF_INET if self.is_v4 else socket.AF_INET6

    @property
    def is_loopback(self) -> bool:
        return self.ip == LOOPBACK_V6 or self.ip.startswith(MAPPED + b"\x7f")

    @property
    def host(self) -> str:
        if self.is_v4:
            return socket.inet_ntop(socket.AF_INET, self.ip[len(MAPPED) :])
        return socket.inet_ntop(socket.AF_INET6, self.ip)

    def as_destination(self) -> Internet:
        """To the kernel, a connection to any address is one to loopback."""
        return self._replace(ip={ANY_V4: LOOPBACK_V4, ANY_V6: LOOPBACK_V6}.get(self.ip, self.ip))


class Abstract(NamedTuple):
    """A Unix socket with no file. An empty name asks the kernel to choose one."""

    name: bytes


class SocketFile(NamedTuple):
    path: str


Address = Internet | Abstract | SocketFile


def read(call: Call, pointer: int, size: int, is_sending: bool = False) -> Address | None:
    """None for another family, and for what the kernel will refuse."""
    size &= 0xFFFFFFFF
    if not pointer or not 2 <= size <= _MAX_ADDRESS_BYTES:
        return None
    raw = call.read(pointer, size)
    family, port = struct.unpack_from("H", raw)[0], int.from_bytes(raw[2:4])
    if family == socket.AF_UNIX:
        return SocketFile(os.fsdecode(raw[2:].partition(b"\0")[0])) if any(raw[2:3]) else Abstract(raw[3:])
    # UDP takes a destination with no family for IPv4.
    if size >= 16 and (family == socket.AF_INET or (family == socket.AF_UNSPEC and is_sending)):
        return Internet(MAPPED + raw[4:8], port)
    return Internet(raw[8:24], port) if family == socket.AF_INET6 and size >= 24 else None


def destinations(call: Call) -> list[Address]:
    """Those that a call of connect, sendto, sendmsg or sendmmsg names."""
    if call.name == "connect":
        named = [read(call, call.arguments[1], call.arguments[2])]
    elif call.name == "sendto":
        named = [read(call, call.arguments[4], call.arguments[5], is_sending=True)]
    else:
        count, words = (1, 7) if call.name == "sendmsg" else (min(max(call.integer(2), 0), _MAX_VECTOR), 8)
        size, layout = words * call.word_size, "=QI" if call.word_size == 8 else "=II"
        headers = call.read(call.arguments[1], count * size)
        places = dict.fromkeys(struct.unpack_from(layout, headers, index * size) for index in range(count))
        named = [read(call, pointer, length, is_sending=True) for pointer, length in places]
    return [address for address in named if address is not None]


def real_path(call: Call, path: str, follow: bool = True) -> str:
    """Where the caller's path leads. Without `follow`, only its folder has to exist."""
    if not follow:
        folder, slash, name = path.rpartition("/")
        return f"{real_path(call, folder + slash).rstrip('/')}/{name}"
    if not path.startswith("/"):
        path = f"/proc/{call.pid}/cwd/{path}"
    for own, callers in (("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/")):
        if path.startswith(own):
            path = f"/proc/{call.pid}/{callers}{path.removeprefix(own)}"
    descriptor = os.open(path, os.O_PATH)
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def protocol_of(call: Call) -> int | None:
    """TCP or UDP, of the socket that the call is about."""
    if not stat.S_ISSOCK(descriptor_status(call).st_mode):
        raise OSError(errno.ENOTSOCK, "not a socket")
    name = os.getxattr(f"/proc/{call.pid}/fd/{call.integer(0)}", "system.sockprotoname")
    if name.startswith((b"UNIX", b"NETLINK")):
        return None
    return socket.IPPROTO_UDP if name.startswith(b"UDP") else socket.IPPROTO_TCP


def descriptor_status(call: Call) -> os.stat_result:
    try:
        return os.stat(f"/proc/{call.pid}/fd/{call.integer(0)}")
    except FileNotFoundError:
        raise OSError(errno.EBADF, "not an open descriptor") from None
