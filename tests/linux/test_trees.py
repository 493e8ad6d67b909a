"""The one copier of trees, on what a test may have left on either side."""

import os

import pytest

from pytest_isolate._linux import trees


def copy(source, destination):
    with (
        trees.closing(os.open(source, os.O_RDONLY)) as original,
        trees.closing(os.open(destination, os.O_RDONLY)) as folder,
    ):
        trees.TreeCopier().copy_entries(original, folder, str(destination.resolve()))


@pytest.fixture
def folders(tmp_path):
    made = [tmp_path / name for name in ("source", "destination", "canary")]
    for folder in made:
        folder.mkdir()
    (made[2] / "file").write_text("untouched")
    return made


def test_no_symlink_is_followed_and_one_failure_costs_no_other_entry(folders):
    source, destination, canary = folders
    (source / "folder").mkdir()
    for name in ("file", "folder/file"):
        (source / name).write_text("new")
    (source / "second name").hardlink_to(source / "file")
    (source / "link").symlink_to(canary)
    (destination / "file").symlink_to(canary / "file")
    (destination / "folder").symlink_to(canary)
    with pytest.raises(NotADirectoryError):
        copy(source, destination)
    assert (canary / "file").read_text() == "untouched"
    assert (destination / "link").readlink() == canary
    assert (destination / "file").read_text() == "new"
    assert (destination / "file").samefile(destination / "second name")


def test_nesting_is_refused_past_the_limit(folders):
    source, destination, _ = folders
    deepest = "/".join("d" * trees.MAX_DEPTH)
    (source / deepest / "too deep").mkdir(parents=True)
    (source / deepest / "file").touch()
    with pytest.raises(OSError, match="nested more than 64 folders"):
        copy(source, destination)
    assert os.listdir(destination / deepest) == ["file"]
