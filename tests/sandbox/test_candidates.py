"""The parts of laying a candidate that need no sandbox: what is trusted, patches, and writing edits."""

import os
import shutil
import subprocess

import pytest
from helpers.hosts import NO_LANDLOCK

import pytest_isolate
from pytest_isolate._model.candidate import BadCandidate
from pytest_isolate._model.errors import BadValue, Fault
from pytest_isolate._sandbox.candidates import edits, patches
from pytest_isolate._sandbox.candidates.edits import File
from pytest_isolate._sandbox.candidates.trusted import Trusted

BASE = {
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = [\n  "lib",\n]\n',
    "custom.ini": "",
    "src/pkg/__init__.py": "",
    "src/pkg/core.py": "one\ntwo\n",
    "src/space/part.py": "",
    "lib/own.py": "",
    "queue.py": "",
    "html/index.html": "",
    "tests/test_a.py": "a\n",
    "checks/test_b.py": "",
    "checks/data.json": "",
    ".venv/pyvenv.cfg": "",
    ".venv/bin/pytest": "",
    ".venv/lib/python3.11/site-packages/requests/__init__.py": "",
}
PATCH = "--- a/src/pkg/core.py\n+++ b/src/pkg/core.py\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"


@pytest.fixture
def base(tmp_path):
    for path, text in BASE.items():
        (tmp_path / "base" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "base" / path).write_text(text)
    return tmp_path / "base"


@pytest.fixture
def tree(base):
    descriptor = os.open(base, os.O_RDONLY)
    yield descriptor
    os.close(descriptor)


def trusted(base, *globs):
    return Trusted(str(base), globs, ["sh", "-c", "pytest -c custom.ini"], {}, [])


def to_edits(patch, tree, is_trusted=lambda _: False):
    return patches.to_edits(shutil.which("git") or pytest.skip("needs git"), patch, tree, is_trusted)


def test_what_comes_from_the_base(base):
    ignored = """
        tests tests/test_a.py tests/new/data.txt checks checks/test_b.py checks/test_new.py src/test_deep.py
        checks/__init__.py checks/test_b/__init__.py checks/test_b.abi3.so checks/json.py
        conftest.py src/pkg/conftest.py pyproject.toml src/tox.ini custom.ini pytest.toml
        x.egg-info/entry_points.txt src/X.DIST-INFO/entry_points.txt src/sitecustomize.py
        usercustomize/__init__.py src/a.pth src/pkg/__pycache__/core.cpython-311.pyc src/pkg/core.pyc
        pytest.py pluggy/__init__.py pluggy/more.txt src/argparse.py lib/random.py html/__init__.py
        requests.py __init__.py .venv/bin/pytest .pytest_cache/v/cache/lastfailed
    """.split()  # noqa: SIM905
    kept = """
        src/pkg/core.py src/pkg/json.py src/space/types.py src/pkg/new/__init__.py queue.py html/page.py
        new.py newpkg/__init__.py newpkg/random.py checks/data.json setup.py README.md tests_of_mine.txt
        email/template.txt
    """.split()  # noqa: SIM905
    changes = dict.fromkeys([*ignored, *kept], File(b"")) | {"_pytest": File(b"src", is_link=True)}
    found = trusted(base, "tests/**", "test_*.py")
    assert found.among(changes) == {*ignored, "_pytest"}
    assert found.read_only == {"tests", "checks/test_b.py", "pyproject.toml", "custom.ini"}


def test_globs_as_people_write_them(base):
    for pattern in (
        "tests",
        "tests/",
        "./tests",
        "tests/*",
        "tests/**/*.py",
        "**/test_a.py",
        f"{base}/tests",
    ):
        found = trusted(base, pattern, "absent")
        assert (found.covers("tests/test_a.py"), found.covers("lib/own.py")) == (True, False), pattern
        assert [*found.unmatched] == ["absent"]
    for pattern, why in (("test", "matches nothing"), ("../tests", "a part of"), ("/tests", "a part of")):
        with pytest.raises(BadValue, match=why):
            trusted(base, pattern)


def test_what_a_trusted_symlink_leads_to_is_trusted(base):
    (base / "conftest.py").symlink_to("lib/own.py")
    assert trusted(base, "tests").covers("lib/own.py")


@pytest.mark.parametrize(
    "saved",
    [PATCH, PATCH.rstrip(), f"\ufeff{PATCH}", PATCH.replace("\n", "\r\n"), PATCH.rstrip().replace("\n", "\r\n"), f"Here:\n```diff\n{PATCH}```\n"],
)  # fmt: skip
def test_a_patch_however_it_was_saved(tree, saved):
    assert to_edits(saved.encode(), tree) == ({"src/pkg/core.py": File(b"one\n2\n")}, set())


def test_a_patch_that_was_stripped_of_its_blank_context(base, tree):
    patch = b"--- a/gap.py\n+++ b/gap.py\n@@ -1,3 +1,3 @@\n-one\n+1\n \n \n".strip()
    (base / "gap.py").write_text("one\n\n\ntwo\n")
    assert to_edits(patch, tree)[0] == {"gap.py": File(b"1\n\n\ntwo\n")}
    (base / "gap.py").write_text("one\nnot\nblank\n")
    with pytest.raises(BadCandidate):
        to_edits(patch, tree)


def test_all_that_git_puts_in_a_diff(base, tree, tmp_path):
    changed = shutil.copytree(base, tmp_path / "changed")

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=changed, env={"PATH": os.environ["PATH"]})

    git("init", "-q", "--initial-branch=main")
    git("add", ".")
    before = git("write-tree").strip()
    (changed / "src/pkg/core.py").rename(changed / "src/pkg/caf\xe9 [1].py")
    shutil.rmtree(changed / "lib")
    (changed / "lib").write_bytes(bytes(range(256)))
    (changed / "queue.py").chmod(0o755)
    (changed / "link").symlink_to("queue.py")
    (changed / "dos.txt").write_bytes(b"a\r\nb")
    git("add", "--all")
    edits.write(tree, to_edits(git("diff", "--binary", "--cached", before), tree)[0])
    shutil.rmtree(changed / ".git")
    assert subprocess.run(["diff", "-r", "--no-dereference", base, changed]).returncode == 0
    assert os.access(base / "queue.py", os.X_OK)


def test_what_a_patch_says_of_a_trusted_file_need_not_fit(tree):
    stale = b"--- a/tests/t[e]st_a.py\n+++ b/tests/t[e]st_a.py\n@@ -1 +1 @@\n-other\n+b\n" + PATCH.encode()
    with pytest.raises(BadCandidate, match=r"does not apply: tests/t\[e\]st_a.py"):
        to_edits(stale, tree)
    found, left_out = to_edits(stale, tree, lambda path: path.startswith("tests/"))
    assert ([*found], left_out) == (["src/pkg/core.py"], {"tests/t[e]st_a.py"})


@pytest.mark.parametrize(
    "path", ["..", "../x", "a/../../x", "/etc/x", "", "a\0", ".git/config", "a/" * 99, "a" * 1001, "\ud800"]
)
def test_a_path_that_is_not_the_trees(path):
    with pytest.raises(BadCandidate):
        edits.checked(path)


def test_a_broken_git_is_not_the_patchs_fault(tree):
    with pytest.raises(Fault, match="does not run"):
        patches.to_edits(shutil.which("false"), PATCH.encode(), tree, lambda _: False)


def test_no_edit_goes_through_a_link(base, tree, tmp_path):
    canary = tmp_path / "outside/canary"
    canary.parent.mkdir()
    canary.write_text("as it was")
    (base / "folder").symlink_to(canary.parent)
    (base / "file").symlink_to(canary)
    os.link(canary, base / "hard")
    edits.write(tree, {"file": File(b"new"), "hard": File(b"new"), "folder/canary": None})
    for changes in (
        {"folder/canary": File(b"")},
        {"own": File(bytes(canary.parent), is_link=True), "own/canary": File(b"")},
    ):
        with pytest.raises(BadCandidate, match="symlink"):
            edits.write(tree, changes)
    assert (canary.read_text(), (base / "file").read_text()) == ("as it was", "new")


def test_a_removed_package_leaves_nothing_to_import(base, tree):
    (base / "src/space/__pycache__").mkdir()
    (base / "src/space/__pycache__/part.cpython-311.pyc").touch()
    edits.write(tree, {"src/space/part.py": None, "absent/file": None})
    assert os.listdir(base / "src") == ["pkg"]


@pytest.mark.parametrize("options", [{"files": ["a"]}, {"files": {"a": 1}}, {"patch": 1}, {"input": ["a"]}])
def test_a_bad_argument_raises(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        pytest_isolate.run(["true"], **options)


def test_the_flags_and_a_large_input(walled):
    walled.write("src/pkg/core.py", "one\ntwo\n")
    (walled.base / "fix.diff").write_text(PATCH)
    walled.command("run", "--isolate-patch=../fix.diff", "--", "cat", "src/pkg/core.py").expect(0, "one\n2\n")
    call = (
        "import pytest_isolate as p; print(p.run(['wc', '-c', '/dev/stdin'], input=b'\\xff' * 999999).output)"
    )
    walled.run("python", "-c", call).expect(0, "999999 /dev/stdin")


def test_pytest_itself_refuses_a_candidate(project):
    project.pytest("--isolate", "--isolate-trusted=tests").expect(4, "pytest-isolate run")


def test_a_host_without_walls_still_gets_a_copy(locked_down):
    core = locked_down.write("src/pkg/core.py", "one\ntwo\n")
    (locked_down.base / "fix.diff").write_text(PATCH)
    script = f"{NO_LANDLOCK}\nfrom pytest_isolate._cli.main import main\nraise SystemExit(main())"
    flags = ["--isolate-require=none", "--isolate-patch=../fix.diff"]
    locked_down.run("python", "-c", script, "run", *flags, "--", "cat", core).expect(0, "one\n2\n")
    assert core.read_text() == "one\ntwo\n"
