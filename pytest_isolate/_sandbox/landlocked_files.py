"""The files of a sandbox that has no mounts: Landlock guards them, and the broker lets tests add to them."""

import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_isolate._linux import paths
from pytest_isolate._model.outputs import Kind
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.files import landlock
from pytest_isolate._sandbox.files.layout import OURS, Access
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._sandbox.files.scratch import APPENDED

if TYPE_CHECKING:
    from pytest_isolate._sandbox.broker.dispatch import Broker
    from pytest_isolate._sandbox.broker.files.zones import Zones


class LandlockedFiles:
    """Made by the supervisor. `sockets` may be connected to."""

    def __init__(
        self,
        files: Files,
        control_folder: str | None,
        sockets: Sequence[str],
        private_network: bool,
        broker: "Broker | None",
        log: TouchLog,
    ) -> None:
        assert files.layout is not None
        files.use_landlock()
        self._files, self._layout = files, files.layout
        self._sockets, self._private_network, self._has_broker = sockets, private_network, bool(broker)
        private = [files.scratch.folder("shared"), files.temp_folder]
        self._places = self._layout.places | dict.fromkeys(private, Access.WRITE)
        self._places |= {control_folder: Access.READ} if control_folder else {}
        self._places |= files.copy.places() if files.copy else {}
        self._rules: dict[str, int] | None = None
        if broker:
            self._zones = self._add_handlers(broker, private, log)
        self.variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), files.temp_folder)
        self.variables["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        if home := self._stand_in_for_home():
            self.variables["HOME"] = home
        for one in files.kept:
            if one.kind is Kind.COVERAGE and one.path in files.redirects:
                self.variables["COVERAGE_FILE"] = files.redirects[one.path]

    def _add_handlers(self, broker: "Broker", private: list[str], log: TouchLog) -> "Zones":
        from pytest_isolate._sandbox.broker.files import (
            attributes,
            edits,
            entries,
            operations,
            refused_changes,
            zones,
        )
        from pytest_isolate._sandbox.broker.recorder import TouchRecorder

        files = self._files
        assert files.scratch.journal is not None
        reports = [one.path for one in files.kept if one.kind is Kind.JUNIT]
        outputs = [
            path
            for path in (*files.direct, *reports)
            if path not in files.streams and not paths.is_within_any(path, self._layout.hidden)
        ]
        allowed = zones.Zones(self._layout, outputs, private, files.copy)
        journal = files.scratch.journal
        carrying_out = operations.Operations(
            allowed, journal, edits.Edits(broker, journal), files.scratch.folder(APPENDED), files.requested
        )
        for handler in (entries.Entries(carrying_out), attributes.Attributes(carrying_out)):
            broker.add(refused_changes.RefusedChanges(handler, carrying_out, TouchRecorder(log), files))
        return allowed

    def _stand_in_for_home(self) -> str | None:
        """An empty folder, with a link to each part of the home folder that tests may see."""
        layout = self._layout
        home = layout.homes[0] if layout.homes else None
        usable = (
            (Access.READ, Access.WRITE, Access.LAYER) if self._has_broker else (Access.READ, Access.WRITE)
        )
        if home and layout.places.get(home) in usable:
            return None
        stand_in = self._files.scratch.folder("shared/home")
        visible = [place for place, access in layout.places.items() if access not in OURS]
        links = self._files.home_links
        for path in sorted({*visible, *layout.links, *self._files.direct}):
            if home and path.startswith(f"{home}/") and paths.nearest(path, links) is None:
                target = os.path.realpath(path)
                if self._files.copy and self._files.copy.holds(target):
                    target = self._files.copy.to_copy(target)
                elif path in layout.links and paths.is_within(target, home):
                    target = stand_in + target.removeprefix(home)
                links.add(path)
                os.makedirs(os.path.dirname(stand_in + path.removeprefix(home)), exist_ok=True)
                os.symlink(target, stand_in + path.removeprefix(home))
        for path, text in layout.home_files.items():
            links.add(path)
            with open(f"{stand_in}/{os.path.basename(path)}", "wb") as file:
                file.write(os.fsencode(text))
        return stand_in

    def confine_broker(self) -> None:
        """The session inherits these rules, so they have to allow all that its own do."""
        self._rules = landlock.rules(self._places, self._files.direct)
        self._zones.learn(self._rules)
        roots = [*self._zones.roots(), self._files.scratch.journal_path]
        self._rules = landlock.with_sockets_in(self._rules, roots[:-1])
        landlock.confine(landlock.with_writes_in(self._rules, roots), self._sockets, self._private_network)

    def confine_session(self) -> None:
        tempfile.tempdir = None
        rules = self._rules or landlock.rules(self._places, self._files.direct)
        landlock.confine(rules, self._sockets, self._private_network)
        if self._files.copy:
            self._files.copy.enter()
