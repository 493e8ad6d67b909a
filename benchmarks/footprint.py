"""What a run holds while it lasts, sampled from outside."""

import contextlib
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

_PAUSE_SECONDS = 0.05


class Footprint(NamedTuple):
    """The supervisor's private memory while tests run and at its peak, and the most cgroups seen at once."""

    running_bytes: int
    peak_bytes: int
    cgroups: int


def _child_cgroups() -> set[str]:
    """By name, as cgroup v1 has a folder for each controller."""
    return {folder.name for folder in Path("/sys/fs/cgroup").glob("**/pytest-isolate-run-*/child-*")}


def follow(supervisor: subprocess.Popen[bytes]) -> Footprint:
    running = peak = cgroups = 0
    while supervisor.poll() is None:
        # A cgroup may go while it is listed, and the process too.
        with contextlib.suppress(OSError):
            children = len(_child_cgroups())
            if held := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{supervisor.pid}/status").read_text()):
                peak, cgroups = max(peak, 1024 * int(held[1])), max(cgroups, children)
                running = peak if children else running
        time.sleep(_PAUSE_SECONDS)
    return Footprint(running, peak, cgroups)
