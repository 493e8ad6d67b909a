"""Under `run`, unittest and Django's runner give a result for each test."""

import sys

import pytest
from helpers.results import by_name, make_own_environment, read_result

JSON = "--isolate-json=../result.json"
SUITE = """
import subprocess, sys, unittest
class Kinds(unittest.TestCase):
    def test_passes(self): pass
    def test_fails(self): print("made-up output"); self.assertEqual(1, 2)
    def test_raises(self): raise KeyError("made-up")
    @unittest.skip("not today")
    def test_skipped(self): pass
    @unittest.expectedFailure
    def test_xfails(self): self.fail()
    @unittest.expectedFailure
    def test_surprises(self): pass
    def test_one_subtest_fails(self):
        for number in (1, 0, 2):
            with self.subTest(number): self.assertTrue(number)
    def test_one_subtest_skips(self):
        with self.subTest(): self.skipTest("no")
    def test_runs_suites_of_its_own(self):
        unittest.TextTestRunner().run(unittest.TestSuite([unittest.FunctionTestCase(self.fail)]))
        self.assertTrue(subprocess.call([sys.executable, "-m", "unittest", "no_such_module"]))
    def test_has_its_own_sitecustomize(self): self.assertTrue(sys.modules["sitecustomize"].IS_THE_TREES)
class SkipsInSetUp(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise unittest.SkipTest("no")
    def test_never_starts(self): pass
class BreaksInTearDown(unittest.TestCase):
    @classmethod
    def tearDownClass(cls): raise OSError
    def test_is_fine(self): pass
"""


def test_every_kind_of_outcome(walled):
    own = make_own_environment(walled.base / "own")
    walled.write("tests/__init__.py", "")
    walled.write("tests/test_it.py", SUITE)
    walled.write("tests/test_broken.py", "\n\ndef (")
    walled.write("site/sitecustomize.py", "IS_THE_TREES = True")
    met = ["tests/test_it.py::Kinds::test_passes", "tests.test_it.Kinds.test_passes"]
    met += ["test_is_fine (tests.test_it.BreaksInTearDown)"]
    unmet = ["tests.test_it.Kinds", "tests/test_it.py::SkipsInSetUp", "tests/test_broken.py"]
    flags = [f"--isolate-expect={one}" for one in (*met, *unmet)]
    walled.command("run", JSON, *flags, "--", own, "-m", "unittest", "-b", env={"PYTHONPATH": "site"}).expect(
        1
    )
    result = read_result(walled.base / "result.json")
    assert by_name(result) == {
        "tests/test_broken.py": "error",
        "test_passes": "passed",
        "test_fails": "failed",
        "test_raises": "error",
        "test_skipped": "skipped",
        "test_xfails": "xfailed",
        "test_surprises": "failed",
        "test_one_subtest_fails": "failed",
        "test_one_subtest_skips": "passed",
        "test_runs_suites_of_its_own": "passed",
        "test_has_its_own_sitecustomize": "passed",
        "test_never_starts": "skipped",
        "test_is_fine": "passed",
        "BreaksInTearDown": "error",
    }
    assert (result["unmet"], by_name(result, "message")["test_fails"]) == (unmet, "AssertionError: 1 != 2")
    assert result["reason"].startswith("SyntaxError in tests/test_broken.py, line 3")
    details = by_name(result, "details")["test_fails"]
    assert 'File "tests/test_it.py", line 5' in details and "made-up output" in details


@pytest.mark.parametrize("flags", [[], ["--parallel=2"]])
def test_djangos_runner(walled, flags):
    walled.write("settings.py", "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}")
    walled.write("shop/__init__.py", "")
    walled.write(
        "shop/tests.py",
        """
    from django.db import connection
    from django.test import TestCase
    class One(TestCase):
        def test_queries(self): connection.cursor().execute("select 1")
    class Two(TestCase):
        def test_skips(self): self.skipTest("no")
    """,
    )
    expected = ["--isolate-expect=shop.tests.One.test_queries", "--isolate-expect=shop.tests.Two"]
    command = [sys.executable, "-m", "django", "test", "--settings=settings", *flags]
    walled.command("run", JSON, *expected, "--", *command).expect(1, "OK (skipped=1)")
    result = read_result(walled.base / "result.json")
    assert by_name(result) == {"test_queries": "passed", "test_skips": "skipped"}
    assert result["unmet"] == ["shop.tests.Two"]
