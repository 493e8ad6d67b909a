"""The one folder on the host that a sandbox writes to without being told."""

import contextlib
import os
import tempfile

from pytest_isolate._linux import host, locked_folders
from pytest_isolate._model.errors import Fault

PREFIX = "pytest-isolate-scratch-"


class Scratch:
    def __init__(self) -> None:
        try:
            self.parent = os.path.realpath(tempfile.gettempdir())
            locked_folders.clear_abandoned(self.parent, PREFIX, locked_folders.remove_tree)
            self.path, self.lock = locked_folders.claim(self.parent, PREFIX, 0o700)
        except OSError as error:
            raise Fault(f"cannot make a scratch folder: {host.explain(error)}; set TMPDIR") from None

    def folder(self, name: str) -> str:
        os.makedirs(f"{self.path}/{name}", exist_ok=True)
        return f"{self.path}/{name}"

    def nameless_file(self) -> int:
        """In memory where possible, so that results can be recorded when the temp folder is full."""
        with contextlib.suppress(AttributeError, OSError):
            return os.memfd_create("pytest-isolate")
        descriptor, path = tempfile.mkstemp(dir=self.folder("shared"))
        os.unlink(path)
        return descriptor

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            locked_folders.remove_tree(self.path)
        os.close(self.lock)
