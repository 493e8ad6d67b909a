"""-v names the modules that every child imports again."""

import pytest

TESTS = """
    @pytest.mark.parametrize("number", range(3))
    def test_it(number): import slow_outer
    def test_alone(): import slow_once
"""
ADVICE = "importing these in a conftest would save"


@pytest.fixture
def importing(project):
    (project / "slow_outer.py").write_text("import slow_inner")
    for name in ("slow_inner", "slow_once"):
        (project / f"{name}.py").write_text("import time; time.sleep(0.15)")
    project.tests(TESTS)
    return project


@pytest.mark.parametrize("workers", [(), ("-p", "xdist.plugin", "-n2")], ids=["one session", "xdist"])
def test_the_module_that_the_tests_name_is_listed(importing, workers):
    run = importing.isolated("-v", *workers)
    run.expect(0, ADVICE, "s  slow_outer, which 3 children imported", passed=4)
    assert "slow_inner" not in run.output and "slow_once" not in run.output


def test_following_the_advice_ends_it(importing):
    (importing / "conftest.py").write_text("import slow_outer")
    run = importing.isolated("-v")
    run.expect(0, passed=4)
    assert "slow_outer" not in run.output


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
    project.isolated("-v").expect(0, passed=1)
