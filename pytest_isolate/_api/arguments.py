"""From Python's keyword arguments to the settings that flags would have given."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypedDict

from pytest_isolate._model import candidate, display, options, parsing
from pytest_isolate._model.catalogue import LISTS, OPTIONS
from pytest_isolate._model.options import Setting
from pytest_isolate._protocol.job_messages import JobRequest

StrPath = str | os.PathLike[str]
_Contents = Mapping[str, str | bytes | None] | Mapping[os.PathLike[str], str | bytes | None]
_Paths = StrPath | Iterable[StrPath] | None


class Options(TypedDict, total=False):
    """The flags' names, without `--isolate-`. None leaves an option at its default."""

    mode: Literal["auto", "process", "sandbox", "strict", "off"] | None
    require: str | Iterable[str] | None
    scope: Literal["auto", "test", "class", "module", "session"] | None
    workers: Literal["shared", "private"] | None
    mem: str | int | None
    pids: int | None
    cpu: float | None
    timeout: str | float | None
    cpu_time: str | float | None
    session_mem: str | int | None
    session_pids: int | None
    session_cpu: float | None
    session_timeout: str | float | None
    session_disk: str | int | None
    session_output: str | int | None
    env: str | Iterable[str] | Mapping[str, str] | None
    network: Literal["private", "host"] | None
    allow: int | StrPath | Iterable[int | StrPath] | None
    write: _Paths
    layer: _Paths
    protect: _Paths
    hide: _Paths
    read: _Paths
    cgroup: StrPath | None
    junit: Literal["full", "suite"] | None
    json: StrPath | None
    expect: str | Iterable[str] | None
    judge: Literal["all", "expected"] | None
    changes: StrPath | None
    patch: str | bytes | os.PathLike[str] | None  # the diff itself, unless it is a path object
    files: _Contents | Literal["shared", "fresh"] | None  # a candidate's, or the flag's value
    fresh_files: bool | None  # for a run whose `files` are a candidate's
    trusted: _Paths
    input: str | bytes | None
    fail_on: str | Iterable[str] | None
    accept: str | Iterable[str] | None


def request_for(command: Sequence[StrPath], cwd: StrPath | None, given: Mapping[str, object]) -> JobRequest:
    """Raises TypeError or ValueError for a bad argument."""
    if isinstance(command, str | bytes | os.PathLike):
        raise TypeError(f"command must be a list such as ['pytest', '-x'], not {command!r}")
    program = [os.fsdecode(word) for word in command]
    folder = os.path.abspath(os.fsdecode(os.curdir if cwd is None else cwd))
    if not program or any(b"\0" in os.fsencode(word) for word in (*program, folder)):
        raise ValueError("command must name a program, and neither it nor cwd may hold a null character")
    settings = [setting for keyword, value in given.items() for setting in _settings(keyword, value, folder)]
    options.resolve(settings)
    return JobRequest(os.getpid(), _own_folder(), folder, program, settings)


def _own_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


def _settings(keyword: str, value: object, folder: str) -> Iterator[Setting]:
    name = keyword.replace("_", "-")
    if name == "fresh-files":
        name, value = "files", None if value is None else "fresh" if value else "shared"
    elif name == "files" and value not in (None, "shared", "fresh"):
        name = "edits"
    elif name not in (*OPTIONS, "input"):
        known = Options.__annotations__
        raise TypeError(f"there is no option {keyword!r}{parsing.suggestion(keyword, known)}")
    if value is None:
        return
    if name in ("edits", "input") or (name == "patch" and not isinstance(value, os.PathLike)):
        text = _files(value) if name == "edits" else _content(keyword, value)
        yield Setting("diff" if name == "patch" else name, text, f"the argument {keyword}", folder)
        return
    if name == "env" and isinstance(value, Mapping):
        value = [f"{variable}={_text(keyword, text)}" for variable, text in value.items()]
    is_several = name in (*LISTS, "require") and not isinstance(value, str | bytes)
    texts = [
        _text(keyword, one) for one in (value if is_several and isinstance(value, Iterable) else [value])
    ]
    for text in [",".join(texts)] if name == "require" and texts else texts:
        yield Setting(name, text, f"the argument {keyword}", folder)


def _files(files: object) -> str:
    if not isinstance(files, Mapping):
        raise TypeError(
            f"files takes a mapping from paths to contents, 'shared' or 'fresh', not {files!r:.80}"
        )
    contents = {
        os.fsdecode(path): None if content is None else _content(f"files[{path!r}]", content)
        for path, content in files.items()
    }
    _check_size("files", sum(map(len, filter(None, contents.values()))))
    return json.dumps(contents, ensure_ascii=False)


def _content(keyword: str, value: object) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{keyword} takes text or bytes, not a {type(value).__name__}")
    _check_size(keyword, len(value))
    data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return data.decode(options.BYTES_AS_TEXT)


def _check_size(keyword: str, size: int) -> None:
    if size > candidate.MAX_BYTES:
        raise ValueError(f"{keyword} is larger than {display.size(candidate.MAX_BYTES)}")


def _text(keyword: str, value: object) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, int | float):
        return str(value)
    raise TypeError(f"{keyword} takes text, a number or a path, not {value!r}")
