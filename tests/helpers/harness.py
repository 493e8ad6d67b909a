"""A throwaway project, and real pytest processes run in it."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

MIB = 2**20
ROOT = Path(__file__).parents[2]
STORED_REPORTS = ROOT / "tests/reports"
COMMAND = str(Path(sys.executable).with_name("pytest-isolate"))
# No namespaces and no cgroups, as in a default Docker container.
LOCKED_DOWN = [
    "bwrap",
    "--dev-bind",
    "/",
    "/",
    "--ro-bind",
    "/sys",
    "/sys",
    "--unshare-user",
    "--disable-userns",
    "--uid",
    "1000",
    "--gid",
    "1000",
]
PATIENCE_SECONDS = 120


class Case(NamedTuple):
    outcome: str
    text: str
    isolation: dict
    element: ElementTree.Element


def ours(element):
    pairs = ((entry.get("name"), entry.get("value")) for entry in element.findall("properties/property"))
    return {name.removeprefix("isolation."): value for name, value in pairs if name.startswith("isolation.")}


class Report:
    def __init__(self, path):
        self.element = ElementTree.parse(path).find("testsuite")
        self.suite = ours(self.element)
        self.cases = {}
        for case in self.element.iter("testcase"):
            parts = [part for part in case if part.tag in ("failure", "error", "skipped")]
            text = "\n".join(f"{part.get('message')}\n{part.text}" for part in parts)
            self.cases[case.get("name")] = Case(parts[0].tag if parts else "passed", text, ours(case), case)

    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}

    def endings(self):
        return {name: case.isolation.get("ending") for name, case in self.cases.items()}

    def scopes(self):
        return {name: case.isolation.get("scope") for name, case in self.cases.items()}

    def levels(self):
        return {name: case.isolation.get("level") for name, case in self.cases.items()}


class Run(NamedTuple):
    status: int
    output: str

    @property
    def counts(self):
        (summary,) = re.findall(r"^=* ?((?:\d+ [\w ]+(?:, )?)+|no tests ran) in [\d.]+s", self.output, re.M)
        return {word.removesuffix("s"): int(number) for number, word in re.findall(r"(\d+) (\w+)", summary)}

    def expect(self, status, *texts, **counts):
        __tracebackhide__ = True
        assert self.status == status, self.output
        assert status == 3 or "INTERNALERROR" not in self.output, self.output
        for text in texts:
            assert text in self.output, self.output
        if counts:
            assert self.counts == counts, self.output
        return self


class Project:
    """`prefix` is put before every command, to run it on a poorer host."""

    def __init__(self, base):
        self.base = base
        self.path, self.home, self.temp = (base / name for name in ("project", "home", "temp"))
        for folder in (self.path, self.home, self.temp):
            folder.mkdir(parents=True)
        self.prefix = []
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(self.temp),
            "LANG": "C.UTF-8",
            "COLUMNS": "200",
            # The test environment holds many plugins. A test names those that it is about.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "pytest_isolate._plugin",
        }
        self.environment |= {name: os.environ[name] for name in ("XDG_RUNTIME_DIR",) if name in os.environ}
        self.write("pytest.ini", "[pytest]\n")

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def tests(self, text, name="test_it.py"):
        return self.write(name, "import os, signal, subprocess, sys, time, pytest\n" + textwrap.dedent(text))

    def conftest(self, text):
        return self.tests(text, "conftest.py")

    def load_installed_plugins(self):
        del self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"], self.environment["PYTEST_PLUGINS"]

    def start(self, *command, env=None, first=(), **keywords):
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "cwd": self.path,
        }
        return subprocess.Popen(
            [*first, *self.prefix, *map(str, command)],
            env=self.environment | (env or {}),
            start_new_session=True,
            text=True,
            errors="replace",
            **defaults | keywords,
        )

    def start_pytest(self, *arguments, **keywords):
        return self.start(sys.executable, "-m", "pytest", *arguments, **keywords)

    def run(self, *command, **keywords):
        return finish(self.start(*command, **keywords))

    def pytest(self, *arguments, **keywords):
        return finish(self.start_pytest(*arguments, **keywords))

    def isolated(self, *arguments, **keywords):
        return self.pytest("--isolate", "--junitxml=r.xml", *arguments, **keywords)

    def command(self, *arguments, **keywords):
        return self.run(COMMAND, *arguments, **keywords)

    @property
    def report(self):
        return Report(self / "r.xml")

    def processes(self):
        """Everything that a run starts works in the project, and no one else does."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):  # its folder may be too deep to name
                if process.cwd().startswith(str(self.base)) and process.pid != os.getpid():
                    found.append(process)
        return found

    def leftovers(self):
        mounts = [
            line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(self.base) in line
        ]
        return [*self.processes(), *self.temp.glob("pytest-isolate-*"), *mounts]

    def snapshot(self):
        return {
            str(path.relative_to(self.base)): os.readlink(path) if path.is_symlink() else path.read_bytes()
            for path in self.base.rglob("*")
            if not path.is_dir()
            and not {".pytest_cache", "r.xml", "temp"} & set(path.relative_to(self.base).parts)
        }


def finish(process):
    try:
        output, _ = process.communicate(timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.communicate()
        raise
    return Run(process.returncode, output or "")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def run_cgroups(pid):
    """The folders of the run that the process belongs to."""
    names = set(re.findall(r"pytest-isolate-run-\w+", Path(f"/proc/{pid}/cgroup").read_text()))
    return [Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup") if os.path.basename(folder) in names]
