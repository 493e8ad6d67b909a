"""Byte code that jobs inherit in memory, filed under the hash of its source.

A job only names what it had to compile. The warm process compiles the host's own file, and only if that has
the same hash. So nothing of a candidate gets in, and a job cannot ask for a file that it could not read.

pytest's private names stand here, and not in `_pytest_api`, as this pytest may be any from release 7 on.
"""

import ast
import contextlib
import hashlib
import importlib.machinery
import marshal
import os
import stat
import sys
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from pytest_isolate._linux import unpatched
from pytest_isolate._protocol import codec

_MAX_BYTES = 256 * 2**20
_MAX_SOURCE_BYTES = _MAX_NOTES_BYTES = 4 * 2**20
_read = open


class Compiled(NamedTuple):
    """`path` starts from the tree if it lies within."""

    path: str
    digest: str
    is_rewritten: bool


class BytecodeCache:
    def __init__(self, tree: str) -> None:
        self._tree = tree
        self._code: dict[tuple[str, bool], bytes] = {}  # empty for a source that each job must compile
        self._bytes = 0

    def learn(self, notes: int) -> None:
        """From the file in which a job, now ended, has noted what it compiled."""
        decoder = codec.Decoder[Compiled](Compiled)
        for line in set(os.pread(notes, _MAX_NOTES_BYTES, 0).splitlines()):
            note = decoder.decode_or_none(line)
            if note is None or (note.digest, note.is_rewritten) in self._code or self._bytes > _MAX_BYTES:
                continue
            path = os.path.join(self._tree, note.path)
            if (source := _source_at(path)) is not None and _digest(source) == note.digest:
                code = self._code[note.digest, note.is_rewritten] = _compile(source, path, note.is_rewritten)
                self._bytes += len(code)

    def serve_imports(self, notes: int) -> None:
        """In a job. Python and pytest come here where they have found no byte code of their own."""
        tree = f"{os.getcwd()}/"

        def find(source: bytes, path: str, is_rewritten: bool) -> CodeType | None:
            key = _digest(source), is_rewritten
            if code := self._code.get(key):
                return _filed_under(path, marshal.loads(code))
            if code is None and _is_same_file(notes, identity):
                with contextlib.suppress(OSError):
                    unpatched.os.write(notes, codec.encode(Compiled(path.removeprefix(tree), *key)) + b"\n")
            return None

        identity = os.fstat(notes)
        _serve_python(find)
        _serve_pytest(find)


_Find = Callable[[bytes, str, bool], CodeType | None]


def _serve_python(find: _Find) -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    compile_anew = loader.source_to_code

    def source_to_code(self: object, data: object, path: object, *more: object, **keywords: object) -> object:
        __tracebackhide__ = True
        is_plain = isinstance(data, bytes) and isinstance(path, str) and not keywords
        code = find(data, path, False) if is_plain else None  # type: ignore[arg-type]
        return code or compile_anew(self, data, path, *more, **keywords)

    loader.source_to_code = source_to_code


def _serve_pytest(find: _Find) -> None:
    rewrite: Any = sys.modules["_pytest.assertion.rewrite"]
    read_stored = rewrite._read_pyc

    def read_pyc(source: os.PathLike[str], *more: object) -> object:
        hook = sys._getframe(1).f_locals.get("self")
        code = read_stored(source, *more)
        if code or hook is None or hook.config.getini("enable_assertion_pass_hook"):
            return code
        with contextlib.suppress(OSError), _read(source, "rb") as file:
            return find(file.read(), os.fspath(source), True)
        return None

    rewrite._read_pyc = read_pyc


def _is_same_file(descriptor: int, identity: os.stat_result) -> bool:
    """A test may have closed it, and opened a file of its own under the number."""
    try:
        return os.path.samestat(unpatched.os.fstat(descriptor), identity)
    except OSError:
        return False


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def _filed_under(path: str, code: CodeType) -> CodeType:
    if code.co_filename == path:
        return code
    inner = (_filed_under(path, one) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.replace(co_filename=path, co_consts=tuple(inner))


def _source_at(path: str) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if path.endswith(".py") and stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SOURCE_BYTES:
            with open(path, "rb") as file:
                return file.read(_MAX_SOURCE_BYTES)
    return None


def _compile(source: bytes, path: str, is_rewritten: bool) -> bytes:
    """Nothing for a source that earns a warning, which the job's own filters have to see."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):
        tree = ast.parse(source, path) if is_rewritten else None
        if tree:
            sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, source, path)
        return marshal.dumps(compile(tree or source, path, "exec", dont_inherit=True))
    return b""
