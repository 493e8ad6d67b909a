"""With the marker alone, .env files are found from the kernel's events rather than by a search for each test."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_isolate._linux import inotify
from pytest_isolate._sandbox import secrets
from pytest_isolate._sandbox.dotenv_index import DotenvIndex

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
FOLDERS = st.sampled_from(
    ["project/a", "project/a/b", "project/c", "project/node_modules", "outside", "project"]
)
NAMES = st.sampled_from([".env", ".env.local", ".env.example", "plain"])
PATHS = FOLDERS | st.builds("{}/{}".format, FOLDERS, NAMES)
CHANGES = {
    "folder": lambda path, _: os.makedirs(path),
    "file": lambda path, _: (path.parent.mkdir(parents=True, exist_ok=True), path.touch()),
    "remove": lambda path, _: path.unlink() if path.is_symlink() or path.is_file() else shutil.rmtree(path),
    "move": os.rename,
    "symlink": os.symlink,
    "link": os.link,
}


def widen(project):
    for number in range(40):
        (project / f"wide/{number}").mkdir(parents=True)


@contextlib.contextmanager
def index_of(project):
    widen(project)
    with contextlib.closing(DotenvIndex()) as index:
        for _ in range(2):
            index.files([str(project)])
        yield index


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(CHANGES)), PATHS, PATHS, st.booleans()), min_size=8, max_size=30
    )
)
def test_it_finds_what_a_search_would(steps):
    with tempfile.TemporaryDirectory() as temp, index_of((top := Path(temp).resolve()) / "project") as index:
        assert index.queue is not None
        trees = [str(top / "project")]
        for change, first, second, looks in [*steps, ("folder", "outside", "outside", True)]:
            with contextlib.suppress(OSError):
                CHANGES[change](top / first, top / second)
            if looks and os.path.realpath(trees[0]) == trees[0]:
                assert set(index.files(trees)) == set(secrets.dotenv_files(trees))


def test_only_new_folders_are_listed(tmp_path, monkeypatch):
    with index_of(tmp_path) as index:
        (tmp_path / "wide/7/new").mkdir()
        listed, scandir = [], os.scandir
        monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
        index.files([str(tmp_path)])
        assert listed == [f"{tmp_path}/wide/7/new"]


def test_lost_events_lead_to_a_search(tmp_path):
    with index_of(tmp_path) as index:
        for number in range(min(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()), 10**6) + 1):
            os.utime(tmp_path / f"wide/{number % 40}")
        (tmp_path / "wide/3/.env").touch()
        assert index.files([str(tmp_path)]) == [f"{tmp_path}/wide/3/.env"]


def test_with_too_few_watches_it_searches(tmp_path, monkeypatch):
    monkeypatch.setattr(inotify, "most_watches", lambda: 40)
    with index_of(tmp_path) as index:
        (tmp_path / "wide/39/.env").touch()
        assert index.queue is None
        assert index.files([str(tmp_path)]) == [f"{tmp_path}/wide/39/.env"]


def test_a_marked_test_cannot_read_what_an_unmarked_one_has_just_made(sandboxed):
    widen(sandboxed.path)
    sandboxed.tests("""
        import pathlib
        def has_queue():
            return any("inotify" in os.path.realpath(fd) for fd in pathlib.Path("/proc/self/fd").iterdir())
        @pytest.mark.isolated
        @pytest.mark.parametrize("number", range(3))
        def test_before(number):
            assert not has_queue()
        FILES = [pathlib.Path(name) for name in ("wide/5/.env", "wide/6/new/deep/.env.local")]
        def test_unmarked():
            assert has_queue()
            for file in FILES:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text("TOKEN=made-up")
        @pytest.mark.isolated
        def test_after(): assert [file.read_text() for file in FILES] == ["", ""]
        def test_control(): assert [file.read_text() for file in FILES] == ["TOKEN=made-up"] * 2
    """)
    sandboxed.pytest().expect(0, passed=6)
