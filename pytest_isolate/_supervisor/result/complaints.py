"""Finding in a job's output why it ran no test. The output is untrusted, so this only ever suggests."""

import re
from typing import NamedTuple

from pytest_isolate._model import errors

_PYTEST_NEEDS = "_?pytest|pluggy|iniconfig|packaging|pygments|exceptiongroup|tomli"
_COLOUR = r"\x1b\[[\d;]*m"
_SYNTAX_ERROR = r'File "([^"<\n]+)", line (\d+)\n(?:.*\n){0,3}?[E| ]*((?:Syntax|Indentation|Tab)Error): (.*)'


class Complaint(NamedTuple):
    """`may_be_a_bug` in the base, which a candidate was to fix, as opposed to a fault of the set-up."""

    text: str
    may_be_a_bug: bool

    def is_about_missing_tests(self) -> bool:
        """It is for the tree to hold those."""
        return self.text.startswith(("file or directory not found", "not found:", "found no collectors"))

    def is_repeated_by(self, other: "Complaint") -> bool:
        """Without the tree's conftest, more flags than these may be unknown."""
        return set(self.text.split()) <= set(other.text.split())


# The exit status that goes with each, if it takes one to tell it from another program's words.
_PATTERNS: list[tuple[str, int | None, bool]] = [
    (r"^ERROR: usage: (?s:.*?)^.*?: error: (.*)", None, False),
    (r"^\S*python\S* -m unittest.*?: error: (.*)", None, False),
    (r"^ERROR: (.*:\n(?s:.*)|.*)", errors.EXIT_USAGE, False),
    (rf"^(?:\S*python\S*: |\w+Error: )(No module named '?(?:{_PYTEST_NEEDS}|django)'?)$", None, False),
    (
        r"(\S*\b(?:py\.?test|python[\d.]*)\W?: (?:(?:command )?not found|No such file or directory))$",
        None,
        False,
    ),
    (r'^ImportError: (Error importing plugin ".*)', None, True),
    (r", in load_setuptools_entrypoints$(?s:.*)^(\w[\w.]*(?:Error|Exception): .*)", None, True),
    (r"^pytest-isolate: (.*)", errors.EXIT_FAULT, False),
    (r"^pytest-isolate: (.*)", errors.EXIT_NOT_EXECUTABLE, False),
    (r"^pytest-isolate: (.*)", errors.EXIT_NOT_FOUND, False),
]


def find(output: str, code: int | None) -> Complaint | None:
    text = _plain(output)
    for pattern, status, may_be_a_bug in _PATTERNS:
        if status in (None, code) and (found := re.search(pattern, text, re.MULTILINE)):
            return Complaint(" ".join(found[1].split())[:500], may_be_a_bug)
    return None


def syntax_error(text: str) -> str:
    """The file and line of the first one in a traceback, if there is one."""
    found = re.search(_SYNTAX_ERROR, _plain(text)) if "Error: " in text else None
    return f"{found[3]} in {found[1]}, line {found[2]}: {found[4]}" if found else ""


def _plain(text: str) -> str:
    """Short lines keep the searches quick, whatever a tree has printed."""
    return "\n".join(line[:500] for line in re.sub(_COLOUR, "", text).splitlines()[-300:])
