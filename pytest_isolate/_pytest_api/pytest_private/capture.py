"""What pytest captures during a test: output, log records and stray exceptions."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_isolate._linux.unpatched import os
from pytest_isolate._pytest_api.pytest_private.required import private_module


def prepare_log_capture(item: pytest.Item) -> None:
    """The logging plugin's teardown expects that its set-up has run in this process."""
    item.stash[private_module("logging").caplog_records_key] = {}


def take_sections(item: pytest.Item) -> list[tuple[str, str]]:
    taken = [(f"Captured {key} {when}", content) for when, key, content in item._report_sections]
    item._report_sections.clear()
    return taken


def take_captured_output(config: pytest.Config) -> list[tuple[str, str]]:
    """What is in the capture files, by the stream's name."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or not manager.is_globally_capturing():
        return []
    return [
        (name, text)
        for name, text in zip(("stdout", "stderr"), manager.read_global_capture(), strict=True)
        if text
    ]


def exception_queues(config: pytest.Config) -> list[collections.deque[object]]:
    """Where pytest keeps unraisable exceptions, and those of threads, until the next phase of a test ends."""
    keys = (
        private_module("unraisableexception").unraisable_exceptions,
        private_module("threadexception").thread_exceptions,
    )
    return [config.stash[key] for key in keys if key in config.stash]


def logs_live(config: pytest.Config) -> bool:
    logging_plugin = config.pluginmanager.get_plugin("logging-plugin")
    return bool(logging_plugin and logging_plugin._log_cli_enabled())


def divert_large_capture(config: pytest.Config, max_bytes: int, read: Callable[[int, int], str]) -> None:
    """Past `max_bytes`, `read` is given the capture file's descriptor and size, and reads it instead."""

    def bound(capture: Any) -> None:
        snap = capture.snap

        def bounded_snap() -> object:
            descriptor = capture.tmpfile.fileno()
            size = os.lseek(descriptor, 0, os.SEEK_CUR)
            if size <= max_bytes:
                return snap()
            text = read(descriptor, size)
            capture.tmpfile.seek(0)
            capture.tmpfile.truncate()
            return text

        capture.snap = bounded_snap

    for capture in _descriptor_captures(config):
        bound(capture)


def _descriptor_captures(config: pytest.Config) -> list[Any]:
    """Of stdout and stderr, if pytest captures them into files."""
    capturing = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None)
    both = (capturing.out, capturing.err) if capturing else ()
    return [capture for capture in both if isinstance(capture, private_module("capture").FDCapture)]


def capture_descriptors(config: pytest.Config) -> set[int]:
    return {capture.tmpfile.fileno() for capture in _descriptor_captures(config)}


def capture_into(config: pytest.Config, descriptors: Sequence[int]) -> None:
    """Between tests, replace the capture files by these."""
    for capture, descriptor in zip(_descriptor_captures(config), descriptors, strict=False):
        os.dup2(descriptor, capture.tmpfile.fileno(), inheritable=False)
