"""`pytest-isolate apply`: putting in place what the last run changed in the project."""

import os
import stat
import tempfile
from collections.abc import Sequence

from pytest_isolate._linux import paths, trees
from pytest_isolate._model import display
from pytest_isolate._model.errors import EXIT_TESTS_FAILED, BadValue, Fault
from pytest_isolate._sandbox.files.saved_changes import Saved, SavedChanges, stamp_of
from pytest_isolate._supervisor.outputs import saving


def execute(named: Sequence[str], here: str, only_lists: bool) -> int:
    """`named` are files or folders. Without any, it is all that was saved."""
    wanted = {text: _real(text) for text in named}
    try:
        store = _find(next(iter(wanted.values()), here), here)
        if store is None:
            _select([], wanted)
            print("no changes are saved for this folder")
            return 0
        with store.locked():
            saved = store.changes()
            chosen = _select(saved, wanted)
            if only_lists:
                for one in chosen:
                    _show(one, here, _obstacle(one))
                return 0
            done = _apply(chosen, store, here)
            store.keep_only([one for one in saved if one not in done])
    except OSError as error:
        raise Fault(f"cannot use the saved changes: {error.strerror}") from None
    return EXIT_TESTS_FAILED if len(done) < len(chosen) else 0


def _real(text: str) -> str:
    """A symlink to a folder is a way to name it. Any other is itself the file that is meant."""
    folder, name = os.path.split(os.path.abspath(text))
    return os.path.realpath(text) if os.path.isdir(text) else os.path.join(os.path.realpath(folder), name)


def _find(place: str, here: str) -> SavedChanges | None:
    for store in SavedChanges.newest_first(os.path.realpath(tempfile.gettempdir())):
        if (run := store.run()) and (paths.is_within_any(place, run.roots) or run.here == here == place):
            return store
    return None


def _select(saved: list[Saved], wanted: dict[str, str]) -> list[Saved]:
    for text, path in wanted.items():
        if not any(paths.is_within(one.path, path) for one in saved):
            raise BadValue(
                f"no change to {text} is saved; `pytest-isolate apply --list` shows those that are"
            )
    return [one for one in saved if not wanted or paths.is_within_any(one.path, wanted.values())]


def _obstacle(one: Saved) -> str:
    if link := next(iter(paths.symlinks_on_the_way(os.path.dirname(one.path))), None):
        return f"{link} is a symlink"
    present = saving.status_on_host(one.path)
    if present is None and one.mode is None:
        return ""
    if present and one.base and stat.S_ISDIR(present.st_mode):
        return ""  # it goes only once it is empty
    return "" if (present and stamp_of(present)) == one.base else "edited since the run began"


def _apply(chosen: list[Saved], store: SavedChanges, here: str) -> set[Saved]:
    # All are judged first, as replacing a file changes the stamp of its other hard links.
    obstacles, done = {one: _obstacle(one) for one in chosen}, set()
    removals = [one for one in reversed(chosen) if one.mode is None]
    for one in (*removals, *(one for one in chosen if one.mode is not None)):
        if not (obstacle := obstacles[one]):
            try:
                _carry_out(one, store)
                done.add(one)
            except OSError as error:
                obstacle = error.strerror or str(error)
        if obstacle and one.mode is not None:
            obstacle += f"; the run's version is {store.copy_of(one.path)}"
        _show(one, here, obstacle)
    return done


def _carry_out(one: Saved, store: SavedChanges) -> None:
    present = saving.status_on_host(one.path)
    if present and (one.mode is None or stat.S_ISDIR(present.st_mode)):
        saving.remove(one.path)
    if one.mode is not None:
        with trees.closing(os.open(store.copy_of(one.path), os.O_RDONLY | os.O_NOFOLLOW)) as original:
            saving.put(original, one.path, one.mode)


def _show(one: Saved, here: str, obstacle: str) -> None:
    action = "removed" if one.mode is None else "changed" if one.base else "new"
    path = os.path.relpath(one.path, here)
    print(display.printable(f"refused  {path}: {obstacle}" if obstacle else f"{action:<8} {path}"))
