"""The folder on the host that holds a sandbox's own files, and says what else it has to remove."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_isolate._linux import host, libc, locked_folders
from pytest_isolate._model.errors import Fault

if TYPE_CHECKING:
    from pytest_isolate._sandbox.files.made_files import MadeFilesJournal

PREFIX = "pytest-isolate-scratch-"
APPENDED = "shared/appended"  # without mounts, the copies of old files that tests append to
_JOURNAL, _HAS_SHORT_FOLDER = "made-files", "has-short-folder"


class Scratch:
    def __init__(self, parent: str | None = None) -> None:
        self._extensions: list[Scratch] = []
        self.journal: MadeFilesJournal | None = None
        try:
            self.parent = os.path.realpath(parent or tempfile.gettempdir())
            locked_folders.clear_abandoned(self.parent, PREFIX, _remove)
            self.path, self.lock = locked_folders.claim(self.parent, PREFIX, 0o700)
        except OSError as error:
            raise Fault(f"cannot make a scratch folder: {host.explain(error)}; set TMPDIR") from None
        self.journal_path = f"{self.path}/{_JOURNAL}"

    def folder(self, name: str) -> str:
        os.makedirs(f"{self.path}/{name}", exist_ok=True)
        return f"{self.path}/{name}"

    def extend_into(self, parent: str) -> str:
        """A folder on another file system, which is removed with this one."""
        self._extensions.append(Scratch(parent))
        return self._extensions[-1].path

    def short_folder(self) -> str:
        """A temp folder with a short path, as that of a Unix socket in it can have only 107 bytes."""
        try:
            os.mkdir(_short_folder(self.path), 0o700)
        except FileExistsError:
            return self.folder("shared/tmp")
        self.folder(_HAS_SHORT_FOLDER)
        return _short_folder(self.path)

    def give_up_short_folder(self) -> None:
        """Free its name. What it holds is still removed with this folder."""
        os.rename(_short_folder(self.path), f"{self.path}/short-folder")
        os.rmdir(f"{self.path}/{_HAS_SHORT_FOLDER}")

    def start_journal(self) -> None:
        from pytest_isolate._sandbox.files.made_files import MadeFilesJournal

        os.close(os.open(self.journal_path, os.O_CREAT | os.O_RDONLY, 0o600))
        self.journal = MadeFilesJournal(self.journal_path)

    def remove_made_files(self, is_kept: Callable[[str], bool]) -> list[str]:
        """Those that tests made outside this folder. Returns a line if some had to stay."""
        return self.journal.remove_all(_other_journals(self.path), is_kept) if self.journal else []

    def nameless_file(self) -> int:
        """In memory where possible, so that results can be recorded when the temp folder is full."""
        with contextlib.suppress(AttributeError, OSError):
            return libc.memory_file("pytest-isolate")
        descriptor, path = tempfile.mkstemp(dir=self.folder("shared"))
        os.unlink(path)
        return descriptor

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            _remove(self.path)
        os.close(self.lock)
        for extension in self._extensions:
            with contextlib.suppress(OSError):  # the keeper has closed its lock
                extension.remove()


def _short_folder(scratch: str) -> str:
    return f"{os.path.dirname(scratch)}/pi-{scratch[-6:]}"


def _other_journals(scratch: str) -> list[str]:
    parent, own = os.path.split(scratch)
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(parent) if name.startswith(PREFIX) and name != own]
        return [f"{parent}/{name}/{_JOURNAL}" for name in names]
    return []


def _remove(scratch: str) -> None:
    if os.path.exists(journal := f"{scratch}/{_JOURNAL}"):
        from pytest_isolate._sandbox.files.made_files import MadeFilesJournal

        MadeFilesJournal(journal).remove_all(_other_journals(scratch), is_kept=lambda _: False)
    if os.path.exists(f"{scratch}/{_HAS_SHORT_FOLDER}"):
        with contextlib.suppress(FileNotFoundError):
            locked_folders.remove_tree(_short_folder(scratch))
    locked_folders.remove_tree(scratch)
