"""A request of the project's for something that isolation kept from it."""

from typing import NamedTuple

VARIABLE, HIDDEN_PATH, MISSING_PATH, MISSING_FOLDER = "variable", "hidden", "missing", "folder"


class Request(NamedTuple):
    """A missing path matters only if the host has it. `place` is the project's file and line."""

    kind: str
    name: str
    place: str
