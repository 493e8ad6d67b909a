"""Entries of --isolate-accept: how they are read, and what they cover."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_isolate._model import accepted, options
from pytest_isolate._model.accepted import Accepted, Entry
from pytest_isolate._model.errors import BadValue

STORED = Path(__file__).parents[1] / "reports" / "format-1-accept.txt"


def entries(text, base="/"):
    return options.resolve([options.Setting("accept", text, "--isolate-accept", str(base))]).accept


def test_the_stored_file_is_still_read():
    assert entries(f"@{STORED}") == (
        ("env", "RUN_SLOW", "."),
        ("env", "AWS_*", "."),
        ("file", "build", "."),
        ("file", "~/.cache/tool/*.json", "tests/test_cache.py"),
        ("file", "notes [i]n march [#]2.txt", "tests/test_notes.py::TestNotes::test_saves"),
        ("network", "stats.example.com:443", "tests/test_telemetry.py::test_sends"),
        ("network", "[::1]:*", "."),
        ("process", "sleep *", "tests/workers"),
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.replace("\n", " \t\n\n  "),
        lambda text: text.replace("env:", "ENV : ").replace(" in tests/", "\tin  ./tests\\"),
        lambda text: text.replace("file:build", '"file:./build/"').replace("sleep *", "'sleep *'"),
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, save):
    (tmp_path / "my list").write_bytes(save(STORED.read_text()).encode())
    assert entries("@my list", tmp_path) == entries(f"@{STORED}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"env:A\nfiles:x\n", "did you mean 'file'.*line 2"),
        (b"RUN_SLOW", "KIND:GLOB"),
        (b"env:", "KIND:GLOB"),
        (b"file:x in ", "KIND:GLOB"),
        (b"env:A,B", "one NAME"),
        (b"env:A=1", "one NAME"),
        (b"network:https://example.com", "HOST:PORT"),
        (b"file:x in /abs/test_it.py", "rootdir"),
        (b"file:" + b"x" * 5000, "at most 4096"),
        ("env:A".encode("utf-16"), "UTF-8"),
    ],
    ids=range(10),
)
def test_a_mistake_is_named(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(BadValue, match=message):
        entries("@list", tmp_path)


def test_an_empty_file_is_no_mistake_and_an_endless_one_is():
    assert entries("@/dev/null") == ()
    with pytest.raises(BadValue, match="at most"):
        entries("@/dev/zero")


def test_an_ini_key_needs_no_quotes():
    text = "\n env:A env:B  # why\n process:sh -c 'x y' in tests, file:a b\n 'file:c d' \"env:E\""
    assert [*map(str, options.resolve(options.from_ini("accept", text, "pytest.ini", "/")).accept)] == [
        *("env:A", "env:B", "process:sh -c 'x y' in tests", "file:a b", "file:c d", "env:E")
    ]


@pytest.mark.parametrize(
    ("entry", "covered", "uncovered"),
    [
        ("env:AWS_*", ["AWS_KEY"], ["aws_key", "MY_AWS_KEY"]),
        ("file:build", ["build", "build/a/b", "/home/me/app/build/x"], ["builds", "src/build", "~/build"]),
        ("file:**/*.log", ["a.log", "x/y/a.log"], ["a.logs"]),
        ("file:*app*", ["my-app.txt"], ["/home/me/app/other"]),
        ("file:.", ["x"], ["~/x", "/etc/x"]),
        ("file:~/.aws", ["/home/me/.aws/config", "~/.aws"], [".aws"]),
        ("file:/home/me/app/out", ["out/x"], ["x"]),
        ("network:localhost:5432", ["127.0.0.1:5432", "[::1]:5432"], ["127.0.0.1:54321", "db:5432"]),
        ("network:53", ["8.8.8.8:53 (UDP)"], ["8.8.8.8:530"]),
        ("network:*.example.com", ["a.example.com", "a.example.com:443"], ["example.com:443"]),
        ("network:[2001:db8::1]:*", ["[2001:db8::1]:80"], ["2:80"]),
        ("process:sleep", ["sleep 30"], ["sleeper", "sh -c sleep"]),
    ],
)
def test_what_an_entry_covers(entry, covered, uncovered):
    matcher, kind = Accepted(entries(entry), "/home/me/app", "/home/me"), entry.partition(":")[0]
    assert [name for name in covered + uncovered if matcher.covers(kind, name, "test_it.py")] == covered
    assert not matcher.covers("env" if kind == "file" else "file", covered[0])


def test_an_entry_holds_in_its_node_only():
    test = "tests/test_a.py::TestB::test_c[x in y]"

    def holds(nodeid):
        return Accepted(entries(f"env:A in {nodeid}"), "/app").covers("env", "A", test)

    assert all(map(holds, [".", "tests/", "tests/test_a.py", "tests/test_a.py::TestB", test[:-8], test]))
    assert not any(map(holds, ["test", "tests/test_a.py::Test", "tests/test_a.py::TestB::test_c[x]"]))
    assert not Accepted(entries("env:A in tests"), "/app").covers("env", "A")


@given(
    st.lists(st.sampled_from([" in ", " #", "*", "[", "]", "'", "::", " ", "\n", "x", "\udcff"]), min_size=1)
)
def test_any_name_can_be_written_as_an_entry(tmp_path_factory, parts):
    name, file = "".join(parts), tmp_path_factory.getbasetemp() / "entries"
    file.write_text(str(Entry("process", accepted.literal(name), "test_it.py::test_it")))
    assert Accepted(accepted.read(file), "/app").covers("process", name, "test_it.py::test_it")
