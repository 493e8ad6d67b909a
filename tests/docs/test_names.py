"""Every command, flag, setting, message, test and link that the docs name exists."""

import ast
import functools
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from helpers.harness import COMMAND, ROOT

import pytest_isolate
from pytest_isolate._model.catalogue import OPTIONS, flag, ini_key, variable

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
FENCED = re.compile(r"^```\w*\n(.*?)^```", re.M | re.S)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w*-])")
# The 0.0.x package's.
FORMER_FLAGS = {"--isolate-mem-limit", "--isolate-cpu-limit"}


def found(pattern, texts=PAGES):
    matches = {(page, match) for page, text in texts.items() for match in re.findall(pattern, text, re.M)}
    assert matches
    return sorted(matches)


def code():
    """Each page's code spans, and the lines of its code blocks."""
    return {
        page: "\n".join(
            [
                *(block.replace("\\\n", "") for block in FENCED.findall(text)),
                *(span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", FENCED.sub("", text))),
            ]
        )
        for page, text in PAGES.items()
    }


@functools.cache
def flags_of(*command):
    done = subprocess.run([*command, "--help"], capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return set(FLAG.findall(done.stdout))


@functools.cache
def strings():
    """The package's string literals, with those that span lines joined."""
    nodes = (
        node for path in ROOT.glob("pytest_isolate/**/*.py") for node in ast.walk(ast.parse(path.read_text()))
    )
    return "\n".join(
        node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )


def test_the_table_of_options_is_current(tmp_path):
    page = ROOT / "docs/reference/options.md"
    fresh = shutil.copy(page, tmp_path / "options.md")
    runpy.run_path(str(ROOT / "scripts/options_table.py"))["main"](fresh)
    assert all(f"| `{flag(name)}" in fresh.read_text() for name in OPTIONS)
    assert page.read_text() == fresh.read_text(), "stale: run `python scripts/options_table.py`"


@pytest.mark.parametrize(
    ("pattern", "known"),
    [
        (r"--isolate[a-z-]*[a-z](?![\w*-])", {*map(flag, OPTIONS), *FORMER_FLAGS}),
        (r"\bisolate_\w+", set(map(ini_key, OPTIONS))),
        (r"\bPYTEST_ISOLATE_\w+", set(map(variable, OPTIONS))),
        (r"\bpytest_isolate\.([a-zA-Z]\w*)", set(pytest_isolate.__all__)),
    ],
    ids=["flags", "ini keys", "variables", "Python names"],
)
def test_our_names(pattern, known):
    assert [(page, name) for page, name in found(pattern) if name not in known] == []


def test_our_commands_and_their_flags():
    for page, (name, arguments) in found(r"(?:^|[$:-] )pytest-isolate ([a-z]+)(.*)", code()):
        ours = re.split(r"[ \[]-- |[|&;#]", arguments)[0]
        assert set(FLAG.findall(ours)) <= flags_of(COMMAND, name), f"{page}: {name}{arguments}"


def test_the_flags_on_pytests_command_lines():
    known = flags_of(sys.executable, "-m", "pytest") | {"--junitxml"}  # an alias that the help leaves out
    for page, arguments in found(r"(?:^|[$:-] )pytest (-.*)", code()):
        assert set(FLAG.findall(arguments)) <= known, f"{page}: pytest {arguments}"


def test_flags_that_stand_alone():
    """The pages left out are about other programs. Our source names the flags of plugins that are not installed."""
    pages = {
        page: text for page, text in code().items() if not re.search("hosts/|migrating|perf|CONTRIB", page)
    }
    known = flags_of(sys.executable, "-m", "pytest") | set(FLAG.findall(strings())) | set(map(flag, OPTIONS))
    assert [(page, name) for page, name in found(f"^{FLAG.pattern}", pages) if name not in known] == []


def test_messages():
    """These are the headings of the troubleshooting page, and what a page says that we say."""
    headings = re.findall(r"^### (.*)", PAGES["docs/troubleshooting.md"], re.M)
    quotes = [text for _, text in found(r'\b(?:says?|prints?|reads|begins with)\s+"([^"]+)"')]
    assert headings
    assert [text for text in headings + quotes if " ".join(text.split()) not in strings()] == []


def test_the_threat_model_names_tests_that_exist():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", PAGES["docs/threat-model.md"])
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    """MkDocs checks docs/ alone, and not the README."""
    for page, (file, anchor) in found(r"\]\((?!https:)([^)#]*)#?([^)]*)\)"):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), f"{page}: {file}"
        assert not anchor or anchor in anchors(target), f"{page}: {file}#{anchor}"


def test_no_page_installs_us_by_name():
    """An unrelated package has the name on PyPI."""
    installs = found(r"(?:pipx? install|uv add) .*", code())
    assert [entry for entry in installs if re.search(r"""[ '"]pytest[-_]isolate(?![\w/-])""", entry[1])] == []
