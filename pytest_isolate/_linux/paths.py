"""Questions about absolute, normalised paths."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

_MAX_SYMLINKS = 40  # as the kernel
_MAX_REMEMBERED = 400


def is_within(path: str, folder: str) -> bool:
    """True for the folder itself too."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, ending at the root."""
    while (parent := os.path.dirname(path)) != path:
        path = parent
        yield path


def nearest(path: str, candidates: Container[str]) -> str | None:
    """The path itself, or its closest ancestor, among `candidates`."""
    while path not in candidates:
        if path == "/" or "/" not in path:
            return None
        path = path.rpartition("/")[0] or "/"
    return path


def resolve(path: str) -> tuple[str, dict[str, str]]:
    """The real path, and every symlink on the way to it with its content."""
    return _resolve(path, _link_content)


def _resolve(path: str, content_of: Callable[[str], str | None]) -> tuple[str, dict[str, str]]:
    links: dict[str, str] = {}
    here, remaining, followed = "", path.split("/")[::-1], 0
    while remaining:
        name = remaining.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            step = f"{here}/{name}"
            if followed < _MAX_SYMLINKS and (content := content_of(step)):
                links[step], followed = content, followed + 1
                here = "" if content.startswith("/") else here
                remaining += reversed(content.split("/"))
            else:
                here = step
    return here or "/", links


def _link_content(path: str) -> str | None:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return None


def symlinks_on_the_way(path: str) -> dict[str, str]:
    return resolve(path)[1]


def link_within(path: str, folder: str) -> str | None:
    """A symlink inside `folder` that resolving `path` goes through."""
    return next((link for link in symlinks_on_the_way(path) if is_within(link, folder)), None)


class Resolver:
    """For the paths that one sandbox after another needs. Its answers date from the last `refresh`."""

    def __init__(self) -> None:
        self._contents: dict[str, str | None] = {}
        self._resolved: dict[str, tuple[str, dict[str, str]]] = {}

    def refresh(self) -> None:
        """An answer depends only on the steps that were read for it, and paths have most in common."""
        known = self._contents
        if len(known) > _MAX_REMEMBERED or [*map(_link_content, known)] != [*known.values()]:
            self._contents, self._resolved = {}, {}

    def _content_of(self, step: str) -> str | None:
        if step not in self._contents:
            self._contents[step] = _link_content(step)
        return self._contents[step]

    def resolve(self, path: str) -> tuple[str, Mapping[str, str]]:
        if path[:1] != "/":
            path = f"{os.getcwd()}/{path}"
        if path not in self._resolved:
            self._resolved[path] = _resolve(path, self._content_of)
        return self._resolved[path]

    def real(self, path: str) -> str:
        return self.resolve(path)[0]

    def links(self, path: str) -> Mapping[str, str]:
        return self.resolve(path)[1]
