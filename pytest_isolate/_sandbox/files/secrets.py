"""Where secrets usually lie. One rule names them, in whichever folder tests can see."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator

MAX_FOLDERS_SEARCHED = 20_000
MAX_ENTRIES_ELSEWHERE = 5_000
_ANYWHERE = """
    .envrc .secrets .secrets.toml .secrets.yaml .secrets.yml .secrets.json
    .ssh .gnupg .aws .azure .kube .password-store .terraform.d .terraformrc .vault-token .vault_pass
    .netrc _netrc .pgpass .my.cnf .pypirc .npmrc .git-credentials .dockercfg .s3cfg .boto .databrickscfg
    id_rsa id_dsa id_ecdsa id_ed25519 application_default_credentials.json
    .docker/config.json .m2/settings.xml .cargo/credentials .cargo/credentials.toml .gem/credentials
    .streamlit/secrets.toml .dlt/secrets.toml .dvc/config.local huggingface/token huggingface/stored_tokens
"""
_IN_HOME = """
    .docker .config .pki .mozilla .local/share/keyrings .cache/huggingface/token
    .cache/huggingface/stored_tokens .bash_history .zsh_history .python_history .bashrc .zshrc .profile
    .bash_profile
"""
_NAMES = frozenset(_ANYWHERE.split())
_LAST_NAMES = frozenset(name.rpartition("/")[2] for name in _NAMES)
# The last is what google-github-actions/auth leaves in the checkout.
_STARTS = (".env.", ".env-", ".env_", ".envrc.", "gha-creds-")
_ENDINGS = (".env", ".tfstate", ".tfstate.backup")
_TEMPLATE_WORDS = frozenset({"example", "sample", "template", "dist"})
GIT_FILES = (".git", ".gitconfig")  # of these, only the credentials are hidden
NOT_THE_PROJECTS_OWN = frozenset({".git", ".hg", "node_modules", "__pycache__", "site-packages"})


def credentials(homes: Iterable[str]) -> Iterator[str]:
    """These matter only where the home folder is visible."""
    for home in homes:
        present = filter(os.path.exists, (f"{home}/{name}" for name in (*_NAMES, *_IN_HOME.split())))
        yield from map(os.path.realpath, present)


def is_secret(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if name.startswith(_STARTS) or name.endswith(_ENDINGS):
        # A folder of such a name is a virtual environment.
        words = name.replace("-", ".").replace("_", ".").removesuffix(".env").split(".")
        return words[-1] not in _TEMPLATE_WORDS and not os.path.isdir(path)
    return name in _NAMES or f"{folder.rpartition('/')[2]}/{name}" in _NAMES


def is_notable(path: str) -> bool:
    return path.rpartition("/")[2] in GIT_FILES or is_secret(path)


def search(tree: str, max_folders: int = MAX_FOLDERS_SEARCHED, max_entries: int = 2**62) -> Iterator[str]:
    """Secrets and git's files. Breadth first, so that it is the deepest folders that go unsearched."""
    waiting = deque([] if tree.endswith("/.git") else [tree])
    while waiting and (max_folders := max_folders - 1) >= 0 and max_entries > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            for entry in listing:
                name, max_entries = entry.name, max_entries - 1
                may_be = (
                    name[0] == "."
                    or name in _LAST_NAMES
                    or name.startswith(_STARTS)
                    or name.endswith(_ENDINGS)
                )
                if may_be and is_notable(entry.path):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False) and name not in NOT_THE_PROJECTS_OWN:
                    waiting.append(entry.path)
