"""Which paths come from the base, whatever a candidate holds: those named, and all that steers pytest."""

import contextlib
import glob
import os
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from pytest_isolate._linux import paths
from pytest_isolate._model import commands, options
from pytest_isolate._model.errors import BadValue
from pytest_isolate._sandbox.candidates.edits import Edits, folders_above
from pytest_isolate._sandbox.files.patterns import MAX_MATCHES, WILDCARD
from pytest_isolate._sandbox.files.secrets import NOT_THE_PROJECTS_OWN

_SIGNS_OF_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_CONFIG_FILES = (*commands.CONFIG_FILES, ".coveragerc")
_RUN_AT_START = re.compile(r"(conftest|sitecustomize|usercustomize)(\.py|(\..+)?\.so)?|.*\.pth")
# Honest commands write to these, so they are not read-only. importlib.metadata ignores the case.
_GENERATED = re.compile(
    r"(?i).*\.(pyc|dist-info|egg-info|egg-link|egg)|__pycache__|\.pytest_cache|site-packages|pyvenv\.cfg"
)
_MODULE_FILE = re.compile(r"(\w+)(\.py|(\..+)?\.so)")
_NEEDED_BY_PYTEST = (
    "pytest _pytest py pluggy iniconfig packaging pygments exceptiongroup tomli pytest_isolate"
)
# pytest's setting or Python's variable, with a list or with lines that go on.
_PYTHONPATH = re.compile(r"(?i)pythonpath\s*[=:]\s*(\[[^\]]*\]|.*(?:\n[ \t]+.*)*)")


class Trusted:
    """Reads the base once, so make it before any edit. Paths start from the top of the tree.

    `read_only` are the trusted paths that the base has, and `unmatched` the globs that found none.
    """

    def __init__(
        self,
        base: str,
        globs: Sequence[str],
        command: Sequence[str],
        variables: Mapping[str, str],
        environments: Iterable[str],
    ) -> None:
        self._base = base
        self._globs = {given: self._parts_of(given) for given in globs}
        self.unmatched = dict.fromkeys(globs)
        self._present: set[str] = set()
        self._environments: set[str] = set()
        self.read_only: set[str] = set()
        self._search()
        if len(self.unmatched) == len(self._globs):
            raise BadValue(f"--isolate-trusted={globs[0]} matches nothing in {base}")
        lines = commands.command_lines([*command, f" {variables.get('PYTEST_ADDOPTS', '')}"])
        words = [word for line in lines for word in line]
        configs = {self._relative(path) for _, path in options.scan(words, ["-c", "--config-file"])}
        self.read_only |= {path for path in configs if os.path.isfile(self._on_host(path))} & self._present
        # What a symlink leads to is what pytest reads.
        self.read_only |= {self._relative(os.path.realpath(self._on_host(path))) for path in self.read_only}
        self.read_only = {path for path in self.read_only if not paths.is_within(path, "..")}
        if len(self.read_only) > MAX_MATCHES:
            raise BadValue(f"--isolate-trusted matches more than {MAX_MATCHES:,} paths; name their folders")
        self._holders = {folder for path in self.read_only for folder in folders_above(path)}
        configs |= {path for path in self.read_only if posixpath.basename(path) in _CONFIG_FILES}
        settings = [*words, f"PYTHONPATH={variables.get('PYTHONPATH', '')}"]
        self._import_roots = {"", "src", *self._roots_of_tests(), *self._named_roots(configs, settings)}
        environments = (*environments, *map(self._on_host, self._environments))
        self._modules = {*sys.stdlib_module_names, *_NEEDED_BY_PYTEST.split(), *_installed(environments)}

    def _on_host(self, path: str) -> str:
        return os.path.join(self._base, path)

    def _relative(self, path: str) -> str:
        relative = os.path.relpath(self._on_host(path), self._base)
        return "" if relative == "." else relative

    def _parts_of(self, given: str) -> list[str]:
        """As in the other options, a pattern without a slash matches at any depth."""
        resolved = os.path.realpath(given) if os.path.isabs(given) else given
        path = self._relative(resolved)
        if not path or paths.is_within(path, ".."):
            raise BadValue(f"--isolate-trusted={given} must name a part of {self._base}")
        is_bare = "/" not in given.rstrip("/") and re.search(WILDCARD, given)
        return ["**"] * bool(is_bare) + path.split("/")

    def _search(self) -> None:
        for folder, subfolders, files in os.walk(self._base):
            above = self._relative(folder)
            if above and _SIGNS_OF_ENVIRONMENT.intersection([*subfolders, *files]):
                self._environments.add(above)
                subfolders.clear()
                continue
            is_covered = self._lies_in(above, self.read_only)
            for name in (*subfolders, *files):
                self._present.add(path := posixpath.join(above, name))
                matching = [given for given, parts in self._globs.items() if _matches(parts, path)]
                for given in matching:
                    self.unmatched.pop(given, None)
                if not is_covered and (matching or _steers(name)):
                    self.read_only.add(path)
            subfolders[:] = [name for name in subfolders if name not in NOT_THE_PROJECTS_OWN]

    @staticmethod
    def _lies_in(path: str, places: set[str]) -> bool:
        return not places.isdisjoint([path, *folders_above(path)])

    def _roots_of_tests(self) -> Iterator[str]:
        """pytest puts the first folder above a test or a conftest that is no package on sys.path."""
        for path in self.read_only:
            is_plain_folder = os.path.isdir(self._on_host(path)) and not self._is_package(path)
            if not is_plain_folder and not path.endswith(".pth"):
                yield next((one for one in folders_above(path) if not self._is_package(one)), "")

    def _is_package(self, folder: str) -> bool:
        return f"{folder}/__init__.py" in self._present

    def _named_roots(self, configs: Iterable[str], settings: list[str]) -> Iterator[str]:
        texts = [("", text) for text in settings]
        for path in configs:
            with contextlib.suppress(OSError), open(self._on_host(path), errors="replace") as file:
                texts.append((posixpath.dirname(path), file.read()))
        for folder, text in texts:
            for word in re.findall(r"""[^\s"',:\[\]]+""", " ".join(_PYTHONPATH.findall(text))):
                yield self._relative(posixpath.join(folder, word))

    def covers(self, path: str) -> bool:
        """Whether the path alone settles it."""
        return (
            path in self._holders
            or self._lies_in(path, self.read_only)
            or self._lies_in(path, self._environments)
            or any(_matches(parts, path) for parts in self._globs.values())
            or any(_steers(name) or _GENERATED.fullmatch(name) for name in path.split("/"))
        )

    def among(self, edits: Edits) -> set[str]:
        shadowing = {place for path, file in edits.items() if file and (place := self._shadow(path, edits))}
        return {path for path in edits if self.covers(path) or self._lies_in(path, shadowing)}

    def _shadow(self, path: str, edits: Edits) -> str | None:
        """The new module or package that would be imported in place of another, if this edit makes one."""
        folder, name = posixpath.split(path)
        file, is_module = edits[path], _MODULE_FILE.fullmatch(name)
        if path in self._present or not (is_module or (file and file.is_link)):
            return None
        module, place = is_module[1] if is_module else name, path
        if module == "__init__":
            if not folder or folder in self._holders:
                return path  # it would change how the tests are imported, and run before them
            place = path if folder in self._present else folder
            folder, module = posixpath.split(folder)
        stem = posixpath.join(folder, module)
        if f"{stem}.py" in self.read_only:
            return place
        is_the_bases_own = f"{stem}.py" in self._present or self._is_package(stem)
        is_taken = folder in self._import_roots and module in self._modules
        return place if is_taken and not is_the_bases_own else None


def _steers(name: str) -> bool:
    return name in _CONFIG_FILES or bool(_RUN_AT_START.fullmatch(name))


def _matches(parts: list[str], path: str) -> bool:
    """Whether the glob matches the path or a folder above it."""
    names, reached = path.split("/"), {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            fitting = (at for at in reached if at < len(names))
            reached = {at + 1 for at in fitting if names[at] == part or fnmatchcase(names[at], part)}
        if not reached:
            return False
    return True


def _installed(environments: Iterable[str]) -> set[str]:
    """The names of their top-level modules."""
    return {
        os.path.basename(path).partition(".")[0]
        for prefix in environments
        for pattern in ("lib*/python*/*-packages/*", "../site-packages/*")
        for path in glob.glob(pattern, root_dir=prefix)
    }
