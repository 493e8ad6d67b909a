"""Three well-behaved tests, and three that would take a plain pytest down with them."""

import os
import time
from pathlib import Path

import pytest

SEEN = []


def test_changes_global_state():
    SEEN.append("left over")
    assert SEEN


def test_starts_clean_anyway():
    assert SEEN == []


def test_writes_into_the_project():
    Path("scribble.txt").write_text("thrown away afterwards")
    assert Path("scribble.txt").exists()


@pytest.mark.xfail(reason="killed at its memory limit")
@pytest.mark.isolated(mem="64M")
def test_eats_memory():
    assert b"x" * (200 * 2**20)


@pytest.mark.xfail(reason="killed at its deadline")
@pytest.mark.isolated(timeout=1)
def test_hangs():
    time.sleep(30)


@pytest.mark.xfail(reason="dies of SIGABRT")
def test_crashes():
    os.abort()
