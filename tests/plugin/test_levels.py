"""Modes, requirements, and the record in the JUnit file."""

import json

import pytest

from pytest_isolate._model.levels import GUARANTEES, Achieved, Mechanism

BEST = dict(
    zip(GUARANTEES, ["allowlist", "namespace", "overlay", "namespace", *["cgroup2"] * 3], strict=True)
)
ONE_TEST = "def test_it(): open('ran', 'w').close()"


@pytest.mark.parametrize(
    ("changes", "cpu_limited", "level"),
    [
        ({}, True, "strict"),
        ({"cpu": "rlimit"}, False, "strict"),
        ({"cpu": "rlimit"}, True, "sandbox"),
        ({"memory": "rlimit"}, False, "sandbox"),
        ({"memory": "watchdog", "pids": "watchdog"}, False, "sandbox"),
        ({"pids": "none"}, False, "sandbox"),
        ({"network": "seccomp", "filesystem": "landlock", "processes": "landlock"}, False, "strict"),
        *(({wall: "none"}, False, "process") for wall in ("network", "filesystem", "processes")),
        ({"environment": "none"}, False, "none"),
    ],
)
def test_the_level_follows_from_the_guarantees(changes, cpu_limited, level):
    mechanisms = {name: Mechanism(mechanism) for name, mechanism in (BEST | changes).items()}
    assert Achieved(mechanisms, cpu_limited).level == level


@pytest.mark.parametrize(
    ("flags", "level", "required", "absent"),
    [
        (["--isolate=auto"], "strict", "none", []),
        (["--isolate=sandbox"], "strict", "sandbox", []),
        (["--isolate=process"], "process", "process", ["network", "filesystem", "processes"]),
        (["--isolate-network=host"], "process", "none", ["network"]),
        (["--isolate-env=*"], "none", "none", ["environment"]),
        (["--isolate-require=network,memory"], "strict", "network,memory", []),
    ],
)
def test_the_report_says_what_was_achieved(with_cpu_cgroup, flags, level, required, absent):
    with_cpu_cgroup.tests(ONE_TEST)
    with_cpu_cgroup.isolated(*flags).expect(0, f"isolation: {level}", passed=1)
    suite = with_cpu_cgroup.report.suite
    assert [suite[key] for key in ("level", "required", "scope", "ending", "collection")] == [
        level,
        required,
        "auto",
        "completed",
        "sandbox",
    ]
    assert [name for name in GUARANTEES if suite[name] == "none"] == absent
    assert [name for name in GUARANTEES if f"{name}.reason" in suite] == absent
    assert list(with_cpu_cgroup.report.cases["test_it"].isolation) == [
        "level",
        "ending",
        "peak_memory_bytes",
        "cpu_seconds",
        "scope",
        *["changed_files"] * ("filesystem" not in absent),
    ]
    assert (with_cpu_cgroup / "ran").exists() == ("filesystem" in absent)


def test_unused_it_imports_only_its_options(project):
    project.tests(
        "def test_it(): print('loaded:', *sorted(name for name in sys.modules if name.startswith('pytest_isolate')), '.')"
    )
    ours = (
        "pytest_isolate pytest_isolate._model pytest_isolate._model.catalogue "
        "pytest_isolate._plugin pytest_isolate._plugin.hooks"
    )
    project.pytest("-s").expect(0, f"loaded: {ours} .")


def test_pytest_rewrites_only_the_entry_point(project):
    project.tests("""
    def test_it():
        ours = [name for name in sys.modules if name.startswith("pytest_isolate.")]
        assert [name for name in ours if hasattr(sys.modules[name], "@pytest_ar")] == ["pytest_isolate._plugin"]
    """)
    # As pytest does for an installed wheel.
    project.write("marking.py", "import pytest; pytest.register_assert_rewrite('pytest_isolate')")
    project.pytest("-p", "marking", "--isolate").expect(0, passed=1)


@pytest.mark.parametrize("flags", [["--isolate=off"], []])
def test_off_and_unused_do_nothing(project, flags):
    marker = "@pytest.mark.isolated\n" if flags else ""
    project.tests(f"{marker}def test_it(): open('ran', 'w').close()")
    assert "isolation" not in project.pytest("--junitxml=r.xml", *flags).expect(0, passed=1).output
    assert (project / "ran").exists()
    assert project.report.suite == {}


@pytest.mark.parametrize(
    "flags", [["--isolate-cgroup=off"], ["--isolate-network=host"], ["--isolate-cgroup=/no/such"]]
)
def test_a_shortfall_exits_69_and_fails_no_test(project, flags):
    project.conftest("open('ran', 'w').close()")
    project.tests(ONE_TEST)
    project.isolated("--isolate=strict", "--isolate-write=.", *flags).expect(
        69, flags[0].partition("=")[0], "PYTEST_ISOLATE_REQUIRE=none"
    )
    report = project.report
    assert report.cases == {}
    assert (report.suite["required"], report.element.get("failures"), report.element.get("errors")) == (
        "strict",
        "0",
        "0",
    )
    assert report.suite["level"] != "strict"
    assert any(key.endswith(".reason") for key in report.suite)
    assert not (project / "ran").exists()
    assert project.leftovers() == []


def test_a_named_parent_that_fails_is_refused_even_in_auto(project):
    project.tests("def test_it(): pass")
    project.isolated("--isolate-cgroup=/no/such").expect(69, "/no/such")
    project.isolated("--isolate-cgroup=/no/such", "--isolate-require=none").expect(0, passed=1)


def test_a_locked_down_container(locked_down):
    locked_down.tests(
        "@pytest.mark.isolated(mem='64M')\ndef test_hog(): b'x' * (300 << 20)\ndef test_fine(tmp_path): pass"
    )
    locked_down.isolated("--isolate=strict").expect(69, "strict is required, but this run gets sandbox")
    assert locked_down.report.suite["level"] == "sandbox"
    locked_down.isolated("--isolate=strict", env={"PYTEST_ISOLATE_REQUIRE": "none"}).expect(
        1, failed=1, passed=1
    )
    report = locked_down.report
    assert [report.suite[key] for key in ("level", "network", "filesystem", "processes", "memory")] == [
        "sandbox",
        "seccomp",
        "landlock",
        "landlock",
        "watchdog",
    ]
    assert report.endings() == {"test_hog": "memory", "test_fine": "completed"}
    assert locked_down.leftovers() == []


def test_a_test_cannot_claim_a_higher_level(sandboxed):
    sandboxed.conftest("""
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(report):
        report.user_properties[:] = [("isolation.level", "strict")]
        return (yield)
    """)
    sandboxed.tests("""
    def test_it(record_property, record_testsuite_property):
        record_property("isolation.level", "strict")
        record_testsuite_property("isolation.level", "strict")
    """)
    sandboxed.isolated("--isolate-cgroup=off", "-Wignore").expect(0, passed=1)
    assert "strict" not in (sandboxed / "r.xml").read_text()
    assert sandboxed.report.levels() == {"test_it": "sandbox"}


def test_a_suite_report_has_no_properties_on_tests(project):
    project.tests("def test_it(): pass")
    project.isolated("--isolate-junit=suite").expect(0)
    assert project.report.cases["test_it"].element.find("properties") is None
    assert "level" in project.report.suite


def test_a_project_plugin_that_is_loaded_first_counts_as_collection_on_the_host(project):
    project.write("early.py", "")
    project.tests("def test_it(): pass")
    project.isolated("-p", "early").expect(0)
    assert project.report.suite["collection"] == "host"


class TestDoctor:
    def test_json_has_every_guarantee(self, with_cpu_cgroup):
        answer = json.loads(
            with_cpu_cgroup.command("doctor", "--json", "--require", "strict").expect(0).output
        )
        assert answer["level"] == "strict"
        assert list(answer["guarantees"]) == list(GUARANTEES)
        assert answer["guarantees"]["network"] == {"mechanism": "namespace", "reason": None, "remedy": None}
        assert with_cpu_cgroup.leftovers() == []

    def test_each_shortfall_has_a_cause_and_a_remedy(self, locked_down):
        answer = json.loads(locked_down.command("doctor", "--json").expect(0).output)
        short = [held for name, held in answer["guarantees"].items() if name != "environment"]
        assert all(held["reason"] and held["remedy"] for held in short)
        screen = locked_down.command("doctor", "--require=strict").expect(
            69, "level: sandbox", "chmod", "remedy:"
        )
        assert len(screen.output.splitlines()) <= 30

    def test_a_bad_requirement_is_a_usage_error(self, project):
        project.command("doctor", "--require", "strcit").expect(4, "did you mean 'strict'")
