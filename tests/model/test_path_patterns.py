"""Globs in the options that name paths."""

import pytest


def test_each_option_takes_globs(walled):
    for name in (
        "top.lock",
        "a/b/deep.lock",
        "a/key.pem",
        "a/.env.ci",
        "logs/1.log",
        "logs/in/2.log",
        "odd[1]",
    ):
        walled.write(name, "old")
    walled.tests("""
    def read(name):
        try: return open(name).read()
        except OSError: return ""
    def test_it():
        for name in ("top.lock", "a/b/deep.lock", "odd[1]", __file__):
            with pytest.raises(OSError): open(name, "a")
        assert (read("a/key.pem"), read("a/.env.ci")) == ("", "old")
        for name in ("logs/1.log", "logs/in/2.log"): os.system(f"echo new > {name}")
    """)
    patterns = ["protect=*.lock", "protect=test_*.py", "protect=odd[1]", "hide=**/*.pem", "read=.env.*"]
    patterns += ["write=logs/*.log", "write=a", "hide=*.p12", "accept=file:logs/in"]
    run = walled.isolated(*(f"--isolate-{pattern}" for pattern in patterns))
    run.expect(0, "*.p12 matches nothing", passed=1)
    assert [(walled / name).read_text() for name in ("logs/1.log", "logs/in/2.log")] == ["new\n", "old"]


@pytest.mark.parametrize("option", ["protect", "write"])
def test_a_pattern_that_would_do_nothing_is_refused(project, option):
    project.isolated(f"--isolate-{option}=tset_*.py").expect(4, "tset_*.py matches nothing")
    assert list(project.path.glob("tset*")) == []


def test_a_pattern_does_not_follow_the_symlinks_of_an_unread_tree(sandboxed):
    (sandboxed.home / "diary").write_text("made-up secret")
    sandboxed.write("data/plain", "shown")
    (sandboxed / "data/link").symlink_to(sandboxed.home / "diary")
    run = sandboxed.command("run", "--isolate-read=data/*", "--", "cat", "data/plain", "data/link")
    assert "made-up secret" not in run.expect(1, "shown").output
