"""Many jobs of one command, which share a warm process."""

import concurrent.futures as futures
import contextlib
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self, Unpack

from pytest_isolate._api import job_variables
from pytest_isolate._api.arguments import Options, StrPath, request_for
from pytest_isolate._api.jobs import Job, NotTaken, await_to_the_end
from pytest_isolate._api.warm_process import CannotPreload, CannotWarmUp, WarmProcess, interpreter_of
from pytest_isolate._linux import paths
from pytest_isolate._model import levels, options
from pytest_isolate._model.options import Policy, Setting
from pytest_isolate._model.run_result import RunResult
from pytest_isolate._protocol.job_messages import JobRequest

_WARM_TRIES = 3
_LEAST_PIDS, _LEAST_DISK_BYTES = 256, 256 * 2**20


class JobOptions(Options, total=False):
    """`arguments` are added to the end of the pool's command."""

    arguments: Sequence[StrPath] | None


class Pool:
    """Runs `command` as `pytest_isolate.run` does, up to `jobs` at a time, and keeps what each would repeat.

    A job's options come after the pool's: they beat them, and lists add up.
    """

    def __init__(
        self,
        command: Sequence[StrPath],
        cwd: StrPath | None = None,
        *,
        jobs: int | None = None,
        preload: str | Iterable[str] = (),
        **options: Unpack[Options],
    ) -> None:
        if jobs is not None and (type(jobs) is not int or jobs < 1):
            raise ValueError(f"jobs must be a whole number from 1 up, not {jobs!r}")
        self.jobs = jobs or _usable_cores()
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        for name in self._preload:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
                raise ValueError(f"preload takes the names of modules, such as 'pandas', not {name!r}")
        self._base = request_for(command, cwd, options)
        files = options.get("files")
        self._files = [*files.items()] if isinstance(files, Mapping) else []
        self._shares = _shares_of_ceilings(self.jobs, self._base.folder)
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._unfinished: set[Job] = set()
        self._is_closed, self._closing = False, threading.RLock()
        self._written: set[str] = set()
        self._processes: list[WarmProcess] = []  # the last one takes new jobs, unless it is out of date
        self._current: WarmProcess | None = None
        self._import_roots = ["/"]
        self.cold_reason: str | None = None
        """Why jobs start a new interpreter, if they do."""
        self._executor = futures.ThreadPoolExecutor(self.jobs, "pytest-isolate")
        self._close_processes = weakref.finalize(self, _close_all, self._processes, self._pid)
        with contextlib.suppress(OSError):  # each job will give it as its result
            self._warm_process(is_first=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the jobs that have not ended, and wait until nothing of the pool is left."""
        self._is_closed = True
        for job in self._unfinished.copy():
            job.is_cancelled = True
        with self._closing:  # the finalizer would not wait for another thread's call
            self._executor.shutdown()
            self._close_processes()

    def run(self, **options: Unpack[JobOptions]) -> RunResult:
        """Waits for a free place, and then for the result. Only a bad argument raises."""
        job, outcome = self._submit(options)
        with _cancelling({outcome: job}):
            return outcome.result()

    async def run_async(self, **options: Unpack[JobOptions]) -> RunResult:
        """The same, for asyncio. When a cancelled task ends, nothing of its job is left."""
        return await await_to_the_end(*self._submit(options))

    def map(self, jobs: Iterable[JobOptions | Mapping[str, object]]) -> Iterator[tuple[int, RunResult]]:
        """Yields each job's index and result as it ends. It takes the next job only when there is room."""
        running: dict[futures.Future[RunResult], Job] = {}
        indices: dict[futures.Future[RunResult], int] = {}

        def results(keep: int) -> Iterator[tuple[int, RunResult]]:
            while len(running) > keep:
                for outcome in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    del running[outcome]
                    yield indices.pop(outcome), outcome.result()

        with _cancelling(running):
            for index, given in enumerate(jobs):
                job, outcome = self._submit(given)
                running[outcome], indices[outcome] = job, index
                yield from results(keep=self.jobs - 1)
            yield from results(keep=0)

    def _submit(self, given: Mapping[str, object]) -> tuple[Job, futures.Future[RunResult]]:
        if self._is_closed or os.getpid() != self._pid:
            raise RuntimeError("this pool is closed" if self._is_closed else "a pool does not work in a fork")
        if not isinstance(given, Mapping):
            raise TypeError(f"a job is a dictionary of options, not {given!r}")
        own = dict(given)
        arguments = own.pop("arguments", None) or ()
        if isinstance(arguments, str | bytes) or not isinstance(arguments, Iterable):
            raise TypeError(f"arguments must be a list such as ['-k', 'quick'], not {arguments!r}")
        own = {keyword: value for keyword, value in own.items() if value is not None}
        if self._files and isinstance(files := own.get("files"), Mapping):
            own["files"] = dict([*self._files, *files.items()])
        request = request_for([*self._base.program, *arguments], self._base.folder, own)
        request = request._replace(settings=[*self._base.settings, *request.settings])
        policy = self._policy(request)
        # With other files in view, a job must not inherit what was read or compiled for the rest.
        is_alike = not (own.get("hide") or own.get("read")) and job_variables.are_alike(
            self._policy(self._base), policy, has_preloads=bool(self._preload)
        )
        # Without mounts this makes a copy. Jobs in the tree itself would see each other's new files.
        own_files = Setting("layer", os.curdir, "the pool", request.folder)
        can_have_layer = policy.mode not in ("off", "process") and request.folder != "/"
        request = request._replace(
            settings=[*self._shares, *[own_files] * can_have_layer, *policy.settings],
            variables=job_variables.for_supervisor(policy),
            may_start_warm=is_alike,
        )
        job = Job(request)
        self._unfinished.add(job)
        job.is_cancelled = self._is_closed
        outcome = self._executor.submit(self._run, job, policy)
        outcome.add_done_callback(lambda _: self._unfinished.discard(job))
        return job, outcome

    def _policy(self, request: JobRequest) -> Policy:
        return options.resolve([*options.from_variables(os.environ, request.folder), *request.settings])

    def _run(self, job: Job, policy: Policy) -> RunResult:
        with self._lock:
            self._written.update(
                os.path.realpath(re.split(r"/[^/]*[*?[]", path)[0] or "/") for path in policy.write
            )
        for _ in range(0 if job.is_cancelled else _WARM_TRIES):
            try:
                warm = self._warm_process()
            except OSError:
                break
            try:
                return job.run(warm.start_supervisor)
            except NotTaken:
                with self._lock:
                    if self._current is warm:
                        self._current = None
        return job.run()

    def _warm_process(self, is_first: bool = False) -> WarmProcess:
        variables = job_variables.inside(self._policy(self._base))
        with self._lock:
            old = self._current
            if old and not job_variables.matter(old.variables, variables, bool(self._preload)):
                return old
            for process in self._processes[:]:
                process.retire()
                if process.has_ended():
                    process.close()
                    self._processes.remove(process)
            self._current = None
            self._current = self._start(variables, is_first)
            self._processes.append(self._current)
            return self._current

    def _start(self, variables: Mapping[str, str], is_first: bool) -> WarmProcess:
        tree = self._base.folder
        if os.name != "posix":
            raise OSError("a pool needs a Unix")
        try:
            if not is_first and self._may_have_changed_imports():
                raise CannotWarmUp("a job could write where the interpreter imports from")
            python, script = interpreter_of(self._base.program, tree, variables.get("PATH"))
            started = WarmProcess(tree, variables, python, script, self._preload)
            self.cold_reason, self._import_roots = None, started.import_roots
            return started
        except (CannotWarmUp, OSError) as error:
            if is_first and isinstance(error, CannotPreload):
                raise ValueError(str(error)) from None
            self.cold_reason = str(error)
        try:
            return WarmProcess(tree, variables)
        except CannotWarmUp as error:
            raise OSError(str(error)) from None

    def _may_have_changed_imports(self) -> bool:
        """A new warm process would run a candidate's code outside the walls."""
        roots = [*map(os.path.realpath, self._import_roots)]
        return any(
            paths.is_within_any(path, roots) or any(paths.is_within(root, path) for root in roots)
            for path in self._written
        )


@contextlib.contextmanager
def _cancelling(unfinished: Mapping[futures.Future[RunResult], Job]) -> Iterator[None]:
    """Whatever ends the block, such as Ctrl-C, leaves nothing of these jobs."""
    try:
        yield
    finally:
        for job in unfinished.values():
            job.is_cancelled = True
        futures.wait([outcome for outcome in unfinished if not outcome.cancel()])


def _close_all(processes: list[WarmProcess], owner: int) -> None:
    while processes and os.getpid() == owner:
        processes.pop().close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shares_of_ceilings(jobs: int, tree: str) -> list[Setting]:
    if not levels.can_fork():
        return []
    from pytest_isolate._supervisor import resources

    shares = {
        "session-mem": resources.default_memory_bytes() // jobs,
        "session-pids": max(options.DEFAULT_SESSION_PIDS // jobs, _LEAST_PIDS),
        "session-disk": max(options.DEFAULT_DISK_BYTES_OF_RUN // jobs, _LEAST_DISK_BYTES),
    }
    return [Setting(name, str(value), "the pool's share", tree) for name, value in shares.items()]
