"""Where secrets usually lie."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator

from pytest_isolate._linux import paths

MAX_FOLDERS_SEARCHED = 20_000
_CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .config .netrc .pgpass .pypirc .npmrc .git-credentials
    .vault-token .terraform.d .password-store .pki .mozilla .local/share/keyrings .m2/settings.xml
    .cargo/credentials.toml .gem/credentials .cache/huggingface/token .bash_history .zsh_history
    .python_history .bashrc .zshrc .profile .bash_profile
"""
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", ".dist")
NOT_THE_PROJECTS_OWN = frozenset({".git", ".hg", "node_modules", "__pycache__", "site-packages"})


def credentials(homes: Iterable[str]) -> Iterator[str]:
    """These matter only where the home folder is visible."""
    for home in homes:
        present = filter(os.path.exists, (f"{home}/{name}" for name in _CREDENTIALS.split()))
        yield from map(os.path.realpath, present)


def is_dotenv(name: str) -> bool:
    return name in (".env", ".envrc") or (name.startswith(".env.") and not name.endswith(_TEMPLATE_ENDINGS))


def dotenv_files_above(tree: str) -> Iterator[str]:
    """python-dotenv and its kind search upwards until they find one."""
    for folder in paths.ancestors(tree):
        with contextlib.suppress(OSError):
            named = [f"{folder}/{name}" for name in os.listdir(folder) if is_dotenv(name)]
            yield from map(os.path.realpath, filter(os.path.isfile, named))


def dotenv_files(trees: Iterable[str]) -> Iterator[str]:
    """Breadth first, so that it is the deepest folders of a huge tree that go unsearched."""
    waiting = deque(trees)
    for _ in range(MAX_FOLDERS_SEARCHED):
        if not waiting:
            return
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in NOT_THE_PROJECTS_OWN:
                        waiting.append(entry.path)
                elif is_dotenv(entry.name) and os.path.isfile(entry.path):
                    yield os.path.realpath(entry.path)
