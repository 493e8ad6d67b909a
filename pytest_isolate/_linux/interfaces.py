"""The addresses of the loopback device."""

import contextlib
import struct

from pytest_isolate._linux.addresses import MAPPED, Internet
from pytest_isolate._linux.unpatched import os, socket

_NEW_ADDRESS, _CREATE_AND_ACKNOWLEDGE = 20, 0x505
_LOCAL, _NO_DUPLICATE_DETECTION, _LOOPBACK_INDEX = 2, 0x2, 1
_SPARE_ADDRESSES = ("127.255.255.254", "fe80::1")


def look_configured() -> None:
    """Under AI_ADDRCONFIG, glibc resolves nothing in a family whose only address is 127.0.0.1 or ::1."""
    for spare in _SPARE_ADDRESSES:
        with contextlib.suppress(OSError):  # the kernel may lack IPv6
            add_to_loopback(Internet.of(spare, 0))


def add_to_loopback(address: Internet) -> None:
    """Make another machine's address a local one. It needs a network namespace of our own."""
    ip = address.ip.removeprefix(MAPPED)
    request = struct.pack("=BBBBI", address.family, 8 * len(ip), _NO_DUPLICATE_DETECTION, 0, _LOOPBACK_INDEX)
    request += struct.pack("=HH", 4 + len(ip), _LOCAL) + ip
    with contextlib.closing(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _NEW_ADDRESS, _CREATE_AND_ACKNOWLEDGE) + request)
        if code := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(code, os.strerror(code), address.host)
