"""From a unified diff to edits, by `git apply`.

It works on copies of the files that the diff names, outside any repository. There, no setting of the base's
or the user's applies, and git skips no path for lying outside the working folder.
"""

import codecs
import os
import re
import subprocess
import tempfile
from collections.abc import Callable

from pytest_isolate._linux import trees
from pytest_isolate._model.candidate import MAX_PATHS, BadCandidate
from pytest_isolate._model.errors import Fault
from pytest_isolate._sandbox.candidates import edits

_MAX_EXCLUDED_BYTES = 2**19  # their names have to fit on git's command line
_LINES_OF_CONTEXT = 3
_NOISE = r'(?m)^error: | \(allow with "--allow-empty"\)'
_VARIABLES = {
    "GIT_DIR": os.devnull,
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "LC_ALL": "C",
}


def to_edits(
    git: str, patch: bytes, tree: int, is_trusted: Callable[[str], bool]
) -> tuple[dict[str, edits.File | None], set[str]]:
    """Also returns the trusted paths that were left out. What the diff says of those need not fit them."""
    patch = patch.removeprefix(codecs.BOM_UTF8)
    if not patch.strip():
        return {}, set()
    if not patch.endswith(b"\n"):
        patch += b"\r\n" if b"\r\n" in patch and patch.count(b"\r\n") == patch.count(b"\n") else b"\n"
    # git ends its own lines with LF, so this one was saved on Windows. The files may have either ending.
    if patch.count(b"\r\n") == patch.count(b"\n"):
        try:
            return _apply(git, patch.replace(b"\r\n", b"\n"), tree, is_trusted)
        except BadCandidate:
            pass
    return _apply(git, patch, tree, is_trusted)


def _apply(
    git: str, patch: bytes, tree: int, is_trusted: Callable[[str], bool]
) -> tuple[dict[str, edits.File | None], set[str]]:
    # Stripping a patch takes the blank lines off its last hunk. git ignores those that it does not need.
    patch += b"\n" * _LINES_OF_CONTEXT
    with tempfile.TemporaryDirectory() as folder, trees.closing(os.open(folder, trees.PASSAGE)) as stage:

        def git_apply(*options: str) -> bytes:
            command = [git, "apply", "--whitespace=nowarn", *options]
            done = subprocess.run(command, input=patch, capture_output=True, cwd=folder, env=_VARIABLES)
            if done.returncode:
                if subprocess.run([git, "--version"], capture_output=True, env=_VARIABLES).returncode:
                    raise Fault(f"{git} does not run in the sandbox")
                said = re.sub(_NOISE, "", done.stderr.decode(errors="replace")).strip().splitlines()
                raise BadCandidate(f"the patch does not apply: {'; '.join(said)[:1000]}")
            return done.stdout

        def listed(*options: str) -> set[str]:
            records = git_apply("--numstat", "-z", *options).split(b"\0")[:-1]
            return {edits.checked(os.fsdecode(record.split(b"\t", 2)[2])) for record in records}

        # A file that is renamed or copied is listed by its new name alone.
        targets, sources = listed(), listed("--reverse")
        if len(targets) > MAX_PATHS:
            raise BadCandidate(f"the patch changes more than {MAX_PATHS:,} files")
        left_out = set(filter(is_trusted, targets))
        if sum(len(os.fsencode(path)) for path in left_out) > _MAX_EXCLUDED_BYTES:
            raise BadCandidate("the patch changes too many trusted files")
        before = {path: edits.read(tree, path) for path in targets | sources}
        edits.write(stage, before)
        git_apply(*("--exclude=" + re.sub(r"[\\*?\[]", r"\\\g<0>", path) for path in left_out))
        after = {path: edits.read(stage, path) for path in before}
    return {path: file for path, file in after.items() if file != before[path]}, left_out
