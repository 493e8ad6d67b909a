"""The ceilings on disk and on output, which no cgroup keeps for us."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterator

from pytest_isolate._model import display
from pytest_isolate._model.results import Ending, Verdict
from pytest_isolate._protocol.activity import POLL_SECONDS
from pytest_isolate._sandbox.files import copy_paths
from pytest_isolate._supervisor.outputs import changes
from pytest_isolate._supervisor.run import Intervention, Run

_DISK_POLL_SECONDS = 0.1
_FASTEST_BYTES_PER_SECOND = 4 * 2**30
_REST_PER_SECOND_MEASURED = 3
_READ_BYTES = _TAIL_BYTES = 64 * 1024
_READER_PATIENCE_SECONDS = 5


def _passed(ending: Ending, ceiling_bytes: int) -> Intervention:
    advice = f"Raise it with --isolate-session-{ending}."
    text = f"passed its {ending} ceiling of {display.size(ceiling_bytes)}.\n{advice}"
    return Intervention(Verdict(ending, text))


class DiskMeter:
    """Without a ceiling, it measures only when asked."""

    def __init__(self, run: Run, ceiling_bytes: int | None) -> None:
        self._run, self._ceiling_bytes = run, ceiling_bytes
        self.peak_bytes = 0
        self._earlier_output_bytes = changes.direct_bytes(run.sandbox.files)
        if ceiling_bytes:
            run.loop.after(self._seconds_to_ceiling(), self._poll)

    def _seconds_to_ceiling(self) -> float:
        """Far from the ceiling there is little need to look, and every job has one."""
        left_bytes = (self._ceiling_bytes or 0) - self.peak_bytes
        return max(_DISK_POLL_SECONDS, left_bytes / _FASTEST_BYTES_PER_SECOND)

    def measure(self, unnamed_bytes: int = 0, has_stopped: bool = False) -> None:
        """A folder that a test has locked is opened only at the end, as the test would notice."""
        named_bytes = sum(
            changes.disk_bytes(one.files, has_stopped) for one in self._run.sandbox.with_workers()
        )
        named_bytes += max(0, changes.direct_bytes(self._run.sandbox.files) - self._earlier_output_bytes)
        self.peak_bytes = max(self.peak_bytes, named_bytes + unnamed_bytes)
        if self._ceiling_bytes and self.peak_bytes > self._ceiling_bytes:
            self._run.end(_passed(Ending.DISK, self._ceiling_bytes))

    def _poll(self) -> None:
        started = time.process_time()
        self.measure(sum(dict(self._unnamed_files()).values()))
        rest = _REST_PER_SECOND_MEASURED * (time.process_time() - started)
        self._run.loop.after(max(self._seconds_to_ceiling(), rest), self._poll)

    def _unnamed_files(self) -> Iterator[tuple[tuple[int, int], int]]:
        """pytest captures output in files that it has removed, so a test that prints fills no folder."""
        for pid in self._run.sandbox.all_pids():
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as listing:
                for entry in listing:
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        is_unnamed = stat.S_ISREG(status.st_mode) and not status.st_nlink
                        # The caller's own standard streams are not the run's files.
                        if (
                            is_unnamed
                            and not os.readlink(entry).startswith("/memfd:")
                            and not _is_ours(status)
                        ):
                            yield (status.st_dev, status.st_ino), status.st_blocks * 512


def _is_ours(status: os.stat_result) -> bool:
    return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (0, 1, 2))


class OutputMeter:
    """Stands between the sandbox and our standard output and error. Make it before the fork."""

    def __init__(self, ceiling_bytes: int) -> None:
        self._tail = bytearray()
        self._ceiling_bytes = self._bytes_left = ceiling_bytes
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # One pipe for one destination keeps the order of the two streams.
        is_merged = os.path.samestat(os.fstat(1), os.fstat(2))
        self._pipes = {stream: os.pipe() for stream in ((1,) if is_merged else (1, 2))}
        self.inner_ends = [inner for _, inner in self._pipes.values()]

    def become_standard_streams(self) -> None:
        """In the sandbox."""
        os.dup2(self.inner_ends[0], 1)
        os.dup2(self.inner_ends[-1], 2)
        self.close()

    def start(self, run: Run) -> None:
        # Threads, as a write to a caller who is not reading would hold up the loop and its deadlines.
        while self._pipes:
            stream, (source, inner) = self._pipes.popitem()
            os.close(inner)
            arguments = source, stream, os.fsencode(run.sandbox.files.copy_root)
            self._threads.append(threading.Thread(target=self._pass_on, args=arguments, daemon=True))
            self._threads[-1].start()
        run.loop.every(POLL_SECONDS, lambda: self._check(run))

    def finish(self, run: Run) -> None:
        """Once the sandbox has stopped, pass on what is left."""
        for thread in self._threads:
            thread.join(_READER_PATIENCE_SECONDS)
        self._check(run)

    def tail(self) -> str:
        with self._lock:
            return self._tail.decode(errors="replace")

    def close(self) -> None:
        while self._pipes:
            for end in self._pipes.popitem()[1]:
                os.close(end)

    def _check(self, run: Run) -> None:
        if self._bytes_left < 0:
            run.end(_passed(Ending.OUTPUT, self._ceiling_bytes))

    def _pass_on(self, source: int, stream: int, copy_root: bytes) -> None:
        """If our reader goes away, the pipe closes, and the writers inside learn of it as they would have."""
        with contextlib.suppress(OSError), open(source, "rb", buffering=0) as pipe:
            for data in copy_paths.without_root(iter(lambda: pipe.read(_READ_BYTES), b""), copy_root):
                with self._lock:
                    allowed = data[: max(0, self._bytes_left)]
                    self._bytes_left -= len(data)
                    self._tail += allowed
                    del self._tail[:-_TAIL_BYTES]
                while allowed:
                    allowed = allowed[os.write(stream, allowed) :]
