"""Putting another file behind memory that a library has mapped, which Python's mmap cannot do."""

import ctypes
import mmap
import os
import re

from pytest_isolate._linux import host

_MAP_FIXED = 0x10


def redirect(path: str, descriptor: int) -> None:
    """Each shared mapping of `path` in this process shows the file `descriptor` from now on."""
    line = rf"^(\w+)-(\w+) r(.).s (\w+) \S+ \d+ +{re.escape(path)}$"
    for first, last, access, offset in re.findall(line, host.read("/proc/self/maps"), re.MULTILINE):
        start, end = int(first, 16), int(last, 16)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if access == "w" else 0)
        arguments = start, end - start, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, int(offset, 16)
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_long
        if call(*map(ctypes.c_long, arguments)) == -1:
            raise OSError(ctypes.get_errno(), f"mmap: {os.strerror(ctypes.get_errno())}", path)
