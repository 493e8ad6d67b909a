"""The tutorial, followed word for word in an empty folder, from a wheel of this checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from helpers.docs import blocks
from helpers.harness import ROOT
from packaging.requirements import Requirement

END = "the step exited with"


def build_wheel(source, wheels):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copytree(ROOT / "pytest_isolate", source / "pytest_isolate")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    script = f"from setuptools import build_meta; build_meta.build_wheel({str(wheels)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True)
    (wheel,) = wheels.iterdir()
    return wheel


def pack_requirements(name, wheels):
    """Turn what is installed back into wheels, so that pip needs no network."""
    for requirement in map(Requirement, metadata.requires(name) or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        installed = metadata.distribution(requirement.name)
        wheel = wheels / f"{installed.name.replace('-', '_')}-{installed.version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w", strict_timestamps=False) as archive:
            for file in installed.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    archive.write(file.locate(), file)
        pack_requirements(requirement.name, wheels)


def commands(console):
    """Each command of a console block, with the lines that it is said to print."""
    return [(step[0], step[1:]) for step in map(str.splitlines, re.split(r"(?m)^\$ ", console)[1:])]


def steps():
    page = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "console":
            yield from commands(block)
        else:
            yield f"printf %s {shlex.quote(block)} > {block.splitlines()[0].removeprefix('# ')}", []


def shows(output, lines):
    """The lines come in this order. Dots stand for any text, and the level depends on the host."""
    patterns = [
        re.escape(line).replace(r"\.\.\.", ".*").replace("strict", "(strict|sandbox)")
        for line in lines
        if line != "..."
    ]
    rest = iter(output.splitlines())
    return all(any(re.fullmatch(pattern, line) for line in rest) for pattern in patterns)


def test_the_tutorial_and_the_readmes_first_run(sandboxed, tmp_path):
    wheels, tools = tmp_path / "wheels", tmp_path / "bin"
    wheel = build_wheel(tmp_path / "source", wheels)
    pack_requirements("pytest-isolate", wheels)
    tools.mkdir()
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    (sandboxed / "pytest.ini").unlink()
    sandboxed.load_installed_plugins()
    variables = {"PATH": f"{tools}:/usr/bin:/bin", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}

    script = "".join(f'{command}\necho "{END} $?"\n' for command, _ in steps())
    script = script.replace("/path/to/pytest-isolate", shlex.quote(str(wheel)))
    run = sandboxed.run("sh", "-c", script, env=variables | {"COLUMNS": "80"})

    outputs = {}
    results = re.findall(rf"(.*?){END} (\d+)\n", run.output, re.S)
    for (command, lines), (output, status) in zip(steps(), results, strict=True):
        assert int(status) == any(line.startswith("FAILED") for line in lines), f"{command}\n{output}"
        assert shows(output, lines), f"{command}\n{output}"
        outputs[command] = output
    assert outputs["ls"] == "test_shop.py\n"
    for command, lines in commands(blocks("README.md", "console")[0]):
        assert shows(outputs[command], lines), outputs[command]
