"""The host's `pytest-of-USER/pytest-N` folders, among which a run that fails leaves its own."""

import contextlib
import getpass
import os
import re

from pytest_isolate._linux import locked_folders


def root_name() -> str:
    try:
        return f"pytest-of-{getpass.getuser()}"
    except (OSError, KeyError):
        return "pytest-of-unknown"


def number_of(name: str) -> int:
    found = re.fullmatch("pytest-([0-9]+)", name)
    return int(found[1]) if found else -1


class Reservation:
    """The next number on the host, held by an empty folder so that no other run takes it."""

    def __init__(self, temp_folder: str) -> None:
        self.root = f"{temp_folder}/{root_name()}"
        self._made = []
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.root, 0o700)
            self._made.append(self.root)
        if os.path.islink(self.root) or os.stat(self.root).st_uid != os.geteuid():
            raise PermissionError(f"{self.root} belongs to another user")
        self.number = max(map(number_of, os.listdir(self.root)), default=-1)
        while True:
            self.number += 1
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{self.root}/pytest-{self.number}", 0o700)
                break
        self._made.append(f"{self.root}/pytest-{self.number}")

    def predecessors(self) -> list[str]:
        """With these in its empty temp folder, pytest comes to the same number."""
        return [f"{self.root}/pytest-{self.number - 1}"] if self.number else []

    def remove_older(self, kept_runs: int) -> None:
        """As pytest does. A lock marks a run that still goes on."""
        for name in os.listdir(self.root):
            folder = f"{self.root}/{name}"
            if 0 <= number_of(name) <= self.number - kept_runs and not os.path.exists(f"{folder}/.lock"):
                with contextlib.suppress(OSError):
                    locked_folders.remove_tree(folder)

    def release(self) -> None:
        while self._made:
            with contextlib.suppress(OSError):  # it is in use
                os.rmdir(self._made.pop())
