"""Hosts that we cannot run on here, simulated by a plugin that takes features away before we look."""

import pytest
from helpers.hosts import MACOS, NO_LANDLOCK, NO_MOUNTS, NO_NOTIFICATION, OLD_LANDLOCK, WINDOWS, on


def test_other_unix_gets_process(project):
    on(project, MACOS).tests("""
    def test_hidden(): assert "MADE_UP" not in os.environ
    def test_dies(): os.abort()
    @pytest.mark.isolated(timeout=1)
    def test_hangs(): subprocess.run(["sleep", "30"])
    """)
    project.isolated(env={"MADE_UP": "x"}).expect(1, "only Linux has", passed=1, failed=2)
    assert (project.report.suite["level"], project.report.suite["memory"]) == ("process", "none")
    assert project.leftovers() == []
    project.isolated("--isolate=sandbox").expect(69)


def test_windows_runs_at_none_with_a_reason(project):
    on(project, WINDOWS).tests("@pytest.mark.isolated(mem='1G')\ndef test_it(): pass")
    project.isolated().expect(0, "this platform has no fork", passed=1)
    assert project.report.suite["level"] == project.report.levels()["test_it"] == "none"
    project.pytest().expect(0, "this platform has no fork", passed=1)
    project.isolated("--isolate=process").expect(69, "PYTEST_ISOLATE_REQUIRE=none")
    assert (project.report.cases, project.report.suite["memory.reason"]) == ({}, "this platform has no fork")


def test_an_older_landlock_without_notification_still_guards_the_network_and_files(locked_down):
    on(locked_down, OLD_LANDLOCK + NO_NOTIFICATION).tests("""
    import socket
    @pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
    def test_sockets(family):
        with pytest.raises(PermissionError): socket.socket(family)
    def test_pairs_still_work(): socket.socketpair()
    def test_files():
        with pytest.raises(PermissionError): open("scribble", "w")
        with pytest.raises(PermissionError): os.truncate("pytest.ini", 0)
    """)
    locked_down.isolated("--isolate-require=network,filesystem").expect(
        0, "Linux 6.12", "ptrace_scope is 2, so tests cannot use loopback or Unix sockets", passed=4
    )
    assert [locked_down.report.suite[key] for key in ("level", "processes")] == ["process", "none"]
    locked_down.isolated("--isolate-require=network,filesystem", "-p", "xdist.plugin", "-n1").expect(
        0, passed=4
    )
    locked_down.isolated("--isolate=sandbox").expect(69)


def test_without_landlock_the_network_is_still_guarded(locked_down):
    on(locked_down, NO_LANDLOCK).tests("def test_it(): pass")
    locked_down.isolated().expect(0, "Landlock is unavailable")
    assert [locked_down.report.suite[key] for key in ("network", "filesystem")] == ["seccomp", "none"]


@pytest.mark.usefixtures("locked_down")
def test_namespaces_that_allow_no_mounts_fall_back_and_keep_the_cgroup(strict):
    strict.prefix = []
    on(strict, NO_MOUNTS).tests("@pytest.mark.isolated(mem='64M')\ndef test_hog(): b'x' * (200 << 20)")
    strict.isolated("--isolate=strict").expect(1, "mount: Permission denied", "limit of 64 MiB", failed=1)
    assert strict.report.suite["filesystem"] == "landlock"
    assert strict.leftovers() == []


def test_a_cpu_limit_without_the_cpu_controller_is_not_strict(strict):
    on(
        strict,
        """
    from pytest_isolate._model.errors import Unavailable
    from pytest_isolate._linux.cgroups import discovery
    real = discovery.open_tree
    def without_cpu(*arguments):
        tree = real(*arguments)
        if "cpu" in tree.root.folders:
            tree.root.folders["unused"] = tree.root.folders.pop("cpu")
        tree.missing["cpu"] = Unavailable("no cpu controller")
        return tree
    discovery.open_tree = without_cpu
    """,
    ).tests("def test_free(): pass\n@pytest.mark.isolated(cpu=1)\ndef test_limited(): pass")
    strict.isolated().expect(0, passed=2)
    assert (strict.report.suite["level"], *strict.report.levels().values()) == (
        "sandbox",
        "strict",
        "sandbox",
    )
    strict.isolated("--isolate=strict").expect(69, "test_limited gets sandbox")
    assert strict.report.cases == {}
    strict.isolated("--isolate=strict", "-p", "xdist.plugin", "-n1").expect(69, "test_limited gets sandbox")
    assert "failure" not in strict.report.outcomes().values()
    strict.isolated("--isolate=strict", "-k", "free").expect(0)
