"""Node ids as people type them: of a folder, a file, a class or a test."""

import posixpath
import re
from collections.abc import Iterator

from pytest_isolate._model.errors import BadValue

EVERYWHERE = "."
_BOUNDARY = r"/|::|\[|@"  # xdist adds @group to an id
_SEVERAL_IDS = r"\.py\b(::\w+)*([,;]|\s+\S+\.py\b)"


def parse(text: str) -> str:
    """What can match no test is refused, as the run would put the mistake down to the tree."""
    path, separator, rest = text.partition("::")
    path = posixpath.normpath(path.replace("\\", "/"))
    if re.match(r"""/|["'=<]|\[\s*(["']|$)""", path) or re.search(_SEVERAL_IDS, text.partition("[")[0]):
        raise BadValue(
            f"expected one node id a line, unquoted and starting from pytest's rootdir, not {text[:200]!r}"
        )
    return path + separator + rest


def covering(nodeid: str) -> Iterator[str]:
    """Each id that includes this one."""
    yield from (EVERYWHERE, nodeid)
    for boundary in re.finditer(_BOUNDARY, nodeid):
        yield nodeid[: boundary.start()]
        if boundary[0] == "[":
            yield nodeid.rpartition("@")[0]
            return
