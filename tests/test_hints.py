"""A failure that isolation is likely to have caused names the option that grants it."""

import pytest


@pytest.mark.parametrize(
    ("code", "option"),
    [
        ("os.environ['MADE_UP']", "--isolate-env=MADE_UP"),
        ("assert os.getenv('MADE_UP')", "--isolate-env=MADE_UP"),
        ("import socket; socket.create_connection(('127.0.0.1', 9))", "--isolate-network=host"),
        ("assert open('.env').read()", "--isolate-read="),
        ("open(HOME + '/settings')", "--isolate-read="),
        ("open('pytest.ini', 'a')", "--isolate-protect"),
        ("open(OUTSIDE + '/new', 'w')", "--isolate-write="),
    ],
)
def test_the_option_is_named_and_no_value_is(walled, code, option):
    walled.write(".env", "made-up-secret")
    (walled.home / "settings").write_text("made-up-secret")
    (walled.base / "outside").mkdir()
    walled.tests(
        f"HOME, OUTSIDE = {str(walled.home)!r}, {str(walled.base / 'outside')!r}\ndef test_it(): {code}"
    )
    run = walled.isolated(f"--isolate-read={walled.base}/outside", env={"MADE_UP": "made-up-secret"}).expect(
        1, failed=1
    )
    (hint,) = [line for line in run.output.splitlines() if line.startswith("pytest-isolate: ")]
    assert option in hint
    assert "made-up-secret" not in run.output


def test_an_ordinary_failure_gets_no_hint(walled):
    walled.tests(
        "def test_one(): assert 1 == 2\ndef test_two(tmp_path): open(tmp_path / 'absent')\ndef test_three(): open('absent')"
    )
    assert "pytest-isolate: " not in walled.isolated(env={"MADE_UP": "x"}).expect(1, failed=3).output
