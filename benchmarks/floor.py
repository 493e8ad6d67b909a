"""A pytest plugin with the least that a fork for each test needs, to hold our cost against.

It serves only tests that pass. A server forks each, which runs the three phases and sends their times.
"""

import gc
import os
import struct

import pytest
from _pytest.runner import runtestprotocol

PHASES = ("setup", "call", "teardown")
TIMES = struct.Struct(f"{len(PHASES)}d")


def serve(items: list[pytest.Item], turns: int, results: int) -> None:
    gc.freeze()
    for item in items:
        os.read(turns, 1)
        if os.fork() == 0:
            reports = runtestprotocol(item, log=False)
            assert all(report.passed for report in reports)
            os.write(results, TIMES.pack(*(report.duration for report in reports)))
            return
        if os.wait()[1]:
            return


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    places = [{"nodeid": item.nodeid, "location": item.location} for item in session.items]
    (turns, next_turn), (received, results) = os.pipe(), os.pipe()
    if os.fork() == 0:
        status = 1
        try:
            serve(session.items, turns, results)
            status = 0
        finally:
            os._exit(status)
    os.close(results)
    for item, place in zip(session.items, places, strict=True):
        os.write(next_turn, b".")
        item.ihook.pytest_runtest_logstart(**place)
        for when, seconds in zip(PHASES, TIMES.unpack(os.read(received, TIMES.size)), strict=True):
            report = pytest.TestReport(*place.values(), {}, "passed", None, when, duration=seconds)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(**place)
    os.wait()
    return True
