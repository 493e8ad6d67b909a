"""git's config files without their credentials. CI systems leave a token there, in a URL or a header."""

import os
import re
from collections.abc import Callable, Iterator

from pytest_isolate._linux import paths
from pytest_isolate._sandbox.files.repository import read

_MAX_INCLUDED_FILES = 100
# An ssh URL needs its user, which is no secret.
_LOGIN = r"(?i)(?:(?<=http://)|(?<=https://))[^/\s]+@|(?<=://)[^/\s:]*:[^/\s]*@"
_QUERY = r"""(?<=[\w/])\?[\w-]+=[^\s"]*"""
_WORDS = r"(?i)extraheader|passw|pass\b|token|secret|api.?key|bearer|authorization|oauth|[=\s]\w+:[^/\s:]+@"
_HEADER = r"""\s*\[([\w-]*)(?:"(?:\\.|[^"\\])*"|[^\]"])*\]"""
# Their values are names of branches and places, which may well hold one of the words.
_NAMING_SECTIONS = frozenset({"branch", "include", "includeif", "remote", "submodule", "url", "user"})
_PLAIN_SECTIONS = (
    _NAMING_SECTIONS
    | {"blame", "color", "commit", "core", "diff", "extensions", "fetch"}
    | {"log", "merge", "pull", "push", "rebase", "status", "tag"}
)


def cleaned(config: str, is_visible: Callable[[str], bool]) -> Iterator[tuple[str, str | None]]:
    """This file and each that it includes, with the text that stands in for it if it needs one."""
    folder, files = os.path.dirname(config), [config]
    is_in_git_folder = os.path.isfile(f"{folder}/HEAD")

    def is_private(path: str) -> bool:
        """Settings are often moved to an included file because they are secret."""
        return is_in_git_folder and path != config and paths.is_within(path, folder)

    for file in files:  # which grows

        def can_include(given: str, base: str = os.path.dirname(file)) -> bool:
            path = os.path.realpath(os.path.join(base, os.path.expanduser(given)))
            if not os.path.isfile(path) or path in files:
                return True
            # Under Landlock, git would see that a hidden file is there, and give up as it cannot read it.
            is_shown = len(files) < _MAX_INCLUDED_FILES and (is_private(path) or is_visible(path))
            files.extend([path] * is_shown)
            return is_shown

        original = read(file).removeprefix("\ufeff").replace("\\\n", "")
        text = "".join(_safe_lines(original, is_private(file), can_include))
        yield file, None if text == original else text


def _safe_lines(text: str, is_private: bool, can_include: Callable[[str], bool]) -> Iterator[str]:
    section = ""
    for whole in re.findall(r".*\n|.+", text):
        line = re.sub(_QUERY, "", re.sub(_LOGIN, "", whole)) if "://" in whole else whole
        header = re.match(_HEADER, line)
        section, start = (header[1].lower(), header[0]) if header else (section, "")
        setting = line.removeprefix(start)
        key, _, value = setting.partition("=")
        is_name = section in _NAMING_SECTIONS or key.strip().lower() == "worktree"
        comment = "".join(re.findall(r"[#;].*", setting))
        is_safe = not re.search(_WORDS, key + comment if is_name else setting)
        if is_private and section not in _PLAIN_SECTIONS:
            is_safe = False
        elif section in ("include", "includeif") and key.strip().lower() == "path":
            is_safe &= can_include(re.sub(r"[#;].*", "", value).strip().strip('"'))
        yield line if is_safe or not setting.strip() else f"{start}\n"


def holds_login(path: str) -> bool:
    """For git's other files, such as a credential store or the log of a `git pull URL`."""
    return any(re.search(_LOGIN, line) for line in read(path).splitlines() if "://" in line)
