"""Questions about absolute, normalised paths."""

import os
from collections.abc import Container, Iterable, Iterator

_MAX_SYMLINKS = 40  # as the kernel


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
    """The real path, and every symlink on the way to it with its content. It runs often for each sandbox."""
    links: dict[str, str] = {}
    here, remaining, followed = "", path.split("/")[::-1], 0
    while remaining:
        name = remaining.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            step = f"{here}/{name}"
            if followed < _MAX_SYMLINKS and (content := _link_content(step)):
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
