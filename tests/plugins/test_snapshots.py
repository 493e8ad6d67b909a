"""Snapshot plugins work as they do without us, and never delete a snapshot that is in use."""

import pytest

SYRUPY = """
    from syrupy.extensions.json import JSONSnapshotExtension
    from syrupy.extensions.amber import AmberSnapshotExtension

    class NamedApart(AmberSnapshotExtension):
        @classmethod
        def get_snapshot_name(cls, *, test_location, index=0): return f"apart {test_location.testname}"

    forked = pytest.mark.isolated(scope="test") if os.getenv("MARK") else lambda test: test
    def test_first(snapshot): assert snapshot == "first"
    @forked
    @pytest.mark.parametrize("value", [1, "a.b[c]"])
    def test_parametrised(snapshot, value):
        assert snapshot == value
        assert snapshot(name="named") == value
    @forked
    @pytest.mark.parametrize("value", [1, 2])
    def test_single_file(snapshot, value): assert snapshot.use_extension(JSONSnapshotExtension) == value
    @forked
    def test_asks_late(request): assert request.getfixturevalue("snapshot") == "late"
    @forked
    def test_named_apart(snapshot): assert snapshot.use_extension(NamedApart) == "apart"
    def test_dies(snapshot):
        if os.getenv("DIE"): os.abort()
        assert snapshot == "dies"
    def test_last(snapshot):
        assert snapshot == "last"
        assert snapshot.use_extension(JSONSnapshotExtension) == "last"
    if os.getenv("OLD"):
        def test_removed(snapshot): assert snapshot == "stale"
"""
XDIST = ["-p", "xdist.plugin", "-n2"]
UPDATE = ["-p", "syrupy", "--snapshot-update", "--isolate-write=__snapshots__"]


def files(folder):
    return {path.name: path.read_text() for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_syrupy_writes_checks_and_deletes_as_without_us(sandboxed):
    sandboxed.tests(SYRUPY)
    sandboxed.isolated(*UPDATE, env={"OLD": "1", "PYTEST_ISOLATE_ENV": "OLD"}).expect(
        0, "13 snapshots generated"
    )
    sandboxed.isolated("-p", "syrupy", *XDIST).expect(1, "12 snapshots passed. 1 snapshot unused", passed=9)
    sandboxed.isolated(*UPDATE).expect(0, "12 snapshots passed. 1 unused snapshot deleted")
    sandboxed.pytest("-p", "syrupy").expect(0, "12 snapshots passed.\n")


@pytest.mark.parametrize(
    ("flags", "variable", "status", "notice"),
    [
        ([], "MARK", 0, "had to be forked, so syrupy does not know"),
        (XDIST, "MARK", 0, "had to be forked, so syrupy does not know"),
        (["--isolate"], "MARK", 0, "had to be forked, so syrupy does not know"),
        (["--isolate", "--isolate-scope=module"], "DIE", 1, "had to be forked, so syrupy does not know"),
        (["--isolate"], "DIE", 1, "syrupy lost what it had gathered"),
        (["--isolate", *XDIST], "DIE", 1, "ended an xdist worker"),
    ],
    ids=["marker alone", "marker alone, xdist", "marker", "named scope", "restart", "worker replaced"],
)
def test_syrupy_deletes_nothing_once_it_has_missed_a_test(sandboxed, flags, variable, status, notice):
    sandboxed.tests(SYRUPY)
    sandboxed.pytest("-p", "syrupy", "--snapshot-update").expect(0)
    before = files(sandboxed / "__snapshots__")
    run = sandboxed.pytest(*UPDATE, *flags, f"--isolate-env={variable}", env={variable: "1"})
    assert files(sandboxed / "__snapshots__") == before
    run.expect(status, notice)


def test_syrupy_does_not_call_a_forked_tests_snapshot_unused(sandboxed):
    sandboxed.tests(SYRUPY)
    sandboxed.pytest("-p", "syrupy", "--snapshot-update").expect(0)
    sandboxed.pytest("-p", "syrupy", env={"MARK": "1"}).expect(0, "syrupy keeps every snapshot", passed=9)


INLINE = """
    from inline_snapshot import external, snapshot
    forked = pytest.mark.isolated(scope="test") if os.getenv("MARK") else ()
    @pytest.mark.parametrize("value", [1, pytest.param(2, marks=forked), 3])
    def test_member(value):
        if value == 2 and os.getenv("DIE"): os.abort()
        assert value in snapshot([1, 2, 3, 4])
    def test_new(): assert 5 == snapshot()
"""
INLINE_FLAGS = ["-p", "inline_snapshot.pytest_plugin", "--isolate-write=tests", "--isolate-env=[DM][IA]*"]


def test_inline_snapshot_creates_and_trims_unless_it_has_missed_a_test(sandboxed):
    source = sandboxed.tests(INLINE, "tests/test_it.py")
    sandboxed.write(
        "tests/test_external.py",
        """
        import os, pytest
        from inline_snapshot import external
        pytestmark = pytest.mark.isolated(scope="test") if os.getenv("MARK") else []
        def test_external(): assert "text" == external()
        """,
    )
    sandboxed.write("pyproject.toml", "[tool.inline-snapshot]\nstorage-dir = 'tests/storage'\n")
    sandboxed.isolated(*INLINE_FLAGS, "--inline-snapshot=create")
    before = files(sandboxed / "tests")
    assert "5 == snapshot(5)" in source.read_text() and "text" in before.values()

    for flags, variable in (([], "MARK"), (["--isolate"], "MARK"), (["--isolate"], "DIE")):
        run = sandboxed.pytest(*INLINE_FLAGS, "--inline-snapshot=trim", *flags, env={variable: "1"})
        assert files(sandboxed / "tests") == before
        run.expect(int(variable == "DIE"), "inline-snapshot keeps every snapshot")

    sandboxed.isolated(*INLINE_FLAGS, "--inline-snapshot=trim").expect(0, passed=5)
    assert "snapshot([1, 2, 3])" in source.read_text() and "text" in files(sandboxed / "tests").values()
