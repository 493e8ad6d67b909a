"""A wall never makes a run green: a skip is an error if it may be for want of something that we withheld."""

import contextlib
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_isolate._explain import hidden_summary
from pytest_isolate._explain.lookups.hidden import Hidden, chain
from pytest_isolate._explain.touches import Touches, look_now, wide_fixtures_of
from pytest_isolate._linux import owner_tags
from pytest_isolate._linux.unpatched import os
from pytest_isolate._model import accepted, display
from pytest_isolate._model.hidden_requests import HIDDEN_PATH, MISSING_PATH, SERVICE, VARIABLE, Request
from pytest_isolate._protocol import codec
from pytest_isolate._protocol.layer_link import THE_RUN
from pytest_isolate._pytest_api import pytest_private

if TYPE_CHECKING:
    from pytest_isolate._explain.skip_conditions import Condition, Conditions

_ATTRIBUTE = "isolation_skip"
_MARKING_HOOKS = ("pytest_collection_modifyitems", "pytest_itemcollected")
_OPTION_HOOKS = ("pytest_addoption", "pytest_configure")
_OWN_REASONS = ("importorskip", "_check_all_skipped")  # a missing library, and a doctest's +SKIP
_LOCAL = r"/|127\.|\[::1\]"
# As ast.unparse writes them: '~/a/b', Path.home() / 'a' / 'b', or join(expanduser('~'), 'a', 'b').
_AT_HOME = r"""(?:home\(\)|'~)((?:/[^'\n]*)?)'?\)?((?:(?: / |, )'[^'\n]+')*)"""
_COPIES_VARIABLES = r"environ(\.copy\(|\.items\(| \|)|(dict\(|\*\*)(os\.)?environ\b"
_MAY_ASK_UNSEEN = rf"""home\(\)|["']~|{_COPIES_VARIABLES}"""
_VARIABLE = r"[A-Z][A-Z\d_]{1,80}"
_FINDS_DOTENV = r"\b(load_dotenv|dotenv_values|find_dotenv)\((\)|override=|usecwd=)"
_MAX_WORDS = 1000
_MAX_NAMED = 10
_written_marks = pytest.StashKey[int]()


class _Frame(NamedTuple):
    file: str
    line: int
    is_hook: bool


class _Skip(NamedTuple):
    """What the process that skipped knows of it.

    `frames` are those of the project's that it was raised through. A mark's has none.
    `asked` is what the test asked for, and `by_fixtures` what its wide fixtures did.
    """

    frames: list[_Frame]
    is_by_mark: bool
    asked: list[Request]
    by_fixtures: list[Request]


class Skips:
    """`is_on_host` says whether the host has a path or, given variables, whether that file sets one."""

    def __init__(self, hidden: Hidden, touches: Touches, is_on_host: Callable[..., bool | None]) -> None:
        self._hidden, self._touches, self._is_on_host = hidden, touches, is_on_host
        self._items: dict[str, pytest.Item] = {}
        self._conditions: Conditions | None = None
        self._failed_files = 0
        self._asks_unseen: dict[str, bool] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.stash[_written_marks] = _count_skip_marks(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = {item.nodeid: item for item in session.items}
        if self._failed_files and self._failed_files == session.testsfailed:
            session.config.option.continue_on_collection_errors = True  # as the other files would have run

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        raised = call.excinfo and call.excinfo.value  # unittest's is about to be replaced
        report = yield
        if report.skipped and call.excinfo:
            owners = [*wide_fixtures_of(item)]
            skip = self._describe(raised or call.excinfo.value, owner_tags.owner_of_test(item.nodeid), owners)
            if skip and hasattr(report, "wasxfail") and not isinstance(raised, pytest.xfail.Exception):
                has_condition = any(
                    one.args or "condition" in one.kwargs for one in item.iter_markers("xfail")
                )
                skip = _Skip([], True, [], []) if has_condition else None
            if skip:
                report.__dict__[_ATTRIBUTE] = codec.to_plain(skip)
        return report

    def _describe(self, raised: BaseException, owner: int, fixtures: Iterable[int]) -> _Skip | None:
        errors, hidden = chain(raised), self._hidden
        steps = [step for error in errors for step in traceback.walk_tb(error.__traceback__)]
        if any(frame.f_code.co_name in _OWN_REASONS and _is_pytests(frame) for frame, _ in steps):
            return None
        own = [(frame.f_code, line) for frame, line in steps if hidden.callers.is_projects(frame)]
        frames = [_Frame(code.co_filename, line, code.co_name.startswith("pytest_")) for code, line in own]
        is_by_mark = not frames and all(isinstance(one, pytest.skip.Exception) for one in errors)
        # A library's fixture raises from the library.
        is_by_mark &= not steps or _is_pytests(steps[-1][0])
        asked = [*hidden.asked_by(owner), *hidden.named_by(errors)]
        return _Skip(frames, is_by_mark, asked, [*hidden.asked_by(*fixtures)])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        plain = report.__dict__.pop(_ATTRIBUTE, None)
        if plain and report.skipped and (item := self._items.get(report.nodeid)):
            with contextlib.suppress(codec.ProtocolError):  # a child's report may hold anything
                if text := self._explain(item, codec.convert(plain, _Skip), _reason(report)):
                    report.__dict__.pop("wasxfail", None)
                    _fail(report, pytest_private.failure_text(item.location, text.partition("\n")[0], text))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped and (raised := getattr(getattr(report, "call", None), "excinfo", None)):
            skip = self._describe(raised.value, owner_tags.NOBODY, ())
            if skip and (text := self._explain(collector, skip, _reason(report))):
                _fail(report, text)  # in plain text, by which xdist tells that its workers' are the same
                self._failed_files += 1
        return report

    def _explain(self, node: pytest.Item | pytest.Collector, skip: _Skip, reason: str) -> str | None:
        distinct = {one[:2]: one for one in reversed([*self._withheld(node, skip)])}
        lines = [
            f"{hidden_summary.words_for(one)}, or accept the skip with {self._flag_that_accepts(one)}"
            for one in sorted(distinct.values())
            if not one.is_accepted(self._touches.accepted, node.nodeid)
        ]
        headline = f"Skipped behind a wall: {reason}".removesuffix(": ")
        hints = (f"pytest-isolate: {line}" for line in lines[:_MAX_NAMED])
        return "\n".join(map(display.printable, (headline, *hints))) if lines else None

    def _flag_that_accepts(self, request: Request) -> str:
        return accepted.flag_for(request.entry_kind, self._touches.accepted.shortened(request.name))

    def _withheld(self, node: pytest.Item | pytest.Collector, skip: _Skip) -> Iterator[Request]:
        touches, hidden = self._touches, self._hidden
        look_now(node.nodeid if isinstance(node, pytest.Item) else "")
        files = {str(node.path), *(frame.file for frame in skip.frames)}
        is_withheld = skip.asked or skip.by_fixtures or any(hidden.asked_outside_tests())
        is_logged = touches.log.masks or touches.log.services
        if not (is_withheld or is_logged or hidden.folders or any(map(self._may_ask_unseen, files))):
            return  # as is usual, so no source is parsed
        own = [owner_tags.owner_of_test(node.nodeid)]
        if skip.is_by_mark and _has_condition_in_a_string(node):  # which the test's turn evaluates
            yield from (*skip.asked, *self._logged(own, node.nodeid))
        condition, frames = self._condition(node, skip)
        if condition.is_fixed and condition.can_skip:
            return
        if not skip.is_by_mark:
            fixtures = wide_fixtures_of(node) if isinstance(node, pytest.Item) else ()
            yield from filter(self._is_missed, (*skip.asked, *skip.by_fixtures))
            yield from self._logged([*own, *fixtures], node.nodeid)
        yield from hidden.asked_by(str(node.path), *(frame.file for frame in frames if frame.is_hook))
        for file, lines in condition.parts:
            files.add(file)
            yield from hidden.asked_at(file, lines)
        # The log does not say whether the project or a library opened a mask.
        reads_settings = "env" in condition.text.lower()
        for one in self._logged(touches.importers_of(files), "a hook"):
            yield from [one] if one.kind == SERVICE or reads_settings else ()
        yield from self._named_in(condition.text, node.nodeid)
        if isinstance(node, pytest.Item) and not condition.is_fixed:
            yield from self._passed_on_by_fixtures(node, skip.frames)

    def _passed_on_by_fixtures(self, item: pytest.Item, frames: list[_Frame]) -> Iterator[Request]:
        """A fixture does much that no skip rests on, so a word in it is not enough."""
        log = self._touches.log
        owners = (one.owner for one in log.names.values() if one.name == THE_RUN)
        shared = [path for owner in owners for path in log.masks.get(owner, ())]
        for fixture in self._fixtures_behind(item, frames):
            for file, lines in fixture.parts:
                yield from self._hidden.asked_at(file, lines)
            yield from (Request(HIDDEN_PATH, one, THE_RUN) for one in shared if _names(fixture.text, one))

    def _fixtures_behind(self, item: pytest.Item, frames: list[_Frame]) -> "Iterator[Condition]":
        """The project's own whose values the skip's condition uses, and those that they request."""
        read = self._conditions
        assert read is not None
        names = [name for file, line, _ in frames for name in read.fixtures_used(file, line)]
        for name in names:
            for fixture in reversed(pytest_private.definitions(item, name)):
                for code in _code_of([fixture.func]):
                    if self._hidden.callers.is_own(code.co_filename, _package_of(fixture.func)):
                        yield (own := read.function(code.co_filename, code.co_firstlineno, code.co_name))
                        names += (one for one in own.fixtures_requested if one not in names)
                names += (one for one in fixture.argnames if one not in names)
                if name not in fixture.argnames:  # the one that it overrides plays no part
                    break

    def _may_ask_unseen(self, file: str) -> bool:
        if file not in self._asks_unseen:
            self._asks_unseen[file] = bool(re.search(_MAY_ASK_UNSEEN, "".join(linecache.getlines(file))))
        return self._asks_unseen[file]

    def _is_missed(self, request: Request) -> bool:
        return request.kind in (VARIABLE, HIDDEN_PATH) or bool(self._is_on_host(request.name))

    def _logged(self, owners: Iterable[int], unnamed: str) -> Iterator[Request]:
        """A refusal on loopback is logged only if the host listens there."""
        log = self._touches.log
        for owner in owners:
            place = log.names[owner].name if owner in log.names else unnamed
            yield from (Request(HIDDEN_PATH, path, place) for path in log.masks.get(owner, ()))
            services = log.services.get(owner, ())
            yield from (Request(SERVICE, one, place) for one in services if re.match(_LOCAL, one))

    def _named_in(self, text: str, nodeid: str) -> Iterator[Request]:
        """What the condition spells out counts whoever asked first, as a conftest that loads .env does."""
        words, log = {*re.findall(r"\w+", text)}, self._touches.log
        yield from (one for one in self._hidden.asked_outside_tests() if one.name in words)
        if re.search(_COPIES_VARIABLES, text):  # in which no lookup is seen
            yield from (
                Request(VARIABLE, one, nodeid) for one in self._hidden.variables if f"'{one}'" in text
            )
        unset = tuple(word for word in sorted(words.difference(os.environ)) if re.fullmatch(_VARIABLE, word))[
            :_MAX_WORDS
        ]
        for owner in filter(lambda owner: not log.is_test(owner), [*log.masks]):
            for one in self._logged([owner], THE_RUN):
                is_named = one.kind == HIDDEN_PATH and _names(text, one.name)
                if is_named or (one.kind == HIDDEN_PATH and unset and self._is_on_host(one.name, unset)):
                    yield one
        yield from (Request(HIDDEN_PATH, folder, nodeid) for folder in self._folders_named_in(text))
        for start, rest in re.findall(_AT_HOME, text):
            path = "/".join([f"~{start}", *re.findall("'([^']+)'", rest)])
            if (missed := self._hidden.missed(os.path.expanduser(path))) and self._is_on_host(missed):
                yield Request(MISSING_PATH, missed, nodeid)

    def _folders_named_in(self, text: str) -> Iterator[str]:
        """Hidden ones, with an entry that the host has there. Nothing logs a look at what is not there."""
        names = {*"/".join(re.findall(r"'([^'\n]*)'", text)).split("/")}
        for folder, way in self._hidden.folders.items():
            if names.issuperset(way):
                entries = (f"{folder}/{name}" for name in sorted(names)[:_MAX_WORDS])
                if any(not os.access(path, os.F_OK) and self._is_on_host(path) for path in entries):
                    yield folder

    def _condition(
        self, node: pytest.Item | pytest.Collector, skip: _Skip
    ) -> "tuple[Condition, list[_Frame]]":
        """With the frames that raised the skip, or the hooks that may have marked it."""
        from pytest_isolate._explain import skip_conditions

        self._conditions = read = self._conditions or skip_conditions.Conditions(self._hidden.callers.is_own)
        marks, frames = [], skip.frames
        if isinstance(node, pytest.Item) and not frames:
            marks = [one for place in _marked_places(node) for one in read.marks(*place)]
            written = [one for one in marks if one.can_skip]
            if _count_skip_marks(node) > node.stash.get(_written_marks, 0):
                frames = self._hooks(node.config.hook, *_MARKING_HOOKS)
            elif hasattr(node, "callspec") and not written:  # it may have got no parameters
                frames = self._hooks(node.ihook, "pytest_generate_tests")
            marks = written or marks
        condition = skip_conditions.together([*marks, *(read.up_to(*frame) for frame in frames)])
        if re.search(skip_conditions.READS_OPTION, condition.text):  # its default may come from a variable
            hooks = self._hooks(node.config.hook, *_OPTION_HOOKS)
            options = (one for file, line, _ in hooks for one in read.of_options(file, line, condition.text))
            condition = skip_conditions.together([condition, *options])
        return condition, frames

    def _hooks(self, relay: Any, *names: str) -> list[_Frame]:
        """The project's own, each at its last line."""
        impls = (impl for name in names for impl in getattr(relay, name).get_hookimpls())
        return [
            _Frame(code.co_filename, max(line or 0 for *_, line in code.co_lines()), True)
            for impl in impls
            for code in _code_of([impl.function])
            if self._hidden.callers.is_own(code.co_filename, pytest_private.package_of(impl))
        ]


def _is_pytests(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("_pytest.")


def _count_skip_marks(item: pytest.Item) -> int:
    return sum(mark.name in ("skip", "skipif", "xfail") for mark in item.iter_markers())


def _has_condition_in_a_string(node: pytest.Item | pytest.Collector) -> bool:
    marks = node.iter_markers("skipif")
    return any(isinstance(one, str) for mark in marks for one in (*mark.args, mark.kwargs.get("condition")))


def _code_of(functions: Iterable[Any]) -> Iterator[Any]:
    return filter(None, (getattr(inspect.unwrap(function), "__code__", None) for function in functions))


def _names(text: str, path: str) -> bool:
    name = os.path.basename(path)
    return f"{name}'" in text or (name == ".env" and bool(re.search(_FINDS_DOTENV, text)))


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _marked_places(item: pytest.Item) -> Sequence[tuple[str, int]]:
    """The test, its file and class, which may have inherited it, and the fixtures that parametrise it."""
    path, line, _ = item.reportinfo()
    places = [(str(path), (line or 0) + 1), (str(item.path), 0)]
    if (parent := item.getparent(pytest.Class)) and str(path) != str(item.path):
        places.append((str(item.path), (parent.reportinfo()[1] or 0) + 1))
    parameters = getattr(getattr(item, "callspec", None), "params", ())
    fixtures = (
        one for name in parameters for one in pytest_private.definitions(item, name) if one.params is not None
    )
    return [
        *places,
        *((code.co_filename, code.co_firstlineno) for code in _code_of(one.func for one in fixtures)),
    ]


def _reason(report: Any) -> str:
    given = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
    return str(given).removeprefix("Skipped").removeprefix(": ")


def _fail(report: Any, failure: object) -> None:
    report.outcome, report.longrepr = "failed", failure
    report.__dict__[hidden_summary.IS_EXPLAINED] = True
