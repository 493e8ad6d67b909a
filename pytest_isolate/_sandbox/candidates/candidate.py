"""A candidate: what the walls must do for it, and the step that lays it inside them."""

import os
import shutil
from collections.abc import Mapping, Sequence

from pytest_isolate._linux import host, paths, trees
from pytest_isolate._model import display
from pytest_isolate._model.candidate import MAX_BYTES, MAX_PATHS, BadCandidate
from pytest_isolate._model.errors import EXIT_FAULT, BadValue, Fault
from pytest_isolate._model.needs import Needs
from pytest_isolate._model.options import Policy
from pytest_isolate._protocol import layer_link
from pytest_isolate._protocol.control_messages import Laid, NotLaid, NotStarted
from pytest_isolate._protocol.packets import PacketSocket
from pytest_isolate._protocol.touch_log import TouchLog
from pytest_isolate._sandbox.candidates import edits, patches
from pytest_isolate._sandbox.candidates.trusted import Trusted
from pytest_isolate._sandbox.files.layout import Access
from pytest_isolate._sandbox.files.preparation import Files

_PATHS_PER_MESSAGE = 8  # of the longest, and escaped


class Candidate:
    """Made outside the walls, where nothing of it is parsed. Build them from its `policy` and `needs`."""

    def __init__(
        self, policy: Policy, needs: Needs, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self._base = base = os.path.realpath(needs.project)
        if policy.mode == "process" or paths.is_within_any(base, map(os.path.realpath, policy.write)):
            raise BadValue("a candidate needs a base whose changes are held back, and this one is writable")
        self._patch = _read_patch(policy.patch) if policy.diff is None and policy.patch else policy.diff
        self._files = policy.files or {}
        self._git = shutil.which("git") if self._patch is not None else None
        if self._patch is not None and not self._git:
            raise Fault("a patch is applied with git, which is not on PATH; install it")
        self._trusted = None
        if policy.trusted:
            self._trusted = Trusted(base, policy.trusted, command, variables, needs.readable)
            for pattern in self._trusted.unmatched:
                display.say(display.printable(f"--isolate-trusted={pattern} matches nothing in the base"))
        protected = sorted(f"{base}/{path}" for path in self._trusted.read_only) if self._trusted else []
        # Without mounts, a layer is a copy.
        self.policy = policy._replace(layer=(*policy.layer, base), protect=(*policy.protect, *protected))
        # The config files are the candidate's to change, unless they are trusted.
        self.needs = needs._replace(readable=(*needs.readable, *filter(None, [self._git])), config_files=())

    def lay(self, files: Files, log: TouchLog, supervisor: PacketSocket) -> bool:
        """Inside the walls, before anything of the tree's runs. Returns whether the command may start."""
        try:
            edited, ignored = map(sorted, self._lay(files))
        except BadCandidate as error:
            display.say(why := display.printable(str(error)))
            supervisor.send(NotLaid(why))
            return False
        except (OSError, Fault) as error:
            cause = host.explain(error) if isinstance(error, OSError) else error
            display.say(why := display.printable(f"could not lay the candidate: {cause}"))
            supervisor.send(NotStarted(why, EXIT_FAULT))
            return False
        layer_link.start_afresh(log.identity[1])
        for start in range(0, max(len(edited), len(ignored)), _PATHS_PER_MESSAGE):
            part = slice(start, start + _PATHS_PER_MESSAGE)
            supervisor.send(Laid(edited[part], ignored[part]))
        return True

    def _lay(self, files: Files) -> tuple[set[str], set[str]]:
        """Returns the paths that were edited, and those that were left out."""
        assert files.layout is not None
        if not files.view and not files.copy:  # the operator has accepted a host with no walls for files
            files.copy_project(files.layout)
            if files.copy:
                files.copy.enter()
        if files.layout.access(self._base) is not Access.LAYER or not (files.view or files.copy):
            raise Fault(f"{self._base} cannot have a layer")
        with trees.closing(os.open(files.copy_root + self._base, trees.PASSAGE)) as tree:
            wanted, ignored = self._edits(tree)
            ignored |= self._trusted.among(wanted) if self._trusted else set()
            wanted = {path: file for path, file in wanted.items() if path not in ignored}
            for path in wanted:
                if files.layout.access(f"{self._base}/{path}") is not Access.LAYER or any(
                    paths.is_within(one, f"{self._base}/{path}") for one in files.layout.write
                ):
                    raise BadCandidate(f"{path[:200]!r} is hidden, protected or written to the host")
            edits.write(tree, wanted)
        return set(wanted), ignored

    def _edits(self, tree: int) -> tuple[dict[str, edits.File | None], set[str]]:
        if len(self._files) > MAX_PATHS:
            raise BadCandidate(f"the candidate has more than {MAX_PATHS:,} files")
        found: dict[str, edits.File | None] = {}
        ignored: set[str] = set()
        if self._git and self._patch:
            is_trusted = self._trusted.covers if self._trusted else lambda _: False
            found, ignored = patches.to_edits(self._git, self._patch, tree, is_trusted)
        for given, content in self._files.items():
            path = edits.checked(given)
            old = edits.read(tree, path)
            like = found.get(path) or old
            is_executable = like.is_executable if like else bool(content and content.startswith(b"#!"))
            found[path] = new = None if content is None else edits.File(content, is_executable)
            if new == old and (old or not edits.exists(tree, path)):
                del found[path]
        return found, ignored


def _read_patch(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            patch = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadValue(f"cannot read --isolate-patch={path}: {error.strerror}") from None
    if len(patch) > MAX_BYTES:
        raise BadValue(f"--isolate-patch={path} is larger than {display.size(MAX_BYTES)}")
    return patch
