"""pytest's private names are used in one package, and each is checked at start-up."""

import ast
import re
from pathlib import Path

import pytest

import pytest_isolate
from pytest_isolate._pytest_api.pytest_private import required

PACKAGE = Path(pytest_isolate.__file__).parent
PRIVATE = PACKAGE / "_pytest_api/pytest_private"
CHECKED = set(re.findall(r"\w+", " ".join(required.REQUIRED.values())))
# pytest 8.4 has this one in place of _inicfg, and the code asks which is there.
OPTIONAL = {"_get_override_ini_value"}


def attributes(path):
    """Each attribute of something other than self, with the expression that it is taken from."""
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
    return [(ast.unparse(node.value), node.attr) for node in nodes if ast.unparse(node.value) != "self"]


def test_every_name_that_is_used_is_checked():
    used = {
        name
        for path in PRIVATE.glob("*.py")
        for owner, name in attributes(path)
        if (re.match("_[a-z]", name) and owner != "sys")
        or re.fullmatch(r"private_module\([^()]*\)|rewrite|skipping", owner)
    }
    assert len(used) > 30
    assert used - CHECKED - OPTIONAL == set()


def test_no_other_module_uses_one():
    private = {name for name in CHECKED if name.startswith("_")}
    # The standalone plugin can import nothing of ours.
    others = [path for path in PACKAGE.rglob("*.py") if path.parent not in (PRIVATE, PACKAGE / "_standalone")]
    assert [(path.name, name) for path in others for _, name in attributes(path) if name in private] == []
    assert [path.name for path in others if re.search(r"(import|from) _pytest", path.read_text())] == []


@pytest.mark.parametrize("name", ["Item._renamed", "Renamed", "Renamed.keywords"])
def test_a_missing_name_is_noticed(monkeypatch, name):
    assert required.misfits() == []
    monkeypatch.setitem(required.REQUIRED, "_pytest.nodes", f"{name} Item._report_sections")
    assert required.misfits() == [f"_pytest.nodes.{name}"]
