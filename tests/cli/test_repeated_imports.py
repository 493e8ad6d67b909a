"""`suggest` names the modules that every child imports again."""

import re
from types import SimpleNamespace

import pytest

from pytest_isolate._session.repeated_imports import ATTRIBUTE, RepeatedImports

TESTS = """
    @pytest.mark.parametrize("number", range(3))
    def test_it(number): import slow_outer
    def test_alone(): import slow_once
"""
ADVICE = "Worth importing in a conftest"


@pytest.fixture
def importing(project):
    (project / "slow_outer.py").write_text("import slow_inner")
    for name in ("slow_inner", "slow_once"):
        (project / f"{name}.py").write_text("import time; time.sleep(0.15)")
    project.tests(TESTS)
    return project


def test_the_module_that_the_tests_name_is_listed(importing):
    run = importing.command("suggest").expect(0, f"{ADVICE}: slow_outer. 3 children imported")
    assert "slow_inner" not in run.output and "slow_once" not in run.output


def test_following_the_advice_ends_it(importing):
    (importing / "conftest.py").write_text("import slow_outer")
    run = importing.command("suggest").expect(0, passed=4)
    assert "slow_outer" not in run.output


SLOW = "import time; time.sleep(0.2)\n"
PARTS = {f"pack/{name}.py": "" for name in "abc"}


@pytest.mark.parametrize(
    ("files", "imported", "advice"),
    [
        ({"pack/__init__.py": SLOW, **PARTS}, "pack.a pack.b pack.c", {"pack": 3}),
        ({"pack/__init__.py": SLOW, **PARTS}, "pack.a pack.a pack.b pack.b", {"pack": 4}),
        (
            {"pack/__init__.py": "from . import a, b", **PARTS, "pack/a.py": SLOW},
            "pack.a pack.b",
            {"pack": 2},
        ),
        ({"pack/__init__.py": SLOW, "pack/a.py": SLOW}, "pack.a pack.a pack", {"pack": 3, "pack.a": 2}),
        ({"pack/__init__.py": "", "pack/a.py": SLOW}, "pack.a pack.a pack", {"pack.a": 2}),
        ({"base.py": SLOW, "a.py": "import base", "b.py": "import base"}, "a b", {"base": 2}),
    ],
    ids=["a part each", "shared parts", "it imports its parts", "both slow", "a slow part", "a dependency"],
)
def test_what_is_reached_in_different_ways_is_listed_once(project, files, imported, advice):
    for name, text in files.items():
        project.write(name, text)
    project.tests("".join(f"def test_{n}(): import {name}\n" for n, name in enumerate(imported.split())))
    run = project.command("suggest").expect(0, ADVICE)
    lines = re.findall(r"conftest: (\S+)\. (\d+) children imported it, wasting ([\d.]+)s", run.output)
    assert {module: int(children) for module, children, _ in lines} == advice
    assert all(float(seconds) >= round(0.2 * (int(children) - 1), 1) for _, children, seconds in lines)


def test_no_time_is_counted_twice():
    advice = RepeatedImports()
    alone = {"pack": [1.0, ""], "pack.core": [2.0, "pack"]}
    through_part = {"pack.a": [4.0, ""], "pack": [1.0, "pack.a"], "pack.core": [2.0, "pack"]}
    for imports in (alone, through_part, through_part, {"pack": "not a timing"}):
        advice.pytest_runtest_logreport(SimpleNamespace(**{ATTRIBUTE: imports}))
    assert advice.worth_importing() == [(6.0, "pack", 3), (4.0, "pack.a", 2)]


def test_a_module_that_tests_remove_or_reload_is_not_listed(project):
    for name in ("removed", "reloaded"):
        project.write(f"{name}.py", SLOW)
    project.tests("""
        import importlib, reloaded
        @pytest.mark.parametrize("number", range(2))
        def test_it(number):
            import removed
            del sys.modules["removed"]
            importlib.reload(reloaded)
    """)
    assert ADVICE not in project.command("suggest").expect(0, passed=2).output


def test_a_timed_import_warns_and_fails_from_the_same_place(project):
    (project / "old.py").write_text("import warnings; warnings.warn('old', stacklevel=2); raise KeyError")
    project.tests(
        """
    import traceback
    def test_it():
        with pytest.warns(UserWarning) as caught, pytest.raises(KeyError) as raised:
            import old
        assert caught[0].filename == __file__
        assert [frame.name for frame in traceback.extract_tb(raised.tb)] == ["test_it", "<module>"]
    """
    )
    project.command("suggest").expect(0, passed=1)
