"""One rule says what is secret, wherever tests can look, and git goes on working."""

import json
import re
import shutil
import subprocess

import pytest

from pytest_isolate._sandbox.files import git_config, git_queries, secrets

GIT = ("git", "-c", "user.name=Someone", "-c", "user.email=someone@example.com")
SECRETS = """
    .netrc .npmrc .pypirc .aws/credentials prod.env .env-staging deploy/.docker/config.json .ssh/key
    .streamlit/secrets.toml gha-creds-0123.json infra/terraform.tfstate
""".split()  # noqa: SIM905
CI_CONFIG = """
[http "https://example.com/"]
\textraheader = AUTHORIZATION: basic made-up
[remote "origin"]
\turl = https://ci:made-up@example.com/secret-santa.git
[branch "rotate-token"]
\tmerge = refs/heads/rotate-token
[include]
\tpath = {included}
"""
READER = """
    import json
    def test_reads():
        found = {{}}
        for path in {paths!r}:
            try:
                found[path] = open(path).read()
            except OSError:
                found[path] = ""
        print("FOUND", json.dumps(found))
"""


def git(project, *commands, cwd=None):
    for command in commands:
        project.run(*GIT, *command.split(), cwd=cwd or project.path).expect(0)


def readable(project, paths, *command, **keywords):
    """Those of the paths in which a test finds the made-up secret."""
    project.tests(READER.format(paths=[*map(str, paths)]), "test_reads.py")
    run = project.run(*command, "-s", "test_reads.py", **keywords).expect(0, passed=1)
    return {
        path for path, text in json.loads(re.search("FOUND (.*)", run.output)[1]).items() if "made-up" in text
    }


def test_files_of_every_kind_are_hidden_unless_git_tracks_them(walled):
    tracked = [".env.test", "data/.aws/config", "data/one.env"]
    harmless = [".env.example", "example.env", ".flaskenv", ".docker/Dockerfile", ".env/pyvenv.cfg"]
    for name in tracked:
        walled.write(name, "made-up")
    git(walled, "init -q", "add .")
    beside = walled.home / "shared"
    hidden = [*SECRETS, "data/.aws/credentials", str(beside / "deep/.npmrc"), ".env.link"]
    for name in (*hidden[:-1], *harmless):
        walled.write(name, "made-up")
    (walled / ".env.link").symlink_to("prod.env")
    git(walled, "add .env.link")
    every, flag = [*tracked, *harmless, *hidden], f"--isolate-read={beside}"
    assert readable(walled, every, "pytest") == {*every}
    assert readable(walled, every, "pytest", "--isolate", flag, "--isolate-read=.ssh") == {
        *tracked,
        *harmless,
        ".ssh/key",
    }
    assert readable(walled, every, "pytest-isolate", "run", flag, "--", "pytest") == {*harmless}


def test_git_works_without_the_token_that_ci_left(walled):
    git(walled, "init -q", "add .", "commit -qm First", "init -q vendor/library")
    included = walled.write("ci/credentials.config", "[http]\n\textraheader = AUTHORIZATION: basic made-up\n")
    for config in (".git/config", "vendor/library/.git/config"):
        with open(walled / config, "a") as file:
            file.write(CI_CONFIG.format(included=included))
    others = [".git/credentials", ".git/logs/HEAD", ".git/logs/refs/heads/other"]
    for name in others:
        walled.write(name, "pull https://ci:made-up@example.com/x\n")
    paths = [".git/config", "vendor/library/.git/config", str(included), *others]
    assert readable(walled, paths, "pytest") == {*paths}
    assert not readable(walled, paths, "pytest", "--isolate")
    assert readable(walled, paths, "pytest-isolate", "run", "--", "pytest") <= {str(included)}
    walled.tests("""
        def test_git():
            def git(command): return subprocess.check_output(["git", *command.split()], text=True).strip()
            assert git("log --format=%s") == "First" and not git("status -suno")
            assert git("remote get-url origin") == "https://example.com/secret-santa.git"
            assert git("config branch.rotate-token.merge") and "made-up" not in git("config --list")
    """)
    assert "hidden" not in walled.isolated("test_it.py").expect(0, passed=1).output


def test_the_rest_of_a_monorepo_is_readable(walled):
    top = walled.home / "repository"
    walled.path = top / "packages/one"
    walled.write("pytest.ini", "[pytest]\n")
    walled.write("../../.gitignore", "local*\nbuild\nreports\n_version.py\n__pycache__\n")
    tracked = ["../../schema.json", "../../.env.test", "../two/data/a.txt"]
    for name in tracked:
        walled.write(name, "made-up")
    git(walled, "init -q", "add .", "commit -qm First", cwd=top)
    tracked.append(str(walled.write("../../vendor/.env.test", "made-up")))
    walled.write("../../vendor/.gitignore", "private\n")
    git(walled, "init -q", "add .", "remote add origin https://made-up@example.com", cwd=top / "vendor")
    shown = [*tracked, "../../new/file", "../two/_version.py", "../../build/bin/tool", "local.txt"]
    hidden = ["local.yml", "local/key", "new/local.txt", "new/.npmrc", ".env", "build/key", ".git/notes"]
    hidden = [f"../../{name}" for name in (*hidden, "reports/old", "vendor/private")] + [
        "../two/.env",
        "../../../beside",
    ]
    for name in (*shown, *hidden):
        walled.write(name, "made-up")
    walled.environment["PYTHONPATH"] = str(top / "packages/two")
    walled.environment["PATH"] += f":{top}/build/bin"
    every = [*shown, *hidden, "../../vendor/.git/config"]
    assert readable(walled, every, "pytest", "--isolate", "--junitxml=../../reports/r.xml") == {*shown}
    assert (top / "reports/r.xml").exists()
    assert "../../schema.json" not in readable(walled, every, "pytest-isolate", "run", "--", "pytest")
    walled.tests("""
        @pytest.mark.isolated
        def test_git():
            assert open("../../schema.json").read() and not open("../../local.yml").read()
            assert not subprocess.check_output(["git", "status", "-suno"])
    """)
    walled.pytest("test_it.py").expect(0, passed=1)


def test_another_programs_command_line_is_hidden(walled):
    with subprocess.Popen(["sh", "-c", "read line", "made-up"], stdin=subprocess.PIPE) as outsider:
        paths = [f"/proc/{outsider.pid}/cmdline", f"/proc/{outsider.pid}/task/{outsider.pid}/cmdline"]
        assert readable(walled, paths, "pytest") == {*paths}
        own = "/proc/self/cmdline"
        assert readable(walled, [*paths, own], "pytest", "--isolate", "-k", "not made-up") == {own}


def test_ancestors_outside_keep_their_names(locked_down):
    locked_down.tests("""
    import psutil
    def test_it():
        commands = [one.cmdline() for one in psutil.Process().parents()]
        assert ["bwrap"] in commands and all(commands[: commands.index(["bwrap"])])
    """)
    locked_down.isolated().expect(0, passed=1)


@pytest.mark.parametrize("top", ["home", "."])
def test_a_repository_of_the_home_folder_or_above_shows_nothing(sandboxed, top):
    sandboxed.path = sandboxed.home / "project" if top == "home" else sandboxed.path
    sandboxed.write("pytest.ini", "[pytest]\n")
    paths = [sandboxed.write(sandboxed.home / "notes", "made-up"), sandboxed.write("../other", "made-up")]
    git(sandboxed, "init -q", "add .", cwd=sandboxed.base / top)
    assert not readable(sandboxed, paths, "pytest", "--isolate")


@pytest.mark.parametrize("is_partial", [False, True])
def test_asking_git_runs_nothing_that_its_config_names(project, is_partial):
    canary, top = project.base / "ran", str(project.path)
    program = project.write("../program", f"#!/bin/sh\ntouch {canary}\nexit 1\n")
    program.chmod(0o755)
    project.write("far/away/file", "")
    project.write(".gitattributes", "* filter=one\n")
    git(project, "init -q", "add .", "commit -qm First")
    if is_partial:  # a sparse index whose tree is missing makes git fetch it
        git(project, "sparse-checkout set --cone --sparse-index near")
        shutil.rmtree(project / ".git/objects")
        (project / ".git/objects").mkdir()
        settings = "remote.origin.promisor true", "remote.origin.url .", f"remote.origin.uploadpack {program}"
    else:
        keys = ("core.fsmonitor", "core.pager", "pager.ls-files", "pager.config", "filter.one.clean")
        settings = [f"{key} {program}" for key in keys]
    git(project, *(f"config {setting}" for setting in settings))
    git_queries.forget()
    found = git_queries.tracked(top, (f"{top}/pytest.ini", f"{top}/far/away/file"))
    git_queries.ignored(top), git_queries.untracked(top), git_queries.personal_config(top)
    assert not canary.exists() and (is_partial or len(found) == 2)
    project.run("git", "ls-files", "--others", "--cached")
    assert canary.exists()


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (
            '[url "https://made-up@example.com/"]\ninsteadOf = a:\n',
            '[url "https://example.com/"]\ninsteadOf = a:\n',
        ),
        (
            "\ufeff[http] extraHeader = made\\\r\n-up\r\n[core]\r\nbare = false",
            "[http]\n[core]\nbare = false",
        ),
        ("[http]\nproxy = me:made-up@proxy:3128\n# old token: made-up\n", "[http]\n\n\n"),
        (
            '[credential]\nhelper = "!echo password=made-up"\n[github]\ntoken = made-up',
            "[credential]\n\n[github]\n\n",
        ),
        (
            '[remote "a"]\nurl = https://example.com/x?key=made-up\n',
            '[remote "a"]\nurl = https://example.com/x\n',
        ),
        ("[include]\npath = /etc/passwd\n", "[include]\n\n"),
        ('[remote "tokens"]\nurl = ssh://git@example.com/passwords\nurl = git@example.com:a/secret\n', None),
    ],
)
def test_what_is_left_of_a_config(tmp_path, text, left):
    (tmp_path / "config").write_bytes(text.encode())
    assert [*git_config.cleaned(f"{tmp_path}/config", lambda _: False)] == [(f"{tmp_path}/config", left)]


def test_tracked_files_are_known_where_git_is_not_installed(project, monkeypatch):
    paths = [str(project.write(name, "")) for name in ("api/.env.test", ".env.test", "api/.env")]
    git(project, "init -q", "add api/.env.test")
    monkeypatch.setenv("PATH", str(project.home))
    assert git_queries.tracked(str(project.path), tuple(paths)) == {paths[0]}
    assert git_queries.ignored(str(project.path)) is None


def test_the_search_of_another_folder_is_bounded(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in (".env", "deep/.env"):
        (tmp_path / name).touch()
    assert len([*secrets.search(str(tmp_path))]) == 2
    assert [*secrets.search(str(tmp_path), max_entries=2)] == [f"{tmp_path}/.env"]
