"""After tests have failed, or if asked, putting the `tmp_path` folders where pytest said that they were."""

import contextlib
import glob
import os

from pytest_isolate._linux import locked_folders, trees
from pytest_isolate._model import display
from pytest_isolate._sandbox.files import base_temp
from pytest_isolate._sandbox.files.preparation import Files
from pytest_isolate._supervisor.outputs import export

MAX_KEPT_BYTES = 2**30
_MARK = "kept-by-pytest-isolate"


def keep(files: Files, kept_runs: int) -> list[str]:
    """Call this once the sandbox has stopped. Returns the lines that the user should be shown."""
    if files.reservation and files.view:
        root, store = files.reservation.root, files.view.store(files.reservation.root)
    elif "temp" in files.storages:
        root, store = f"{files.temp_folder}/{base_temp.root_name()}", ("temp", base_temp.root_name())
    else:
        return []
    assert store is not None
    try:
        with trees.closing(export.open_stored_folder(files.storages[store[0]], store[1])) as source:
            names = [name for name in os.listdir(source) if _holds_tests_folders(source, name)]
            if not names:
                return []
            if sum(_size(source, name) for name in names) > MAX_KEPT_BYTES:
                limit = display.size(MAX_KEPT_BYTES)
                return [f"tmp_path folders are not kept, as they exceed {limit}; keep them with --basetemp"]
            if files.reservation and files.view:
                files.reservation.remove_older(kept_runs)
            else:
                _start_afresh(files, kept_runs)
            for name in names:
                _copy(source, name, f"{root}/{name}")
    except (FileNotFoundError, NotADirectoryError):
        pass  # a test has removed them
    except RecursionError:
        return [f"could not keep {root}: it is nested too deeply"]
    except OSError as error:
        return [f"could not keep all of {root}: {error.strerror}"]
    return []


def _holds_tests_folders(source: int, name: str) -> bool:
    """An xdist worker has a folder whether or not its tests use one."""
    if base_temp.number_of(name) < 0:
        return False
    with contextlib.suppress(OSError), trees.closing(locked_folders.open_folder(name, source)) as folder:
        return any(
            os.listdir(f"/proc/self/fd/{folder}/{inner}")
            if inner.startswith("popen-gw")
            else inner != ".lock"
            for inner in os.listdir(folder)
        )
    return False


def _size(source: int, name: str) -> int:
    return sum(
        os.stat(file, dir_fd=folder, follow_symlinks=False).st_blocks * 512
        for _, _, names, folder in os.fwalk(name, dir_fd=source)
        for file in names
    )


def _copy(source: int, name: str, path: str) -> None:
    # A session that restarted took a number that was not reserved, and may be another run's.
    if os.path.exists(path) and os.listdir(path):
        return
    export.Exporter([f"{path}/.lock"], []).export(source, name, path, deletions=False)


def _start_afresh(files: Files, kept_runs: int) -> None:
    """Without mounts, the folder has a name of its own on the host. Only a copy of its content stays."""
    pattern = f"{glob.escape(files.scratch.parent)}/pi-??????/{_MARK}"
    with contextlib.suppress(OSError):
        marks = [
            mark for mark in glob.glob(pattern) if os.lstat(os.path.dirname(mark)).st_uid == os.geteuid()
        ]
        for mark in sorted(marks, key=os.path.getmtime, reverse=True)[kept_runs - 1 :]:
            locked_folders.remove_tree(os.path.dirname(mark))
    files.scratch.give_up_short_folder()
    os.mkdir(files.temp_folder, 0o700)
    os.close(os.open(f"{files.temp_folder}/{_MARK}", os.O_CREAT | os.O_RDONLY, 0o600))
