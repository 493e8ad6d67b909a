"""What becomes of each thing that the search for secrets has found."""

import os
from collections.abc import Callable, Container, Iterable

from pytest_isolate._linux import paths
from pytest_isolate._model.needs import Needs
from pytest_isolate._sandbox.files import git_config, repository, working_tree


class Masks:
    """`hidden` paths read as empty, and `stand_ins` as their text. git reads `clean_configs` as they are."""

    def __init__(self, needs: Needs, is_visible: Callable[[str], bool]) -> None:
        self._project, self._is_unread = os.path.realpath(needs.project), needs.is_unread
        self._is_visible = is_visible
        self.hidden: set[str] = set()
        self.stand_ins: dict[str, str] = {}
        self.clean_configs: list[str] = []

    def add(self, found: Iterable[str], git_folders: Iterable[str], shared_folders: Container[str]) -> None:
        git_folders, files = set(git_folders), set()
        for path in filter(os.path.exists, set(found)):
            name, is_folder, real = os.path.basename(path), os.path.isdir(path), os.path.realpath(path)
            if is_folder and (real != path or name == ".env" or paths.is_within(self._project, path)):
                continue
            if not self._is_visible(real):
                continue
            if name == ".git":
                git_folders.update([path] * is_folder)
            elif name != ".gitconfig":
                files.add(real)
            elif real == path or not self._is_unread:
                self._add_config(real)
        self.hidden.update(files if self._is_unread else working_tree.without_tracked(files, shared_folders))
        for folder in {one for own in git_folders for one in repository.with_submodules(own)}:
            self._add_git_folder(folder)

    def _add_git_folder(self, folder: str) -> None:
        for config in repository.configs(folder):
            self._add_config(config)
        for path in filter(self._is_visible, repository.other_files(folder)):
            if git_config.holds_login(path):
                is_log = path == f"{folder}/logs/HEAD"  # the log of each branch repeats it
                self.stand_ins[os.path.dirname(path) if is_log else path] = ""

    def _add_config(self, config: str) -> None:
        """An unread tree's config must not be able to rewrite other files by including them."""
        for path, text in git_config.cleaned(
            config, lambda one: not self._is_unread and self._is_visible(one)
        ):
            if text is None:
                self.clean_configs.append(path)
            else:
                self.stand_ins[path] = text
