"""Bringing a run's outputs to the host."""

import os

from pytest_isolate._model.outputs import Kind, Output
from pytest_isolate._sandbox.files import Files
from pytest_isolate._supervisor import changes, export


class KeptOutputs:
    def __init__(self, files: Files) -> None:
        self._files = files
        layout = files.layout
        self._exporter = (
            export.Exporter((*layout.protected, files.scratch.path), layout.write)
            if layout
            else export.Exporter((), ())
        )

    def write_report(self, path: str, content: bytes) -> None:
        if path in self._files.streams:
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            self._exporter.write(path, content)

    def collect(self, changes_folder: str | None = None) -> list[str]:
        """Call this once the sandbox has stopped. Returns the lines that the user should be shown.

        `changes_folder`, a path without symlinks, receives the project files that were made or changed.
        """
        problems = changes.copy_out(self._files, changes_folder, self._exporter) if changes_folder else []
        for one in self._files.kept:
            try:
                self._keep(one)
            except (FileNotFoundError, NotADirectoryError):
                continue  # the run did not write it
            except OSError as error:
                problems.append(f"could not keep all of {one.path}: {error.strerror}")
        self._files.settle_placeholders()
        return problems

    def _keep(self, one: Output) -> None:
        files = self._files
        store = files.store_of(one)
        if store is None or store[0] not in files.storages or one.path in files.streams:
            return
        parent, name = os.path.split(store[1])
        with export.closing(export.open_stored_folder(files.storages[store[0]], parent)) as source:
            names = [name]
            if one.kind is Kind.COVERAGE:
                names = [
                    entry for entry in os.listdir(source) if entry == name or entry.startswith(f"{name}.")
                ]
            for entry in names:
                deletions = one.kind in (Kind.CACHE, Kind.BASETEMP, Kind.COVERAGE)
                afresh = one.kind is Kind.BASETEMP and store[0] != "layers"
                self._exporter.copy(source, entry, one.path + entry.removeprefix(name), deletions, afresh)
