"""Ending a child as Python ends: with its threads waited for, its garbage collected and its files flushed."""

import _io
import contextlib
import gc
import io
import threading

import pytest

from pytest_isolate._child.after_fork import log_handlers
from pytest_isolate._linux import descriptors, open_files


def has_threads_to_wait_for(item: pytest.Item) -> bool:
    if threading.active_count() > 1 and (
        cancel := getattr(item.config.hook, "pytest_timeout_cancel_timer", None)
    ):
        cancel(item=item)  # pytest-timeout's thread is no daemon, and its time is for the test alone
    return threading.active_count() > 1


def wait_for_threads() -> None:
    vars(threading)["_shutdown"]()


def _promotions() -> list[int]:
    """Changes whenever objects may have reached the oldest generation."""
    return [generation["collections"] for generation in gc.get_stats()[1:]]


class Garbage:
    """A full collection would copy each page that we inherited, so it takes an open file to earn one."""

    def __init__(self) -> None:
        self._descriptors = descriptors.listing()
        self._promotions = _promotions()

    def _files_left_open(self) -> set[int]:
        try:
            new = descriptors.numbers() - self._descriptors
        except OSError:  # the test has used them all up
            return set()
        return new if len(new) > 1 else set()

    def collect(self) -> None:
        if gc.isenabled():
            has_old_garbage = _promotions() != self._promotions
            gc.collect(1)
            if has_old_garbage and self._files_left_open():
                gc.collect()

    def close_files(self) -> None:
        """Those that are still in use. One that wraps another, as gzip's does, has more to write first."""
        if not (written := set(filter(open_files.is_written, self._files_left_open()))):
            return
        if written <= log_handlers.descriptors():  # which are flushed
            return
        files = [one for one in gc.get_objects() if issubclass(type(one), _io._IOBase)]
        innermost = (io.FileIO, io.BufferedWriter, io.BufferedRandom)
        files.sort(
            key=lambda file: (
                type(file) is io.FileIO,
                type(file) in innermost,
                type(file) is not io.TextIOWrapper,
            )
        )
        for file in files:
            with contextlib.suppress(Exception):  # as at exit, where nothing can be done about it
                if file.fileno() in written:
                    file.close()
