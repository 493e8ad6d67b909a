"""Our quick resolution of paths agrees with the standard library's."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._linux import paths


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    top = tmp_path_factory.mktemp("tree")
    (top / "a/b").mkdir(parents=True)
    (top / "a/file").touch()
    for link, content in {
        "deep": "a/b",
        "a/b/up": "..",
        "a/whole": top / "deep",
        "broken": "no/such",
    }.items():
        (top / link).symlink_to(content)
    (top / "loop").symlink_to("loop")
    return top


@given(
    st.lists(st.sampled_from(["a", "b", "file", "deep", "up", "whole", "broken", "..", ".", ""]), max_size=8)
)
def test_resolve_gives_the_real_path(tree, names):
    path = "/".join([str(tree), *names])
    real, links = paths.resolve(path)
    assert real == os.path.realpath(path)
    assert links == {link: os.readlink(link) for link in links}


def test_resolve_names_each_link_and_ends_in_a_loop(tree):
    assert paths.resolve(f"{tree}/a/whole/up")[1].keys() == {
        f"{tree}/{one}" for one in ("a/whole", "deep", "a/b/up")
    }
    assert paths.resolve(f"{tree}/loop") == (f"{tree}/loop", {f"{tree}/loop": "loop"})


def test_resolver_sees_each_change_to_a_link_once_refreshed(tmp_path):
    top, resolver = os.path.realpath(tmp_path), paths.Resolver()
    way, path = f"{top}/way", f"{top}/way/file"
    assert resolver.resolve(path) == (path, {})
    for target in ("one", "other"):
        os.symlink(target, way)
        resolver.refresh()
        assert resolver.resolve(path) == (f"{top}/{target}/file", {way: target})
        os.unlink(way)
    resolver.refresh()
    assert resolver.resolve(path) == (path, {})
