"""Choosing a cgroup v2 parent. Folders stand in for the hierarchy; tests/guest has the real thing."""

import os

import pytest

from pytest_isolate._linux.cgroups import discovery, parent, systemd
from pytest_isolate._linux.host import Mount
from pytest_isolate._model.errors import Unavailable
from pytest_isolate._model.results import Limits

USER = "user.slice/user-1000.slice/user@1000.service"


class Host:
    def __init__(self, top, monkeypatch):
        self.top, self.tried, self.scopes = top, [], []
        self.delegated, self.failing, self.has_bus, self.has_systemd = set(), set(), True, True
        monkeypatch.setattr(os, "geteuid", lambda: 4242)
        monkeypatch.setattr(parent, "open_tree", self._open)
        monkeypatch.setattr(systemd, "is_running", lambda: self.has_systemd)
        monkeypatch.setattr(systemd, "is_delegated", lambda unit, user: unit in self.delegated)
        monkeypatch.setattr(systemd, "start_scope", self._start_scope)
        monkeypatch.setattr(discovery, "positions", lambda: self.found)

    def enter(self, path):
        folder = self.top / path
        folder.mkdir(parents=True, exist_ok=True)
        for step in (folder, *folder.parents):
            if step.is_relative_to(self.top):
                (step / "cgroup.controllers").write_text("" if step.name == "main" else "memory pids")
        self.found = {discovery.UNIFIED: discovery.CgroupPosition(str(folder), str(self.top))}

    def _open(self, folder, may_move_processes):
        name = os.path.relpath(folder, self.top)
        self.tried.append(name)
        if name in self.failing:
            raise PermissionError(13, "Permission denied", folder)
        return name

    def _start_scope(self, name, user, bound_to, limits):
        if not self.has_bus:
            raise Unavailable("systemd does not answer")
        self.scopes.append((bound_to, limits))
        self.enter(f"{USER}/{name}")

    def choose(self, path, configured="auto"):
        self.enter(path)
        return discovery.open_tree(configured, self.found)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.mark.parametrize("below", ["", "/main", f"/{parent.LEAF}"])
def test_a_delegated_unit_is_the_parent(host, below):
    host.delegated.add("daemon.service")
    assert host.choose(f"{USER}/app.slice/daemon.service{below}") == f"{USER}/app.slice/daemon.service"
    assert host.scopes == []


def test_an_undelegated_unit_gets_a_scope_that_is_bound_to_it_and_has_its_limits(host):
    unit = f"{USER}/app.slice/daemon.service"
    host.enter(unit)
    (host.top / unit / "memory.max").write_text("1000000\n")
    (host.top / unit / "cpu.max").write_text("50000 100000\n")
    (host.top / USER / "pids.max").write_text("77\n")
    (host.top / USER / "memory.max").write_text("max\n")
    assert host.choose(unit).endswith(".scope")
    assert host.scopes == [("daemon.service", Limits(1000000, 77, 0.5))]
    assert len(host.tried) == 1


@pytest.mark.parametrize("path", ["user.slice/user-1000.slice/session-3.scope", f"{USER}/made-by-hand"])
def test_neither_a_login_session_nor_the_user_manager_is_ours_to_rearrange(host, path):
    host.delegated.add("user@1000.service")
    assert "pytest-isolate-" in host.choose(path)
    assert (len(host.tried), host.scopes[0][0]) == (1, None)


def test_a_parent_that_fails_its_proof_gives_way_to_a_scope_but_never_to_a_higher_cgroup(host):
    unit = f"{USER}/app.slice/daemon.service"
    host.delegated.add("daemon.service")
    host.failing.add(unit)
    scope = host.choose(unit)
    assert host.tried == [unit, scope]


def test_with_no_way_there_is_a_reason_and_a_remedy(host):
    host.has_bus = False
    with pytest.raises(
        Unavailable, match=r"ci\.service is not delegated, and systemd does not answer"
    ) as caught:
        host.choose("system.slice/ci.service")
    assert caught.value.remedy.startswith("sudo loginctl enable-linger ")


def test_a_container_uses_its_namespace_root_or_says_how_to_make_it_writable(host):
    host.has_systemd = False
    (host.top / "cgroup.type").write_text("domain")
    assert host.choose("") == "."
    host.failing.add(".")
    with pytest.raises(Unavailable, match="Permission denied") as caught:
        host.choose("")
    assert "docker run" in caught.value.remedy


def test_a_configured_parent_is_the_only_candidate(host):
    host.enter("mine")
    host.failing.add("mine")
    with pytest.raises(Unavailable, match="cannot use --isolate-cgroup="):
        host.choose("system.slice/ci.service", str(host.top / "mine"))
    assert (host.tried, host.scopes) == (["mine"], [])


def test_positions_follow_the_root_of_each_mount():
    mounts = [
        Mount("/docker/abc", "/cg/cpu", "cgroup", ["rw", "cpu", "cpuacct"]),
        Mount("/", "/cg/unified", "cgroup2", ["rw"]),
    ]
    found = discovery.positions(
        "3:cpu,cpuacct:/docker/abc/job\n2:memory:/elsewhere\n0::/a:b.service\n", mounts
    )
    assert {name: position.folder for name, position in found.items()} == {
        "cpu": "/cg/cpu/job",
        "cpuacct": "/cg/cpu/job",
        "": "/cg/unified/a:b.service",
    }
