"""Turning the pytest that the user started into a supervisor, and its fork into the session."""

import contextlib
import functools
import gc
import io
import sys
import tempfile
from typing import IO, Any

import pytest

from pytest_isolate import _configuration, _unrewritten
from pytest_isolate._child.after_fork import inheritance
from pytest_isolate._explain.other_tests import OtherTests
from pytest_isolate._linux import processes
from pytest_isolate._model.errors import EXIT_FAULT
from pytest_isolate._model.options import Policy
from pytest_isolate._plugins import coverage, xdist
from pytest_isolate._protocol.control_client import ControlClient
from pytest_isolate._pytest_api import pytest_private
from pytest_isolate._sandbox.files.layout import Needs
from pytest_isolate._session import session
from pytest_isolate._supervisor.result.result_file import ResultFile
from pytest_isolate._supervisor.supervisor import Job, Supervisor


def supervise(
    config: pytest.Config,
    arguments: list[str],
    policy: Policy,
    result_file: ResultFile,
    trial_descriptors: tuple[int, ...] = (),
) -> int | None:
    """Returns the run's exit status in the supervisor, and None in the session.

    A trial of `why` leaves nothing but what it writes to `trial_descriptors`.
    """
    stand_ins = _stand_ins_for_streams()
    streams = [stand_ins.get(name) or getattr(sys, name) for name in ("stdin", "stdout", "stderr")]
    job = Job(
        Needs(
            str(config.rootpath),
            tuple(_configuration.named_paths(config, arguments)),
            (str(config.inipath),) if config.inipath else (),
            kept_runs=_configuration.kept_runs(config),
            keeps_passed=pytest_private.raw_ini(config, "tmp_path_retention_policy") == "all",
            requests=_configuration.requests(config, arguments),
        ),
        _configuration.kept_outputs(config, arguments),
        joinable=xdist.has_workers(config),
        is_whole_program=pytest_private.is_whole_program(),
        collection="host" if _configuration.has_imported_project(config) else "sandbox",
        open_descriptors=tuple(number for number in map(_descriptor, streams) if number is not None),
        rewrite=functools.partial(pytest_private.cache_rewritten, config),
        take_coverage=coverage.load if coverage.current() else None,
    )
    if trial_descriptors:
        job = job._replace(
            needs=job.needs._replace(kept_runs=0, requests=None),
            kept=tuple(one._replace(is_dropped=True) for one in job.kept),
            open_descriptors=(*job.open_descriptors, *trial_descriptors),
        )
    report = _configuration.report_names(config)
    supervisor = Supervisor(policy, job, result_file)
    inheritance.age_all_objects()
    try:
        with _unrewritten():  # it imports what this host's walls need
            connection = supervisor.start()
        if connection is None:
            return supervisor.wait()
        for name, file in stand_ins.items():
            setattr(sys, name, file)
        if copy := supervisor.sandbox.files.copy:
            here = str(config.invocation_params.dir)
            pytest_private.relocate(
                config, arguments, copy.to_copy, lambda words: copy.in_arguments(words, here)
            )
            coverage.measure_as_original(copy.root)
        session.ForkedSession(config, policy, ControlClient(connection, is_worker=False, report=report))
        config.pluginmanager.register(OtherTests(shares_files=policy.workers != "private"))
    except BaseException as error:
        if supervisor.is_outside:
            raise
        # The session must not unwind into the caller's frames.
        if not isinstance(error, KeyboardInterrupt):
            sys.excepthook(*sys.exc_info())
        processes.exit_now(EXIT_FAULT)
    finally:
        if supervisor.is_outside:
            _empty_into_streams(stand_ins)
            if job.is_whole_program:
                gc.freeze()  # no test runs here, and the exit need not walk the heap
    return None


def _descriptor(stream: Any) -> int | None:
    with contextlib.suppress(AttributeError, ValueError, io.UnsupportedOperation):
        return int(stream.fileno())
    return None


def _stand_ins_for_streams() -> dict[str, IO[str]]:
    """A caller of pytest.main() may have put a StringIO there, which a fork cannot write to for it."""
    names = [
        name
        for name in ("stdout", "stderr")
        if getattr(sys, name) and _descriptor(getattr(sys, name)) is None
    ]
    return {name: tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") for name in names}


def _empty_into_streams(stand_ins: dict[str, IO[str]]) -> None:
    for name, file in stand_ins.items():
        with file:
            file.seek(0)
            getattr(sys, name).write(file.read())
