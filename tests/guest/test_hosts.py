"""Real systemd, cgroup v2 and Docker. Slow, and run by `tox -e guest` rather than with the other tests."""

import io
import json
import os
import shutil

import pytest
from guest import machine
from helpers.harness import Report

STRICT_PLACES = [
    "delegated_user_service",
    "delegate_subgroup",
    "undelegated_user_service",
    "login_session",
    "delegated_system_service",
    "root_service",
    "concurrent_runs",
    "configured_parent",
    "with_swap",
    "in_the_session",
    "private_workers",
]
SCOPES = ["alone_in_a_user_scope", "alone_in_a_system_scope"]
CONTAINERS = ["docker_as_root", "docker_as_a_user", "docker_with_yama"]
SCENARIOS = [
    *STRICT_PLACES,
    *SCOPES,
    *("its_scope_is_stopped", "refused_at_the_ceiling", "refused_at_import", "temp_on_tmpfs"),
    *("without_user_namespaces", "without_delegation_or_bus"),
    *("system_service_filter", "hardened_filter", "after_the_filters_remedy"),
    # These change the guest, so they come last.
    *CONTAINERS,
    "after_the_remedy",
]
SAVED = "pytest-saved-of-"  # in the temp folder, what `apply` would put in place
ENDINGS = {"test_hog": "memory", "test_forks": "pids", "test_modest": "completed"}


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def records(release, tmp_path_factory):
    missing = [tool for tool in machine.TOOLS if not shutil.which(tool)] + ["root"] * (os.geteuid() != 0)
    if missing:
        pytest.skip(f"building a guest needs {', '.join(missing)}")
    return machine.play(release, SCENARIOS, tmp_path_factory.mktemp(release))


def report(record, name="r.xml"):
    assert name in record["files"], record["output"]
    return Report(io.StringIO(record["files"][name]))


def recorded(record, endings=ENDINGS, status=1):
    """The suite's properties, after checking what every scenario has in common."""
    assert record["status"] == status, record["output"]
    assert report(record).endings() == endings, record["output"]
    assert record["left"] == []
    return report(record).suite


@pytest.mark.parametrize("place", [*STRICT_PLACES, *SCOPES, "after_the_remedy"])
def test_strict_kills_a_hog_that_tries_to_raise_its_limit(records, place):
    suite = recorded(records[place])
    assert (suite["level"], suite["memory"], suite["pids"]) == ("strict", "cgroup2", "cgroup2")


@pytest.mark.parametrize("place", sorted(set(STRICT_PLACES) - {"configured_parent"}))
def test_the_callers_cgroup_is_left_as_it_was(records, place):
    files = records[place]["files"]
    assert files["after"] == files["before"]


def test_moving_the_daemon_is_announced(records):
    assert "moved " in records["delegated_user_service"]["output"]


def test_a_concurrent_run_is_strict_too(records):
    assert '"isolation.level" value="strict"' in records["concurrent_runs"]["files"]["other.xml"]


def test_a_missing_cpu_controller_costs_nothing_else(records):
    suite = recorded(records["configured_parent"])
    assert (suite["level"], suite["cpu"]) == ("strict", "rlimit")
    assert "cpu controller" in suite["cpu.reason"]


def test_signals_are_held_by_seccomp_until_landlock_can(records, release):
    suite = recorded(records["without_user_namespaces"])
    assert (suite["network"], suite["filesystem"], suite["memory"]) == ("seccomp", "landlock", "cgroup2")
    expected = {"bookworm": ("strict", "seccomp"), "trixie": ("strict", "landlock")}[release]
    assert (suite["level"], suite["processes"]) == expected


def test_a_service_with_no_way_to_a_cgroup_falls_back_to_the_watchdog(records):
    record = records["without_delegation_or_bus"]
    suite = recorded(record)
    assert (suite["level"], suite["memory"]) == ("sandbox", "watchdog")
    assert json.loads(record["files"]["doctor.json"])["level"] == "sandbox"


def test_limits_hold_for_tests_that_share_the_session(records):
    assert set(report(records["in_the_session"]).scopes().values()) == {"session"}


def test_a_filter_that_kills_costs_only_what_it_forbids(records, release):
    endings = {"test_forks": "pids", "test_modest": "completed"}
    # Later releases of systemd count seccomp and Landlock as part of every service.
    within_a_service = {"bookworm": ("process", "none"), "trixie": ("strict", "landlock")}[release]
    for scenario, expected in {
        "system_service_filter": within_a_service,
        "hardened_filter": ("strict", "landlock"),
        "after_the_filters_remedy": ("strict", "overlay"),
    }.items():
        suite = recorded(records[scenario], endings)
        assert (suite["level"], suite["filesystem"], suite["memory"]) == (*expected, "cgroup2"), scenario
        assert "overlay" in expected or "SystemCallFilter=" in suite["filesystem.reason"]


def test_stopping_the_callers_scope_ends_the_run(records):
    record = records["its_scope_is_stopped"]
    assert (record["status"], record["left"]) == (2, []), record["output"]
    assert "SIGTERM" in record["output"]


def test_a_fork_refused_at_the_ceiling_fails_the_test_that_tried_it(records):
    endings = {"test_before": "completed", "test_forks": "pids", "test_after": "completed"}
    assert recorded(records["refused_at_the_ceiling"], endings)["ending"] == "completed"
    assert report(records["refused_at_import"]).suite["ending"] == "pids"


def test_a_folder_of_the_project_can_be_removed_with_the_temp_folder_on_tmpfs(records):
    record = records["temp_on_tmpfs"]
    assert recorded(record, {"test_removes": "completed"}, status=0)["filesystem"] == "overlay"
    listed = [name for name in record["files"]["listing"].split() if not name.startswith(SAVED)]
    assert listed == ["/scratch:", "tree/branch:", "leaf"]


@pytest.mark.parametrize("container", CONTAINERS)
class TestDocker:
    def outcomes(self, record, file, name="r.xml"):
        cases = report(record, name).cases.items()
        return {name: case.outcome for name, case in cases if case.element.get("classname") == file}

    def test_the_default_profiles_give_the_level_sandbox(self, records, container):
        record = records[container]
        assert "docker-default (enforce)" in record["files"]["confinement"]
        assert "Seccomp:\t2" in record["files"]["confinement"]
        suite = report(record).suite
        assert [suite[key] for key in ("level", "memory", "pids")] == ["sandbox", "watchdog", "watchdog"]

    def test_every_escape_fails_that_works_without_isolation(self, records, container):
        record = records[container]
        control = self.outcomes(record, "test_escapes", "control.xml")
        if container == "docker_with_yama":
            control["test_tracing"] = "passed"  # Yama refuses it anyway
        assert list(control.values()) == ["passed"] * 14, record["output"]
        assert self.outcomes(record, "test_escapes") == dict.fromkeys(control, "failure"), record["output"]

    def test_ordinary_tests_pass_and_leave_nothing(self, records, container):
        record = records[container]
        outcomes = self.outcomes(record, "test_ordinary")
        assert outcomes.pop("test_changes_what_was_there") == "failure"  # as it swallows the refusals
        assert list(outcomes.values()) == ["passed"] * 11, record["output"]
        changes = json.loads(record["files"]["changes.json"])
        assert [path for path in changes["isolated"] if not path.startswith(f"/tmp/{SAVED}")] == []
        marks = {"data.txt", "long.txt", "/tmp/older.txt", "made/b", "/dev/shm/made/b", "a daemon"}
        assert marks <= set(changes["control"])

    def test_limits_hold(self, records, container):
        record = records[container]
        endings = report(record).endings()
        assert (endings["test_forks"], endings["test_hog"]) == ("pids", "memory")
        assert set(self.outcomes(record, "test_limits", "control.xml").values()) == {"passed"}
