"""A request of the project's for something that isolation kept from it."""

from typing import NamedTuple

from pytest_isolate._model import accepted

VARIABLE, HIDDEN_PATH, MISSING_PATH, MISSING_FOLDER = "variable", "hidden", "missing", "folder"
SERVICE = "service"


class Request(NamedTuple):
    """A missing path matters only if the host has it. `place` is the project's file and line."""

    kind: str
    name: str
    place: str

    @property
    def entry_kind(self) -> str:
        return {VARIABLE: accepted.ENV, SERVICE: accepted.NETWORK}.get(self.kind, accepted.FILE)

    def is_accepted(self, entries: accepted.Accepted, nodeid: str) -> bool:
        """By an entry for that test, or for the file that asked."""
        file = self.place.removeprefix("importing ").partition(":")[0]
        return entries.covers(self.entry_kind, self.name, nodeid, file)
