"""`pytest-isolate summary`, and the reading of results that it shares with `gate` and `baseline`."""

import json
import os
import re
import subprocess
import sys

import pytest
from helpers.harness import MIB, STORED_REPORTS
from markdown_it import MarkdownIt

from pytest_isolate._cli.main import main

PASSED = json.loads((STORED_REPORTS / "format-1-passed.json").read_text())


def result(*tests, **keys):
    usual = {"outcome": "passed", "message": None, "seconds": 0.01, "level": "strict"}
    return PASSED | {"changed_files": [], "tests": [usual | test for test in tests]} | keys


@pytest.fixture
def summary(tmp_path, capsys):
    def run(new, older=None, status=0):
        for name, content in (("new.json", new), ("older.json", older)):
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        against = ["--against", str(tmp_path / "older.json")] if older else []
        assert main(["summary", str(tmp_path / "new.json"), *against]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("path", sorted(STORED_REPORTS.glob("*.json")), ids=lambda path: path.name)
def test_every_stored_result_is_read(summary, path):
    stored = json.loads(path.read_text())
    assert f"level {stored['level']}" in summary(stored)
    assert "Nothing was newly touched" in summary(stored, stored)


def test_it_names_the_tests_that_ended_at_a_limit(summary):
    text = summary((STORED_REPORTS / "format-1-ran-away.json").read_text())
    assert "- `test_it.py::test_hang`: timeout\n- `test_it.py::test_hog`: memory\n" in text
    assert "**Most memory**\n\n- `test_it.py::test_hog`: 128 MiB\n" in text


def test_only_what_is_new_or_has_grown_is_shown(summary):
    older = result(
        {"id": "t.py::a", "changed_files": ["log-123.txt"], "peak_memory_bytes": 2 * MIB},
        {"id": "t.py::b", "seconds": 9, "peak_memory_bytes": 500 * MIB},
        {"id": "t.py::c", "refused_connections": ["127.0.0.1:40001"]},
        level="sandbox",
    )
    new = result(
        {"id": "t.py::a", "changed_files": ["log-456.txt", "db"], "peak_memory_bytes": 50 * MIB},
        {"id": "t.py::b", "seconds": 9.01, "peak_memory_bytes": 500 * MIB},
        {"id": "t.py::c", "refused_connections": ["127.0.0.1:50002"], "peak_memory_bytes": 90 * MIB},
        {"id": "t.py::d", "seconds": 2},
        outside_tests=[{"name": "importing t.py", "node": "t.py", "leaked_processes": ["sleep 9"]}],
        a_key_of_a_later_release=1,
    )
    text = summary(new, older)
    assert "level strict (was sandbox)" in text
    assert re.findall("(?m)^- (.*)", text) == [
        "`importing t.py` left running `sleep 9`",
        "`t.py::a` changed `db`",
        "`t.py::a`: 50 MiB (was 2 MiB)",
        "`t.py::d`: 2.00s (new)",
    ]


def test_names_stay_text(summary):
    names = ["<img src=x>", "`a`` [b](c) `", "@you | **x**", "a\n# b\x1b[2J\udc80", " \\"]
    text = summary(result(*({"id": name, "changed_files": [name]} for name in names), reason="`<b>"))
    tokens = [inner for token in MarkdownIt().parse(text) for inner in token.children or ()]
    assert {token.type for token in tokens} == {"text", "code_inline", "strong_open", "strong_close"}
    spans = {token.content for token in tokens if token.type == "code_inline"}
    assert spans == {*names[:3], r"a\n# b\x1b[2J\udc80", " \\", "`<b>"}


def test_it_fits_in_a_comment_however_large_the_run(summary):
    name, test = "`" * 500, {"seconds": 5, "peak_memory_bytes": 5 * MIB, "ending": "memory"}
    text = summary(result(*({"id": f"{name}{n}", "changed_files": [name] * 9} | test for n in range(500))))
    assert len(text) < 65_536
    assert text.count("- and 490 more") == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "it is empty"),
        ("<testsuites/>", "not a result"),
        ('{"format": 1', "JSON is broken"),
        ('{"a":' * 100_000, "JSON is broken"),
        ({"format": 2}, "later release"),
        ({"format": 1}, "lacks the key"),
        (result({"id": 1}), "wrong kind"),
        (result({"id": "a", "seconds": float("nan")}), "wrong kind"),
        (result({"id": "a", "changed_files": "a"}), "wrong kind"),
        (result(status="<b>"), "wrong kind"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_no_result_is_refused(summary, content, words):
    assert words in summary(content, status=4)


def test_a_huge_file_is_refused(tmp_path, capsys):
    with open(tmp_path / "huge.json", "wb") as huge:
        huge.write(b"{")
        huge.truncate(2**33)
    assert main(["summary", huge.name]) == main(["summary", "/dev/zero"]) == 4
    assert "larger than 256 MiB" in capsys.readouterr().err


def test_a_reader_that_has_left_causes_no_traceback(project):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "pytest_isolate", "summary", STORED_REPORTS / "format-1-passed.json"]
    with project.start(*command, stdout=writing, stderr=subprocess.PIPE) as process:
        os.close(writing)
        assert (process.stderr.read(), process.wait()) == ("", 141)
