"""Our default deadline leaves room for pytest-timeout's."""

import json

import pytest

DEFAULT = {"plain": 300, "short": 300, "long": 930, "named": 930, "none": None, "body": 400, "ours": 5}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pytest --isolate", DEFAULT),
        ("pytest -o timeout=2000 --timeout=1000", DEFAULT | {"plain": 1030}),
        ("pytest --isolate --isolate-timeout=50", dict.fromkeys(DEFAULT, 50) | {"ours": 5}),
        ("pytest-isolate run -- pytest --timeout=1000", dict.fromkeys(DEFAULT, 300) | {"ours": 5}),
    ],
)
def test_only_the_default_deadline_yields(sandboxed, command, expected):
    sandboxed.conftest("""
        import json
        SEEN = {}
        def pytest_isolate_limits(item, limits): SEEN[item.name[5:]] = limits.timeout_seconds
        def pytest_unconfigure(): print("deadlines:", json.dumps(SEEN))
    """)
    sandboxed.tests("""
        pytestmark = pytest.mark.isolated
        def test_plain(): pass
        @pytest.mark.timeout(60)
        def test_short(): pass
        @pytest.mark.timeout(900)
        def test_long(): pass
        @pytest.mark.timeout(timeout="900", method="thread")
        def test_named(): pass
        @pytest.mark.timeout(0)
        def test_none(): pass
        @pytest.mark.timeout(100, func_only=True)
        def test_body(): pass
        @pytest.mark.timeout(900)
        @pytest.mark.isolated(timeout=5)
        def test_ours(): pass
    """)
    run = sandboxed.run(*command.split(), "-p", "pytest_timeout").expect(0, passed=7)
    assert json.loads(run.output.partition("deadlines:")[2].splitlines()[0]) == expected
