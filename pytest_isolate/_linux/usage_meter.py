"""What one test uses of a process that runs several."""

import contextlib
import re
import resource

from pytest_isolate._linux import host, rlimits
from pytest_isolate._model.results import Usage

_SIZES = re.compile(r"VmHWM:\s+(\d+).*\nVmRSS:\s+(\d+)")
_RESET_PEAK = 5  # see clear_refs in proc(5)
_NEGLIGIBLE_BYTES = 2**18


def _sizes() -> tuple[int, int]:
    """The highest resident size, and the present one. Without /proc, the first stands for both."""
    if found := _SIZES.search(host.read_or("/proc/self/status", "")):
        return int(found[1]) * 1024, int(found[2]) * 1024
    peak = rlimits.usage_of(resource.getrusage(resource.RUSAGE_SELF)).peak_memory_bytes or 0
    return peak, peak


class UsageMeter:
    """The peak is what the test added to the resident size, or the size of a subprocess if that is more."""

    def __init__(self) -> None:
        self._highest, self._resident = _sizes()
        self._may_reset = True
        self._total, self._start = Usage(0, 0.0), rlimits.own_usage()
        self._is_counted = False

    def start(self) -> None:
        """The sizes of the last reading serve, as only pytest has run since."""
        self._total, self._start, self._is_counted = Usage(0, 0.0), rlimits.own_usage(), True
        if self._may_reset and self._highest - self._resident > _NEGLIGIBLE_BYTES:
            self._may_reset = False  # Landlock may refuse it
            with contextlib.suppress(OSError):
                host.write("/proc/self/clear_refs", _RESET_PEAK)
                self._may_reset, self._highest = True, self._resident

    def count(self, is_counted: bool) -> None:
        """Leave out, or count again, what follows."""
        total = self.read()
        self.start()
        self._total, self._is_counted = total, is_counted

    def read(self) -> Usage:
        now, (highest, resident) = rlimits.own_usage(), _sizes()
        # Under an earlier peak that could not be reset, only what the test has kept shows.
        added = (highest if highest > self._highest else resident) - self._resident
        # A subprocess starts with our own size as its peak, so only a greater one tells anything.
        of_subprocess = now.peak_memory_bytes or 0
        if of_subprocess > max(highest, self._start.peak_memory_bytes or 0) + _NEGLIGIBLE_BYTES:
            added = max(added, of_subprocess)
        if self._is_counted:
            peak, seconds = self._total[:2]
            spent = (now.cpu_seconds or 0.0) - (self._start.cpu_seconds or 0.0)
            self._total = Usage(max(peak or 0, added), (seconds or 0.0) + spent)
        self._highest, self._resident, self._start = highest, resident, now
        return self._total
