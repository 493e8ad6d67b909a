"""Passing a sandbox's files from one process to the next.

What a process wrote is undone once it has ended. Until then its fixtures may need it, so it is left alone.
"""

import contextlib
import os

from pytest_isolate._linux import host, trees
from pytest_isolate._model import display
from pytest_isolate._protocol import touch_log
from pytest_isolate._protocol.control_messages import SESSION, PassFiles
from pytest_isolate._supervisor.control.client import Client
from pytest_isolate._supervisor.fresh import snapshot
from pytest_isolate._supervisor.fresh.scan import Found, Scanner
from pytest_isolate._supervisor.outputs import changes
from pytest_isolate._supervisor.outputs.kept_outputs import KeptOutputs
from pytest_isolate._supervisor.run import Run
from pytest_isolate._supervisor.sandbox import Sandbox


class _Turns:
    """Of one pytest. `held` maps each path that is left alone to the process that wrote it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.scanner = sandbox, Scanner(sandbox.files)
        self.snapshot: snapshot.Snapshot | None = None
        self.writer = SESSION
        self.held: dict[str, int] = {}


class FreshFiles:
    def __init__(self, run: Run, changes_folder: str | None) -> None:
        self._run, self._changes_folder = run, changes_folder
        self._turns: dict[Client, _Turns] = {}
        self._shared: set[str] = set()

    def pass_on(self, client: Client, request: PassFiles) -> str:
        """Returns why it could not be done, if so."""
        try:
            if client not in self._turns:
                sandbox = self._sandbox_of(client)
                self._forget_the_ended()
                if any(turns.sandbox is sandbox for turns in self._turns.values()):
                    return "another pytest is using the same files; run one after the other"
                self._turns[client] = _Turns(sandbox)
            turns = self._turns[client]
            has_ended = turns.writer not in (SESSION, *request.living)
            if turns.scanner.take_news() or (has_ended and turns.writer in turns.held.values()):
                self._settle(turns, has_ended)
            turns.writer = request.writer
        except OSError as error:
            return f"cannot restore the files: {host.explain(error)}"
        return ""

    def _sandbox_of(self, client: Client) -> Sandbox:
        for worker in self._run.sandbox.workers:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samefile(f"/proc/{worker.pid}/ns/mnt", f"/proc/{client.session_pid}/ns/mnt"):
                    return worker
        return self._run.sandbox

    def _settle(self, turns: _Turns, has_ended: bool) -> None:
        files, scanner = turns.sandbox.files, turns.scanner
        turns.held = {path: writer for path, writer in turns.held.items() if writer != turns.writer}
        view = f"/proc/{turns.sandbox.pid}/root" if files.view else "/"
        with trees.closing(os.open(view, os.O_PATH)) as root:
            found = scanner.scan(root, turns.held)
            turns.snapshot = turns.snapshot or snapshot.Snapshot(files, root, found)
            differing = turns.snapshot.differences(found, turns.held)
            if not has_ended:
                turns.held |= dict.fromkeys(differing, turns.writer)
                tops = (path for path in differing if os.path.dirname(path) not in differing)
                self._shared.update(differing[path].area.host_path(path) for path in tops)
            elif differing:
                self._save(turns.sandbox, differing)
                if turns.snapshot.restore(root, differing, scanner.locked):
                    scanner.is_fully_watched = False
            for path in sorted(scanner.locked, reverse=True):
                with trees.closing(trees.open_parent(root, path)) as parent:
                    snapshot.set_mode(parent, os.path.basename(path), scanner.locked.pop(path))
        scanner.take_news()  # of our own making

    def _save(self, sandbox: Sandbox, differing: dict[str, Found]) -> None:
        """As at the end of a run, so that the result, `apply` and --isolate-changes miss nothing."""
        run, files = self._run, sandbox.files
        on_host = {now.area.host_path(path): path for path, now in differing.items()}
        if changed := changes.changed_files(files, on_host):
            for known_as in changed:
                # A wide fixture's changes are judged at the end, from what the next owner found.
                status = differing[path := on_host[known_as]].status
                version = status and (status.st_mode, status.st_size, status.st_mtime_ns)
                sandbox.touch_log.append(touch_log.Changing(touch_log.RESTORER, path, known_as, version))
            run.server.changed_elsewhere.update(changed)
            run.saver.take(files, on_host)
            if self._changes_folder:
                run.lines += KeptOutputs(files).copy_changes(self._changes_folder, on_host)

    def lines(self) -> list[str]:
        names = display.file_names(sorted(self._shared), os.getcwd())
        return [
            f"tests shared {names} despite --isolate-files=fresh, which spares what the session or a child "
            "that is still running has written (-v says which tests share a process, and why)"
        ] * bool(self._shared)

    def _forget_the_ended(self) -> None:
        for client in [one for one in self._turns if one.has_finished or not one.is_connected]:
            self._turns.pop(client).scanner.close()

    def close(self) -> None:
        while self._turns:
            self._turns.popitem()[1].scanner.close()
