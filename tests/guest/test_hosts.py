"""Real systemd hosts on cgroup v2. Slow, and run by `tox -e guest` rather than with the other tests."""

import json
import os
import shutil
from xml.etree import ElementTree

import machine
import pytest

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
]
# The remedy changes the guest, so it comes last.
SCENARIOS = [*STRICT_PLACES, "without_user_namespaces", "without_delegation_or_bus", "after_the_remedy"]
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


def recorded(record):
    """The suite's properties, after checking what every scenario has in common."""
    assert record["status"] == 1, record["output"]
    suite = ElementTree.fromstring(record["files"]["r.xml"]).find("testsuite")
    endings = {
        case.get("name"): case.find("properties/property[@name='isolation.ending']").get("value")
        for case in suite.iter("testcase")
    }
    assert endings == ENDINGS, record["output"]
    assert record["left"] == []
    return {
        entry.get("name").removeprefix("isolation."): entry.get("value") for entry in suite.find("properties")
    }


@pytest.mark.parametrize("place", [*STRICT_PLACES, "after_the_remedy"])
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


def test_landlock_holds_signals_only_from_linux_6_12(records, release):
    suite = recorded(records["without_user_namespaces"])
    assert (suite["network"], suite["filesystem"], suite["memory"]) == ("seccomp", "landlock", "cgroup2")
    expected = {"bookworm": ("process", "none"), "trixie": ("strict", "landlock")}[release]
    assert (suite["level"], suite["processes"]) == expected


def test_a_service_with_no_way_to_a_cgroup_falls_back_to_rlimits(records):
    record = records["without_delegation_or_bus"]
    suite = recorded(record)
    assert (suite["level"], suite["memory"]) == ("sandbox", "rlimit")
    assert json.loads(record["files"]["doctor.json"])["level"] == "sandbox"
