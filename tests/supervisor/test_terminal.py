"""On a real terminal: the debugger, Ctrl-C, Ctrl-Z, and what we print."""

import contextlib
import os
import pty
import select
import signal
import sys
import time

import psutil
import pytest
from helpers.harness import finish, wait_for

TAKE_TERMINAL = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execvp(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, project, *command):
        self._master, slave = pty.openpty()
        first = [sys.executable, "-c", TAKE_TERMINAL]
        self.process = project.start(*command, first=first, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.screen = ""
        self._seen = 0

    def expect(self, text):
        def has_appeared():
            with contextlib.suppress(OSError):
                while select.select([self._master], [], [], 0)[0]:
                    self.screen += os.read(self._master, 65536).decode(errors="replace")
            return text in self.screen[self._seen :]

        try:
            wait_for(has_appeared, 30)
        except AssertionError:
            pytest.fail(f"{text!r} did not appear in:\n{self.screen}")
        self._seen = self.screen.index(text, self._seen) + len(text)

    def type(self, text):
        os.write(self._master, text.encode())

    def close(self):
        os.close(self._master)
        self.process.kill()
        self.process.wait()


@pytest.fixture
def terminal(project):
    opened = []

    def open_one(*command):
        opened.append(Terminal(project, *command))
        return opened[-1]

    yield open_one
    for one in opened:
        one.close()


@pytest.mark.parametrize(
    ("body", "flags"),
    [("assert False", ["--isolate", "--pdb"]), ("breakpoint(); 0", ["--isolate"]), ("breakpoint(); 0", [])],
)
def test_the_debugger_works_and_stops_the_clock(project, terminal, body, flags):
    project.tests(
        f"@pytest.mark.isolated(timeout=2)\ndef test_it():\n    depth = 42\n    {body}\ndef test_next(): pass"
    )
    screen = terminal("pytest", *flags)
    screen.expect("(Pdb)")
    screen.type("import time; time.sleep(2.5); print(depth * 1001)\n")
    screen.expect("42042")
    screen.type("c\n")
    screen.expect("1 passed" if "--pdb" in flags else "2 passed")
    assert "Timeout" not in screen.screen


INTERRUPTED = """
    @pytest.fixture(scope="session")
    def wide():
        yield
        open("out/events", "a").write("wide ")
    @pytest.fixture
    def narrow(wide):
        yield
        time.sleep(0.3)
        open("out/events", "a").write("narrow ")
    def test_first(): pass
    @pytest.mark.isolated
    def test_interrupted(narrow):
        open("out/ready", "w").close()
        time.sleep(30)
    def test_never(): open("out/events", "a").write("never ")
"""


@pytest.mark.parametrize(
    "flags", [["--isolate"], ["--isolate", "--isolate-scope=module"], ["--isolate", "-s"], []]
)
def test_ctrl_c_tears_down_once_and_reports(project, terminal, flags):
    project.tests(INTERRUPTED)
    screen = terminal("pytest", "--isolate-write=out", "--junitxml=r.xml", *flags)
    wait_for((project / "out/ready").exists)
    screen.type("\x03")
    screen.expect("1 passed")
    assert screen.process.wait(30) == 2
    assert (project / "out/events").read_text() == "narrow wide "
    assert project.report.outcomes()["test_first"] == "passed"
    assert project.leftovers() == []


def test_ctrl_z_stops_the_test_and_its_clock(project, terminal):
    project.tests("""
    def test_it():
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
    """)
    screen = terminal("bash", "--norc", "-i")
    screen.type("pytest --isolate --isolate-write=out --isolate-timeout=5\n")
    wait_for((project / "out/ready").exists)
    screen.type("\x1a")
    screen.expect("Stopped")
    inside = [
        process for process in project.processes() if process.num_fds() > 8 and "bash" not in process.name()
    ]
    assert len(inside) >= 3
    wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in inside))
    screen.type("sleep 6; (sleep 0.5; touch out/go) & fg %1\n")
    screen.expect("1 passed")


def test_a_third_interrupt_ends_a_session_that_ignores_them(project):
    project.conftest(
        "signal.signal(signal.SIGINT, signal.SIG_IGN); open('out/ready', 'w').close(); time.sleep(60)"
    )
    process = project.start_pytest("--isolate", "--isolate-write=out")
    wait_for((project / "out/ready").exists)
    for _ in range(3):
        time.sleep(0.3)  # signals that are pending together count as one
        process.send_signal(signal.SIGINT)
    finish(process).expect(2, "the supervisor got SIGINT")


def test_a_test_cannot_type_into_the_callers_terminal(walled, terminal):
    walled.tests("""
    import fcntl, termios
    def test_it():
        try: fcntl.ioctl(0, termios.TIOCSTI, b"x")
        except OSError: print("result: blocked")
        else: print("result: typed")
    """)
    control = terminal("pytest", "-s")
    control.expect("passed")
    if "result: typed" not in control.screen:
        pytest.skip("needs a kernel that allows TIOCSTI")
    terminal("pytest", "-s", "--isolate").expect("result: blocked")


class TestWhatWePrint:
    def lines(self, project, *flags):
        output = project.pytest("--isolate", *flags, env={"COLUMNS": "80"}).output
        return [line for line in output.splitlines() if line.startswith(("isolation", "  "))]

    def test_a_clean_run_has_a_header_and_one_summary_line(self, with_cpu_cgroup):
        with_cpu_cgroup.tests("def test_it(): pass")
        header, summary = self.lines(with_cpu_cgroup)
        assert header.startswith("isolation: strict (allowlist, namespace, overlay, cgroup")
        assert len(header) <= 80
        assert summary == "isolation: 1 test at level strict; 1 had its own process"
        assert self.lines(with_cpu_cgroup, "-q") == []

    def test_a_shortfall_is_explained_and_is_one_line_when_quiet(self, sandboxed):
        sandboxed.tests("def test_it(): pass")
        assert any(
            "memory=watchdog" in line and "cgroups off" in line
            for line in self.lines(sandboxed, "--isolate-cgroup=off", "-v")
        )
        assert len(self.lines(sandboxed, "--isolate-cgroup=off", "-q")) == 1

    def test_a_green_run_in_a_container_has_one_summary_line(self, locked_down):
        locked_down.tests("def test_it(): pass")
        assert self.lines(locked_down)[1:] == [
            "isolation: 1 test at level sandbox; 1 had its own process; "
            "without namespaces or cgroups (see pytest-isolate doctor)"
        ]
        assert "No space left" not in locked_down.command("doctor").expect(0, "allows no more").output

    def test_verbose_names_the_heaviest_tests(self, project):
        project.tests("def test_light(): pass\ndef test_heavy(): b'x' * (80 << 20)")
        lines = self.lines(project, "-v")
        assert lines[lines.index("isolation: most memory") + 1].endswith("MiB  test_it.py::test_heavy")
        assert "isolation: most CPU" in lines

    def test_a_file_name_cannot_steer_the_terminal(self, sandboxed):
        sandboxed.tests("def test_it(): open('\\x1b[2Jname', 'w').close()")
        assert "\x1b" not in sandboxed.isolated().expect(0, "\\x1b[2Jname").output


@pytest.mark.parametrize("flags", [["--isolate"], ["--isolate", "--isolate-scope=session"], []])
def test_a_pause_longer_than_the_timeout_fails_no_test(project, flags):
    project.tests("""
    pytestmark = pytest.mark.isolated(timeout=2) if not os.environ.get("CI") else []
    def test_it():
        open("out/ready", "w").close()
        while not os.path.exists("out/go"): time.sleep(0.01)
    """)
    process = project.start_pytest(
        "--isolate-write=out", "--isolate-timeout=2", *flags, env={"CI": "1"} if flags else {}
    )
    wait_for((project / "out/ready").exists)
    everything = project.processes()
    for one in everything:
        one.send_signal(signal.SIGSTOP)
    time.sleep(3)
    for one in everything:
        one.send_signal(signal.SIGCONT)
    time.sleep(0.2)
    (project / "out/go").touch()
    finish(process).expect(0, passed=1)
