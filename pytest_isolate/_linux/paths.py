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
    return next((place for place in (path, *ancestors(path)) if place in candidates), None)


def symlinks_on_the_way(path: str) -> dict[str, str]:
    """Every symlink that resolving `path` goes through, with its content."""
    links: dict[str, str] = {}
    here, remaining = "/", path.split("/")
    for _ in range(_MAX_SYMLINKS):
        while remaining:
            step = os.path.normpath(os.path.join(here, remaining.pop(0)))
            if os.path.islink(step):
                links[step] = os.readlink(step)
                here = "/" if links[step].startswith("/") else here
                remaining[:0] = links[step].split("/")
                break
            here = step
        else:
            break
    return links


def link_within(path: str, folder: str) -> str | None:
    """A symlink inside `folder` that resolving `path` goes through."""
    return next((link for link in symlinks_on_the_way(path) if is_within(link, folder)), None)
