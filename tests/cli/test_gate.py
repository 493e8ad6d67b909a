"""`pytest-isolate gate`."""

import json

import pytest
from helpers.harness import STORED_REPORTS
from junitparser import JUnitXml

from pytest_isolate._cli.main import main


def properties(**values):
    entries = "".join(
        f'<property name="isolation.{name}" value="{value}"/>' for name, value in values.items()
    )
    return f"<properties>{entries}</properties>"


def case(name, level=None, inner=""):
    return (
        f'<testcase classname="m" name="{name}">{properties(level=level) if level else ""}{inner}</testcase>'
    )


def suite(level, *cases, collection="sandbox", **more):
    return f"<testsuites><testsuite>{properties(level=level, collection=collection, **more)}{''.join(cases)}</testsuite></testsuites>"


@pytest.fixture
def gate(tmp_path, capsys):
    def run(*arguments, reports):
        paths = [tmp_path / f"{number}.xml" for number in range(len(reports))]
        for path, content in zip(paths, reports, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["gate", *map(str, paths), "--require", *arguments]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("report", "arguments", "status"),
    [
        (suite("strict", case("a", "strict")), ["strict"], 0),
        (suite("strict", case("a", "strict", "<failure/>")), ["STRICT"], 0),
        (suite("sandbox", case("a", "strict"), case("b", "sandbox")), ["strict"], 69),
        (suite("none", case("a", "strict"), case("b", "none", "<skipped/>")), ["strict"], 0),
        (
            suite("none", case("a", "strict"), case("b", "none", '<skipped type="pytest.xfail"/>')),
            ["strict"],
            69,
        ),
        (suite("strict", case("a", "strict"), case("unrecorded")), ["process"], 69),
        (suite("strict", case("a")), ["strict"], 0),
        (suite("process", case("a")), ["sandbox"], 69),
        (suite("strict", case("a", "strict"), collection="host"), ["sandbox"], 69),
        (suite("strict", case("a", "strict"), collection="host"), ["sandbox", "--tests-only"], 0),
        (suite("strict", case("a", "strict"), collection="host"), ["process"], 0),
        (
            suite("process", case("a", "process"), network="seccomp", filesystem="landlock"),
            ["network,filesystem"],
            0,
        ),
        (
            suite("process", case("a", "process"), network="none", filesystem="overlay"),
            ["network, filesystem"],
            69,
        ),
        (suite("sandbox", required="strict"), ["strict"], 69),
        (suite("sandbox", case("a", inner="<skipped/>"), required="strict"), ["strict"], 69),
    ],
)
def test_verdicts(gate, report, arguments, status):
    assert gate(*arguments, reports=[report])[0] == status


def test_it_names_the_shard_the_tests_and_the_reason(gate):
    short = suite(
        "sandbox", case("test_b&#x9b;", "sandbox"), memory="rlimit", **{"memory.reason": "no cgroup"}
    )
    status, output = gate("strict", reports=[suite("strict", case("test_a", "strict")), short])
    assert status == 69
    assert all(words in output for words in ("1.xml", "m::test_b\\x9b", "memory=rlimit (no cgroup)"))
    assert "test_a" not in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("<testsuites>", "not well-formed"),
        ("<html/>", "not a JUnit report"),
        (suite("strict"), "has no tests"),
        ("<testsuite><testcase/></testsuite>", "without an isolation.level"),
        (suite("perfect", case("a")), "unknown isolation.level"),
        ('<!DOCTYPE a [<!ENTITY b "c">]>' + suite("strict", case("&b;")), "DOCTYPE"),
        (
            '<!DOCTYPE a [<!ENTITY b SYSTEM "file:///dev/zero">]><testsuite>&b;</testsuite>'.encode("utf-16"),
            "DOCTYPE",
        ),
        ("<testsuite>" * 100_000, "nested more than"),
        ('<?xml version="1.0" encoding="made-up"?><testsuite/>', "not well-formed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_report_that_cannot_be_judged_exits_4(gate, content, words):
    status, output = gate("strict", reports=[suite("strict", case("a", "strict")), content])
    assert status == 4
    assert words in output
    assert "1.xml" in output


def test_missing_and_oversized_files(tmp_path, capsys):
    assert main(["gate", str(tmp_path / "absent.xml"), "--require=strict"]) == 4
    with open(tmp_path / "huge.xml", "wb") as huge:
        huge.truncate(2**33)
    assert main(["gate", huge.name, "--require=strict"]) == 4
    assert main(["gate", "/dev/zero", "--require=strict"]) == 4
    assert capsys.readouterr().err.count("larger than 256 MiB") == 2


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\r\n{text}\r\n".encode(),
    ],
)
def test_reports_as_other_tools_save_them(gate, encode):
    assert gate("strict", reports=[encode(suite("strict", case("é", "strict")))])[0] == 0


def test_shards_merged_by_junitparser(strict):
    strict.tests("def test_one(): pass\ndef test_two(): pass")
    strict.isolated("-k", "one", "--junitxml=one.xml").expect(0)
    strict.isolated("-k", "two", "--junitxml=two.xml", "--isolate-cgroup=off").expect(0)
    merged = JUnitXml.fromfile(str(strict / "one.xml")) + JUnitXml.fromfile(str(strict / "two.xml"))
    merged.write(str(strict / "merged.xml"), pretty=True)
    strict.command("gate", "merged.xml", "--require=sandbox").expect(0, "2 tests")
    assert (
        "test_one"
        not in strict.command("gate", "merged.xml", "--require=strict").expect(69, "test_two").output
    )


@pytest.mark.parametrize(
    ("name", "status"),
    [("format-1-strict.xml", 0), ("format-1-sandbox.xml", 69), ("format-1-refused.xml", 69)],
)
def test_reports_stored_by_earlier_releases_still_open(name, status):
    assert main(["gate", str(STORED_REPORTS / name), "--require=strict"]) == status


def test_each_allowed_service_has_to_be_named(gate):
    stored = (STORED_REPORTS / "format-1-allowed.xml").read_bytes()
    assert gate("strict", "--allow=5432", reports=[stored])[0] == 69
    assert gate("strict", "--allow=5432", "--allow=redis://db.invalid", reports=[stored])[0] == 0
    assert gate("strict", reports=[stored.replace(b"localhost:5432", b"\\")])[0] == 4


REQUIREMENTS = [
    ["--require=process"],
    ["--require=sandbox"],
    ["--require=sandbox", "--tests-only"],
    ["--require=strict", "--tests-only"],
    ["--require=strict", "--allow=5432"],
    ["--require=network"],
    ["--scope=test"],
    ["--scope=module"],
]


@pytest.mark.parametrize(
    ("arguments", "statuses"),
    [
        (["--isolate", "--isolate-allow=5432"], [0, 69, 69, 69, 0, 69, 69, 0]),
        (
            ["--isolate", "--isolate-cgroup=off", "--isolate-junit=suite", "-k=not shares"],
            [0, 0, 0, 69, 69, 0, 0, 0],
        ),
        (["--isolate=strict", "--isolate-cgroup=off"], [4, 4, 4, 69, 69, 4, 4, 4]),
        (["-k=marked"], [0, 69, 0, 0, 69, 0, 0, 0]),
        ([], [69] * 8),
    ],
)
def test_both_reports_of_a_run_get_one_verdict(strict, arguments, statuses):
    strict.tests("""
        @pytest.fixture(scope="module")
        def wide(): pass
        def test_shares(wide): pass
        def test_shares_too(wide): assert 0
        def test_skips(): pytest.skip()
        @pytest.mark.isolated
        def test_marked(): pass
    """)
    strict.pytest("--junitxml=r.xml", "--isolate-json=r.json", *arguments)
    for name in ("r.xml", "r.json"):
        assert [main(["gate", str(strict / name), *one]) for one in REQUIREMENTS] == statuses, name


def test_an_older_result_is_judged_by_what_it_records(gate):
    passed, ran_away, refused = (
        (STORED_REPORTS / f"format-1-{name}.json").read_text()
        for name in ("passed", "ran-away", "not-isolated")
    )
    status, output = gate("strict", reports=[passed.encode("utf-16"), f"\ufeff\r\n{ran_away}"])
    assert status == 0
    assert "did not record it: which services were allowed, and where collection ran" in output
    assert "not checked" not in gate("process", reports=[passed])[1]
    assert gate("strict", reports=[refused])[0] == 69
    status, output = gate("strict", "--scope=test", reports=[passed])
    assert status == 4
    assert "with no scopes" in output
    lowered = json.loads(passed)
    lowered["tests"][1]["level"] = "sandbox"
    status, output = gate("strict", reports=[json.dumps(lowered)])
    assert status == 69
    assert "test_it.py::test_last" in output
