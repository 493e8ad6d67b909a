"""What the words of a command tell of it."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence

CONFIG_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
_PYTEST = ("pytest", "py.test")
# What may stand before the name of a program: `a && b`, `python -m b`, `uv run b`, `A=1 b`, `timeout 9 b`.
_BEFORE_PROGRAM = r"|[;&|(]+|-m|--|exec|env|run|\w+=.*|\d+[smh]?"


def command_lines(command: Sequence[str]) -> Iterator[Sequence[str]]:
    """The words of each argument that may be a shell's script, and then the command itself."""
    for argument in command:
        if " " in argument and not argument.startswith("--"):
            with contextlib.suppress(ValueError):
                lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                yield list(lexer)
    yield command


def is_pytest(command: Sequence[str]) -> bool:
    program = os.path.basename(command[0])
    return program in _PYTEST or (program.startswith("python") and [*command[1:3]] == ["-m", "pytest"])


def starts_pytest(command: Sequence[str]) -> bool:
    return is_pytest(command) or any(
        os.path.basename(word) in _PYTEST
        and (re.fullmatch(_BEFORE_PROGRAM, before) or (before, word) == ("-c", command[-1]))
        for words in command_lines(command)
        for before, word in itertools.pairwise(["", *words])
    )


def is_unittest(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]).startswith("python") and [*command[1:3]] == ["-m", "unittest"]


def may_start_unittest(command: Sequence[str]) -> bool:
    """Any script may, unless it is seen to start pytest alone."""
    words = {word for line in command_lines(command) for word in line}
    return not starts_pytest(command) or (
        not is_pytest(command) and not {"unittest", "test"}.isdisjoint(words)
    )
