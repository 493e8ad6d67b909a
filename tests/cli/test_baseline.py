"""The ratchet: `baseline` accepts what a suite touches today, and --isolate-fail-on fails only what is new."""

import json
import random
import socket
import string

import pytest
from helpers.harness import STORED_REPORTS

from pytest_isolate._cli import main
from pytest_isolate._model import accepted

FAIL_ON = "--isolate-fail-on=files,network,processes"
SUITE = """
    import pathlib, socket, tempfile, uuid
    open("at-import.log", "a").write("x")
    @pytest.fixture(scope="session")
    def index(): open(f"index-{os.getpid()}.db", "w").close()
    @pytest.fixture(scope="module")
    def probe(): socket.socket().connect_ex(("127.0.0.1", int(os.environ["PORT"])))
    @pytest.mark.parametrize("name", ["a #1", "b in c"])
    def test_files(index, name):
        tempfile.mkstemp(dir=".", suffix=".csv"), open(f"{uuid.uuid4()}.json", "w"), open(name, "w")
        (pathlib.Path.home() / ".apprc").write_text(str(time.time()))
    def test_many():
        os.mkdir("out")
        for number in range(150): open(f"out/{number}", "w").close()
    def test_network(probe): socket.socket().connect_ex(("127.0.0.1", int(os.environ["PORT"])))
    def test_process(tmp_path):
        (tmp_path / "wait.sh").write_text("sleep 9; :")
        subprocess.Popen(["sh", tmp_path / "wait.sh", str(os.getpid())])
    def test_clean(): pass
"""


def test_a_baseline_lets_old_offenders_pass_and_fails_new_ones(walled, server):
    def run(*flags):
        port = server(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
        return walled.isolated(f"--isolate-env=PORT={port}", "--isolate-json=r.json", *flags)

    walled.tests(SUITE)
    run(FAIL_ON).expect(1, "importing test_it.py changed at-import.log, which", failed=5, passed=1)
    assert walled.report.outcomes()["the session fixture 'index'"] == "error"
    baseline = walled.command("baseline", "r.json").expect(0).output
    walled.write("accepted.txt", baseline)
    ratchet = (FAIL_ON, "--isolate-accept=@accepted.txt")
    green = run(*ratchet, "-pxdist", "-n2").expect(0, passed=6)
    assert not any(word in green.output for word in ("tests touched", "discarded", "no longer needed")), (
        green.output
    )
    assert walled.command("baseline", "r.json").output == baseline  # what is accepted stays in the reports

    walled.tests(
        SUITE.replace("def test_network", "def network") + "    def test_new(): open('a #1', 'a').write('x')"
    )
    new = run(*ratchet).expect(1, "test_new changed a #1", failed=1, passed=5)
    assert [line.partition("this run: ")[2] for line in new.output.splitlines() if "no longer" in line] == [
        "network:localhost:* in test_it.py::test_network",
    ]
    assert "no longer" not in run(*ratchet, "-kclean").expect(0).output


@pytest.fixture
def baseline(tmp_path, capsys):
    def of(key, *names, nodeid="test_it.py::test_it"):
        result = json.loads((STORED_REPORTS / "format-1-passed.json").read_text())
        result["tests"] = [result["tests"][0] | {"id": nodeid, key: names}]
        (tmp_path / "r.json").write_text(json.dumps(result | {"changed_files": []}), encoding="utf-8-sig")
        assert main.main(["baseline", str(tmp_path / "r.json")]) == 0
        (tmp_path / "entries").write_text(capsys.readouterr().out)
        return accepted.read(tmp_path / "entries")

    return of


@pytest.mark.parametrize(
    ("key", "names", "glob"),
    [
        ("changed_files", ["settings.json"], "settings.json"),
        ("changed_files", ["run/worker_7.pid", "run/worker_12345.pid"], "run/worker_*.pid"),
        ("changed_files", ["log-2026-01-02_10:11:12.5.txt"], "log-*.txt"),
        ("changed_files", ["tmpabcdefgh/x", "tmp_1b2c3d4/x"], "tmp*/x"),
        ("changed_files", ["job_a1_c3d4e.csv", "job_xkqzvwpt.csv"], "job_*.csv"),
        ("changed_files", ["db_gw0.sqlite", "db_master.sqlite"], "db_*.sqlite"),
        ("changed_files", ["cache/3f2a9c1e.bin"], "cache/*.bin"),
        ("changed_files", [".coverage.a.pid7.XdG4tabx.HEgnh", ".coverage.a.pid9.Xabcx"], ".coverage.a.pid*"),
        ("changed_files", ["out/vTbQkRw3.png", "out/a9bcDefg.png"], "out/*.png"),
        ("changed_files", ["a[b]*\n"], "a[[]b][*]?"),
        ("refused_connections", ["127.0.0.1:41234", "[::1]:50000"], "localhost:*"),
        ("refused_connections", ["s3.example.com:443"], "s3.example.com:443"),
        ("refused_connections", ["10.0.0.8:53 (UDP)"], "10.0.0.8:53"),
        ("leaked_processes", ["sh /tmp/pytest-of-a/pytest-3/t0/s.sh 7", "sh /srv/s.sh 41"], "sh */s.sh *"),
    ],
)
def test_an_entry_holds_nothing_of_one_run(baseline, key, names, glob):
    (entry,) = baseline(key, *names)
    assert entry[1:] == (glob, "test_it.py::test_it")
    assert all(accepted.Accepted([entry], "/app").covers(entry.kind, one, entry.nodeid) for one in names)


def test_nearly_every_temp_name_with_a_prefix_of_its_own_is_seen_for_one(baseline):
    letters, chance = string.ascii_lowercase + string.digits + "_", random.Random(1)
    names = ["job-" + "".join(chance.choices(letters, k=8)) for _ in range(100)]
    assert len(baseline("changed_files", *names)) <= 5


@pytest.mark.parametrize(
    ("nodeid", "node"),
    [
        ("a.py::test[1]@group", "a.py::test"),
        ("a.py::TestB::test_c", "a.py::TestB"),
        ("a.txt::x #1", "a.txt"),
        ("/a.py::test", "."),
    ],
)
def test_an_entry_is_for_a_node_that_outlasts_the_run_and_can_be_written(baseline, nodeid, node):
    assert baseline("changed_files", "x", nodeid=nodeid) == [("file", "x", node)]


def test_stored_results_are_read_and_other_files_are_refused(capsys):
    assert {main.main(["baseline", str(path)]) for path in STORED_REPORTS.glob("*.json")} == {0}
    for path in ("/dev/zero", STORED_REPORTS / "format-1-strict.xml", "absent.json"):
        assert main.main(["baseline", str(path)]) == 4
        assert str(path) in capsys.readouterr().err
