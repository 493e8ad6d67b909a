"""Which of the paths that a suite used would be hidden from it, or read-only."""

import os
import tempfile
from collections import defaultdict

from pytest_isolate._cli.suggest.block import SuggestedSetting, SurveyFindings, Value, looks_secret
from pytest_isolate._linux import paths
from pytest_isolate._model import options
from pytest_isolate._model.needs import Needs
from pytest_isolate._protocol.survey_log import UsedPath
from pytest_isolate._sandbox.files import secrets
from pytest_isolate._sandbox.files.layout import OURS, Access, Layout

_MAX_FILES_OF_A_FOLDER = 5
_MAX_GUESSES = 10
_CHANGING_ENTRY = ("rename", "remove")
_CHANGING = ("write", "append", "replace", *_CHANGING_ENTRY)
_NO_LAYER = "this host has no layer, so the changes are real"
_SHARED_IN_HOME = (".cache", ".config", ".local", ".local/share", ".local/state")


def settings(findings: SurveyFindings, has_layers: bool) -> list[SuggestedSetting]:
    layout = Layout(options.resolve([]), Needs(findings.project), tempfile.gettempdir(), [])
    return _Grants(findings, layout, has_layers).settings()


class _Grants:
    def __init__(self, findings: SurveyFindings, layout: Layout, has_layers: bool) -> None:
        self._findings, self._layout, self._has_layers = findings, layout, has_layers
        self._credentials = list(secrets.credentials(layout.homes))
        self._roots = {"/", "/dev", "/run", *layout.homes, *layout.temp_folders}
        # Opening one of these would open every other program's files too.
        self._too_wide = self._roots | {f"{home}/{name}" for home in layout.homes for name in _SHARED_IN_HOME}
        self._uses = [
            one for one in findings.of(UsedPath) if not paths.is_within_any(one.path, ("/proc", "/sys"))
        ]
        self._made = {one.path for one in self._uses if one.use == "mkdir"}

    def settings(self) -> list[SuggestedSetting]:
        asked = [one for one in self._uses if one.is_asked]
        read = self._readable(asked)
        layer, write = self._writable(asked, read)
        if not self._has_layers:
            layer, write = self._copy_of_project(asked), layer | write
        read = {path: one for path, one in read.items() if not self._is_opened_by(path, [*layer, *write])}
        granted = [*read, *layer, *write]
        guesses = [
            self._value(path, one)._replace(
                reason=f"a library read this for {self._findings.who(one.work, one.place)}", is_set=False
            )
            for path, one in self._readable([one for one in self._uses if one.use == "read"]).items()
            if not paths.is_within_any(path, granted)
        ]
        return [
            SuggestedSetting(
                "read", [*(self._value(*pair) for pair in read.items()), *guesses[:_MAX_GUESSES]]
            ),
            SuggestedSetting("layer", [self._layer_value(*pair) for pair in layer.items()]),
            SuggestedSetting("write", [self._written_value(*pair) for pair in write.items()]),
        ]

    def _is_opened_by(self, path: str, folders: list[str]) -> bool:
        """A secret stays hidden in an open folder, unless it is named."""
        return paths.is_within_any(path, folders) and not self._is_credential(path)

    def _is_credential(self, path: str) -> bool:
        real = os.path.realpath(path)
        return secrets.is_secret(path) or paths.is_within_any(real, self._credentials)

    def _is_hidden(self, path: str) -> bool:
        layout = self._layout
        links = paths.symlinks_on_the_way(path).keys() - layout.links.keys()
        is_ours = any(layout.access(place) in OURS for place in (os.path.realpath(path), *links))
        return is_ours and path not in self._roots and not path.startswith(("/dev/std", "/dev/fd", "/dev/pt"))

    def _readable(self, uses: list[UsedPath]) -> dict[str, UsedPath]:
        found: dict[str, UsedPath] = {}
        checked: dict[str, UsedPath] = {}
        replaced = set()
        for one in uses:
            if one.use in ("replace", *_CHANGING_ENTRY):
                replaced.add(one.path)
            elif one.is_old and one.use != "mkdir" and one.path not in replaced and self._is_hidden(one.path):
                (checked if one.use == "test" else found).setdefault(one.path, one)
        # A folder exists inside as soon as anything in it does, and a hidden file exists too.
        present = {
            folder for path in (*found, *checked, *self._layout.places) for folder in paths.ancestors(path)
        }
        # What is only looked for, and then cleared away, is left from an earlier run.
        for path in checked.keys() - replaced - present - self._made - set(self._layout.hidden):
            found.setdefault(path, checked[path])
        by_folder = defaultdict(list)
        for path in found:
            by_folder[os.path.dirname(path)].append(path)
        for folder, files in by_folder.items():
            is_shared = folder in self._too_wide or not self._is_hidden(folder)
            if len(files) > _MAX_FILES_OF_A_FOLDER and not is_shared:
                found.setdefault(folder, found[files[0]])
        return {
            path: one
            for path, one in sorted(found.items())
            if not (paths.nearest(os.path.dirname(path), found) and not secrets.is_secret(path))
        }

    def _writable(
        self, uses: list[UsedPath], read: dict[str, UsedPath]
    ) -> tuple[dict[str, UsedPath], dict[str, UsedPath]]:
        """A layer throws the changes away, so it is preferred wherever the folder is the suite's own."""
        layer: dict[str, UsedPath] = {}
        write: dict[str, UsedPath] = {}
        present = {folder for path in (*read, *self._layout.places) for folder in paths.ancestors(path)}
        for one in uses:
            path, folder = one.path, os.path.dirname(one.path)
            access = self._layout.access(os.path.realpath(path))
            is_making = one.use == "mkdir" and not one.is_old
            if not (is_making or one.use in _CHANGING) or path.startswith("/dev/"):
                continue
            is_read_only = access is Access.READ or paths.nearest(path, read) is not None
            lacks_folder = (
                access is Access.PRIVATE
                and not is_making
                and one.use != "remove"
                and folder not in (*self._roots, *self._made, *present)
                and paths.is_within_any(folder, self._layout.homes)
            )
            if paths.is_within(path, self._layout.project) or not (is_read_only or lacks_folder):
                continue
            # A file that is granted on its own is a mount, which cannot be replaced or removed.
            needs_folder = self._has_layers and one.use in _CHANGING_ENTRY and folder != "/"
            if (folder in self._too_wide and not needs_folder) or not os.path.isdir(folder):
                if os.path.exists(path):
                    write.setdefault(path, one)
            else:
                layer.setdefault(folder, one)
        outermost = {
            path: one for path, one in layer.items() if not paths.nearest(os.path.dirname(path), layer)
        }
        return outermost, {path: one for path, one in write.items() if not paths.nearest(path, layer)}

    def _copy_of_project(self, uses: list[UsedPath]) -> dict[str, UsedPath]:
        """Without one, a run cannot change a file that it finds there, such as one that this run left."""
        project = self._layout.project
        for one in uses:
            is_change = one.use in _CHANGING and one.use != "append" and "/__pycache__" not in one.path
            if is_change and paths.is_within(one.path, project) and (one.is_old or os.path.lexists(one.path)):
                return {project: one}
        return {}

    def _layer_value(self, path: str, use: UsedPath) -> Value:
        value = self._value(path, use)
        if self._has_layers:
            return value
        name = os.path.relpath(use.path, path)
        return value._replace(
            reason=f"{value.reason} changes {name}; the flag is --isolate-layer=.", doubt=""
        )

    def _written_value(self, path: str, use: UsedPath) -> Value:
        value = self._value(path, use)
        doubts = filter(None, [value.doubt, "" if self._has_layers else _NO_LAYER])
        return value._replace(doubt="; ".join(doubts))

    def _value(self, path: str, use: UsedPath) -> Value:
        is_secret = self._is_credential(path) or looks_secret(os.path.basename(path))
        doubt = "may hold a secret" * is_secret
        if path in self._too_wide and use.use in _CHANGING_ENTRY:
            doubt = f"shows the whole folder, so that {os.path.basename(use.path)} can be replaced or removed"
        text = path
        for folder, short in (*((home, "~/") for home in self._layout.homes[:1]), (self._layout.project, "")):
            if paths.is_within(path, folder):
                text = os.path.normpath(short + os.path.relpath(path, folder))
        return Value(text, self._findings.who(use.work, use.place), doubt)
