"""The memory that a run holds, sampled from outside."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

_PAUSE_SECONDS = 0.2


def _share_bytes(pid: int) -> int:
    """Of a process and its descendants. A page that several of them share counts once in all."""
    total = 0
    with contextlib.suppress(OSError):  # it may end at any time
        if share := re.search(r"\nPss:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()):
            total = 1024 * int(share[1])
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(_share_bytes(int(child)) for child in listing.read_text().split())
    return total


def peak_bytes(process: subprocess.Popen[bytes]) -> int:
    peak = 0
    while process.poll() is None:
        peak = max(peak, _share_bytes(process.pid))
        time.sleep(_PAUSE_SECONDS)
    return peak
