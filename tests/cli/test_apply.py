"""What tests changed in the project waits for `pytest-isolate apply`."""

import os
import shutil

import pytest

XDIST = ["-p", "xdist.plugin", "-n2"]


def listed(project, *paths, **keywords):
    return [
        line.split(None, 1)
        for line in project.command("apply", "--list", *paths, **keywords).expect(0).output.splitlines()
    ]


def test_apply_gives_the_tree_that_a_plain_run_leaves(sandboxed):
    for name in ("old", "opened", "doomed", "gone/deep/file", "anew/old", "folder/inner"):
        sandboxed.write(f"data/{name}", "old")
    sandboxed.tests("""
    import shutil
    def test_it():
        os.chdir("data")
        open("opened", "a").close(), os.remove("doomed")
        for name in ("gone", "anew", "folder"): shutil.rmtree(name)
        os.mkdir("anew"), os.makedirs("new/deep")
        for name in ("old", "anew/new", "folder", "new/deep/a \\n\\udcff"):
            with open(name, "w") as file: file.write("new")
        os.chmod("old", 0o755)
    """)

    def tree():
        return {
            path: (path.stat().st_mode, path.is_file() and path.read_text())
            for path in (sandboxed / "data").rglob("*")
        }

    shutil.copytree(sandboxed / "data", sandboxed.base / "original")
    before = tree()
    sandboxed.isolated().expect(0, "pytest-isolate apply", passed=1)
    assert listed(sandboxed, "old", "doomed", "opened/..", cwd=sandboxed / "data")[:3] == [
        ["new", "anew/new"],
        ["removed", "anew/old"],
        ["removed", "doomed"],
    ]
    sandboxed.command("apply", "data/opened").expect(4, "no change to data/opened is saved")
    assert tree() == before
    sandboxed.command("apply", "data/old").expect(0, "changed  data/old")
    assert (sandboxed / "data/doomed").exists()
    sandboxed.command("apply").expect(0)
    sandboxed.command("apply").expect(0, "no changes are saved")
    applied = tree()
    shutil.rmtree(sandboxed / "data")
    (sandboxed.base / "original").rename(sandboxed / "data")
    sandboxed.pytest().expect(0)
    assert applied == tree()


def test_apply_spares_edits_symlinks_and_protected_paths(sandboxed):
    for name in ("edited", "deleted", "doomed", "linked", "folder/old", "emptied/old"):
        sandboxed.write(name, "old")
    sandboxed.tests("""
    import shutil
    def test_it():
        os.remove("doomed"), shutil.rmtree("emptied"), os.makedirs("inner/.git"), os.symlink("/etc", "link")
        for name in "edited deleted linked folder/new taken fine guarded inner/.git/config server.pid".split():
            with open(name, "w") as file: file.write("from the test")
    """)
    run = sandboxed.isolated("--isolate-protect=guarded")
    run.expect(0, "did not save link: symlinks are not copied", ": protected", passed=1)
    for name in ("edited", "doomed", "taken", "emptied/new", "../home/canary"):
        sandboxed.write(name, "own")
    (sandboxed / "deleted").unlink(), (sandboxed / "linked").unlink()
    (sandboxed / "linked").symlink_to(sandboxed.home / "canary")
    shutil.rmtree(sandboxed / "folder")
    (sandboxed / "folder").symlink_to(sandboxed.home)
    expected = sandboxed.snapshot() | {"project/fine": b"from the test"}
    del expected["project/emptied/old"]
    run = sandboxed.command("apply").expect(1, "refused  edited: edited since", "folder is a symlink")
    assert sandboxed.snapshot() == expected and run.output.count("refused") == 7
    with open(run.output.partition("refused  edited")[2].splitlines()[0].rpartition(" is ")[2]) as copy:
        assert copy.read() == "from the test"


@pytest.mark.parametrize(
    ("host", "flags"),
    [
        ("locked_down", ["--isolate"]),
        ("locked_down", ["--isolate", "--isolate-layer=."]),
        ("sandboxed", XDIST),
        ("sandboxed", ["--isolate", "--isolate-workers=private", *XDIST]),
    ],
    ids=["no namespaces", "a copy", "marker alone", "private workers"],
)
def test_every_sandbox_of_a_run_is_saved(request, host, flags):
    project = request.getfixturevalue(host)
    project.tests("""
    @pytest.mark.isolated
    @pytest.mark.parametrize("name", "abcd")
    def test_it(name):
        with open(name, "w") as file: file.write(name)
    """)
    project.pytest(*flags).expect(0, "pytest-isolate apply", passed=4)
    assert not (project / "a").exists()
    project.command("apply").expect(0)
    assert [(project / name).read_text() for name in "abcd"] == [*"abcd"]


def test_saved_changes_last_until_the_next_and_no_test_reaches_them(walled):
    walled.tests("""
    def test_first(): open("first", "w").close()
    def test_second(): open("second", "w").close()
    def test_tampers():
        assert len(targets := os.environ["TARGETS"].split()) > 1
        for path in targets:
            with pytest.raises(OSError): open(path, "w")
    """)
    walled.isolated("-k", "first").expect(0)
    (record,) = walled.temp.glob("pytest-saved-of-*/*/changes/list")
    targets = f"--isolate-env=TARGETS={record} {record}.new"
    walled.isolated("-k", "tampers", targets, f"--isolate-write={walled.temp}").expect(
        0, passed=1, deselected=2
    )
    assert listed(walled) == [["new", "first"]]
    walled.isolated("-k", "second").expect(0)
    assert listed(walled) == [["new", "second"]]


def test_past_the_limit_the_run_says_what_was_not_saved(walled):
    walled.tests("""
    def test_it():
        for name, size in (("small", 1), ("huge", 257 * 2**20)):
            with open(name, "w") as file: file.truncate(size)
    """)
    walled.isolated().expect(0, "did not save huge: past the limit of 256 MiB or 10000 files", passed=1)
    assert listed(walled) == [["new", "small"]]


def test_a_folder_that_others_can_write_is_not_used(sandboxed):
    planted = sandboxed.temp / f"pytest-saved-of-{os.geteuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    sandboxed.tests("def test_it(): open('new', 'w').close()")
    sandboxed.isolated().expect(0, "did not save new: ", "is not a folder of yours alone")
    sandboxed.command("apply").expect(3, "is not a folder of yours alone")
    assert os.listdir(planted) == []
