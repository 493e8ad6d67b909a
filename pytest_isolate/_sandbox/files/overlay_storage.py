"""Choosing where the throwaway layer is stored.

Overlayfs marks a removed folder with a `user.` attribute. On a file system without those it mounts all the
same, and then fails with EIO. tmpfs has them only from Linux 6.6, and an overlay cannot carry another.
"""

import contextlib
import errno
import os
from typing import NamedTuple

from pytest_isolate._linux import host, libc, paths
from pytest_isolate._model.errors import Fault
from pytest_isolate._sandbox.files.scratch import Scratch

_OTHER_TEMP_FOLDERS = ("/var/tmp", "/tmp")
_ATTRIBUTE = "user.pytest-isolate"


class LayerStorage(NamedTuple):
    """With neither `folder` nor `in_memory`, it is the scratch folder."""

    folder: str | None = None
    in_memory: bool = False
    notice: str = ""


def choose(scratch: Scratch) -> LayerStorage:
    if _suits(scratch.path):
        return LayerStorage()
    if tmpfs_takes_attributes():
        return LayerStorage(in_memory=True)
    for parent in _OTHER_TEMP_FOLDERS:
        with contextlib.suppress(Fault):
            if _suits(folder := scratch.extend_into(parent)):
                return LayerStorage(folder)
    return LayerStorage(
        notice="before Linux 6.6, removing or replacing a folder of the project fails with EIO unless TMPDIR"
        " is on a disk, rather than on tmpfs or an overlay"
    )


def _suits(folder: str) -> bool:
    kinds = {mount.point: mount.kind for mount in host.mounts()}
    return kinds.get(paths.nearest(folder, kinds) or "") != "overlay" and _takes_attributes(folder)


def tmpfs_takes_attributes() -> bool:
    file = libc.memory_file("probe")
    try:
        return _takes_attributes(file)
    finally:
        os.close(file)


def _takes_attributes(file: str | int) -> bool:
    try:
        os.setxattr(file, _ATTRIBUTE, b"")
    except OSError as error:
        return error.errno != errno.ENOTSUP
    return True
