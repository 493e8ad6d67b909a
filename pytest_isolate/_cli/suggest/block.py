"""The settings, the comments that justify them, and their text in TOML."""

import glob
import json
import os
import re
from typing import NamedTuple, TypeVar

from pytest_isolate._model import accepted, display
from pytest_isolate._model.catalogue import LISTS, ini_key
from pytest_isolate._protocol import survey_log as log

REVIEW = "REVIEW"
_SECRET_NAME = re.compile(
    r"(?i)secret|token|passw|credential|private|auth(?!or)|(^|[_.-])(pass|pwd|pat|dsn)($|[_.-])|key"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@|(?i:password=)")
_Entry = TypeVar("_Entry")


class Value(NamedTuple):
    """`doubt` is for a person to decide. A value that is not `is_set` is shown as a comment."""

    text: str
    reason: str
    doubt: str = ""
    is_set: bool = True


class SuggestedSetting(NamedTuple):
    name: str
    values: list[Value]


class SurveyFindings:
    def __init__(self, entries: list[log.Entry]) -> None:
        self.entries = entries
        self.project, self.named_scope = next(iter(self.of(log.Started)), (os.getcwd(), ""))
        self._first_users: dict[log.Work, str] = {}
        for test in self.of(log.CollectedTest):
            parents = [test.nodeid[: found.start()] for found in re.finditer("/|::", test.nodeid)]
            for name in ("", *parents):
                self._first_users.setdefault(log.Work("collection", name), test.nodeid)
            for name in test.fixtures:
                self._first_users.setdefault(log.Work("fixture", name), test.nodeid)

    def of(self, kind: type[_Entry]) -> list[_Entry]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def who(self, work: log.Work, place: str = "") -> str:
        """A test that needs what was used during `work`."""
        if work.kind == "test":
            return work.name
        if work.kind == "fixture" and work in self._first_users:
            return f"{self._first_users[work]}, through the fixture {work.name}"
        if work in self._first_users and work.name:
            test = self._first_users[work]
        elif work.kind == "collection" and work.name.endswith(".py"):
            return work.name
        else:
            beside = log.Work("collection", os.path.dirname(place))
            test = self._first_users.get(beside) or self._first_users.get(
                log.Work("collection", ""), "all tests"
            )
        return f"{test}, through {place or 'an import'}"


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def variables(findings: SurveyFindings) -> SuggestedSetting:
    values: dict[str, Value] = {}
    for work, place, name in findings.of(log.ReadVariable):
        is_secret = looks_secret(name) or _URL_WITH_PASSWORD.search(os.environ.get(name, ""))
        # An entry is a glob, and can hold no space, comma or byte that is not text.
        entry = re.sub(r"[\s,\ud800-\udfff]", "?", glob.escape(name))
        doubts = ["looks like a secret"] * bool(is_secret)
        doubts += ["? matches any character"] * (entry != glob.escape(name))
        values.setdefault(entry, Value(entry, findings.who(work, place), "; ".join(doubts)))
    return SuggestedSetting("env", sorted(values.values()))


def entries_to_accept(settings: list[SuggestedSetting]) -> SuggestedSetting:
    """For each thing that a person may rather keep from the tests, which could then skip for want of it."""
    kinds = {"env": accepted.ENV, "read": accepted.FILE, "allow": accepted.NETWORK}
    values = [
        Value(str(accepted.Entry(kinds[name], one.text)), "instead, to withhold it on purpose")
        for name, granted in settings
        for one in granted
        if name in kinds and one.is_set and (one.doubt or name != "read")
    ]
    return SuggestedSetting("accept", values)


def imports(findings: SurveyFindings) -> SuggestedSetting:
    """Advice that no setting can carry out."""
    advice = (
        f"Worth importing in a conftest: {module}. {children} children imported it, wasting {seconds:.1f}s."
        for seconds, module, children in findings.of(log.Reimported)
    )
    return SuggestedSetting("", [Value("", line) for line in advice])


def render(settings: list[SuggestedSetting]) -> str:
    lines = ["[tool.pytest.ini_options]", 'isolate = "auto"']
    for name, values in settings:
        if name not in LISTS:
            lines += (_line(value, f"{ini_key(name)} = {{}}" if name else "") for value in values)
        elif values:
            mark = "# " * (name == "accept")
            listed = (f"    {_line(value, '{},')}" for value in values)
            lines += (mark + line for line in (f"{ini_key(name)} = [", *listed, "]"))
    return "\n".join(lines)


def _line(value: Value, form: str) -> str:
    comment = display.printable(value.reason + (f"; {REVIEW}: {value.doubt}" if value.doubt else ""))
    if not form:
        return f"# {comment}"
    # TOML has no way to write a name that is not Unicode.
    text = value.text.encode(errors="replace").decode()
    escaped = json.dumps(text, ensure_ascii=False)
    quoted = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
    return f"{'' if value.is_set else '# '}{form.format(quoted)}  # {comment}"
