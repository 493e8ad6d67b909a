"""Node ids as people type them: of a folder, a file, a class or a test."""

import posixpath
import re
from collections.abc import Iterator

from pytest_isolate._model.errors import BadValue

EVERYWHERE = "."
_LONGEST_NAME = 1000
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


def covering(nodeid: str, dotted: str | None = None) -> Iterator[str]:
    """Each id that includes this one. With unittest's `dotted` name, also as unittest takes or prints it."""
    yield from (EVERYWHERE, nodeid)
    if dotted:
        owner, _, method = dotted.rpartition(".")
        yield from (dotted, f"{method} ({owner})", f"{method} ({dotted})")
        yield from (dotted[: dot.start()] for dot in re.finditer(r"\.", dotted[:_LONGEST_NAME]))
    for boundary in re.finditer(_BOUNDARY, nodeid):
        yield nodeid[: boundary.start()]
        if boundary[0] == "[":
            yield nodeid.rpartition("@")[0]
            return
