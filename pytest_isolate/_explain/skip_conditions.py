"""What a skip can depend on, read from the source: its condition, and all that the names in it lead to."""

import ast
import builtins
import functools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pytest_isolate._linux.unpatched import os

# The walls change no answer that these give, and nor any that a built-in other than open() gives.
_UNAFFECTED = {"sys", "platform", "sysconfig", "struct", "importlib", "packaging", "pytest", "unittest"}
_UNAFFECTED_BUILTINS = {*vars(builtins)} - {"open", "eval", "exec", "__import__"}
# An option is as fixed as the statements that define it, which the caller adds.
READS_OPTION = r"config\.(?:getoption|getini|getvalue|option)\b"
_UNAFFECTED_ATTRIBUTE = (
    rf"os\.(?:name|gete?uid)|shutil\.which|self\.skipTest|\w+\.add(?:option|ini)|[\w.]*{READS_OPTION}"
)
_MAX_NODES = 500
_Node = ast.stmt | ast.expr
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.ClassDef


class Condition(NamedTuple):
    """`parts` are the project's files and lines that it leads to. No wall can alter one that `is_fixed`."""

    text: str
    parts: frozenset[tuple[str, range]]
    is_fixed: bool

    @property
    def can_skip(self) -> bool:
        return bool(re.search("(?i)skip|xfail", self.text))

    @property
    def fixtures_requested(self) -> list[str]:
        return re.findall(r"getfixturevalue\('(\w+)'", self.text)


class _Import(NamedTuple):
    """`name` is empty for the module itself."""

    module: str
    level: int
    name: str


class _Source:
    def __init__(self, file: str) -> None:
        try:
            self.tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError, RecursionError):  # such as a file of doctests
            self.tree = ast.Module([], [])
        self.bindings: defaultdict[str, list[_Node | _Import]] = defaultdict(list)
        for statement in self.tree.body:
            for node in [statement] if isinstance(statement, _Definition) else ast.walk(statement):
                if isinstance(node, _Definition):
                    self.bindings[node.name].append(statement)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self.bindings[node.id].append(statement)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.bindings[alias.asname or module].append(_Import(module, 0, ""))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    imported = _Import(node.module or "", node.level, alias.name)
                    self.bindings[alias.asname or alias.name].append(imported)

    def around(self, line: int) -> Iterator[_Definition]:
        """The classes and functions that hold this line, the outermost first."""
        nodes: list[ast.AST] = [self.tree]
        for node in nodes:
            first = (getattr(node, "decorator_list", None) or [node])[0]
            if getattr(first, "lineno", line) <= line <= getattr(node, "end_lineno", line):
                nodes += ast.iter_child_nodes(node)
                yield from [node] if isinstance(node, _Definition) else ()


class Conditions:
    def __init__(self, is_projects: Callable[[str, str], bool]) -> None:
        self._is_projects = is_projects
        self._source = functools.lru_cache(64)(_Source)
        self.up_to = functools.cache(self._up_to)
        self.marks = functools.cache(self._marks)
        self.of_options = functools.cache(self._of_options)
        self.function = functools.cache(self._function)
        self.fixtures_used = functools.cache(self._fixtures_used)

    def _up_to(self, file: str, line: int, is_whole: bool) -> Condition:
        return self._reach(file, self._leading_to(file, line, is_whole))

    def _leading_to(self, file: str, line: int, is_whole: bool) -> list[_Node]:
        """What a function, or a module's top level, has run by this line and may have led there."""
        source = self._source(file)
        body = [source.tree, *source.around(line)][-1].body
        ran = [one for one in body if one.lineno <= line and not isinstance(one, _Definition)]
        leading: list[_Node] = []
        names: set[str] = set()
        for statement in reversed(ran):
            inner = [*ast.walk(statement)]
            own = {one.id for one in _names_among(inner)} - {"pytest", *_UNAFFECTED_BUILTINS}
            if is_whole or not leading or own & names or any(isinstance(one, ast.Return) for one in inner):
                leading.append(statement)
                names |= own
        return leading

    def _fixtures_used(self, file: str, line: int) -> list[str]:
        """The parameters that lead to this line, and what is requested by name on the way."""
        functions = [one for one in self._source(file).around(line) if isinstance(one, _Function)]
        parameters = {one.arg for own in functions for one in (*own.args.args, *own.args.kwonlyargs)}
        leading = self._leading_to(file, line, False)
        names = {one.id for one in _names_among([inner for node in leading for inner in ast.walk(node)])}
        return sorted({*names & parameters, *self.up_to(file, line, False).fixtures_requested})

    def _function(self, file: str, first_line: int, name: str) -> Condition:
        innermost = [*self._source(file).around(first_line)][-1:]
        return self._reach(file, (one for one in innermost if one.name == name))

    def _of_options(self, file: str, line: int, text: str) -> list[Condition]:
        """One for each statement of the hook around this line that names an option which `text` reads."""
        named = re.findall(rf"{READS_OPTION}[(.](?:name=)?'?([\w-]+)", text)
        wanted = {word for name in named for word in _option_words(name)}
        return [
            self.up_to(file, statement.lineno, False)
            for hook in [*self._source(file).around(line)][-1:]
            for statement in hook.body
            if wanted & _option_words(_text_of(statement))
        ]

    def _marks(self, file: str, line: int) -> list[Condition]:
        """One for each decorator around this line, and for each `pytestmark`."""
        source = self._source(file)
        nodes: list[_Node] = [one for one in source.bindings.get("pytestmark", ()) if isinstance(one, _Node)]
        for definition in source.around(line):
            nodes += definition.decorator_list
            if isinstance(definition, ast.ClassDef):
                nodes += (one for one in definition.body if not isinstance(one, _Definition))
        return [self._reach(file, [node]) for node in nodes]

    def _reach(self, file: str, roots: Iterable[_Node]) -> Condition:
        nodes, is_fixed = dict.fromkeys(roots, file), True
        waiting = [*nodes]
        for node in waiting:
            inner = [*ast.walk(node)]
            names = {one.id for one in _names_among(inner) if isinstance(one.ctx, ast.Load)}
            used = {one.attr for one in inner if isinstance(one, ast.Attribute)}
            for place, found in self._resolve([(nodes[node], name) for name in names], used):
                is_fixed &= found is not None and len(nodes) < _MAX_NODES
                if found is not None and found not in nodes and len(nodes) < _MAX_NODES:
                    nodes[found] = place
                    waiting.append(found)
        parts = ((place, range(one.lineno, (one.end_lineno or 0) + 1)) for one, place in nodes.items())
        return Condition("\n".join(map(_text_of, nodes)), frozenset(parts), is_fixed)

    def _resolve(self, names: list[tuple[str, str]], used: set[str]) -> Iterator[tuple[str, _Node | None]]:
        """The statements that bind each file's name, or None for what may be anything.

        A module stands for those of its attributes that are `used`.
        """
        seen = set(names)
        for file, name in names:
            bindings = self._source(file).bindings
            if name not in bindings and name in _UNAFFECTED_BUILTINS:
                continue
            yield from () if name in bindings else [(file, None)]
            for bound in bindings.get(name, bindings.get("*", [])):
                if not isinstance(bound, _Import):
                    yield file, bound
                elif target := self._file_of(bound, file):
                    inner = name if bound.name == "*" else bound.name
                    wanted = {*_beneath(target, inner, used)} - seen
                    seen |= wanted
                    names += wanted
                elif bound.module.partition(".")[0] not in _UNAFFECTED:
                    yield file, None

    def _file_of(self, imported: _Import, importer: str) -> str | None:
        """None for a library."""
        if imported.level:
            steps = [os.pardir] * imported.level + imported.module.split(".")
            return _module_at(os.path.normpath(os.path.join(importer, *steps)))
        file = getattr(sys.modules.get(imported.module), "__dict__", {}).get("__file__")
        is_own = isinstance(file, str) and self._is_projects(file, imported.module.partition(".")[0])
        return file if is_own else None


def _text_of(node: ast.AST) -> str:
    try:
        return ast.unparse(node)
    except RecursionError:  # as for a sum of hundreds of terms
        return ""


def _names_among(nodes: list[ast.AST]) -> Iterator[ast.Name]:
    """But for those that only lead to an answer which no wall changes."""
    attributes = (one for one in nodes if isinstance(one, ast.Attribute))
    unaffected = (one for one in attributes if re.fullmatch(_UNAFFECTED_ATTRIBUTE, _text_of(one)))
    harmless = {inner for one in unaffected for inner in ast.walk(one)}
    return (one for one in nodes if isinstance(one, ast.Name) and one not in harmless)


def _option_words(text: str) -> set[str]:
    """--db-url is also called db_url."""
    return {word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", text)}


def _module_at(path: str) -> str | None:
    return next((file for file in (f"{path}/__init__.py", f"{path}.py") if os.access(file, os.F_OK)), None)


def _beneath(file: str, name: str, used: set[str]) -> Iterator[tuple[str, str]]:
    """Where the name of a module leads, which may be that of a package's module."""
    for one in [name] if name else used:
        folder, _, last = file.rpartition("/")
        if module := last == "__init__.py" and _module_at(f"{folder}/{one}"):
            yield from _beneath(module, "", used - {one})
            yield module, one
        yield file, one


def together(conditions: Iterable[Condition]) -> Condition:
    texts, parts, fixed = [*zip(*conditions, strict=True)] or ((), (), ())
    return Condition("\n".join(texts), frozenset().union(*parts), all(fixed))
